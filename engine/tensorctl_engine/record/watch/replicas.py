"""Comparing the ranks' checksums of the parameters that they should all hold alike."""

from __future__ import annotations

from pathlib import Path

from tensorctl_engine.core.wording import some
from tensorctl_engine.record.agent.events import OPTIMIZER
from tensorctl_engine.record.agent.listeners.watch import files
from tensorctl_engine.record.watch.outcome import Body, Finding, Link, bodies

# Ranks keep in step with each other, so a moment this far back will get no more checksums.
_REMEMBERED_MOMENTS = 1000


class ReplicaComparison:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._first: dict[str, Body] = {}  # the first rank's report, by moment
        self.finding: Finding | None = None

    def catch_up(self) -> None:
        """Read, and remove, the checksums that have come since the last call."""
        found = bodies(self._folder, files.CHECKSUMS)
        for path in found:
            path.unlink()
        for body in sorted(found.values(), key=lambda body: (body["step"], body["rank"])):
            first = self._first.setdefault(body["moment"], body)
            self.finding = self.finding or _difference(first, body)
        for moment in list(self._first)[:-_REMEMBERED_MOMENTS]:
            del self._first[moment]


def _difference(*pair: Body) -> Finding | None:
    lower, higher = sorted(pair, key=lambda body: body["rank"])
    ours, theirs = higher["checksums"], lower["checksums"]
    names = [name for name in ours if theirs.get(name, ours[name]) != ours[name]]
    if not names:
        return None
    file, line = higher["source"] or (None, None)
    module = names[0].rpartition(".")[0] or None
    return Finding(
        step=higher["step"],
        rank=higher["rank"],
        harm=f"replicas differ from those of rank {lower['rank']}: {some(names, 3)}",
        why=(
            "the ranks did not make the same update: their gradients were not averaged, as when "
            "the model is called without its wrapper, or one rank changed them or its weights"
        ),
        chain=[Link(None, OPTIMIZER, "step", module, file, line)],
    )
