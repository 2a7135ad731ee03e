"""`check`, against importing PyTorch. It takes the environments that `.ci/real` makes."""

import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row, tensorctl, time_process, versus

HOME = Path(os.environ.get("TENSORCTL_FRAMEWORKS") or Path(tempfile.gettempdir(), "fw"))
ENVIRONMENTS = {"numpy": "torch", "torch": "torch", "paddle": "paddle-3.3.1", "jax": "jax"}


def run(folder: Path) -> Iterator[Row]:
    torch = time_process([sys.executable, "-c", "import torch"])
    for name, environment in ENVIRONMENTS.items():
        for options in ([], ["--sweep"]):
            check = tensorctl(
                "check", name, *options, "--python", HOME / environment / "bin/python"
            )
            # A run that finds defects exits 1, and one that does not exits 0: both are answers.
            ours = time_process(["/bin/sh", "-c", '"$@"; test $? -lt 2', "sh", *check])
            yield versus(" ".join(["check", name, *options]), ours, {"import torch": torch})
