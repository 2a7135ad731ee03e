from itertools import pairwise
from math import prod

import einops
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorctl_engine.analysis.rules.coverage import first_uncovered
from tensorctl_engine.analysis.rules.views import ReshapedStorage, rearranged, reshaped
from tensorctl_engine.core.dtypes import UINT8
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.storage import HostStorage
from tensorctl_engine.core.tensor import Tensor, share_array

LENGTHS = st.lists(st.integers(1, 4), min_size=1, max_size=5)


def keys(shape):
    return st.tuples(*(st.slices(n) | st.integers(0, n - 1) for n in shape))


def as_typed(part):
    return f"{part.start}:{part.stop}:{part.step}" if isinstance(part, slice) else str(part)


def in_groups(data, names):
    cuts = sorted(data.draw(st.sets(st.integers(1, len(names)))) | {0, len(names)})
    return [names[start:stop] for start, stop in pairwise(cuts)]


@given(LENGTHS, st.data())
def test_any_slice_of_any_rearrangement_reads_as_einops_gives_it(lengths, data):
    sizes = dict(zip("abcde", lengths, strict=False))
    left = in_groups(data, list(sizes))
    right = in_groups(data, data.draw(st.permutations(list(sizes))))
    pattern = " -> ".join(" ".join(f"({' '.join(g)})" for g in side) for side in (left, right))
    shape = [prod(sizes[name] for name in group) for group in left]
    array = np.arange(prod(shape)).reshape(shape)
    array = data.draw(st.sampled_from([array, np.asfortranarray(array), array[::-1]]))
    view, truth = (
        rearranged(share_array(array), pattern, sizes),
        einops.rearrange(array, pattern, **sizes),
    )
    key = data.draw(keys(truth.shape))
    np.testing.assert_array_equal(view.numpy(), truth, strict=True)
    np.testing.assert_array_equal(view[key].numpy(), truth[key], strict=True)


def test_a_reshape_that_shares_no_boundary_with_the_strides():
    array = np.arange(24).reshape(4, 6).T
    assert reshaped(share_array(array), (4, 6)).tolist() == array.reshape(4, 6).tolist()


def test_a_read_across_a_seam_takes_little_more_than_it_asks_for():
    class Counting(HostStorage):
        taken = 0

        def read(self, layout, dtype, workspace):
            self.taken += layout.size
            return super().read(layout, dtype, workspace)

    array = np.arange(1 << 20, dtype="i4").reshape(-1, 2)
    plain = share_array(array)
    storage = Counting(plain.storage.buffer)
    flat = rearranged(Tensor(storage, plain.layout, plain.dtype), "a b -> (b a)")
    assert isinstance(flat.storage, ReshapedStorage)
    seam = slice(len(array) - 300, len(array) + 700)
    assert flat[seam].tolist() == array.T.reshape(-1)[seam].tolist()
    assert storage.taken < 100_000


@pytest.mark.parametrize(
    ("pattern", "sizes"),
    [
        ("a b -> a", {}),
        ("a b c -> c b a", {}),
        ("(a b) c -> a b c", {}),
        ("(a b) c -> a b c", {"a": 4}),
        ("a b -> b a", {"z": 2}),
        ("(tensor b) c -> tensor b c", {"tensor": 2}),
        ("a b -> a b 2", {}),
    ],
)
def test_a_pattern_that_does_not_fit_is_refused(pattern, sizes):
    with pytest.raises(UsageError, match=r"does not fit the shape \[6, 4\]"):
        rearranged(share_array(np.zeros((6, 4))), pattern, sizes)


@given(st.lists(st.integers(1, 6), max_size=3), st.data())
def test_coverage_is_as_marking_each_element_gives_it(shape, data):
    slices = data.draw(st.lists(keys(shape), max_size=6))
    covered = np.zeros(shape, bool)
    for key in slices:
        covered[key] = True
    first = None if covered.all() else tuple(np.argwhere(~covered)[0])
    texts = tuple(", ".join(map(as_typed, key)) or None for key in slices)
    assert first_uncovered(tuple(shape), texts) == first


def test_a_rearranged_tensor_can_be_read_as_its_bytes():
    array = np.arange(24, dtype="i4").reshape(4, 6) * 65793
    view = rearranged(share_array(array), "a b -> (b a)").split_into(UINT8)
    assert view.tolist() == array.T.reshape(-1, 1).view("u1").tolist()
