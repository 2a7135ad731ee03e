"""The type of the field `divergence`, which every `diff` must know without loading its code."""

from tensorctl_engine.analysis.runs.kinds import DivergenceKind

DIVERGENCE_TYPES = {
    "name": str,
    "kind": DivergenceKind,
    "rel_l2": float,
    "before": float,
    "before_name": str,
    "expected_name": str,
    "before_expected_name": str,
    "step": int,
    "side": str,
    "input_agrees": bool,
    "module": str,
    "operation": str,
    "file": str,
    "line": int,
    "nodes": [str],
}
