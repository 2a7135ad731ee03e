"""Each fixture reads as its library reads it, and each mutant of one reads or is refused.

Set TENSORCTL_FUZZ_ROUNDS, and TENSORCTL_FUZZ_SEED, for a longer or another run.
"""

import os
import random
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tensorctl_engine.formats.hdf5 import helper
from tests.formats.containers.samples import CONTAINERS, TRUTH, copied, opened
from tests.formats.mutate import mutated, reading
from tests.formats.test_fixtures import described

READABLE = [name for name in TRUTH if find_spec("h5py") or not name.startswith("hdf5/")]


@pytest.fixture(autouse=True)
def skip_without_h5py(request):
    if "name" in request.fixturenames and request.getfixturevalue("name") not in READABLE:
        pytest.skip("needs h5py")


@pytest.mark.parametrize("name", TRUTH)
def test_reading_agrees_with_the_library(name):
    checkpoint = opened(CONTAINERS / name)
    found = {saved.name: described(saved) for saved in checkpoint.tensors}
    assert sorted(found) == sorted(row["name"] for row in TRUTH[name])
    for truth in TRUTH[name]:
        assert {key: found[truth["name"]].get(key) for key in truth} == truth
    assert not checkpoint.unread


@pytest.mark.parametrize("name", [name for name in TRUTH if name.count("/") == 2])
def test_a_folder_reads_as_the_model_in_it(name):
    folder = (CONTAINERS / name).parent
    assert reading(folder) == reading(CONTAINERS / name)
    assert not opened(folder).unread


@pytest.mark.parametrize("name", [name for name in TRUTH if name.count("/") == 1 and "." in name])
def test_the_first_bytes_tell_the_format(name, tmp_path):
    path = copied(name, tmp_path).rename(tmp_path / "checkpoint_100")
    assert reading(path) == reading(CONTAINERS / name) is not None


def test_no_library_is_imported():
    script = (
        "import sys; from tensorctl_engine.formats import open_checkpoint;"
        "[open_checkpoint(path) for path in sys.argv[1:]]; print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, *(CONTAINERS / name for name in READABLE)]
    imported = set(subprocess.check_output(command, text=True).split())
    assert ("tensorctl_engine.formats.hdf5" in imported) == ("hdf5/dtypes.h5" in READABLE)
    assert not imported & {"h5py", "onnx", "msgpack", "torch", "paddle", "google.protobuf"}


@pytest.mark.parametrize("name", TRUTH)
def test_every_mutant_reads_or_is_refused(name, tmp_path, monkeypatch):
    path = copied(name, tmp_path)
    folder = path if path.is_dir() else path.parent if name.count("/") == 2 else None
    files = sorted(file for file in folder.rglob("*") if file.is_file()) if folder else [path]
    sound, refused = reading(path), 0
    monkeypatch.setattr(helper, "STALL_SECONDS", 0.5)
    for number in range(int(os.environ.get("TENSORCTL_FUZZ_ROUNDS", "30"))):
        label = f"{name}, seed {os.environ.get('TENSORCTL_FUZZ_SEED', '0')}, round {number}"
        chance = random.Random(label)
        data = (file := chance.choice(files)).read_bytes()
        cut = chance.random() < 0.25
        file.write_bytes(data[: chance.randrange(len(data))] if cut else mutated(data, chance))
        try:
            rows = reading(path)
        except Exception as error:
            error.add_note(label)
            raise
        # A cut may take no more than metadata, and a checksum lets no changed value through.
        if cut or file.suffix in (".keras", ".distcp"):
            assert rows in (None, sound), label
        refused += rows is None
        file.write_bytes(data)
    assert refused
