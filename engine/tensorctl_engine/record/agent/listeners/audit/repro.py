"""A script that shows a failure alone. Its inputs lie beside it, in a file of the same stem."""

from __future__ import annotations

from typing import Any

import numpy as np

from .calls import Call
from .examination import Verdict
from .inputs import Array, Trial

SCRIPT = """\
# {title}
from pathlib import Path

import numpy as np
from numpy import array, inf, nan
{helpers}
def flat(result):
    return sum(map(flat, result), []) if isinstance(result, (tuple, list)) else [result]

{definition}saved = np.load(Path(__file__).with_suffix(".npz"))

# As the program made it.
{as_made}
got = read(results[{result}])

# On dense copies{widened}.
{reference}
expected = read(results[{result}])

np.testing.assert_equal(got.shape, expected.shape)
np.testing.assert_allclose(got[{at}], expected[{at}], rtol=0, atol={allowed:g})
"""


def write_repro(framework: Any, call: Call, verdict: Verdict, path: str) -> str:
    """Save the inputs at `path`, and give the script. `framework` is its module in this package."""
    miss, arrays = verdict.miss, dict[str, Array]()
    assert miss
    as_made = _lines(framework, call, call.as_made, "made", arrays)
    reference = _lines(framework, call, verdict.reference, "dense", arrays)
    np.savez_compressed(path, **arrays)
    title = f"{call.describe()} on {framework.__name__.rpartition('.')[2]} {framework.version()}"
    return SCRIPT.format(
        title=title.encode("unicode_escape").decode(),  # so that nothing can end the comment
        helpers=framework.REPRO,
        definition=framework.definition_source(call.operator),
        as_made=as_made,
        widened=", in float64 on the CPU" * bool(verdict.reference.dtype),
        reference=reference,
        result=miss.result,
        at=miss.at or (),
        allowed=miss.allowed,
    )


def _lines(framework: Any, call: Call, trial: Trial, label: str, arrays: dict[str, Array]) -> str:
    """They leave `results`, as `replay` orders them. What they load is added to `arrays`."""
    names, lines = [f"x{at}" for at in range(len(trial.inputs))], []
    for name, tensor in zip(names, trial.inputs):
        arrays[f"{label}_{name}"], strides, offset = tensor.cells()
        layout = f"{list(tensor.array.shape)}, {list(strides)}, {offset}"
        rest = f'"{tensor.dtype}", {framework.place_source(tensor.place)}'
        learns = call.checks_gradients and tensor.learns
        lines.append(f'{name} = tensor(saved["{label}_{name}"], {layout}, {rest}, learns={learns})')
    written = [f"cells_of({x})" for x, tensor in zip(names, call.inputs) if tensor.is_written]
    lines.append(f"written = [{', '.join(written)}]")
    lines.append(f"result = {framework.call_source(call, trial, names)}")
    if call.habits.saves_state:
        lines.append("result = result[0] if isinstance(result, tuple) else result")
    if call.checks_gradients:
        asked = [at for at, tensor in enumerate(trial.inputs) if tensor.learns]
        wanted = [asked.index(at) for at, tensor in enumerate(call.inputs) if tensor.learns]
        lines.append(f"every = gradients(flat(result), [{', '.join(names[at] for at in asked)}])")
        lines.append(f"results = [every[at] for at in {wanted}]")
    else:
        lines.append("results = flat([result, written])")
    return "\n".join(lines)
