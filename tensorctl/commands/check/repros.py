"""The repro scripts of a check, as files."""

import os
import re

from tensorctl_engine.check.baseline import Gate
from tensorctl_engine.check.result import Check
from tensorctl_engine.io.atomic import atomic_write


def file_name(check: Check, suffix: str = ".py") -> str:
    """Safe on any file system, and never importable, so that it cannot shadow a module."""
    return re.sub(r"[^a-z0-9_]", "-", f"{check.framework}-{check.place}-{check.id}") + suffix


def write_repros(folder: str, gate: Gate) -> None:
    os.makedirs(folder, exist_ok=True)
    for check in (row.check for row in gate.rows):
        if check.repro:
            with atomic_write(os.path.join(folder, file_name(check))) as stream:
                stream.write(check.repro.encode())
