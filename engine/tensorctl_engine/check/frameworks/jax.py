"""JAX, with its default of 32-bit types."""

from tensorctl_engine.check.case import Status
from tensorctl_engine.check.cases.operand import ALL_DTYPES
from tensorctl_engine.check.dialect import Dialect, Surface
from tensorctl_engine.check.difference import LEFT_OPEN_BY_ALL, Difference
from tensorctl_engine.check.framework import Framework
from tensorctl_engine.check.frameworks.numpy import numpy_like

GRADIENTS = """\
def gradients(function, inputs, upstream=None):
    result, backward = jax.vjp(function, *inputs)
    return backward(jnp.ones_like(result) if upstream is None else upstream)
"""
DIALECT = Dialect(
    call_list="jax.txt",
    tensor_type="jax.Array",
    # Few calls, since it compiles each anew for each shape.
    surface=Surface("import jax.numpy as jnp", ["jnp", "jnp.linalg", "jnp.fft"], most_calls=1),
    has_views=False,
    gradients=GRADIENTS,
    conjugates_gradients=False,
    differences=[
        *LEFT_OPEN_BY_ALL,
    ],
)

JAX = Framework(
    name="jax",
    dialect=DIALECT,
    module="jax",
    imports="import jax, jax.numpy as jnp",
    places={"cpu": 'jax.devices("cpu")[0]', "gpu": 'jax.devices("gpu")[{index}]'},
    dtypes=[d for d in ALL_DTYPES if d not in ("int64", "uint64", "float64", "complex128")],
    calls={
        **numpy_like("jnp"),
        "cards": 'sum(device.platform == "gpu" for device in jax.devices())',
        "tensor": "jnp.array({data}, device={place})",
        "to_bfloat16": 'jnp.array({data}, "bfloat16", device={place})',
        "to_float32": '{x}.astype("float32")',
        "read": "np.asarray({x})",
        "typed:list": 'jnp.array([{value}], "{dtype}", device={place})',
        "typed:full": 'jnp.full([1], {value}, "{dtype}", device={place})',
        "assign": "{x} = {x}.at[{index}].set({value})",
        "move": "jax.device_put({x}, {place})",
        "dlpack:from": "jnp.from_dlpack({x})",
    },
    # By default the first process takes most of a card, which leaves nothing for the next.
    environment={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    differences=[
        Difference("create/*-float32-subnormal", "XLA flushes subnormals to zero"),
        Difference("view/assign_list-*", "a list is no index; use an array", "non-tuple sequence"),
        Difference(
            "moveaxis/bad_axes-destination_repeated moveaxis/bad_axes-destination_aliased",
            "NumPy refuses a repeated destination; JAX's docs do not say",
            status=Status.WARN,
        ),
    ],
)
