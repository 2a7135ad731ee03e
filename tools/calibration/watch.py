"""The factors by which `watch` names the module that began to grow first.

The runs are made up: twelve modules whose sizes jitter and slowly triple. In a faulty run one
module then grows exponentially, and each later one follows it, to a power between 0.5 and 2.
"""

import itertools
from unittest import mock

import numpy as np

from tensorctl_engine.record.agent.listeners.watch import history

_MODULES, _STEPS, _RUNS = 12, 200, 100


def _run(seed: int, is_faulty: bool) -> tuple[history.History, str | None]:
    """A history, and the module that should be named."""
    random = np.random.default_rng(seed)
    sizes = random.lognormal(0, 0.2, (_STEPS, _MODULES)) * np.linspace(1, 3, _STEPS)[:, None]
    cause, ramp = int(random.integers(_MODULES)), int(random.integers(3, 80))
    if is_faulty:
        powers = np.array([1, *random.uniform(0.5, 2, _MODULES - cause - 1)])
        sizes[-ramp:, cause:] *= np.geomspace(1, 1e4, ramp)[:, None] ** powers
    kept = history.History()
    for (step, module), size in np.ndenumerate(sizes):
        kept.add_size(step, str(module), size)
    return kept, str(cause) if is_faulty else None


def main() -> None:
    runs = [_run(seed, is_faulty) for is_faulty in (False, True) for seed in range(_RUNS)]
    print(f"in use: grown {history._GROWN}, rising {history._RISING}; {_RUNS} runs of each kind")
    print("grown  rising  misses  wrong module  false alarms")
    for grown, rising in itertools.product((3, 5, 10, 100), (1.5, 2, 3)):
        with mock.patch.multiple(history, _GROWN=grown, _RISING=rising):
            found = [((kept.first_to_grow() or {}).get("module"), cause) for kept, cause in runs]
        misses = sum(named is None and cause is not None for named, cause in found)
        wrong = sum(None not in (named, cause) and named != cause for named, cause in found)
        alarms = sum(named is not None and cause is None for named, cause in found)
        print(f"{grown:5}  {rising:6}  {misses:6}  {wrong:12}  {alarms:12}")


if __name__ == "__main__":
    main()
