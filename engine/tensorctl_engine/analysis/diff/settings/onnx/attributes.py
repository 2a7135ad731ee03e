"""What ONNX's operators assume of an attribute that a node leaves out."""

from __future__ import annotations

from typing import Any

# The version in which these three stopped flattening the axes after theirs.
_SOFTMAXES, _ONE_AXIS_SINCE = ("Softmax", "LogSoftmax", "Hardmax"), 13
# Of every operator that has the attribute.
_OF_ANY = {
    **dict.fromkeys(("transA", "transB", "allowzero", "ceil_mode", "count_include_pad"), 0),
    **dict.fromkeys(("noop_with_empty_axes", "select_last_index", "storage_order", "fmod"), 0),
    **dict.fromkeys(("batch_dims", "exclusive", "reverse", "training_mode", "layout"), 0),
    **dict.fromkeys(("exclude_outside", "antialias", "extrapolation_value", "channels_last"), 0),
    **dict.fromkeys(("linear_before_reset", "input_forget", "is_causal", "interleaved"), 0),
    **dict.fromkeys(("group", "keepdims", "stash_type", "saturate", "largest", "sorted"), 1),
    **{"auto_pad": "NOTSET", "approximate": "none", "reduction": "none", "direction": "forward"},
    **{"epsilon": 1e-5, "momentum": 0.9, "cubic_coeff_a": -0.75, "upper": 1},
    "coordinate_transformation_mode": "half_pixel",
    "nearest_mode": "round_prefer_floor",
    "keep_aspect_ratio_policy": "stretch",
}
_OF_OPERATOR: dict[str, dict[str, Any]] = {
    **{name: {"alpha": 1.0, "beta": 1.0} for name in ("Gemm", "MatMul", "Add")},
    **{name: {"alpha": 1.0} for name in ("Elu", "Celu", "ThresholdedRelu")},
    **{name: {"axis": 0} for name in ("Gather", "GatherElements", "ScatterElements", "Split")},
    **{name: {"axis": 0} for name in ("ArgMax", "ArgMin")},
    **{name: {"axis": 1} for name in ("Flatten", "QuantizeLinear", "DequantizeLinear")},
    **{name: {"axis": -1} for name in ("LayerNormalization", "RMSNormalization", "TopK")},
    "LeakyRelu": {"alpha": 0.01},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "Pad": {"mode": "constant"},
    "Resize": {"mode": "nearest"},
    "Shape": {"start": 0},
}
# Those with an item for each axis, and what each item is.
_REPEATED = {"strides": 1, "dilations": 1, "pads": 0, "output_padding": 0}


def with_defaults(operator: str, attributes: dict[str, Any], opset: int) -> dict[str, Any]:
    """A node's `attributes` with every known default, under version `opset` of ONNX's operators."""
    filled = {**_OF_ANY, **_OF_OPERATOR.get(operator, {}), **attributes}
    for key, item in _REPEATED.items():
        if isinstance(values := filled.get(key), tuple) and set(values) == {item}:
            del filled[key]
    if operator in _SOFTMAXES:
        is_old = opset < _ONE_AXIS_SINCE
        if filled.setdefault("axis", 1 if is_old else -1) != -1 and is_old:
            filled["flattens later axes"] = True
    return filled
