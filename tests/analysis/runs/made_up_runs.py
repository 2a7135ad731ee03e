"""Recordings of a small transformer in NumPy, as a framework and as a graph would make them."""

from collections import Counter

import numpy as np

from tensorctl_engine.analysis.diff.options import DiffOptions
from tensorctl_engine.analysis.runs.compare import diff_runs
from tensorctl_engine.core.tensor import share_array
from tensorctl_engine.formats.checkpoint import Checkpoint, SavedTensor
from tensorctl_engine.formats.run_facts import Role, RunFacts, TensorFacts

WIDTH, HEADS, VOCABULARY = 32, 4, 50
TOKENS = np.array([[3, 9, 4, 9, 27, 11, 9], [8, 1, 30, 2, 17, 5, 44]])


class Tape:
    """The tensors of one run, as they are computed."""

    def __init__(self, framework="torch", dtype=np.float32):
        self.framework, self.dtype = framework, dtype
        self.values, self.facts, self.step = {}, {}, -1
        self._uses, self._names = Counter(), {}

    def keep(self, name, values, role=Role.LAYER, source=None, **facts):
        """Returns `values` as they are stored, which later calls can give as their `source`."""
        self._uses[name] += 1
        name += f"#{self._uses[name]}" if self._uses[name] > 1 else ""
        if source is not None and id(source) not in self._names:
            source = self.keep(f"{name}:input", source, Role.LAYER_INPUT)
        is_float = values.dtype.kind not in "iub"
        self.values[name] = np.ascontiguousarray(values, self.dtype if is_float else None)
        sources = [] if source is None else [self._names[id(source)][0]]
        self.facts[name] = TensorFacts(role, max(self.step, 0), sources=sources, **facts)
        stored = self.values[name].astype(np.float64) if is_float else values
        self._names[id(stored)] = name, stored
        return stored

    def checkpoint(self, **facts):
        tensors = {name: share_array(values) for name, values in self.values.items()}
        hidden = [name for name in tensors if self.facts[name].role == Role.LAYER_INPUT]
        inputs = {name: tensors.pop(name) for name in hidden}
        run = RunFacts(self.facts, inputs, self.framework, **{"calls_left_out": 0, **facts})
        return Checkpoint([SavedTensor("run", *each) for each in tensors.items()], recording=run)


class Transformer:
    """`faults` maps the name of a result to a function that spoils it.

    As a `graph`, it saves each intermediate result under a number, with the heads first.
    """

    def __init__(self, tape=None, faults=(), layers=4, seed=0, graph=False, rename=str):
        self.tape = tape or Tape("onnxruntime" if graph else "torch")
        self._faults, self._layers, self._seed = dict(faults), layers, seed
        self._graph, self._rename = graph, rename
        self._cache, self._latest = {}, None

    def _weight(self, *shape):
        values = self._random.normal(size=shape) / shape[0] ** 0.5
        return values.astype(self.tape.dtype).astype(np.float64)

    def _node(self, name, values):
        values = self._faults.get(name, lambda same: same)(values)
        if self._graph:
            kind, number = name.rpartition(".")[2], len(self.tape.values)
            facts = {"node": name, "made_by": kind, "source": self._latest}
            values = self._latest = self.tape.keep(f"val_{number}", values, **facts)
        return values

    def _module(self, name, values, source):
        values = self._node(name, values)
        if self._graph:
            return values
        kind = name.rpartition(".")[2] if name[-1].isalpha() else "block"
        return self.tape.keep(self._rename(name), values, source=source, made_by=kind)

    def _linear(self, name, x, width):
        product = self._node(f"{name}.product", x @ self._weight(x.shape[-1], width))
        return self._module(name, product + self._weight(width), x)

    def _heads(self, name, x):
        return self._node(name, x.reshape(*x.shape[:2], HEADS, -1).transpose(0, 2, 1, 3))

    def _attention(self, name, x, mask, cached):
        q, k, v = (
            self._heads(f"{name}.{part}.heads", self._linear(f"{name}.{part}", x, WIDTH))
            for part in "qkv"
        )
        if cached and name in self._cache:
            old = self._faults.get(f"{name}.cache", lambda same: same)(self._cache[name])
            k, v = np.concatenate([old, np.stack([k, v])], axis=3)
        self._cache[name] = np.stack([k, v])
        scores = self._node(f"{name}.scores", q @ k.swapaxes(2, 3) / (WIDTH // HEADS) ** 0.5)
        allowed = np.tri(q.shape[2], k.shape[2], k.shape[2] - q.shape[2], bool)
        if mask is not None and f"{name}.mask" not in self._faults:
            allowed = allowed & (mask[:, None, None, :] == 1)
        weights = np.exp(np.where(allowed, scores, -60))
        weights = self._node(f"{name}.softmax", weights / weights.sum(-1, keepdims=True))
        mixed = self._node(f"{name}.mixed", weights @ v).transpose(0, 2, 1, 3).reshape(x.shape)
        return self._linear(f"{name}.out", mixed, WIDTH)

    def __call__(self, tokens=TOKENS, mask=None, cached=False):
        tape, self._random = self.tape, np.random.default_rng(self._seed)
        tape.step += 1
        tape.keep("input.input_ids", tokens, Role.INPUT)
        if mask is not None:
            tape.keep("input.attention_mask", mask, Role.INPUT)
        x = self._module("embed", self._weight(VOCABULARY, WIDTH)[tokens] * 8, None)
        for name in (f"h.{n}" for n in range(self._layers)):
            normed = self._module(f"{name}.norm", x / x.std(-1, keepdims=True), x)
            y = self._node(f"{name}.add", x + self._attention(name, normed, mask, cached))
            up = self._linear(f"{name}.up", y / y.std(-1, keepdims=True), 2 * WIDTH)
            act = self._module(f"{name}.act", up / (1 + np.exp(-up)), up)
            x = self._module(name, y + self._linear(f"{name}.down", act, WIDTH), x)
        logits = self._linear("head", x, VOCABULARY)
        tape.keep(
            "output",
            self._node("last", logits),
            Role.OUTPUT,
            self._latest if self._graph else logits,
        )
        return self

    def checkpoint(self, **facts):
        return self.tape.checkpoint(**facts)


def times(factor):
    return lambda values: values * factor


def compared(actual, expected, **options):
    sides = [
        side if isinstance(side, Checkpoint) else side.checkpoint() for side in (actual, expected)
    ]
    return diff_runs(*sides, DiffOptions(**options))


def parted_at(actual, expected, **options):
    """EXPECTED's name for the tensor at which the runs part, or else ACTUAL's."""
    found = compared(actual, expected, **options).divergence
    return found and (found.tensors[1] or found.tensors[0]).name
