"""CuPy."""

from tensorctl_engine.check.case import Status
from tensorctl_engine.check.cases.operand import NUMPY_DTYPES
from tensorctl_engine.check.dialect import Dialect
from tensorctl_engine.check.difference import Difference, ids
from tensorctl_engine.check.framework import Framework
from tensorctl_engine.check.frameworks.numpy import DIALECT as NUMPY_DIALECT
from tensorctl_engine.check.frameworks.numpy import mutable_numpy_like

DIALECT = Dialect(
    call_list=NUMPY_DIALECT.call_list,
    tensor_type="cupy.ndarray",
    imports=["import cupy as xp"],
    seed="cupy.random.seed(0)",
    to_host="xp = np",
    differences=[
        *NUMPY_DIALECT.differences,
        Difference(
            ids("strided", "interp"),
            "it refuses an x that is not contiguous, which its docs do not say",
            "Non-C-contiguous x is currently not supported",
            Status.WARN,
        ),
    ],
)

CUPY = Framework(
    name="cupy",
    dialect=DIALECT,
    module="cupy",
    imports="import cupy",
    places={"gpu": "cupy.cuda.Device({index})"},
    dtypes=NUMPY_DTYPES,
    calls={
        **mutable_numpy_like("cupy"),
        "cards": "cupy.cuda.runtime.getDeviceCount() if cupy.is_available() else 0",
        "enter:gpu": "{place}.use()",
        "read": "{x}.get()",
        "upload:set": "{x}.set({source})",
    },
    differences=[
        Difference("place/hash-*", "a Device is not hashable", "unhashable"),
        Difference("create/*-float32-subnormal", "CuPy flushes float32 subnormals to zero"),
        Difference("*/count_nonzero-*", "count_nonzero has no keepdims", "argument 'keepdims'"),
        Difference("copy/set-*", "set takes contiguous arrays only", "(?i)contiguous"),
    ],
)
