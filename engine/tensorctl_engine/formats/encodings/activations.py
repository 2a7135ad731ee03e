"""The scales and zero points of activations, which lie among the tensors but are no weights."""

from __future__ import annotations

import re

from tensorctl_engine.formats.checkpoint import Checkpoint
from tensorctl_engine.formats.encodings.onnx_graph import flows, scales_and_zero_points

_BY_NAME = re.compile(
    r"(\b(input|output|activation|[kqv]|kv|prob)_(global_)?|_act_quant_)(scale|zero_point)$"
)


def activation_parameters(checkpoint: Checkpoint) -> set[str]:
    """Their names among its tensors. Until an ONNX model is decoded, its weights' count too."""
    listed = [saved for saved in checkpoint.tensors if saved.name]
    # A model that is not quantised may have a learned factor under one of these names.
    is_quantized = any(saved.encoding for saved in listed)
    names = {saved.name or "" for saved in listed}
    found = set(filter(_BY_NAME.search, names)) if is_quantized else set()
    for prefix, flow in flows(checkpoint):
        found.update(prefix + saved.name for saved in scales_and_zero_points(flow) if saved.name)
    return found & names
