"""The fixtures, and ways to make small files and read them whole."""

import json
import zipfile
from pathlib import Path

from tensorctl_engine.formats import ReadOptions, Undecodable, open_checkpoint, open_tensors

FIXTURES = Path(__file__).parent.parent / "fixtures"
TRUTH = {
    f"{truth.parent.name}/{file}": rows
    for truth in sorted(FIXTURES.glob("*/truth.json"))
    for file, rows in json.loads(truth.read_bytes()).items()
}


def opened(path, **options):
    return open_checkpoint(str(path), ReadOptions(**options))


def by_name(path, raw=None):
    return {saved.name: saved for saved in open_tensors(str(path), raw)}


def values(path, raw=None):
    """Every tensor's values, or None where it cannot be decoded."""
    return {
        name: None if isinstance(saved.content, Undecodable) else saved.tensor.numpy()
        for name, saved in by_name(path, raw).items()
    }


def written(folder, data, name="file"):
    path = folder / name
    path.write_bytes(data)
    return path


def fixture_bytes(name):
    return (FIXTURES / name).read_bytes()


def zip_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_zip(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path
