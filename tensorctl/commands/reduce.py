"""tensorctl reduce."""

from typing import Annotated

from tensorctl.commands.shared.tensor_job import against_findings, against_place, tensor_report
from tensorctl.options.common import Atol, Rtol
from tensorctl.options.declare import Option
from tensorctl.options.parsing import parse_axes, parse_tolerance
from tensorctl.options.tensor_input import Against, TensorInput, TensorOptions
from tensorctl.output.report import Report
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.tolerance import given_tolerance
from tensorctl_engine.ops.reduce import reduce
from tensorctl_engine.ops.reductions import REDUCTIONS
from tensorctl_engine.runtime import trace


def run(
    options: TensorOptions,
    op: Annotated[
        str, Option("--op", metavar="|".join(REDUCTIONS), help="The reduction.")
    ] = "mean",
    axis: Annotated[
        list[str] | None,
        Option("--axis", metavar="AXES", help="The axes, such as 0,-1. The default is all."),
    ] = None,
    keepdims: Annotated[bool, Option("--keepdims", help="Keep those axes, at size 1.")] = False,
    against: Against = None,
    rtol: Rtol = None,
    atol: Atol = None,
) -> Report:
    """Take the mean, sum, min, max or std over some axes, or count NaN and infinity.

    Sums are kept in float64 and rounded once.

    \b
    Example:
      tensorctl reduce --shape 2,3,4 --axis 1 --place sim:0 --against cpu
    """
    axes = parse_axes(axis, "--axis") if axis else None
    given = parse_tolerance(rtol, "--rtol"), parse_tolerance(atol, "--atol")
    other = against_place(against, options)
    if other is None and given != (None, None):
        raise UsageError("--rtol and --atol are for --against; name a place to compare with")
    source = TensorInput(options)
    with trace.recording() as events:
        tensor = source.make()
        result = reduce(tensor, op, axes, keepdims=keepdims)
    findings = None
    if other is not None:
        twin = source.make(other)
        reference = reduce(twin, op, axes, keepdims=keepdims)
        nearest = twin if other.on_host else tensor
        from tensorctl_engine.analysis.diff.against import compare_reductions

        comparison = compare_reductions(result, reference, op, nearest, given_tolerance(*given))
        findings = against_findings(other, result, comparison)
    return tensor_report(options, source, {"input": tensor, "result": result}, events, findings)
