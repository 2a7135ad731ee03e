"""Making one of Paddle's operations again. Its backward pass is out of sight, so that is too."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import paddle

from ...events import Operation, Operator
from .calls import Call, Habits, Source, mapped
from .inputs import (
    CPU,
    WIDEST,
    Array,
    CannotCheckError,
    Input,
    Trial,
    Values,
    from_bfloat16,
    input_of,
    to_bfloat16,
)
from .misses import Results

_COMPUTES_NOTHING = (
    r"empty|as_strided|view_|share_|index_elementwise|shape|numel|is_empty|data$|full$|assign_value"
    r"|set$|get_|coalesce"
)
_CHANGES_SHAPE = r"transpose|reshape|flatten|(un)?squeeze|cast"
_HAS_EFFECTS = (
    r"c_|all_|p_(send|recv)|(send|recv)_v2|(broadcast|reduce|reduce_scatter)$|barrier|partial_|mp_"
    r"|global_|dist(ributed)?_|sync_|save|load|print|py_func|read_|assert|run_program|margin_cross"
)
_IS_RANDOM = (
    r"dropout|uniform|gaussian|rand|bernoulli|multinomial|poisson|exponential|gumbel|rrelu|shuffle_b"
    r"|sampl(ing|e_n)|center_sample|dirichlet|standard_gamma|binomial|rnn|lstm|flash_attn"
    r"|fused_(att|feed)"
)
_KEEPS_DTYPE = (
    r"run_custom_op|nextafter|hist|nearest_interp|\w*quant|svd|eig|qr|lu|lstsq|matrix_rank"
)
_HAS_TIES = r"arg(sort|max|min)|topk|kthvalue|(nan)?median|mode|cum(max|min)|\w*with_index"
_OVERWRITES = r"scatter$|index_put|put_along_axis|setitem|unpool"
# Any other that returns a tuple keeps the rest of it for its backward pass.
_GIVES_SEVERAL = (
    rf"{_HAS_TIES}|cross_entropy_with|unique|adamw?$|momentum$|svd|eig|qr|lu|run_custom"
)
_DTYPES = (paddle.base.core.DataType, paddle.base.core.VarDesc.VarType)

REPRO = """\
import paddle

def tensor(cells, shape, strides, offset, dtype, place, learns):
    base = paddle.to_tensor(cells, place=place).astype(dtype)
    start = offset * base.element_size()
    x = paddle.as_strided(base, shape, strides, start) if shape else base[offset]
    x.stop_gradient = not learns
    return x

def read(x):
    return (x.astype("float32") if x.dtype == paddle.bfloat16 else x).numpy()

def cells_of(x):
    return x if x.is_contiguous() else paddle.as_strided(x, x.shape, x.strides, x._offset())

def gradients(results, inputs):
    results = [y for y in results if y is not None and not y.stop_gradient]
    weights = lambda y: np.random.default_rng(0).choice([-1.5, -1, -0.5, 0.5, 1, 1.5], y.shape)
    upstream = [paddle.to_tensor(weights(y), place=y.place).astype(y.dtype) for y in results]
    return paddle.grad(results, inputs, upstream, allow_unused=True)
