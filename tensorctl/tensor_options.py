"""The options with which create, reduce, moveaxis and copy name a tensor and show the result."""

from typing import Annotated

from typer import Argument, Option

from tensorctl.options import Raw
from tensorctl.wiring import OptionGroup


class TensorOptions(OptionGroup):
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
    raw: Raw = None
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
            help="dense, transposed, stepped, padded, reversed, offset, broadcast, "
            "channels-last, or strides in elements.",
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
