"""The matrices that a quantised weight is made of: codes, scales and zero points."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import lcm
from typing import NamedTuple

import numpy as np

from tensorctl_engine.backends.host.numerics import for_widening, widen
from tensorctl_engine.core.blocks import memory_boxes
from tensorctl_engine.core.layout import Layout, Shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import FRESH, Array, Workspace
from tensorctl_engine.io.file_storage import unpacked

# What each code stands for, from code 0 on. Its length gives the number of bits.
Table = tuple[float, ...]

FP4_TABLE = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))


def counting(bits: int, start: int = 0) -> Table:
    return tuple(range(start, start + 2**bits))


class Field(NamedTuple):
    """A matrix of numbers: a tensor's elements, or codes that are packed along its rows."""

    tensor: Tensor
    table: Table = ()  # of packed codes, which lie from the lowest bit up
    order: Sequence[int] = ()  # where in a word each of its codes is, if not in turn
    added_to_words: int = 0  # with carries from code to code, before they are unpacked
    transposed: bool = False

    @property
    def bits(self) -> int:
        """Of each number."""
        return len(self.table).bit_length() - 1 if self.table else self.tensor.dtype.stored_bits

    def read(self, rows: slice, columns: slice, workspace: Workspace) -> Array:
        """As float32 in the workspace, which the caller may write to. It may be transposed."""
        if self.transposed:
            return self._replace(transposed=False).read(columns, rows, workspace).T
        if self.table:
            return self._unpacked(rows, columns, workspace)
        stored = for_widening(self.tensor).read((rows, columns), workspace)
        if (numbers := widen(stored, self.tensor.dtype, workspace)) is stored:
            numbers = workspace.take(stored.shape, np.float32)
            np.copyto(numbers, stored, "unsafe")
        return numbers

    def is_all(self, number: float, shape: Shape) -> bool:
        """Whether its `shape` numbers all have that value."""
        blocks = memory_boxes(Layout.dense(shape))
        return all((self.read(rows, columns, FRESH) == number).all() for rows, columns in blocks)

    def _unpacked(self, rows: slice, columns: slice, workspace: Workspace) -> Array:
        bits, word_bits = self.bits, 8 * self.tensor.dtype.itemsize
        first = columns.start - columns.start % 32  # 32 codes of any width fill whole words
        words = slice(first * bits // word_bits, -(-columns.stop * bits // word_bits))
        stored = self.tensor.read((rows, words), workspace)
        if self.added_to_words:
            stored = stored + stored.dtype.type(self.added_to_words)
        packed = np.ascontiguousarray(stored, stored.dtype.newbyteorder("<")).view(np.uint8)
        order = tuple(self.order)
        if 8 % bits:
            if short := -packed.shape[1] % (lcm(bits, 8) // 8):  # a word may end inside a code
                packed = np.pad(packed, ((0, 0), (0, short)))
            keys, table = unpacked(packed, bits, workspace), np.array(self.table, np.float32)
        elif len(order) == 8 // bits:
            keys, table, order = packed, _byte_table(self.table, bits, order), ()
        else:
            keys, table = packed, _byte_table(self.table, bits, tuple(range(8 // bits)))
        looked_up = table.take(keys, out=workspace.take(keys.shape, table.dtype), mode="wrap")
        numbers = looked_up.view(np.float32)
        if order:
            numbers = numbers.reshape(-1, len(order)).take(order, axis=1).reshape(len(packed), -1)
        return numbers[:, columns.start - first : columns.stop - first]


@cache
def _byte_table(table: Table, bits: int, order: tuple[int, ...]) -> Array:
    """All the numbers of each byte as one element, since one look-up costs as much as another."""
    codes = np.arange(256)[:, np.newaxis] >> bits * np.array(order) & (2**bits - 1)
    numbers: Array = np.array(table, np.float32)[codes]
    return numbers.view(np.dtype((np.void, 4 * len(order)))).ravel()
