"""An adapter: how a framework spells each operation, and where its docs depart from NumPy's."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tensorctl_engine.check.case import Case
from tensorctl_engine.check.dialect import Dialect
from tensorctl_engine.check.difference import Difference
from tensorctl_engine.core.place import CPU, PINNED, Place


@dataclass(frozen=True)
class Framework:
    name: str
    module: str
    imports: str
    places: Mapping[str, str]
    """Source for each kind of place that it offers, with `{index}`."""
    dtypes: Sequence[str]
    calls: Mapping[str, str]
    """Source templates by operation. `group:name` adds a row to a group of like operations.

    A case is written only where its operations are spelled. cases/adapter_keys.py lists the keys.
    """
    differences: Sequence[Difference] = ()
    dialect: Dialect | None = None
    """Without one, no list of calls can be checked on it."""
    mean_keeps_integers: bool = False
    """The mean of integers or bools has their dtype, and so is cut towards zero."""
    takes_axis_lists: bool = False
    """Several axes may be given as a list, and not only as a tuple."""
    takes_one_axis: Sequence[str] = ()
    """The reductions, beyond argmin and argmax, whose axis can only be a bare integer."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Variables for its workers."""
    own_cases: Callable[["Target"], Iterable[Case]] = field(default=lambda target: ())
    """Cases for what this framework alone guarantees."""
    leaves_nothing_open: bool = False
    """Only its own differences excuse an error or a wrong result."""


@dataclass(frozen=True)
class Target:
    """A framework on one place: what the families write their cases for."""

    framework: Framework
    place: Place
    present: Sequence[Place] = ()
    """Every place that the framework has on this machine."""

    @property
    def header(self) -> list[str]:
        lines = ["import numpy as np", self.framework.imports.removeprefix("import numpy as np\n")]
        if self.offers(enter := f"enter:{self.place.kind}"):
            lines.append(self.code(enter, number=self.place.number))
        return list(dict.fromkeys(lines))

    @property
    def on_card(self) -> bool:
        return self.place.kind == "gpu"

    @property
    def place_code(self) -> str:
        return self.framework.places[self.place.kind].format(index=self.place.number)

    def on(self, place: Place) -> "Target":
        return Target(self.framework, place, self.present)

    def on_host(self) -> "Target":
        return self.on(CPU)

    def neighbours(self) -> dict[str, "Target"]:
        """The places that cross-place cases pair with this one, by their role in case ids."""
        kind, kinds = self.place.kind, self.framework.places
        if kind == "cpu" or "cpu" not in kinds:
            return {}
        found = {"cpu": self.on_host()}
        if kind != "gpu_pinned":
            twins = [place for place in self.present if place.kind == kind and place != self.place]
            # A card that is not there still gets its cases, so that they are reported as skipped.
            found["card"] = self.on(twins[0] if twins else Place(kind, 1))
        if self.on_card and "gpu_pinned" in kinds:
            found["pinned"] = self.on(PINNED)
        return found

    def cards(self, *others: "Target") -> int:
        return sum(target.on_card for target in (self, *others))

    def offers(self, *operations: str) -> bool:
        return all(operation in self.framework.calls for operation in operations)

    def group(self, name: str) -> dict[str, str]:
        """The operations `name:member` that the framework spells, by member."""
        keys = (key for key in self.framework.calls if key.startswith(f"{name}:"))
        return {key.partition(":")[2]: key for key in keys}

    def dtypes(self, *wanted: str) -> list[str]:
        return [dtype for dtype in wanted if dtype in self.framework.dtypes]

    def code(self, operation: str, **fields: object) -> str:
        return self.framework.calls[operation].format(place=self.place_code, **fields)

    def tensor(self, data: str, dtype: str = "") -> str:
        """Source for a tensor that holds a copy of `data`. NumPy has bfloat16 data as float32."""
        return self.code("to_bfloat16" if dtype == "bfloat16" else "tensor", data=data)

    def read(self, x: str, dtype: str = "") -> str:
        """Source for the values of `x` as an ndarray."""
        return self.code("read", x=self.code("to_float32", x=x) if dtype == "bfloat16" else x)
