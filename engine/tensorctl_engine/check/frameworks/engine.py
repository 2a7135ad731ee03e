"""This engine, under the name `self`."""

import os
import sys

from tensorctl_engine.check.cases import engine_guarantees
from tensorctl_engine.check.cases.operand import ALL_DTYPES, FLOAT8_DTYPES
from tensorctl_engine.check.difference import Difference
from tensorctl_engine.check.framework import Framework

# A place whose small calculation goes wrong is kept, or a bad enough fault would hide itself.
# Only a card without CuPy is left out.
PLACES = """\
from importlib.util import find_spec
places = [
    str(each.place)
    for each in te.probe_places()
    if each.available or each.place.kind in ("cpu", "sim") or (each.broken and find_spec("cupy"))
]"""
OFFERED_REDUCTIONS = ("mean", "sum", "min", "max", "std", "nonfinite")

ENGINE = Framework(
    name="self",
    module="tensorctl",
    imports="import ml_dtypes, tensorctl_engine as te",
    places={
        "cpu": 'te.Place("cpu")',
        "gpu": 'te.Place("gpu", {index})',
        "gpu_pinned": 'te.Place("gpu_pinned")',
        "sim": 'te.Place("sim", {index})',
    },
    dtypes=(*ALL_DTYPES, *FLOAT8_DTYPES),
    calls={
        "places": PLACES,
        "tensor": "te.new_tensor({data}, place={place})",
        "to_bfloat16": 'te.new_tensor({data}, dtype="bfloat16", place={place})',
        "to_float32": 'te.new_tensor({x}, dtype="float32")',
        "read": "{x}.numpy()",
        "list:tolist": "{x}.tolist()",
        "typed:list": 'te.new_tensor([{value}], dtype="{dtype}", place={place})',
        "typed:full": 'te.create([1], {value}, dtype="{dtype}", place={place})',
        "make:empty": "te.new_tensor(place={place})",
        "make:sizes": "te.create([2, 3], place={place})",
        "place_of": "{x}.place",
        "card_used": '"cupy" in __import__("sys").modules',
        "fork": "",
        "permute": "te.moveaxis({x}, {axes}, {order})",
        "reverse": "{x}[::-1]",
        "moveaxis": "te.moveaxis({x}, {source}, {destination})",
        "keepdims": ", keepdims=True",
        **{
            f"reduce:{name}": f'te.reduce({{x}}, "{name}", {{axis}}{{keep}})'
            for name in OFFERED_REDUCTIONS
        },
        "copy:strict": "te.copy({source}, {x})",
        "transfer:strided": 'te.copy({source}, {x}, "strided")',
        "move": "te.new_tensor({x}, place={place})",
        "clone:contiguous": "te.contiguous({x})",
        "dlpack:from": "te.from_dlpack({x})",
        "roundtrip:to_itself": "te.from_dlpack({x})",
    },
    differences=[
        Difference("process/*", "only cpu tensors travel", "only cpu tensors can be pickled"),
    ],
    # The worker must import the engine that is running, not another that is installed.
    environment={"PYTHONPATH": os.pathsep.join(sys.path)},
    own_cases=engine_guarantees.cases,
    leaves_nothing_open=True,
)
