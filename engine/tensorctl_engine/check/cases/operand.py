"""The tensors that cases start from: a view, in some layout, of a base made from NumPy data."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import prod

from tensorctl_engine.check.framework import Target

Shape = tuple[int, ...]

# How the oracle takes each view. Adapters spell the same keys, or leave out what they lack.
NUMPY_VIEWS = {
    "permute": "{x}.transpose({axes})",
    "reverse": "{x}[::-1]",
    "broadcast": "np.broadcast_to({x}, {shape})",
    "conjugate": "{x}.conj()",
    "negate": "{x}.conj().imag",
}


@dataclass(frozen=True)
class ViewRecipe:
    view: str
    """A key of NUMPY_VIEWS, or source that is the same in every framework."""
    base_shape: Callable[[Shape], Shape] = lambda shape: shape
    axes: Callable[[int], Shape] = lambda rank: tuple(reversed(range(rank)))
    writable: bool = True


VIEW_RECIPES = {
    "dense": ViewRecipe("{x}"),
    "transposed": ViewRecipe("permute", lambda shape: shape[::-1]),
    "stepped": ViewRecipe("{x}[..., ::2]", lambda shape: (*shape[:-1], shape[-1] * 2)),
    "padded": ViewRecipe("{x}[..., :-1]", lambda shape: (*shape[:-1], shape[-1] + 1)),
    "reversed": ViewRecipe("reverse"),
    "tail": ViewRecipe("{x}[1:]", lambda shape: (shape[0] + 1, *shape[1:])),
    "column": ViewRecipe("{x}[..., 1]", lambda shape: (*shape, 2)),
    "channels_last": ViewRecipe(
        "permute",
        lambda shape: (shape[0], *shape[2:], shape[1]),
        lambda rank: (0, rank - 1, *range(1, rank - 1)),
    ),
    "broadcast": ViewRecipe("broadcast", lambda shape: (1, *shape[1:]), writable=False),
    "conjugated": ViewRecipe("conjugate", writable=False),
    "negated": ViewRecipe("negate", writable=False),
}
# Large is odd on every axis, and enough for vector units, threads and several blocks.
SIZES: dict[str, Shape] = {"tiny": (2, 3), "large": (515, 1031), "empty": (0, 3), "0d": ()}
# NumPy knows these by name once ml_dtypes is imported.
FLOAT8_DTYPES = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
ALL_DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
NUMPY_DTYPES = tuple(dtype for dtype in ALL_DTYPES if dtype != "bfloat16")


def numpy_dtype(dtype: str) -> str:
    """The dtype of the ndarray that a tensor is made from."""
    return "float32" if dtype == "bfloat16" else dtype


@dataclass(frozen=True)
class Operand:
    layout: str = "dense"
    dtype: str = "float32"
    size: str = "tiny"
    given_shape: Shape | None = None

    def __str__(self) -> str:
        """Its part of a case's id: the layout, and whatever else is not the default."""
        dtype = [self.dtype] if self.dtype != "float32" else []
        size = [self.size] if self.size != "tiny" else []
        return "-".join([self.layout, *dtype, *size])

    @property
    def shape(self) -> Shape:
        if self.given_shape is not None:
            return self.given_shape
        # With two axes, channels-last is the same as dense.
        return (2, 3, 4) if self.layout == "channels_last" else SIZES[self.size]

    @property
    def base_dtype(self) -> str:
        """The NumPy dtype of the data. The negated view is the imaginary part of its base."""
        return "complex64" if self.layout == "negated" else numpy_dtype(self.dtype)

    def data(self, values: str | None = None, start: int = 1) -> str:
        """Source for the base's ndarray. `values` is a template for `{n}` numbers."""
        shape = VIEW_RECIPES[self.layout].base_shape(self.shape)
        n = prod(shape)
        flat = values.format(n=n) if values else f"np.arange({start}, {start + n})"
        if self.base_dtype == "bool":
            flat = f"({flat} % 2)"
        elif self.base_dtype.startswith("complex"):
            flat = f"({flat} * (1 + 2j))"
        return f'{flat}.astype("{self.base_dtype}").reshape({shape})'

    def view(self, x: str, calls: Mapping[str, str] = NUMPY_VIEWS) -> str:
        """Source for this view of `x`: NumPy's, unless a framework's calls are given."""
        layout = VIEW_RECIPES[self.layout]
        template = calls[layout.view] if layout.view in NUMPY_VIEWS else layout.view
        rank = len(self.shape)
        return template.format(
            x=x, axes=list(layout.axes(rank)), order=list(range(rank)), shape=list(self.shape)
        )

    def tensor(self, target: Target, data: str = "data") -> str:
        return self.view(target.tensor(data, self.dtype), target.framework.calls)

    def steps(self, target: Target, values: str | None = None) -> list[str]:
        """Leave the framework's view in `x`. The oracle's is `view("data")`."""
        return [f"data = {self.data(values)}", f"x = {self.tensor(target)}"]

    def steps_with_base(self, target: Target) -> list[str]:
        """As `steps`, for cases that write: `base` is kept, and `expected` is a copy of it."""
        return [
            f"data = {self.data()}",
            "expected = data.copy()",
            f"base = {target.tensor('data', self.dtype)}",
            f"x = {self.view('base', target.framework.calls)}",
        ]

    def steps_through(self, target: Target, call: str) -> list[str]:
        """All the steps, for a `call` that is to give the values of `x` unchanged."""
        read = target.read(call, self.dtype)
        return [*self.steps(target), f"got = {read}", f"expected = {self.view('data')}"]


DEGENERATE = (Operand(size="empty"), Operand(size="0d"))


def operands(
    target: Target,
    layouts: Iterable[str] = VIEW_RECIPES,
    size: str = "tiny",
    writable: bool = False,
) -> Iterator[Operand]:
    """An operand in each of these layouts that the framework can express."""
    for name in layouts:
        layout = VIEW_RECIPES[name]
        if layout.view in NUMPY_VIEWS and not target.offers(layout.view):
            continue
        if layout.writable or not writable:
            yield Operand(name, "complex64" if name == "conjugated" else "float32", size)


def ndarray_operands(target: Target) -> Iterator[Operand]:
    """Every layout, dtype and size of an ndarray once. NumPy has no lazy views."""
    yield from (Operand(name) for name in VIEW_RECIPES if name not in ("conjugated", "negated"))
    yield from in_each_dtype(target)
    yield from (Operand("transposed", size="large"), *DEGENERATE)


def in_each_dtype(target: Target, layout: str = "dense") -> Iterator[Operand]:
    """An operand in each dtype but float32, which the other products cover."""
    dtypes = target.dtypes(*ALL_DTYPES, *FLOAT8_DTYPES)
    return (Operand(layout, dtype) for dtype in dtypes if dtype != "float32")


def assorted(target: Target) -> Iterator[Operand]:
    """Every layout, dtype and size once: for operations that only move values."""
    yield from operands(target)
    yield from in_each_dtype(target, "transposed")
    yield from operands(target, ("dense", "transposed", "stepped"), "large")
    yield from DEGENERATE
