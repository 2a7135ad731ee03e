import itertools
import random

import numpy as np
import pytest

from tensorctl_engine.core.dtypes import DTYPES
from tensorctl_engine.core.layout import Layout
from tensorctl_engine.core.storage import view_of
from tensorctl_engine.core.tensor import Tensor, share_array
from tensorctl_engine.io import tiles

SHAPE = (4, 6, 5)


def random_boxes(chance):
    edges = [sorted({0, n, *chance.sample(range(n), chance.randrange(3))}) for n in SHAPE]
    cuts = [list(itertools.starmap(slice, itertools.pairwise(axis))) for axis in edges]
    return list(itertools.product(*cuts))


@pytest.mark.parametrize("spare", [0, 1 << 20])
@pytest.mark.parametrize("dtype", [DTYPES["int32"], DTYPES["uint8"]], ids=str)
def test_any_view_reads_as_that_of_the_whole_array(dtype, spare, monkeypatch):
    monkeypatch.setattr(tiles, "_SPARE_BYTES", spare + 3)
    chance = random.Random(0)
    whole = np.random.default_rng(0).integers(1 << 31, size=SHAPE, dtype="int32")
    cells = whole.nbytes // dtype.itemsize
    for _ in range(200):
        boxes = random_boxes(chance)
        parts = [share_array(np.asfortranarray(whole[box])) for box in boxes]
        storage = tiles.TiledStorage(SHAPE, DTYPES["int32"], boxes, parts.__getitem__)
        shape = [chance.randint(1, 3) for _ in range(chance.randrange(4))]
        strides = [chance.choice([-20, -5, -1, 0, 1, 2, 4, 5, 7, 19]) for _ in shape]
        layout = Layout(tuple(shape), tuple(strides)).rebased()
        if (room := cells - len(layout.span)) >= 0:
            layout = layout._replace(offset=layout.offset + chance.randint(0, room))
            expected = view_of(whole.reshape(-1).view("uint8"), layout, dtype.numpy)
            assert Tensor(storage, layout, dtype).read().tolist() == expected.tolist()


def test_an_exact_cover_is_told_from_any_other():
    chance = random.Random(0)
    for _ in range(200):
        boxes = random_boxes(chance)
        assert tiles.cover_exactly(boxes, SHAPE)
        # The volume stays the same when a box moves.
        first, *rest = boxes.pop(chance.randrange(len(boxes)))
        assert not tiles.cover_exactly(
            [*boxes, (slice(first.start + 1, first.stop + 1), *rest)], SHAPE
        )
