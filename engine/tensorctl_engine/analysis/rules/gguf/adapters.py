"""A LoRA adapter as the original of a GGUF."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorctl_engine.analysis.diff.pairing import Named
from tensorctl_engine.analysis.lora.adapter import Role, role_of
from tensorctl_engine.analysis.rules.gguf.conversion import Source
from tensorctl_engine.analysis.rules.gguf.names import destination
from tensorctl_engine.analysis.rules.gguf.sizes import Sizes
from tensorctl_engine.backends.host.numerics import printable_values
from tensorctl_engine.core.workspace import Array

_COUNTS_OF_HEADS = {"attn_q": "head", "attn_k": "kv_head"}
_LONGEST_HEAD = 1024


def adapter_source(name: str) -> Source:
    """What the tensor of that name in a peft adapter is to its GGUF."""
    role, weight, is_embedding = role_of(name)
    factor = {Role.DOWN: "a", Role.UP: "b"}.get(role)
    return Source(name, weight, factor, transposed=is_embedding and role == Role.DOWN)


def infer_heads(
    sizes: Sizes, sources: Sequence[Source], in_gguf: Named, adapter: Named
) -> int | None:
    """Neither an adapter nor its GGUF states the heads, so put into `sizes` those that the order
    of the rows of q and k shows. All heads must then be of one length, which is returned.
    """
    factors = {}
    for source in sources:
        target = destination(sizes.architecture, source.weight).name or ""
        count = _COUNTS_OF_HEADS.get(target.removesuffix(".weight").rpartition(".")[2])
        if count and source.lora_factor == "b" and f"{target}.lora_b" in in_gguf:
            pair = in_gguf[f"{target}.lora_b"].tensor, adapter[source.name].tensor
            is_matrix = len(pair[1].shape) == 2 and pair[1].size
            if count not in factors and is_matrix:
                factors[count] = pair
    if not factors:
        return None
    rows = {count: original.shape[0] for count, (_, original) in factors.items()}
    columns = [
        (printable_values(stored[:, :8]), printable_values(original[:, :8]))
        for stored, original in factors.values()
        if stored.shape == original.shape
    ]

    def misfit(length: int) -> float:
        return sum(
            float(np.abs(stored.ravel() - _interleaved(original, length)).sum(dtype=np.float64))
            for stored, original in columns
        )

    # A head of two rows is in one order either way, which would pass rows that were not moved.
    lengths = [n for n in range(4, _LONGEST_HEAD + 1, 2) if not any(r % n for r in rows.values())]
    if not lengths:
        return None
    with np.errstate(all="ignore"):
        length = min(lengths, key=misfit)
    sizes.update({count: total // length for count, total in rows.items()})
    return length


def _interleaved(matrix: Array, head_length: int) -> Array:
    return matrix.reshape(-1, 2, head_length // 2, matrix.shape[1]).swapaxes(1, 2).ravel()
