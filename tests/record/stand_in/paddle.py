"""As much of Paddle as the recorder uses, on NumPy, so that its tests need no framework."""

import sys
from types import ModuleType, SimpleNamespace

import numpy as np


class Tensor:
    stop_gradient = True

    def __init__(self, array, place="Place(cpu)"):
        self.array, self.place = np.asarray(array), place
        self.dtype, self.size = f"paddle.{self.array.dtype}", self.array.size
        self.shape = list(self.array.shape)
        self.strides = [stride // self.array.itemsize for stride in self.array.strides]

    def numpy(self):
        return self.array

    def is_dense(self):
        return True

    _is_initialized = is_dense

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class Layer:
    def __init__(self, function=None, **sublayers):
        self.function, self.sublayers = function, sublayers

    def __call__(self, *args, **kwargs):
        return self.forward(*args, **kwargs)

    def forward(self, *args, **kwargs):
        raise NotImplementedError

    def parameters(self):
        return []

    def named_sublayers(self):
        for name, layer in self.sublayers.items():
            yield name, layer
            yield from ((f"{name}.{rest}", inner) for rest, inner in layer.named_sublayers())


class Apply(Layer):
    """A function of an array."""

    def forward(self, x):
        result = self.function(x.array)
        return Tensor(result) if isinstance(result, np.ndarray) else result


class Chain(Layer):
    def forward(self, x):
        for layer in self.sublayers.values():
            x = layer(x)
        return x


_translator = ModuleType("paddle.jit.dy2static.program_translator")
_translator.StaticFunction = type("StaticFunction", (), {"__call__": lambda self: None})
sys.modules[_translator.__name__] = _translator
nn = SimpleNamespace(Layer=Layer)
io = SimpleNamespace(get_worker_info=lambda: None)
jit = SimpleNamespace(TranslatedLayer=type("TranslatedLayer", (), {}))


def in_dynamic_mode():
    return True