"""


def version() -> str:
    return str(paddle.__version__)


@cache
def habits(operator: Operator) -> Habits:
    name = operator.name
    only_changes_shape = operator.writes and re.match(_CHANGES_SHAPE, name)
    if operator.function is None or only_changes_shape or re.match(_COMPUTES_NOTHING, name):
        return Habits(is_ignored=True)
    if re.match(_HAS_EFFECTS, name):
        return Habits(unchecked="it talks to other processes, or to files")
    return Habits(
        unchecked="it is random" if re.search(_IS_RANDOM, name) else None,
        keeps_dtype=bool(re.match(_KEEPS_DTYPE, name)),
        saves_state=not re.match(_GIVES_SEVERAL, name),
        has_ties=bool(re.match(_HAS_TIES, name)),
        overwrites=bool(re.match(_OVERWRITES, name)),
    )


def _is_readable(tensor: Any) -> bool:
    return bool(tensor.is_dense() and not tensor.is_dist() and tensor._is_initialized())


def traits(tensor: Any) -> Hashable:
    """What makes a call on this tensor another call."""
    if not _is_readable(tensor):
        return None
    layout = *tensor.shape, *tensor.strides, tensor._offset() > 0
    return tensor.dtype, layout, str(tensor.place), tensor.stop_gradient


def circumstances(operation: Operation) -> Hashable:
    """A call that no backward pass follows must not use up the looks at one that it does."""
    return paddle.is_grad_enabled(), operation.call and operation.call.module.training


def size(tensor: Any) -> int:
    return int(np.prod(tensor.shape))


def argument_names(operation: Operation) -> list[str]:
    """The functions have no signatures, but the running layer has names for its parameters."""
    parameters = operation.call.module._parameters if operation.call else {}
    names = {id(tensor): name for name, tensor in parameters.items()}
    return [names.get(id(each), f"x{at}") for at, each in enumerate(operation.args)]


def why_unchecked(operator: Operator, arguments: dict[str, Any]) -> str | None:
    if operator.name == "topk" and [*arguments.values()][-1] is False:
        return "its results may come in any order"
    return None


def copy_input(name: str, tensor: Any) -> Input:
    values, offset = _read(tensor), tensor._offset() // tensor.element_size()
    copy = input_of(name, values, place_of(tensor), tensor.strides, offset)
    return copy._replace(learns=not tensor.stop_gradient and values.dtype in WIDEST)


def place_of(tensor: Any) -> str:
    return _place(tensor.place) if _is_readable(tensor) else CPU


def _place(place: Any) -> str:
    return str(place).removeprefix("Place(").removesuffix(")")


def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("paddle.")


def _read(tensor: Any) -> Values:
    """`numpy` copies the memory whole, and leaves the strides to NumPy."""
    dtype = _name(tensor.dtype)
    if not _is_readable(tensor):
        raise CannotCheckError("a tensor is sparse, distributed or without memory")
    if not re.fullmatch(r"bool|(u?int|b?float)(8|16|32|64)|complex(64|128)", dtype):
        raise CannotCheckError(f"a tensor is of {dtype}")
    array = np.asarray(tensor.numpy(), order="C")
    return Values(from_bfloat16(array) if dtype == "bfloat16" else array, dtype)


def _tensor(tensor: Input, may_learn: bool) -> Any:
    cells, strides, offset = tensor.cells()
    cells = to_bfloat16(cells) if tensor.dtype == "bfloat16" else cells  # it takes uint16 for that
    place, shape = tensor.place, tensor.array.shape
    if tensor.is_view and shape:
        base = paddle.to_tensor(cells, place=place)
        copy = paddle.as_strided(base, shape, strides, offset * cells.itemsize)
    else:
        copy = paddle.to_tensor(
            cells[offset : offset + tensor.array.size].reshape(shape), place=place
        )
    copy.stop_gradient = not (may_learn and tensor.learns)
    return copy


def cells_of(tensor: Any) -> Any:
    """What will show a write. A kernel may write a view as if dense, and then call it dense."""
    if tensor.is_contiguous():
        return tensor
    with paddle.no_grad():
        return paddle.as_strided(tensor, tensor.shape, tensor.strides, tensor._offset())


def _flat(result: Any) -> list[Any]:
    """None for what is not a tensor with values."""
    leaves: list[Any] = []
    mapped(result, leaves.append)
    return [x if isinstance(x, paddle.Tensor) and _is_readable(x) else None for x in leaves]


def _counted(call: Call, result: Any) -> list[Any]:
    return _flat(result[0] if call.habits.saves_state and isinstance(result, tuple) else result)


def results_of(call: Call, result: Any, written: Sequence[Any]) -> Results:
    """What it returned, then what the inputs that it writes hold now."""
    if leaves_the_cpu(call):
        paddle.device.synchronize()  # a copy to the host may still be on its way
    return [None if x is None else _read(x) for x in (*_counted(call, result), *written)]


def leaves_the_cpu(call: Call) -> bool:
    places = [value for _, value in call.arguments if _is_place(value)]
    return any(place != CPU for place in [*map(_place, places), *(x.place for x in call.inputs)])


def _is_place(value: Any) -> bool:
    return type(value).__name__.endswith("Place")


def has_frozen_inputs(call: Call) -> bool:
    return any(map(call.is_frozen, call.inputs))


def _changes(trial: Trial) -> Callable[[str, Any], Any]:
    def change(name: str, value: Any) -> Any:
        if isinstance(value, _DTYPES) and _name(value) in WIDEST:
            return getattr(paddle, trial.dtype_for(_name(value)))
        return paddle.CPUPlace() if trial.on_cpu and _is_place(value) else value

    return change


def _call(call: Call, trial: Trial) -> tuple[list[Any], list[Any], Any]:
    """Its tensors, the cells that it writes, and its result."""
    function: Any = call.operator.function
    tensors = [_tensor(each, call.checks_gradients) for each in trial.inputs]
    args, kwargs = call.filled(tensors, _changes(trial))
    written = [cells_of(x) for x, each in zip(tensors, call.inputs) if each.is_written]
    return tensors, written, function(*args, **kwargs)


def replay(call: Call, trial: Trial) -> Results:
    with paddle.set_grad_enabled(call.checks_gradients):
        tensors, written, result = _call(call, trial)
        if not call.checks_gradients:
            return results_of(call, result, written)
        outputs = _learning(call, result)
        upstream = [paddle.to_tensor(_weights(y), place=y.place).astype(y.dtype) for y in outputs]
        # Asked for fewer, Paddle would take the others for frozen.
        asked = [at for at, each in enumerate(trial.inputs) if each.learns]
        gradients = paddle.grad(outputs, [tensors[at] for at in asked], upstream, allow_unused=True)
    wanted = [each for at, each in zip(asked, _flat(gradients)) if call.inputs[at].learns]
    shapes = [each.array.shape for each in call.inputs if each.learns]
    return [
        Values(np.zeros(shape), "float64") if each is None else _read(each)
        for each, shape in zip(wanted, shapes)
    ]


def _learning(call: Call, result: Any) -> list[Any]:
    return [y for y in _counted(call, result) if y is not None and not y.stop_gradient]


def _weights(output: Any) -> Array:
    """An upstream gradient that every dtype holds exactly."""
    return np.asarray(np.random.default_rng(0).choice([-1.5, -1, -0.5, 0.5, 1, 1.5], output.shape))


def loss(call: Call, trial: Trial) -> float:
    """What `replay` gives the gradients of."""
    with paddle.set_grad_enabled(True):
        outputs = _learning(call, _call(call, trial)[-1])
    return float(sum(np.sum(_weights(y) * _read(y).array.real) for y in outputs))


def after_its_backward(call: Call, result: Any, action: Callable[[], None]) -> None:
    """Some backward kernels crash, so none is tried unless the program has lived through it."""
    for output in _learning(call, result)[:1]:
        if paddle.is_grad_enabled() and not output.is_leaf:
            output.register_hook(lambda gradient: action())


@contextmanager
def random_state_kept(call: Call) -> Iterator[None]:
    core = paddle.base.core
    gpus = {int(each.place[4:]) for each in call.inputs if each.place.startswith("gpu:")}
    generators = [core.default_cpu_generator(), *(core.default_cuda_generator(n) for n in gpus)]
    states = [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states):
            generator.set_state(state)


def rounded(number: float, dtype: str) -> float:
    return float(_read(paddle.to_tensor(number, "float64", CPU).astype(dtype)).array.real)


def place_source(place: str) -> str:
    return repr(place)


def call_source(call: Call, trial: Trial, tensors: Sequence[str]) -> str:
    def change(name: str, value: Any) -> Any:
        value = _changes(trial)(name, value)
        if _is_place(value):
            return Source(f"paddle.to_tensor(0, place={place_source(_place(value))}).place")
        return Source(str(value)) if isinstance(value, _DTYPES) else value

    name = call.operator.full_name
    owner = "paddle._C_ops" if hasattr(paddle._C_ops, name) else "paddle._legacy_C_ops"
    return call.spelled(f"{'paddle' if '.' in name else owner}.{name}", tensors, change)


def definition_source(operator: Operator) -> str:
    return "# First import what defines the operation.\n" if "custom" in operator.name else ""
