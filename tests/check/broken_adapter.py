"""The adapter for broken_numpy."""

from dataclasses import replace
from pathlib import Path

from tensorctl_engine.check.frameworks.numpy import NUMPY

PLANTED = {
    "place_of": "broken.Device()",
    "tensor": "broken.tensor({data})",
    "typed:full": 'broken.full({value}, "{dtype}")',
    "reduce:mean": "broken.mean({x}, axis={axis}{keep})",
    "reduce:max": "np.nanmax({x}, axis={axis}{keep})",
    "reduce:prod": "broken.prod({x}, axis={axis}{keep})",
    "reduce:var": "broken.poison({x}, axis={axis}{keep})",
    "moveaxis": "broken.moveaxis({x}, {source}, {destination})",
    "write:fill": "broken.fill({x})",
    "copy:copyto": "broken.copyto({x}, {source})",
    "dlpack:from": "broken.as_if_dense(np.from_dlpack({x}))",
}
BROKEN = replace(
    NUMPY,
    name="broken",
    module="broken_numpy",
    imports="import broken_numpy as broken",
    calls={**NUMPY.calls, **PLANTED},
    environment={"PYTHONPATH": str(Path(__file__).parent)},
)
HANGING = replace(BROKEN, calls={**BROKEN.calls, "reduce:any": "broken.hang({x})"})
