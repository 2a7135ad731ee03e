"""Mutate and cut each fixture, and fail unless every copy reads or is refused with a cause.

python -m tests.formats.mutate ROUNDS SEED

This is a process of its own, so that its memory and its time can be capped.
"""

import collections
import faulthandler
import itertools
import random
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import psutil

from tensorctl_engine.core.blocks import memory_boxes
from tensorctl_engine.core.errors import TensorctlError
from tensorctl_engine.formats import Undecodable, open_tensors
from tests.formats.samples import FIXTURES, TRUTH, fixture_bytes, write_zip, zip_members

EXTRA_MEMORY = 300 << 20
SECONDS_PER_FILE = 20
TELLING_BYTES = b"\0\1\x7f\x80\xff(),.0129:[]{}\"'KMJQRbehjqrstu\x85\x86\x8a\x94"


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 1, 2, 4])):
        at, other = (chance.randrange(len(data) + 1) for _ in range(2))
        length = chance.choice([1, 2, 4, 8, 30])
        match chance.randrange(7):
            case 0 | 1:
                data[at : at + 1] = [chance.choice(TELLING_BYTES)]
            case 2:
                data[at : at + 1] = [byte ^ 1 << chance.randrange(8) for byte in data[at : at + 1]]
            case 3:
                data[at : at + length] = chance.choice([b"\xff", b"\0", b"9"]) * length
            case 4:
                data[at : at + length] = data[other : other + length]
            case 5:
                data[at:at] = data[other : other + length]
            case 6:
                del data[at : at + length]
    return bytes(data)


def reading(path):
    """Each tensor's name, dtype, shape and bytes; or None where the file is refused."""
    try:
        rows = []
        for saved in open_tensors(str(path)):
            if isinstance(saved.content, Undecodable):
                rows.append((saved.name, None))
                continue
            tensor = saved.tensor
            # A mutated size can make a valid broadcast view of billions of elements.
            first = itertools.islice(memory_boxes(tensor.layout, 1 << 20), 2)
            blocks = [tensor.read(box).tobytes() for box in first]
            rows.append((saved.name, tensor.dtype, tensor.shape, blocks))
    except TensorctlError as error:
        if isinstance(error, MemoryError) or not str(error):
            raise
        return None
    return rows


def attempt(file, path, chance):
    data = fixture_bytes(file)
    has_checksums = data.startswith(b"PK") and "no_checksums" not in file
    kind = chance.choice(["cut", *["mutated"] * 3, *["member"] * 4 * has_checksums])
    if kind == "cut":
        path.write_bytes(data[: chance.randrange(len(data))])
    elif kind == "mutated":
        path.write_bytes(mutated(data, chance))
    else:  # with fresh checksums, or the damage would never reach the member's own reader
        members = zip_members(FIXTURES / file)
        name = chance.choice([name for name in members if name.endswith((".pkl", ".npy"))])
        members[name] = mutated(members[name], chance)
        write_zip(path, members, chance.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))
    rows = reading(path)
    if rows is not None:
        assert kind != "cut", "a cut-off file was read"
        if kind == "mutated" and has_checksums:
            assert rows == reading(FIXTURES / file), "damage got past the checksums"
    return "refused" if rows is None else "read"


def main(rounds, seed):
    warnings.simplefilter("error")
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + EXTRA_MEMORY,) * 2)
    outcomes = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for file, number in itertools.product(TRUTH, range(rounds)):
            faulthandler.dump_traceback_later(SECONDS_PER_FILE, exit=True)
            label = f"{file}, seed {seed}, round {number}"
            try:
                outcomes[attempt(file, Path(folder, "mutant"), random.Random(label))] += 1
            except Exception as error:
                error.add_note(label)
                raise
    print(outcomes["read"], "read,", outcomes["refused"], "refused")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
