"""The limits below which `why` names no cause: each at a quarter of, at, and at 4 times its value.

A miss is a planted cause that is not named. A false alarm is a cause that is named for noise.
Small tensors are where they tell, so the cases are small. It needs only tensorctl.
"""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from tabulate import tabulate

import tensorctl_engine as engine
from tensorctl_engine.analysis.diff.explain import arithmetic, casts, part, permuted

Pair = tuple[Any, Any]
Maker = Callable[[np.random.Generator], Pair]
ROUNDS = 300


class Limit(NamedTuple):
    module: ModuleType
    name: str
    kind: str  # the cause that it guards
    planted: Maker
    innocent: Maker
    rounds: int = ROUNDS


def _few(random: np.random.Generator) -> Any:
    return random.standard_normal(random.integers(2, 12)).astype(np.float32)


def _scaled(random: np.random.Generator) -> Pair:
    values = _few(random)
    return values * np.float32(1.01), values


def _noisy_halves(random: np.random.Generator) -> Pair:
    values = _few(random)
    noisy = values * (1 + random.normal(0, 0.01, values.size))
    return noisy.astype(np.float16), values.astype(np.float16)


def _rounded(random: np.random.Generator) -> Pair:
    values = _few(random) * 100
    return np.rint(values), values


def _trained_from_whole_numbers(random: np.random.Generator) -> Pair:
    start = np.rint(_few(random))
    return start + random.normal(0, 0.1, start.size).astype(np.float32), start


def _flags(random: np.random.Generator, size: int) -> Any:
    return random.integers(0, 2, size)


def _slice_of_flags(random: np.random.Generator) -> Pair:
    whole = _flags(random, 200)
    return whole[: random.integers(6, 100)], whole


def _other_flags(random: np.random.Generator) -> Pair:
    return _flags(random, int(random.integers(6, 100))), _flags(random, 200)


def _rolled_smooth_rows(random: np.random.Generator) -> Pair:
    """Neighbouring rows are alike, as in a table of positions."""
    likeness = 10 ** random.uniform(-1.5, 0.5)
    rows = random.standard_normal(2048) + likeness * random.standard_normal((1100, 2048))
    noise = 1 + 1e-6 * random.standard_normal(rows.shape) / 4
    return (np.roll(rows, 1, 0) * noise).astype(np.float32), rows.astype(np.float32)


def _fine_tuned(random: np.random.Generator) -> Pair:
    base, change = random.standard_normal((2, 1100, 2048), np.float32)
    return base + change / 30, base


LIMITS = (
    Limit(arithmetic, "_CONVINCING_BITS", "scaled", _scaled, _noisy_halves),
    Limit(casts, "_CONVINCING_BITS", "cast", _rounded, _trained_from_whole_numbers),
    Limit(part, "_FEWEST_FLAGS", "part", _slice_of_flags, _other_flags),
    Limit(permuted, "_NEAR", "permuted", _rolled_smooth_rows, _fine_tuned, rounds=12),
)


def _named(limit: Limit, make: Maker) -> int:
    random = np.random.default_rng(0)
    causes = (engine.compare(*make(random)).why for _ in range(limit.rounds))
    return sum(why is not None and why.kind == limit.kind for why in causes)


def _rows() -> Iterator[dict[str, object]]:
    for limit in LIMITS:
        chosen = getattr(limit.module, limit.name)
        for value in (chosen / 4, chosen, chosen * 4):
            with patch.object(limit.module, limit.name, value):
                yield {
                    "limit": f"{limit.module.__name__.rpartition('.')[2]}.{limit.name}",
                    "value": f"{value:g}" + (" (chosen)" if value == chosen else ""),
                    "cases": limit.rounds,
                    "misses": limit.rounds - _named(limit, limit.planted),
                    "false alarms": _named(limit, limit.innocent),
                }


def main() -> None:
    print(tabulate(list(_rows()), "keys"))
