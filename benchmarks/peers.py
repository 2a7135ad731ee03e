"""The scripts that an expert would write instead: python peers.py NAME ARGUMENT...

Each imports only what it needs, and maps its files where that helps.
"""

import json
import sys
import warnings

import numpy as np


def mapped(path):
    array = np.load(path, mmap_mode="c")
    if array.dtype.kind != "V":
        return array
    import ml_dtypes

    return array.view(ml_dtypes.bfloat16)


def mapped_torch(path):
    import torch

    array = np.load(path, mmap_mode="c")
    if array.dtype.kind != "V":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)


def save_torch(path, tensor):
    import torch

    np.save(path, (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy())


def reduce_numpy(path, op, axes, out, accumulator=None):
    array, axes = mapped(path), tuple(json.loads(axes))
    if op == "nonfinite":
        np.save(out, np.count_nonzero(~np.isfinite(array), axes))
    elif accumulator:
        np.save(out, getattr(array, op)(axes, accumulator).astype(array.dtype))
    else:
        np.save(out, getattr(array, op)(axes))


def reduce_torch(path, op, axes, out):
    tensor, axes = mapped_torch(path), json.loads(axes)
    if op == "nonfinite":
        save_torch(out, (~tensor.isfinite()).sum(axes))
    elif op == "std":
        save_torch(out, tensor.std(axes, correction=0))
    else:
        save_torch(out, getattr(tensor, {"min": "amin", "max": "amax"}.get(op, op))(axes))


def mean_torch_on_card(path):
    print(mapped_torch(path).cuda().mean().item())


def moveaxis_numpy(path, source, destination, out):
    np.save(out, np.ascontiguousarray(np.moveaxis(mapped(path), int(source), int(destination))))


def moveaxis_torch(path, source, destination, out):
    save_torch(out, mapped_torch(path).movedim(int(source), int(destination)).contiguous())


def copy_numpy(path, order):
    source = mapped(path)
    destination = np.full(source.shape, -1, source.dtype, order)
    np.copyto(destination, source)
    sys.exit(not np.array_equal(destination.view(np.uint32), source.view(np.uint32)))


def create_numpy(fill, count, out):
    make = {
        "arange": lambda n: (np.arange(n, dtype=np.int32) % (2**24 + 1)).astype(np.float32),
        "zeros": lambda n: np.zeros(n, np.float32),
        "ones": lambda n: np.ones(n, np.float32),
        "random": lambda n: np.random.default_rng(0).standard_normal(n, np.float32),
    }
    np.save(out, make[fill](int(count)))


def arrays_of(path):
    if path.endswith(".npz"):
        return np.load(path)
    if path.endswith(".pt"):
        return {name: tensor.numpy() for name, tensor in tensors_of(path).items()}
    import safetensors

    class Lazy:
        file = safetensors.safe_open(path, "np")
        keys, __getitem__ = file.keys, file.get_tensor

    return Lazy()


def tensors_of(path):
    import torch

    if path.endswith(".pt"):
        return torch.load(path, mmap=True)
    if path.endswith(".npz"):
        return {name: torch.from_numpy(array) for name, array in np.load(path).items()}
    from safetensors.torch import load_file

    return load_file(path)


def inspect_numpy(path):
    arrays = arrays_of(path)
    for name in list(arrays.keys()):
        array = arrays[name]
        nan, inf = np.count_nonzero(np.isnan(array)), np.count_nonzero(np.isinf(array))
        finite = array[np.isfinite(array)] if nan or inf else array
        spread = finite.min(), finite.max(), finite.mean(), finite.std()
        print(name, nan, inf, np.count_nonzero(array == 0), *spread)


def inspect_torch(path):
    import torch

    for name, tensor in tensors_of(path).items():
        nan, inf = int(tensor.isnan().count_nonzero()), int(tensor.isinf().count_nonzero())
        finite = tensor[tensor.isfinite()] if nan or inf else tensor
        std, mean = torch.std_mean(finite, correction=0)
        spread = (float(value) for value in (*finite.aminmax(), mean, std))
        print(name, nan, inf, tensor.numel() - int(tensor.count_nonzero()), *spread)


def _count_failures(names, assertion):
    failures = 0
    for name in names:
        try:
            assertion(name)
        except AssertionError:
            failures += 1
    print(failures)


def diff_numpy(actual_path, expected_path, cast=None):
    if cast:
        import ml_dtypes  # noqa: F401  (safetensors needs it to load bfloat16)
    actual, expected = arrays_of(actual_path), arrays_of(expected_path)

    def assertion(name):
        found, wanted = actual[name], expected[name]
        if cast:
            found, wanted = found.astype(np.float32), wanted.astype(found.dtype).astype(np.float32)
        np.testing.assert_allclose(found, wanted, *((0, 0) if cast else (1.3e-6, 1e-5)))

    _count_failures(list(expected.keys()), assertion)


def diff_torch(actual_path, expected_path, cast=None):
    import torch

    actual, expected = tensors_of(actual_path), tensors_of(expected_path)
    exact = {"rtol": 0, "atol": 0} if cast else {}

    def assertion(name):
        torch.testing.assert_close(actual[name], expected[name].to(actual[name].dtype), **exact)

    _count_failures(expected, assertion)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    globals()[sys.argv[1]](*sys.argv[2:])
