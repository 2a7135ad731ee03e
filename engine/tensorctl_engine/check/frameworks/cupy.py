"""CuPy."""

from tensorctl_engine.check.cases.operand import NUMPY_DTYPES
from tensorctl_engine.check.framework import Difference, Framework
from tensorctl_engine.check.frameworks.numpy import mutable_numpy_like

CUPY = Framework(
    name="cupy",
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
