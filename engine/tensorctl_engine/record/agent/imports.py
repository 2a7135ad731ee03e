"""Acting when the program imports a module, without importing it any sooner."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_watchers: dict[str, _Watcher] = {}


def after_import(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        action()
        return
    if name not in _watchers:
        _watchers[name] = _Watcher(name)
        sys.meta_path.insert(0, _watchers[name])
    _watchers[name].actions.append(action)


class _Watcher:
    def __init__(self, name: str) -> None:
        self._name, self._searching = name, False
        self.actions: list[Callable[[], None]] = []

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self._name and self in sys.meta_path:
                sys.meta_path.remove(_watchers.pop(self._name))
                for action in self.actions:
                    action()

        loader.exec_module = execute_then_act
