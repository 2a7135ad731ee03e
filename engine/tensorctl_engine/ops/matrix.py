"""Verified copies between every pair of layouts and places."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorctl_engine.core.place import Place
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.ops.verify import CopyOutcome, verified_copy
from tensorctl_engine.runtime import progress


class Cell(NamedTuple):
    source_place: Place
    destination_place: Place
    source_layout: str
    destination_layout: str
    outcome: CopyOutcome


def copy_matrix(
    make_source: Callable[[Place, str], Tensor],
    sources: Sequence[tuple[Place, str]],
    destinations: Sequence[tuple[Place, str]],
    mode: str,
) -> list[Cell]:
    """Each side is a list of (place, layout name)."""
    cells = []
    with progress.task("copying", len(sources) * len(destinations), " copies") as advance:
        for place, layout in sources:
            source = make_source(place, layout)
            for to, to_layout in destinations:
                outcome = verified_copy(source, to, to_layout, mode)[1]
                cells.append(Cell(place, to, layout, to_layout, outcome))
                advance(1)
    return cells
