"""NumPy with faults planted on purpose: one for each family, and several ways to die."""

import os
import subprocess
import sys
import time

import numpy as np

__version__ = os.environ.get("BROKEN_VERSION", "1.0")
print('{"noise": "frameworks print while they load"}', end="")
poisoned = False


class Device:
    """place: no __eq__, so equal only to itself."""


def as_if_dense(x):
    return np.asarray(x).ravel("K").reshape(x.shape)


class Array(np.ndarray):
    def __reduce__(self):
        """process: the strides stay behind."""
        return np.array, (as_if_dense(self),)


def tensor(data):
    print("frameworks print while they work")
    return np.array(data).view(Array)


def full(value, dtype):
    """create: int64 goes by way of a float."""
    return np.full(1, int(float(value)) if dtype == "int64" and value < 2**62 else value, dtype)


def mean(x, **options):
    """empty: an error, and an AssertionError at that."""
    if not x.size:
        raise AssertionError("cannot reduce an empty tensor")
    return np.mean(x, **options)


def moveaxis(x, source, destination):
    """moveaxis: the caller's list is rewritten."""
    if isinstance(source, list):
        source[:] = [axis % x.ndim for axis in source]
    return np.moveaxis(x, source, destination)


def fill(x):
    """view: the cells after the first are taken to be the view's own."""
    if x.strides[0] > 0:
        np.lib.stride_tricks.as_strided(x, [x.size], [x.itemsize])[:] = 77
    else:
        x[...] = 77


def copyto(x, source):
    """copy: nothing happens to a destination that is not contiguous."""
    if x.flags.c_contiguous:
        np.copyto(x, source)


def prod(x, **options):
    if x.dtype == np.int8:
        print("FatalError: the planted crash", file=sys.stderr, flush=True)
        os.abort()
    if x.dtype == np.int32:
        os._exit(0)
    if x.dtype == np.int64:
        sys.exit(0)
    return np.prod(x, **options)


def hang(x, **options):
    """Hangs, with a child of its own, and says which processes those are."""
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    with open(os.environ.get("BROKEN_PIDS", os.devnull), "a") as pids:
        print(os.getppid(), os.getpid(), child.pid, file=pids)
    time.sleep(600)


def poison(x, **options):
    """Right the first time in a process, and wrong ever after."""
    global poisoned
    result = np.var(x, **options) + poisoned
    poisoned = True
    return result
