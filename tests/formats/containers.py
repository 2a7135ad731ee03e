"""The fixtures of the formats that may take several files."""

import json
import shutil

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
