"""A training step under `audit`, first and once the calls repeat, beside the plain step.

The plain step and the audited one take turns in one process, so that both meet the same machine.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.watching import _jobs
from tensorctl_engine.record.agent.events import Context
from tensorctl_engine.record.agent.hooks import Hooks
from tensorctl_engine.record.agent.listeners.audit import TIMES, Auditor

_TURNS = 7


def ratios(
    model: Any, batch: dict[str, Any], folder: Path, clock: Callable[[], float] = time.perf_counter
) -> dict[str, str]:
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4)
    auditor = Auditor(Context("torch", str(folder), {"repros": False}))

    def step() -> float:
        started = clock()
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
        return clock() - started

    def audited_step() -> float:
        with Hooks("torch", auditor):
            return step()

    step()
    first, *_ = [audited_step() for _ in range(TIMES)]
    turns = [(step(), audited_step()) for _ in range(_TURNS)]
    plain = statistics.median(seconds for seconds, _ in turns)
    return {
        "plain ms": f"{plain * 1000:.0f}",
        "first / plain": f"{first / plain:.1f}",
        "later / plain": f"{statistics.median(ours / theirs for theirs, ours in turns):.2f}",
    }


def run(folder: Path) -> Iterator[dict[str, str]]:
    for label, make in _jobs().items():
        yield {"job": f"audit a step of {label}", **ratios(*make(), folder)}
