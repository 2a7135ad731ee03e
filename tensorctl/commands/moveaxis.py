"""tensorctl moveaxis."""

from typing import Annotated

from tensorctl.commands.shared.tensor_job import against_findings, against_place, tensor_report
from tensorctl.options.declare import Option
from tensorctl.options.parsing import parse_axes
from tensorctl.options.tensor_input import Against, TensorInput, TensorOptions
from tensorctl.output.report import Report
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.ops.moveaxis import contiguous, moveaxis
from tensorctl_engine.runtime import trace


def run(
    options: TensorOptions,
    source_axes: Annotated[list[str], Option("--source", metavar="AXES", help="The axes to move.")],
    destination_axes: Annotated[
        list[str], Option("--destination", metavar="AXES", help="Where each one goes.")
    ],
    dense: Annotated[bool, Option("--contiguous", help="Make the result dense.")] = False,
    against: Against = None,
) -> Report:
    """Move axes, by NumPy's rules. The result is a view: the strides move, the bytes stay.

    \b
    Example:
      tensorctl moveaxis --shape 2,3,4 --dtype complex64 --source 0 --destination -1
    """
    axes = parse_axes(source_axes, "--source"), parse_axes(destination_axes, "--destination")
    other = against_place(against, options)

    def moved(tensor: Tensor) -> Tensor:
        view = moveaxis(tensor, *axes)
        return contiguous(view) if dense else view

    source = TensorInput(options)
    with trace.recording() as events:
        tensor = source.make()
        result = moved(tensor)
    findings = None
    if other is not None:
        from tensorctl_engine.analysis.diff.compare import compare

        comparison = compare(result, moved(source.make(other)), exact=True)
        findings = against_findings(other, result, comparison)
    return tensor_report(options, source, {"input": tensor, "result": result}, events, findings)
