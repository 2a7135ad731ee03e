"""What checking a list of calls needs to know of a framework, beyond how it spells things."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tensorctl_engine.check.difference import Difference

NO_GRADIENT = "the result has no gradient"
# The source of `gradients`, for a framework whose tensors have a `backward`.
GRADIENTS_BY_BACKWARD = f"""\
def gradients(function, inputs, upstream=None):
    for x in inputs:
        {{track}}
    result = function(*inputs)
    if {{is_tracked}}:
        result.backward({{module}}.ones_like(result) if upstream is None else upstream)
    if all(x.grad is None for x in inputs):
        raise ValueError("{NO_GRADIENT}")
    return [x.grad for x in inputs]
"""


@dataclass(frozen=True)
class Surface:
    """Where tools/discover_calls.py looks for the functions that it lists."""

    imports: str
    namespaces: Sequence[str]
    keywords: Mapping[str, str] = field(default_factory=dict)
    """Its own spellings of the candidates' keywords."""
    has_methods: bool = False
    most_calls: int = 99
    """For each operation."""


@dataclass(frozen=True)
class Dialect:
    call_list: str
    """Its file in calls/lists/."""
    tensor_type: str
    surface: Surface | None = None
    """None where the list is another framework's."""
    imports: Sequence[str] = ()
    """In place of those in the list, where that is another framework's."""
    has_views: bool = True
    gradients: str = ""
    """Source that defines `gradients`, where it has them."""
    conjugates_gradients: bool = True
    """A complex gradient is the direction of steepest ascent, and not its conjugate."""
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
    """What its docs describe or leave open, of all that the shipped calls show."""
