"""tensorctl create."""

from tensorctl.commands.shared.tensor_job import tensor_report
from tensorctl.options.tensor_input import TensorInput, TensorOptions
from tensorctl.output.report import Report
from tensorctl_engine.runtime import trace


def run(options: TensorOptions) -> Report:
    """Make a tensor on a place and show it.

    With no INPUT, --shape or --data, it is an empty float32 tensor.

    \b
    Example:
      tensorctl create --shape 4,6 --layout stepped --place sim:0 --memory
    """
    source = TensorInput(options, default_shape="0")
    with trace.recording() as events:
        result = source.make()
    return tensor_report(options, source, {"result": result}, events)
