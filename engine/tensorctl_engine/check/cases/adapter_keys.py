"""What an adapter may say. The families ask only for what they know, so a slip would lose cases."""

from tensorctl_engine.check.cases.operand import ALL_DTYPES, FLOAT8_DTYPES, NUMPY_VIEWS
from tensorctl_engine.check.cases.reductions import REDUCTION_ORACLES
from tensorctl_engine.check.cases.view import WRITES
from tensorctl_engine.check.framework import Framework
from tensorctl_engine.core.errors import UsageError, suggestion

REQUIRED_KEYS = ("tensor", "read", "permute")
SINGLE_KEYS = (
    *("tensor", "read", *NUMPY_VIEWS, "to_bfloat16", "to_float32", "keepdims", "moveaxis"),
    *("assign", "move", "place_of", "places", "cards", "card_used", "fork", "share"),
)
# The groups whose members an adapter names as it likes.
OPEN_GROUPS = (
    *("list", "typed", "make", "copy", "upload", "transfer", "clone"),
    *("dlpack", "roundtrip"),
)
PLACE_KINDS = ("cpu", "gpu", "gpu_pinned", "sim")


def check_adapter(framework: Framework) -> None:
    calls = framework.calls
    members = {key.partition(":")[2] or "NAME" for key in calls}
    keys = [
        *SINGLE_KEYS,
        *(f"{group}:{member}" for group in OPEN_GROUPS for member in sorted(members)),
        *(f"reduce:{name}" for name in REDUCTION_ORACLES),
        *(f"reduce_all:{name}" for name in REDUCTION_ORACLES if f"reduce:{name}" in calls),
        *(f"write:{name}" for name in WRITES),
        *(f"enter:{kind}" for kind in framework.places),
    ]
    for what, given, known in [
        ("place", framework.places, PLACE_KINDS),
        ("dtype", framework.dtypes, (*ALL_DTYPES, *FLOAT8_DTYPES)),
        ("key", calls, keys),
        ("reduction", framework.takes_one_axis, REDUCTION_ORACLES),
    ]:
        for word in given:
            if word not in known:
                hint = suggestion(word, known)
                raise UsageError(
                    f"the adapter {framework.name} has an unknown {what} '{word}'; {hint}"
                )
    for key in REQUIRED_KEYS:
        if key not in calls:
            raise UsageError(f"the adapter {framework.name} lacks the key '{key}'; add it")
