"""Python runs this as it starts, because the supervisor puts this folder first on PYTHONPATH."""

import importlib
import importlib.util
import os
import sys

_HERE = os.path.dirname(__file__)
_AGENT = "_tensorctl_agent"


def _start_agent() -> None:
    path = os.path.join(os.path.dirname(_HERE), "agent", "__init__.py")
    spec = importlib.util.spec_from_file_location(_AGENT, path)
    assert spec is not None
    sys.modules[_AGENT] = importlib.util.module_from_spec(spec)
    importlib.import_module(_AGENT + ".process").start()


def _run_the_hidden_one() -> None:
    """The interpreter's own sitecustomize takes this one's place, if there is one."""
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = this


sys.path[:] = [folder for folder in sys.path if folder != _HERE]
try:
    if sys.version_info >= (3, 9):  # noqa: UP036
        _start_agent()
finally:
    _run_the_hidden_one()
