"""What is no defect in a listed call, whatever the framework."""

from tensorctl_engine.check.calls.judges import FLAT, UNSTEADY
from tensorctl_engine.check.case import Status
from tensorctl_engine.check.dialect import NO_GRADIENT
from tensorctl_engine.check.difference import Difference

FOR_ANY_CALL = (
    Difference("gradient/*-dense-*", "it needs a backward", f"^ValueError: {NO_GRADIENT}"),
    Difference("derivative/*", UNSTEADY, f"^ArithmeticError: {UNSTEADY}"),
    Difference(
        "derivative/*",
        "the result is flat and yet has a gradient, as a straight-through estimator's has",
        f"^ArithmeticError: {FLAT}",
        Status.WARN,
    ),
    Difference(
        "degenerate/*-0d-*",
        "the dtype changes with 0-d input, which many promote as if it were a number",
        status=Status.WARN,
        got="^dtype",
    ),
)
# The frameworks' docs say nothing of the user's functions, whatever those are called.
FOR_OWN_CALLS = (
    Difference(
        "gradient/*-dense-*",
        "its backward raises an error on ordinary tensors, so no gradient was checked",
        error="",
        status=Status.WARN,
    ),
    Difference(
        "strided/*-x*-* out/*-x*-* inplace/*-x*-* gradient/*-x*-* gradient/*-upstream-*",
        "it refuses this view, and says why",
        # The framework's complaint at a view that the kernel takes is a slip, and no refusal.
        # Whole words, since many an error of Paddle's names a DenseTensor or AnyLayout.
        error=r"(?i)^(?!.*(view size is not|setStorage)).*(contiguous|stride|\b(dense|layout)\b)",
        status=Status.WARN,
    ),
)
