"""The fixtures of the formats that may take several files."""

import json
import shutil
import tracemalloc

from tensorctl_engine.core.blocks import memory_boxes
from tensorctl_engine.formats import open_checkpoint
from tests.formats.samples import FIXTURES

CONTAINERS = FIXTURES / "containers"
TRUTH = {
    f"{truth.parent.name}/{file}": rows
    for truth in sorted(CONTAINERS.glob("*/truth.json"))
    for file, rows in json.loads(truth.read_bytes()).items()
}


def copied(name, folder):
    """A copy of a fixture, with the files beside it, for a test to spoil."""
    library, _, rest = name.partition("/")
    return shutil.copytree(CONTAINERS / library, folder / library) / rest


def opened(path):
    return open_checkpoint(str(path))


def replace_bytes(path, old, new):
    data = path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new, 1))
    return path


def traced_peak(path):
    """The most memory that Python held while it read every value of a file, a block at a time."""
    tracemalloc.start()
    try:
        for saved in opened(path).tensors:
            for box in memory_boxes(saved.tensor.layout):
                saved.tensor.read(box)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
