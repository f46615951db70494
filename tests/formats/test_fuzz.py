"""A short, seeded form of `tests/support/fuzz.py`. Whatever a file has, the only error is a `CheckpointError`."""

import random

import fuzz
import pytest

pytestmark = pytest.mark.filterwarnings("ignore")


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, other, size = rng.randrange(len(data)), rng.randrange(len(data)), rng.choice([1, 2, 8, 40])
        byte = bytes([rng.choice([0, 1, 255, data[at] ^ 1, rng.randrange(256)])])
        start, stop, new = rng.choice([(at, at + 1, byte), (at, at + size, b""), (at, at, data[other : other + size])])
        data[start:stop] = new
    return bytes(data)


@pytest.mark.parametrize("name", fuzz.TARGETS)
def test_mutated_files_are_read_or_refused(name, quick_folder):
    path, seed, put = fuzz.TARGETS[name](quick_folder())
    put(seed)
    assert fuzz.read(path)
    outcomes = set()
    for number in range(250):
        put(mutated(seed, random.Random(number)))
        outcomes.add(fuzz.read(path))
    assert False in outcomes
