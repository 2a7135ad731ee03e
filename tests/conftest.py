import io
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from tensorctl.main import run
from tensorctl_engine import Place, probe

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("TENSORCTL_EXAMPLES", 150)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

ROOT = Path(__file__).parents[1]
# Child processes then find the source tree, whether or not the project is installed.
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "engine")])
# Each child would otherwise compile all that it imports, which doubles the time of the suite.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

PLACES = [
    "cpu",
    "sim:0",
    *(pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu:0", "gpu:1", "gpu_pinned")),
]


def usable(name):
    status = probe(name)
    if status.broken:
        pytest.fail(status.reason)
    if not status.available:
        pytest.skip(f"this machine has no {name}")
    return Place.parse(name)


@pytest.fixture(scope="session", params=PLACES)
def place(request):
    return usable(request.param)


@pytest.fixture(scope="session", params=["sim:1", *PLACES])
def other_place(request):
    return usable(request.param)


class Outcome(NamedTuple):
    code: int
    data: bytes
    err: str

    @property
    def out(self):
        return self.data.decode()

    @property
    def json(self):
        def refuse(word):
            raise AssertionError(f"{word} is not strict JSON")

        body = json.loads(self.out, parse_constant=refuse)
        assert body["ok"] == (self.code == 0)
        return body


@pytest.fixture
def cli(monkeypatch, tmp_path):
    """Runs a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments):
        out, err = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", out)
            patch.setattr(sys, "stderr", err)
            code = run([str(argument) for argument in arguments])
        out.flush()
        assert "internal error" not in err.getvalue()
        return Outcome(code, out.buffer.getvalue(), err.getvalue())

    return invoke


@pytest.fixture(scope="session")
def path_with_tensorctl(tmp_path_factory):
    """A PATH on which `tensorctl` is this source tree."""
    launcher = tmp_path_factory.mktemp("bin") / "tensorctl"
    launcher.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m tensorctl "$@"\n')
    launcher.chmod(0o755)
    return os.pathsep.join([str(launcher.parent), os.environ["PATH"]])
