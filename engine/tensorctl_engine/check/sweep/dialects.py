"""What a sweep needs to know of each framework, beyond its adapter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tensorctl_engine.check.framework import Difference
from tensorctl_engine.check.sweep import differences

BY_BACKWARD = """\
def gradients(function, inputs, upstream=None):
    for x in inputs:
        {track}
    result = function(*inputs)
    if {untracked}:
        raise ValueError("the result has no gradient")
    result.backward({module}.ones_like(result) if upstream is None else upstream)
    return [x.grad for x in inputs]
"""
BY_VJP = """\
def gradients(function, inputs, upstream=None):
    result, backward = jax.vjp(function, *inputs)
    return backward(jnp.ones_like(result) if upstream is None else upstream)
"""


@dataclass(frozen=True)
class Dialect:
    calls: str
    """Its file in lists/."""
    tensor_type: str
    imports: Sequence[str] = ()
    """In place of those in the file, where the file is another framework's."""
    has_views: bool = True
    gradients: str = ""
    """Source that defines `gradients`, where it has them."""
    seed: str = ""
    """Seeds its own generator."""
    drain: str = ""
    """Takes the blocks in its own cache of freed memory, which M_PERTURB does not reach."""
    to_host: str = ""
    """Where it has no CPU of its own: the statement that turns the listed calls to NumPy."""
    lazy_modules: Sequence[str] = ()
    """Imported before the worker forks, or each fork would import them again."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Variables that a repro needs too."""
    differences: Sequence[Difference] = ()


DIALECTS = {
    "numpy": Dialect(
        "numpy.txt",
        "np.ndarray",
        drain="""[np.empty(n, "u1") for n in [*range(1024)] * 7]  # empties NumPy's cache""",
        differences=differences.NUMPY,
    ),
    "cupy": Dialect(
        "numpy.txt",
        "cupy.ndarray",
        imports=["import cupy as xp"],
        seed="cupy.random.seed(0)",
        to_host="xp = np",
        differences=differences.CUPY,
    ),
    "jax": Dialect(
        "jax.txt", "jax.Array", has_views=False, gradients=BY_VJP, differences=differences.JAX
    ),
    "paddle": Dialect(
        "paddle.txt",
        "paddle.Tensor",
        gradients=BY_BACKWARD.format(
            module="paddle", track="x.stop_gradient = False", untracked="result.stop_gradient"
        ),
        seed="paddle.seed(0)",
        # Its own pool hands out old memory, which M_PERTURB does not reach.
        environment={"FLAGS_use_system_allocator": "1"},
        differences=differences.PADDLE,
    ),
    "torch": Dialect(
        "torch.txt",
        "torch.Tensor",
        gradients=BY_BACKWARD.format(
            module="torch", track="x.requires_grad_()", untracked="not result.requires_grad"
        ),
        seed="torch.manual_seed(0)",
        lazy_modules=["torch.fx.experimental.symbolic_shapes"],
        differences=differences.TORCH,
    ),
}
