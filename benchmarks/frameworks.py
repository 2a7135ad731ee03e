"""`check`, against importing PyTorch."""

import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row, tensorctl, time_process, versus


def run(folder: Path) -> Iterator[Row]:
    torch = time_process([sys.executable, "-c", "import torch"])
    installed = filter(importlib.util.find_spec, ("numpy", "torch", "jax", "paddle"))
    for name in ("self", *installed):
        # A run that finds defects exits 1, and one that does not exits 0: both are answers.
        command = ["/bin/sh", "-c", '"$@"; test $? -lt 2', "sh", *tensorctl("check", name)]
        yield versus(f"check {name}", time_process(command), {"import torch": torch})
