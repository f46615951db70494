"""Box arithmetic against brute force on arrays."""

import itertools
import random
import re

import numpy as np
import pytest
from models import random_tiling

from shardkeep._core.boxes import Box, flat_boxes, flat_span, intersect, part, split_box, whole
from shardkeep._core.tiling import Tiling, cover_fault

SIDE = 6


def random_box(rng, axes):
    offset = [rng.randrange(SIDE) for _ in range(axes)]
    return Box(tuple(offset), tuple(rng.randint(1, SIDE - at) for at in offset))


def elements(*boxes):
    """The indices in some boxes, each in row-major order."""
    return [i for box in boxes for i in itertools.product(*(range(at, at + n) for at, n in zip(*box, strict=True)))]


@pytest.fixture(params=range(5))
def axes(request):
    return request.param


@pytest.fixture
def rng(axes):
    return random.Random(axes)


def test_intersect_within_and_flat_span(rng, axes):
    for _ in range(200):
        a, b = random_box(rng, axes), random_box(rng, axes)
        common, found = sorted(set(elements(a)) & set(elements(b))), intersect(a, b)
        assert (elements(found) if found is not None else []) == common
        if common:
            positions = list(map(elements(a).index, common))
            assert np.arange(a.numel).reshape(a.shape)[found.within(a)].ravel().tolist() == positions
            assert flat_span(found, a) == (positions[0], positions[-1] + 1)


def test_flat_boxes_are_few_and_in_order(rng, axes):
    for _ in range(300):
        box = random_box(rng, axes)
        start, stop = sorted(rng.randint(0, box.numel) for _ in range(2))
        found = flat_boxes(box, start, stop)
        assert elements(*found) == elements(box)[start:stop]
        assert len(found) <= max(1, 2 * axes - 1) and all(each.numel for each in found)


def test_slabs_and_parts_tile_a_box_in_order(rng, axes):
    for _ in range(200):
        box, limit = random_box(rng, axes), rng.randint(1, 20)
        found = list(split_box(box, limit))
        assert elements(*found) == elements(box) and all(0 < each.numel <= limit for each in found)
        count = rng.randint(1, 8) if axes else 1
        assert elements(*(part(box, index, count) for index in range(count))) == elements(box)


def test_fits():
    assert Box((1, 0), (2, 3)).fits((3, 3)) and Box((3,), (0,)).fits((3,))
    for box in (Box((2,), (2,)), Box((-1,), (2,)), Box((2,), (-1,)), Box((0, 0), (1, 1)), Box((0, 0), (1,))):
        assert not box.fits((3,))


def test_cover_fault_names_the_first_element_that_is_not_held_once(rng, axes):
    shape, kinds = (SIDE,) * axes, set()
    for _ in range(300):
        boxes = random_tiling(rng, whole(shape), rng.randrange(12))
        if rng.random() < 0.4:
            boxes.pop(rng.randrange(len(boxes)))
        if rng.random() < 0.4:
            boxes.append(random_box(rng, axes))
        counts = np.zeros(shape, int)
        for box in boxes:
            counts[box.within(whole(shape))] += 1
        fault, wrong = cover_fault(shape, boxes), np.argwhere(counts != 1).tolist()
        kinds.add(kind := (wrong and ("overlap" if counts[tuple(wrong[0])] else "gap")) or None)
        assert re.search(f"{kind}.*{re.escape(str(wrong[0]))}$", fault) if wrong else fault is None
    assert kinds == {None, "gap", "overlap"}


def test_index_finds_the_boxes_that_touch(rng, axes):
    for _ in range(100):
        boxes = random_tiling(rng, whole((SIDE,) * axes), rng.randrange(40))
        query = random_box(rng, axes)
        wanted = set(elements(query))
        expected = [number for number, box in enumerate(boxes) if wanted.intersection(elements(box))]
        assert sorted(Tiling.of((SIDE,) * axes, boxes).touching(query)) == expected
