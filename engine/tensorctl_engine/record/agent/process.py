"""Giving each of the program's Python processes its listener, once it imports a framework."""

from __future__ import annotations

import atexit
import importlib
import json
import os
from functools import partial
from typing import Any

from .events import Context, Listener
from .hooks import Hooks
from .imports import after_import

# Holds the `listener`'s name, its `folder` and its `settings`, as JSON.
SETTINGS_VARIABLE = "TENSORCTL_AGENT"
# How many Python processes lie between the supervisor and this one.
DEPTH_VARIABLE = "TENSORCTL_AGENT_DEPTH"


def start() -> None:
    if SETTINGS_VARIABLE not in os.environ:
        return
    job = json.loads(os.environ[SETTINGS_VARIABLE])
    _descend()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_descend)
    module = importlib.import_module(f".listeners.{job['listener']}", __package__)
    for name in module.LISTENER.frameworks:
        after_import(name, partial(_attach, name, module.LISTENER, job))


def _descend() -> None:
    os.environ[DEPTH_VARIABLE] = str(_depth() + 1)


def _depth() -> int:
    return int(os.environ.get(DEPTH_VARIABLE, 0))


def _attach(name: str, kind: type[Listener], job: dict[str, Any]) -> None:
    def new_listener() -> Listener:
        return kind(Context(name, job["folder"], job["settings"], _depth()))

    hooks = Hooks(name, new_listener())
    hooks.attach()
    atexit.register(hooks.detach)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: hooks.restart(new_listener()))
