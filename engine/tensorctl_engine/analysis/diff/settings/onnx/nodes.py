"""Pairing the operations of two graphs, and what differs within each pair."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorctl_engine.analysis.diff.settings.onnx import constants
from tensorctl_engine.analysis.diff.settings.onnx.attributes import with_defaults
from tensorctl_engine.analysis.diff.settings.onnx.conversions import (
    FLOAT_TYPE_CODES,
    clamps_for,
    decoded,
    unequal_grids,
)
from tensorctl_engine.analysis.diff.settings.onnx.flow import Operation, Value, Web
from tensorctl_engine.analysis.diff.settings.setting import Setting, SettingsOptions, Words, same
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import SavedTensor
from tensorctl_engine.formats.encodings.onnx_graph import weight_stem

Partners = Mapping[Operation, Operation]  # ACTUAL's operations, each with EXPECTED's


class Difference(NamedTuple):
    row: Setting
    # Whether it is in a node's form, which also changes from one opset to the next.
    of_form: bool = False


class NodeComparer:
    """`opsets` is each side's version of ONNX's own operators."""

    def __init__(
        self, actual: Web, expected: Web, opsets: tuple[int, int], options: SettingsOptions
    ) -> None:
        self._actual, self._expected = actual, expected
        self._opsets = opsets
        self._options = options
        self._their_weights = {
            self._weight_name(value)
            for operation in expected.operations
            for value in operation.inputs
            if value and value.constant
        }
        names = actual.outputs.keys()
        in_order = map(
            expected.outputs.get, names if names == expected.outputs.keys() else expected.outputs
        )
        self._outputs = list(zip(actual.outputs.items(), in_order, strict=False))
        # EXPECTED's activations that a quantiser's range has taken over.
        self.absorbed: set[Operation] = set()

    def partners_by_wiring(self) -> Partners:
        """From the outputs back, so that neither names nor the order of nodes matter."""
        partners: dict[Operation, Operation] = {}
        taken: set[Operation] = set()
        pending: list[tuple[Value | None, Value | None]] = [(a, e) for (_, a), e in self._outputs]
        while pending:
            ours, theirs = pending.pop()
            theirs = self._past_absorbed(ours, theirs)
            one, other = ours and ours.maker, theirs and theirs.maker
            if one and other and one not in partners and other not in taken:
                partners[one] = other
                taken.add(other)
                pending += zip(one.inputs, other.inputs, strict=False)
        return partners

    def partners_by_name(self) -> Partners | None:
        """Where one wire is wrong, names say better which nodes correspond."""

        def numbered(web: Web) -> dict[tuple[str, int], Operation]:
            seen: Counter[str] = Counter()
            named = {}
            for operation in web.operations:
                seen[operation.name] += 1
                named[operation.name, seen[operation.name]] = operation
            return named

        ours, theirs = numbered(self._actual), numbered(self._expected)
        return {ours[key]: theirs[key] for key in ours} if ours.keys() <= theirs.keys() else None

    def differences(self, partners: Partners) -> list[Difference]:
        found: list[Difference] = []
        for ours in self._actual.operations:
            if theirs := partners.get(ours):
                found += self._of_operation(ours, theirs, partners)
        for (name, value), other in self._outputs:
            rows = self._of_value(f"output {name}", "source", value, other, partners)
            found += map(Difference, rows)
        return found

    def _of_operation(
        self, ours: Operation, theirs: Operation, partners: Partners
    ) -> Iterator[Difference]:
        name = f"node {theirs.name}"
        if (ours.type, ours.domain) != (theirs.type, theirs.domain):
            kinds = (Words(f"{each.domain}.{each.type}".lstrip(".")) for each in (ours, theirs))
            yield Difference(Setting(name, next(kinds), next(kinds), False, part="type"), True)
        else:
            yield from self._of_attributes(name, ours, theirs)
        for at in range(max(len(ours.inputs), len(theirs.inputs))):
            one, other = ours.input(at), theirs.input(at)
            rows = self._of_value(name, f"input {at}", one, other, partners)
            yield from (Difference(row, of_form=not (one and other)) for row in rows)

    def _of_attributes(self, name: str, ours: Operation, theirs: Operation) -> Iterator[Difference]:
        our_values = with_defaults(ours.type, ours.attributes, self._opsets[0])
        their_values = with_defaults(theirs.type, theirs.attributes, self._opsets[1])
        for product in (ours, theirs):
            weight = product.input(1)
            if weight and weight.dequantizer and "transB" not in product.attributes:
                our_values["transB"] = their_values["transB"]  # the weight was turned instead
        for key in {**their_values, **our_values}:
            one, other = our_values.get(key), their_values.get(key)
            if not self._attributes_agree(key, one, other):
                row = Setting(name, _attribute(one), _attribute(other), False, part=key)
                yield Difference(row, of_form=one is None or other is None)

    def _attributes_agree(self, key: str, ours: Any, theirs: Any) -> bool:
        if isinstance(ours, SavedTensor) and isinstance(theirs, SavedTensor):
            is_among_tensors = ours.name is not None and ours.name == theirs.name
            return is_among_tensors or constants.agree(
                ours.tensor, theirs.tensor, self._options.cast
            )
        if key == "dtype" and self._options.cast and ours in FLOAT_TYPE_CODES:
            return theirs in FLOAT_TYPE_CODES
        if key == "kernel_shape" and None in (ours, theirs):  # a convolution's weight gives it
            return True
        return same(ours, theirs)

    def _of_value(
        self, name: str, part: str, ours: Value | None, theirs: Value | None, partners: Partners
    ) -> Iterator[Setting]:
        theirs = self._past_absorbed(ours, theirs)
        if not (ours and theirs):
            agrees = ours is theirs
        elif ours.constant and theirs.constant:
            agrees = self._constants_agree(ours, theirs)
        elif ours.maker and theirs.maker:
            agrees = (partners.get(ours.maker), ours.position) == (theirs.maker, theirs.position)
        else:
            are_inputs = not (ours.maker or ours.constant or theirs.maker or theirs.constant)
            agrees = are_inputs and ours.name == theirs.name
        if not agrees:
            shown = tuple(map(_described, (ours, theirs)))
            if shown[0] == shown[1] and ours and theirs and ours.constant and theirs.constant:
                shown = tuple(
                    map(Words, _first_difference(ours.constant.tensor, theirs.constant.tensor))
                )
            yield Setting(name, shown[0], shown[1], False, part=part)
        elif ours and theirs and ours.quantizer and theirs.quantizer:
            yield from unequal_grids(ours.quantizer, theirs.quantizer)

    def _past_absorbed(self, ours: Value | None, theirs: Value | None) -> Value | None:
        if not (ours and ours.quantizer and theirs and (activation := theirs.maker)):
            return theirs
        is_kept = ours.maker and ours.maker.type == activation.type
        if is_kept or not clamps_for(ours.quantizer, activation):
            return theirs
        self.absorbed.add(activation)
        return activation.input(0)

    def _constants_agree(self, ours: Value, theirs: Value) -> bool:
        """Weights are compared as tensors. Here it matters that each node takes the right one."""
        assert ours.constant
        assert theirs.constant
        is_decoded = bool(ours.dequantizer or theirs.dequantizer)
        plain = [value.constant for value in (ours, theirs) if not value.dequantizer]
        if any(saved and constants.is_setting(saved) for saved in plain):
            if is_decoded:
                return _within_a_step(ours, theirs)
            return constants.agree(ours.constant.tensor, theirs.constant.tensor, self._options.cast)
        name = self._options.renamed(self._weight_name(ours))
        if name == self._weight_name(theirs):
            return True
        if is_decoded or ours.constant.tensor.dtype.inexact != theirs.constant.tensor.dtype.inexact:
            return name not in self._their_weights  # and then it is `extra`, or a rule pairs it
        return constants.agree(ours.constant.tensor, theirs.constant.tensor, self._options.cast)

    def _weight_name(self, value: Value) -> str:
        name = (value.constant and value.constant.name) or value.name
        return weight_stem(name) if self._options.cast else name


def _within_a_step(one: Value, other: Value) -> bool:
    """Of a quantised constant and a plain one."""
    coded, plain = (one, other) if one.dequantizer else (other, one)
    if not (coded.constant and coded.dequantizer and plain.constant):
        return False
    values, wanted = coded.constant.tensor.numpy(), plain.constant.tensor.numpy().astype(np.float64)
    if coded.quantizer:  # a float, which the graph itself quantises
        return values.shape == wanted.shape and bool(np.allclose(values, wanted, 1e-3, 0))
    found = decoded(values, coded.dequantizer)
    return bool(
        found and values.shape == wanted.shape and np.allclose(found[0], wanted, 0, found[1])
    )


def _attribute(value: Any) -> Any:
    if isinstance(value, SavedTensor):
        return constants.shown(value.tensor)
    return value if isinstance(value, int | float | tuple | None) else str(value)


def _described(value: Value | None) -> Any:
    if value and value.constant and constants.is_setting(value.constant) and not value.dequantizer:
        return constants.shown(value.constant.tensor)
    return value and value.name


def _first_difference(ours: Tensor, theirs: Tensor) -> tuple[str, str]:
    """Of two constants that look alike from outside."""
    if ours.shape != theirs.shape or np.array_equal(ours.numpy(), theirs.numpy()):
        return f"{ours.dtype} {list(ours.shape)}", f"{theirs.dtype} {list(theirs.shape)}"
    one, other = ours.numpy().reshape(-1), theirs.numpy().reshape(-1)
    at = int(np.argmax(one != other))
    return f"{one[at]} at {at:,}", f"{other[at]}"
