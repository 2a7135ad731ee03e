"""Count the faults that `match` misses, and its false alarms, on random ports.

It needs only tensorctl. Run as a module, it prints the counts alone and calls nothing but the
command line, so that another version can be measured beside this one:

    PYTHONPATH=CHECKOUT:CHECKOUT/engine:. python -P -m tools.calibration.match [SEED]
"""

from __future__ import annotations

import io
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from itertools import product
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import mock

import numpy as np

from tensorctl.main import run
from tools.calibration._ports import CONVNETS, FAULTS, TRANSFORMERS, Tensors, saved

SOUND = "no fault"
PORTS_FOR_EACH_FAULT = 80


class Case(NamedTuple):
    fault: str
    styles: str
    port: Tensors
    original: Tensors
    names_show_it: bool


def cases(seed: int, ports_for_each_fault: int = PORTS_FOR_EACH_FAULT) -> Iterator[Case]:
    """A sound port between every two styles, and then ports with faults between random ones."""
    random = Random(seed)
    pairings = [
        (family, ours, theirs)
        for family in (TRANSFORMERS, CONVNETS)
        for ours, theirs in product(family.styles, repeat=2)
    ]
    for family, ours, theirs in pairings:
        model = family.make(random)
        port, original = (
            saved(model, family, family.styles[name], random.getrandbits(32))
            for name in (ours, theirs)
        )
        yield Case(SOUND, f"{ours} of {theirs}", port, original, True)
    for name, fault in FAULTS.items():
        made = 0
        while made < ports_for_each_fault:
            family, ours, theirs = random.choice(pairings)
            model, stages = family.make(random), random.getrandbits(32)
            styles = family.styles[ours], family.styles[theirs]
            wrong = fault.in_model(model, random)
            if wrong is None:
                continue
            faulty = fault.in_names(saved(wrong, family, styles[0], stages), random)
            if faulty and not _are_equal(faulty, saved(model, family, styles[0], stages)):
                original = saved(model, family, styles[1], random.getrandbits(32))
                shown = not fault.needs_telling_names or all(style.telling for style in styles)
                yield Case(name, f"{ours} of {theirs}", faulty, original, shown)
                made += 1


def _are_equal(first: Tensors, second: Tensors) -> bool:
    return first.keys() == second.keys() and all(
        np.array_equal(first[name], second[name]) for name in first
    )


def passes(case: Case, folder: Path) -> bool:
    paths = [folder / "port.npz", folder / "original.npz"]
    for path, tensors in zip(paths, (case.port, case.original), strict=True):
        np.savez(path, allow_pickle=False, **tensors)
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
        code = run(["match", *map(str, paths)])
    if code == 2:
        raise RuntimeError(f"{case.fault}, {case.styles}: {errors.getvalue()}")
    return code == 0


def print_counts(seed: int) -> None:
    tried: Counter[tuple[str, bool]] = Counter()
    wrong: dict[tuple[str, bool], list[str]] = {}
    with TemporaryDirectory() as folder:
        for case in cases(seed):
            key = case.fault, case.names_show_it
            tried[key] += 1
            if passes(case, Path(folder)) != (case.fault == SOUND):
                wrong.setdefault(key, []).append(case.styles)
    for shown, title in (
        (True, "wrong answers"),
        (False, "misses where one side's names say nothing"),
    ):
        print(title)
        for key in (key for key in tried if key[1] == shown):
            styles = wrong.get(key, [])
            examples = "; ".join(list(dict.fromkeys(styles))[:3])
            print(f"  {key[0]:38}{len(styles):4} of {tried[key]:<4} {examples}")


def print_gains() -> None:
    """How many words an exchange of partners must gain, for any words and any sizes."""
    from tensorctl_engine.analysis.match.pattern import suitability

    chosen = [case for case in cases(1, 10) if case.names_show_it]
    for gain in (1, 2, 3):
        with mock.patch.object(suitability, "CLEAR_GAIN", gain), TemporaryDirectory() as folder:
            wrong = Counter(
                case.fault == SOUND
                for case in chosen
                if passes(case, Path(folder)) != (case.fault == SOUND)
            )
        in_use = " (in use)" if gain == suitability.CLEAR_GAIN else ""
        print(f"CLEAR_GAIN {gain}: {wrong[False]} misses, {wrong[True]} false alarms{in_use}")


def print_distances() -> None:
    """How near a sample must be to another, beside 2-bit weights and unrelated ones."""
    from tensorctl_engine.analysis.match import search
    from tensorctl_engine.analysis.sampling import SAMPLE_SIZE, spread

    weights, unrelated = np.random.default_rng(0).standard_normal((2, 100_000, SAMPLE_SIZE))
    two_bits = np.floor(weights).clip(-2, 1) + 0.5
    own, other = (np.square(two_bits - x).sum(-1) / spread(two_bits) for x in (weights, unrelated))
    for name, limit in (("STRIKING", search.STRIKING), ("NEAR", search.NEAR)):
        misses, by_chance = (own > limit).sum(), (other <= limit).sum()
        print(f"{name} {limit}: {misses} misses, {by_chance} false alarms in {len(own):,}")


def main() -> None:
    print_counts(seed=0)
    print_gains()
    print_distances()


if __name__ == "__main__":
    print_counts(seed=int(sys.argv[1]) if sys.argv[1:] else 0)
