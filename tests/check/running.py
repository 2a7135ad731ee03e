"""Short ways to run cases, and their repros."""

import os
import subprocess
import sys

from tensorctl_engine.check.execute import run_checks
from tensorctl_engine.check.selection import Selection


def run(framework, *only, **options):
    return {check.id: check for check in run_checks(Selection([framework], only=only, **options))}


def having(status, checks):
    return {name for name, check in checks.items() if check.status == status}


def run_alone(script, folder, python=sys.executable, environment=()):
    """With -O, under which a bare `assert` would pass."""
    path = folder / "a-repro.py"
    path.write_text(script, encoding="utf-8")
    variables = {**os.environ, **dict(environment)}
    command = [python, "-O", str(path)]
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
