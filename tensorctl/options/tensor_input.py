"""The options with which create, reduce, moveaxis and copy name a tensor, and that tensor."""

import sys
from dataclasses import dataclass
from typing import Annotated

from tensorctl.options.common import Reading
from tensorctl.options.declare import Argument, Option
from tensorctl.options.parsing import parse_layout, parse_literal, parse_shape
from tensorctl_engine.core.dtypes import FLOAT32, DType
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.named_layouts import LAYOUTS, LayoutSpec
from tensorctl_engine.core.place import CPU, Place
from tensorctl_engine.core.slice_text import parse_slice
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats import files_behind, open_one, writing
from tensorctl_engine.io.atomic import refuse_overwriting
from tensorctl_engine.ops.creation import create, new_tensor


@dataclass(kw_only=True)
class TensorOptions:
    input: Annotated[
        str | None,
        Argument(metavar="INPUT", help="A file, FILE::NAME, or - for standard input."),
    ] = None
    shape: Annotated[
        str | None,
        Option("--shape", metavar="SIZES", help="Make a tensor of this shape, such as 2,0,4."),
    ] = None
    fill: Annotated[
        str | None,
        Option(
            "--fill",
            metavar="arange|zeros|ones|random|NUMBER",
            help="The values for --shape. The default is arange, and random for copy.",
        ),
    ] = None
    seed: Annotated[int, Option("--seed", metavar="N", help="The seed for --fill random.")] = 0
    data: Annotated[
        str | None,
        Option("--data", metavar="LITERAL", help="Make a tensor of these values: '[[1, 2.5]]'."),
    ] = None
    reading: Reading
    dtype: Annotated[
        str | None,
        Option("--dtype", metavar="DTYPE", help="The dtype; a file's values are converted."),
    ] = None
    place: Annotated[
        str | None,
        Option("--place", metavar="PLACE", help="cpu (the default), gpu:N, gpu_pinned or sim:N."),
    ] = None
    layout: Annotated[
        str | None,
        Option(
            "--layout",
            metavar="LAYOUT",
            help=f"{', '.join(LAYOUTS)}, or strides in elements.",
        ),
    ] = None
    slice: Annotated[
        str | None,
        Option("--slice", metavar="INDEX", help="Take a view, as NumPy would: '5, :8'."),
    ] = None
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write the result as .npy or .safetensors; - is standard output.",
        ),
    ] = None
    trace: Annotated[bool, Option("--trace", help="List each allocation and transfer.")] = False
    memory: Annotated[
        bool, Option("--memory", help="Draw the storage cell of each element of a small result.")
    ] = False


Against = Annotated[
    str | None,
    Option("--against", metavar="PLACE", help="Run there too, and exit 1 if the results disagree."),
]


class TensorInput:
    """A file is opened once, so that standard input can be put on several places."""

    def __init__(
        self, options: TensorOptions, *, default_shape: str | None = None, fill: str = "arange"
    ) -> None:
        _check_output(options)
        forms = {"INPUT": options.input, "--shape": options.shape, "--data": options.data}
        given = [form for form, value in forms.items() if value is not None]
        if len(given) > 1:
            raise UsageError(f"{' and '.join(given)} each name a tensor; give only one of them")
        shape = options.shape if given else default_shape
        if not given and shape is None:
            raise UsageError("name a tensor: a file, - for standard input, --shape or --data")
        if options.fill is not None and shape is None:
            raise UsageError(f"--fill goes with --shape; {given[0]} brings its own values")
        if options.reading != Reading() and options.input is None:
            raise UsageError("--raw, --reinterpret and --dequantize are for a file; name one")
        self.place = CPU if options.place is None else Place.parse(options.place)
        self.layout = parse_layout(options.layout, "--layout")
        self.shape = None if shape is None else parse_shape(shape)
        self._dtype = None if options.dtype is None else DType.parse(options.dtype)
        self._slice = None if options.slice is None else parse_slice(options.slice, "--slice")
        self._fill = _parse_fill(fill if options.fill is None else options.fill)
        self._seed = options.seed
        self._data = None if options.data is None else parse_literal(options.data, "--data")
        self.name: str | None = None
        self.note: str | None = None
        if options.input is not None:
            saved = open_one(options.input, options.reading.parsed())
            self._data, self.name, self.note = saved.tensor, saved.name, saved.note

    def make(self, place: Place | None = None, layout: LayoutSpec | None = None) -> Tensor:
        place, layout = place or self.place, self.layout if layout is None else layout
        data, dtype = self._data, self._dtype
        if self.shape is not None:
            layout = "dense" if layout is None else layout
            tensor = create(
                self.shape,
                self._fill,
                dtype=dtype or FLOAT32,
                place=place,
                layout=layout,
                seed=self._seed,
            )
        elif (
            isinstance(data, Tensor)
            and (place, layout) == (CPU, None)
            and dtype in (None, data.dtype)
        ):
            tensor = data  # read in place
        else:
            tensor = new_tensor(data, dtype=dtype, place=place, layout=layout)
        return tensor if self._slice is None else tensor[self._slice]


def _check_output(options: TensorOptions) -> None:
    """Refuse a bad -o before any work is done."""
    if options.output is None:
        return
    writing.format_for(options.output)
    if options.output == "-" and sys.stdout.isatty():
        raise UsageError("-o - writes binary data; pipe or redirect it")
    if options.output != "-" and options.input is not None:
        refuse_overwriting(options.output, files_behind(options.input))


def _parse_fill(text: str) -> str | complex:
    word = text.strip().lower()
    if word.isalpha() and word not in ("nan", "inf", "infinity", "true", "false"):
        return word
    number = parse_literal(text, "--fill")
    if not isinstance(number, int | float | complex):
        raise UsageError(f"--fill takes one number, with a point for decimals; got '{text}'")
    return number
