"""What to try after a failed `diff`, said once for the whole run."""

import shlex
from collections.abc import Iterator

from tensorctl.output.report import Line
from tensorctl_engine.analysis.diff.checkpoints import Diff
from tensorctl_engine.analysis.diff.leeway import Loosening, loosenings
from tensorctl_engine.analysis.diff.verdict import Verdict


def advice_lines(result: Diff) -> Iterator[Line]:
    if result.passed:
        return
    if result.suggested_rename:
        rename = shlex.quote(str(result.suggested_rename))
        yield Line(f"the names differ by a prefix: try --rename {rename}", "warn")
    if result.suggest_dequantize:
        yield Line("one side holds quantised weights and scales: try --dequantize", "warn")
    elif result.suggest_match:
        yield Line("tensorctl match can pair the other names by their values", "warn")
    verdicts = {row.comparison.verdict for row in result.rows}
    if Verdict.DTYPE in verdicts and not result.suggest_dequantize:  # that implies --cast
        yield Line("--cast compares across dtypes", "warn")
    if choices := " or ".join(map(_as_typed, loosenings(result))):
        yield Line(f"would pass with {choices}", "warn", promises_exit=True)


def _as_typed(loosening: Loosening) -> str:
    numbers = {
        "--max-rel-l2": loosening.max_rel_l2,
        "--atol": loosening.atol,
        "--rtol": loosening.rtol,
    }
    words = [f"{flag} {number:g}" for flag, number in numbers.items() if number is not None]
    for glob, atol in loosening.atol_by_glob:
        words.append("--tol " + shlex.quote(f"{glob}=0,{atol:g}"))
    return " ".join(words)
