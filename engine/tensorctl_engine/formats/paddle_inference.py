"""Paddle's .pdiparams: tensors end to end, in the order of their names in the program beside it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from math import prod

from tensorctl_engine.core.dtypes import DTYPES
from tensorctl_engine.core.errors import FileError
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import Blob, Checkpoint, SavedTensor
from tensorctl_engine.formats.companions import open_companions
from tensorctl_engine.formats.side_files import files_beside
from tensorctl_engine.io.file_storage import little_endian_tensor
from tensorctl_engine.io.protobuf import read_message
from tensorctl_engine.io.sources import ByteSource
from tensorctl_engine.io.validation import (
    UnsupportedFormatError,
    check_tensor_count,
    cut_off,
    damaged,
    parse_json,
    stated_shape,
)

_DTYPES = {
    code: DTYPES[name]
    for first, names in {
        0: "bool int16 int32 int64 float16 float32 float64",
        20: "uint8 int8 bfloat16 complex64 complex128",
        32: "float8_e4m3fn float8_e5m2",
        36: "uint16 uint32 uint64",
    }.items()
    for code, name in enumerate(names.split(), first)
}
# The numbers of the fields, as framework.proto gives them, and the type of a dense variable.
_BLOCKS, _VARIABLES, _NAME, _TYPE, _PERSISTABLE = 1, 3, 1, 2, 3
_KIND, _DENSE_TENSOR, _TENSOR, _DATA_TYPE, _DIMS = 1, 3, 1, 1, 2
_DENSE = 7
_MAX_SEQUENCE_LEVELS = 32

# The shape that a program gives each name, with -1 for a size that it leaves open.
_Parameters = dict[str, list[int]]


def read(source: ByteSource) -> Checkpoint:
    file = source.name
    stem, suffix = os.path.splitext(file)
    names = [os.path.basename(stem) + ending for ending in (".json", ".pdmodel")]
    present = [n for n in names if n in files_beside(file)]
    programs = [
        (program, dict(sorted(parameters.items())))
        for program in open_companions(file, present).values()
        if (parameters := _parameters(program)) is not None
    ]
    tensors = list(_tensors(source, list(programs[0][1]) if programs else []))
    if not programs and len(tensors) == 1 and suffix != ".pdiparams":  # from paddle.save
        return Checkpoint([SavedTensor(file, None, tensors[0])])
    companions = [*(program.name for program, _ in programs), f"{file}.info"]
    counted = [(program, named) for program, named in programs if len(named) == len(tensors)]
    # An export under an older Paddle may have left its program behind.
    for program, parameters in counted:
        if all(map(_fits, tensors, parameters.values())):
            return Checkpoint(
                [SavedTensor(file, *named) for named in zip(parameters, tensors, strict=True)],
                {"program": Blob.of(program.chunks())},
                companions=companions,
            )
    if programs and not counted:
        raise _miscounted(file, tensors, *programs[0])
    # Paddle itself loads tensors of other shapes than the program's, but the names may be wrong.
    cause = "gives other shapes" if programs else f"({' or '.join(names)}) is absent"
    numbered = [SavedTensor(file, str(at), tensor) for at, tensor in enumerate(tensors)]
    note = f"the tensors of {file} are numbered, as its program {cause}"
    return Checkpoint(numbered, notes=[note], companions=companions)


def _miscounted(
    file: str, tensors: list[Tensor], program: ByteSource, parameters: _Parameters
) -> FileError:
    if len(tensors) < len(parameters) and all(map(_fits, tensors, parameters.values())):
        first_lost = list(parameters)[len(tensors)]
        return cut_off(file, None, f"before '{first_lost}', which its program names")
    return FileError(
        f"the {len(tensors):,} tensors of {file} are not those that {program.name} describes; "
        "export the model again"
    )


def _fits(tensor: Tensor, shape: list[int]) -> bool:
    return -1 in shape or prod(shape) == tensor.size


def _tensors(source: ByteSource, names: list[str]) -> Iterator[Tensor]:
    file, at, count = source.name, 0, 0

    def skip(length: int) -> int:
        nonlocal at
        at += length
        source.check_reaches(at, label)
        return at - length

    def number(width: int) -> int:
        return int.from_bytes(source.read(skip(width), width), "little")

    while at < source.size:
        label = f"'{names[count]}'" if count < len(names) else f"tensor {count}"
        check_tensor_count(count := count + 1, file)
        if number(4) or (levels := number(8)) > _MAX_SEQUENCE_LEVELS:
            raise damaged(file, f"{label} does not start as a dense tensor does")
        for _ in range(levels):
            skip(number(8))
        if number(4):
            raise damaged(file, f"{label} is of no known version")
        length = number(4)
        description = read_message(source, skip(length), length)
        shape = stated_shape(description.integers(_DIMS), file, label)
        if _DATA_TYPE not in description:
            raise damaged(file, f"{label} has no dtype")
        if not (dtype := _DTYPES.get(code := description.integer(_DATA_TYPE))):
            raise UnsupportedFormatError(f"{file} has Paddle's dtype {code}, which is not read")
        yield little_endian_tensor(source, skip(prod(shape) * dtype.itemsize), shape, dtype)


def _parameters(program: ByteSource) -> _Parameters | None:
    """None for a JSON file that only shares the name."""
    if program.name.endswith(".pdmodel"):
        return _protobuf_parameters(program)
    fields = parse_json(program.read_whole("for a program"), program.name, "its text")
    if not (isinstance(fields, dict) and "base_code" in fields):
        return None
    try:
        operations = fields["program"]["regions"][0]["blocks"][0]["ops"]
        return dict(filter(None, map(_json_parameter, operations)))
    except (LookupError, TypeError, ValueError, OverflowError):
        raise damaged(program.name, "it does not list its parameters as Paddle does") from None


def _json_parameter(operation: object) -> tuple[str, list[int]] | None:
    match operation:
        case {"#": "p", "OA": [0, *_]}:  # not persistable, as is the dropout state of an LSTM
            return None
        case {"#": "p", "A": [_, _, _, str(name)], "O": output}:
            pass
        case {"#": "1.data", "A": attributes, "O": [output], "OA": flags} if any(
            flag["N"] == "persistable" and flag["AT"]["D"][0]["D"] for flag in flags
        ):
            [name] = [str(entry["AT"]["D"]) for entry in attributes if entry["N"] == "name"]
        case _:
            return None
    return name, list(map(int, output["TT"]["D"][1]))


def _protobuf_parameters(program: ByteSource) -> _Parameters:
    parameters = {}
    for block in read_message(program, 0, program.size).messages(_BLOCKS):
        for variable in block.messages(_VARIABLES):
            described = variable.message(_TYPE)
            if variable.integer(_PERSISTABLE) and described.integer(_KIND) == _DENSE:
                tensor = described.message(_DENSE_TENSOR).message(_TENSOR)
                parameters[variable.text(_NAME)] = tensor.integers(_DIMS)
    return parameters
