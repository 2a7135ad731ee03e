"""Which model a module belongs to, and what it is called there."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections import Counter
from types import FrameType
from typing import Any

from .frameworks import Framework


class Model:
    """An outermost module, and the names of the modules inside it. It keeps none of them alive."""

    def __init__(self, number: int, root: Any, framework: Framework) -> None:
        self.number = number
        self.label = type(root).__name__
        self.calls: Counter[str] = Counter()  # by module name, for a listener to count in
        self.adopt(root, framework)

    def adopt(self, root: Any, framework: Framework) -> None:
        self.root = weakref.ref(root)
        modules = [("", root), *framework.submodules(root)]
        # By id, since a module may define equality.
        self._names = {id(module): (name, weakref.ref(module)) for name, module in modules}
        self.size = len(modules) - 1
        self.stateless = not (self.size or list(root.parameters()))

    def name_of(self, module: Any) -> str | None:
        name, known = self._names.get(id(module), (None, None))
        return name if known and known() is module else None


class Models:
    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self._known: list[Model] = []
        self._numbers = itertools.count()

    def add(self, root: Any) -> Model:
        for model in self._known:
            # A loss that is made anew at each step is one module, called many times.
            if model.stateless and model.root() is None and model.label == type(root).__name__:
                model.adopt(root, self._framework)
                return model
        self._known = [each for each in self._known if each.stateless or each.root() is not None]
        self._known.append(Model(next(self._numbers), root, self._framework))
        return self._known[-1]

    def find(self, module: Any) -> Model | None:
        holders = (model for model in self._known if model.name_of(module) is not None)
        return max(holders, key=lambda model: model.size, default=None)

    def owner_of(self, module: Any) -> Any:
        """The outermost module that holds this one and is running a method, such as `generate`."""
        owner = module
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if frame.f_code.co_argcount:
                caller = frame.f_locals.get(frame.f_code.co_varnames[0])
                if self._holds(caller, owner):
                    owner = caller
            frame = frame.f_back
        return owner

    def _holds(self, outer: Any, module: Any) -> bool:
        if not issubclass(type(outer), self._framework.Module):
            return False
        try:
            return any(inner is module for _, inner in self._framework.submodules(outer))
        except AttributeError:  # its __init__ has only begun
            return False
