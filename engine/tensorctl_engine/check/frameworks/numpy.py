"""NumPy, and the spellings that frameworks with its API share."""

from tensorctl_engine.check.case import Status
from tensorctl_engine.check.cases.operand import NUMPY_DTYPES
from tensorctl_engine.check.cases.reductions import REDUCTION_ORACLES
from tensorctl_engine.check.dialect import Dialect, Surface
from tensorctl_engine.check.difference import LEFT_OPEN_BY_ALL, Difference, ids
from tensorctl_engine.check.framework import Framework


def numpy_like(module: str) -> dict[str, str]:
    reductions = {
        f"reduce:{name}": reduction.oracle.replace("np.", f"{module}.").replace("{name}", name)
        for name, reduction in REDUCTION_ORACLES.items()
        if name != "nonfinite"
    }
    return {
        "permute": "{x}.transpose({axes})",
        "reverse": "{x}[::-1]",
        "broadcast": module + ".broadcast_to({x}, {shape})",
        "moveaxis": module + ".moveaxis({x}, {source}, {destination})",
        "keepdims": ", keepdims=True",
        **reductions,
        "place_of": "{x}.device",
        "list:tolist": "{x}.tolist()",
        "clone:copy": "{x}.copy()",
        "clone:deepcopy": "copy.deepcopy({x})",
        "roundtrip:to_itself": module + ".from_dlpack({x})",
    }


def mutable_numpy_like(module: str) -> dict[str, str]:
    return {
        **numpy_like(module),
        "tensor": module + ".array({data})",
        "typed:list": module + '.array([{value}], "{dtype}")',
        "typed:full": module + '.full([1], {value}, "{dtype}")',
        "assign": "{x}[{index}] = {value}",
        "write:fill": "{x}.fill(77)",
        "write:add": "{x} += {other}",
        "write:scale": "{x} *= 2",
        "write:negate": module + ".negative({x}, out={x})",
        "write:masked_fill": module + ".copyto({x}, 77, where={mask})",
        "write:fill_diagonal": module + ".fill_diagonal({x}, 77)",
        "copy:copyto": module + ".copyto({x}, {source})",
    }


DIALECT = Dialect(
    call_list="numpy.txt",
    tensor_type="np.ndarray",
    surface=Surface("import numpy as xp", ["xp", "xp.linalg", "xp.fft"], most_calls=6),
    drain="""[np.empty(n, "u1") for n in [*range(1024)] * 7]  # empties NumPy's cache""",
    differences=[
        *LEFT_OPEN_BY_ALL,
        Difference(
            ids("out", "dot linalg_multi_dot"),
            "out has to be C-contiguous",
            "(?i)C-Array|C-contiguous",
        ),
    ],
)

NUMPY = Framework(
    name="numpy",
    dialect=DIALECT,
    module="numpy",
    imports="import numpy as np",
    places={"cpu": ""},
    dtypes=NUMPY_DTYPES,
    calls={
        **mutable_numpy_like("np"),
        "read": "np.asarray({x})",
        "fork": "",
        "dlpack:from": "np.from_dlpack({x})",
    },
    differences=[
        Difference("place/*", "arrays have a device from NumPy 2 on", "no attribute 'device'"),
        Difference(
            "reduce/mean-long-*-axis0",
            "the docs of numpy.mean and numpy.sum warn that float32 sums along a slow axis drift",
            status=Status.WARN,
        ),
    ],
)
