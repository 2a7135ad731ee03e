"""Which frameworks, places and cases a run covers."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorctl_engine.check.calls.call_list import CallList
from tensorctl_engine.check.calls.families import CALL_FAMILIES
from tensorctl_engine.check.cases.api_config import ConfigLine
from tensorctl_engine.check.framework import Framework
from tensorctl_engine.check.frameworks import FRAMEWORKS
from tensorctl_engine.check.globs import matches
from tensorctl_engine.core.errors import choose
from tensorctl_engine.core.place import Place

ALIASES = {"pytorch": "torch", "paddlepaddle": "paddle"}


def named_framework(word: str) -> Framework:
    name = choose(word, [*FRAMEWORKS, *ALIASES], "framework")
    return FRAMEWORKS[ALIASES.get(name, name)]


@dataclass(frozen=True)
class Selection:
    """An empty field narrows nothing."""

    frameworks: Sequence[Framework] = ()
    places: Sequence[Place] = ()
    only: Sequence[str] = ()
    python: str | None = None
    config: Sequence[ConfigLine] = ()
    timeout: float = 30
    shipped_calls: bool = False
    """Also check the list of calls that is shipped for each framework."""
    calls: CallList | None = None
    """Check these, and run nothing else."""

    def takes_case(self, case_id: str) -> bool:
        return not self.only or any(matches(case_id, glob) for glob in self.only)

    def covers(self, framework: str, place: str, case_id: str) -> bool:
        """Whether the user asked for this case, be it there to run or not."""
        return (
            (not self.frameworks or framework in (each.name for each in self.frameworks))
            and (not self.places or place in map(str, self.places))
            and self.takes_case(case_id)
            and self._has_source_of(case_id)
        )

    def _has_source_of(self, case_id: str) -> bool:
        if self.calls:
            return case_id.endswith(tuple(f"-{call.digest}" for call in self.calls.calls))
        return self.shipped_calls or case_id.partition("/")[0] not in CALL_FAMILIES
