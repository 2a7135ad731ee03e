"""tensorctl watch."""

from typing import Annotated

from tensorctl.commands.watch.view import watch_report
from tensorctl.options.common import ReportFile, check_report_file
from tensorctl.options.declare import Argument, Option
from tensorctl.output.report import Report
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.record.watch.watching import watch_program


def run(
    command: Annotated[
        list[str], Argument(metavar="COMMAND", help="The program and its arguments, after --.")
    ],
    output: Annotated[
        str | None,
        Option(
            "-o",
            "--output",
            metavar="FILE",
            help="Save the operation's inputs and that step's batch in this .safetensors file.",
        ),
    ] = None,
    report: ReportFile = None,
) -> Report:
    """Run a PyTorch or Paddle program unchanged, and name the operation that made its NaN.

    The program is stopped at the first NaN or overflow that reaches the model's output, the loss
    or a weight. The report goes to standard error. Exit 1 for a finding or a program that fails,
    and exit 2 if nothing was watched.

    \b
    Example:
      tensorctl watch -- python train.py
    """
    check_report_file(report, command)
    if output is not None and output == report:
        raise UsageError(f"-o and --report both name {output}; give each a file of its own")
    outcome = watch_program(command, output)
    return watch_report(outcome, output)._replace(report_file=report)
