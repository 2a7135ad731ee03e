"""Getting each of the program's Python processes ready to record, should it call a module."""

from __future__ import annotations

import json
import os
from functools import partial

from . import frameworks
from .imports import after_import
from .recorder import Choices, Recorder
from .spool import Spool

# Holds the spools' `folder` and the `choices`, as JSON.
SETTINGS_VARIABLE = "TENSORCTL_RECORD"
# How many Python processes lie between `record` and this one.
DEPTH_VARIABLE = "TENSORCTL_RECORD_DEPTH"


def start() -> None:
    if SETTINGS_VARIABLE in os.environ:
        settings = json.loads(os.environ[SETTINGS_VARIABLE])
        _descend()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_descend)
        for name in frameworks.names():
            after_import(name, partial(_attach, name, settings["folder"], settings["choices"]))


def _descend() -> None:
    os.environ[DEPTH_VARIABLE] = str(_depth() + 1)


def _depth() -> int:
    return int(os.environ.get(DEPTH_VARIABLE, 0))


def _attach(name: str, folder: str, choices: list[object]) -> None:
    spool = Spool(folder, name, _depth())
    try:
        recorder = Recorder(frameworks.load(name), spool, Choices._make(choices))
        recorder.attach()
    except Exception as error:  # the program's own import must still succeed
        spool.log(note=f"this release of {name} cannot be recorded: {error!r}")
        return
    spool.log(attached=True)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: recorder.restart(Spool(folder, name, _depth())))
