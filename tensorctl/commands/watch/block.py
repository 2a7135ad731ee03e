"""`watch` round a block of Python, which `tensorctl.testing` offers."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tensorctl.commands.watch.view import warnings_of, watch_report
from tensorctl.output.render import as_text
from tensorctl_engine.record.watch.watching import watch_block


@contextmanager
def watch(output: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Raise AssertionError, with the report of `tensorctl watch`, at the first harm in the block.

    `output` is a .safetensors file for the operation's inputs and that step's batch. Where nothing
    was watched, this raises a TensorctlError. An overflow that was clamped is a warning.
    """
    __tracebackhide__ = True
    path = None if output is None else os.fspath(output)
    with watch_block(path) as done:
        yield
    if done[0].finding:
        raise AssertionError(as_text(watch_report(done[0], path).sections())) from None
    for warning in warnings_of(done[0]):
        warnings.warn(warning, stacklevel=3)
