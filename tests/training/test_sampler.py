"""BlendedSampler, against a reference that takes one sample at a time in exact arithmetic."""

import itertools
import math
import random
from collections import Counter
from fractions import Fraction

import pytest
import torch
from ranks import run_ranks
from torch.utils.data import BatchSampler, ChainDataset, ConcatDataset, DataLoader

import shardkeep as sk


def data_of(sizes):
    """Each item is its own index."""
    ends = list(itertools.accumulate(sizes))
    return ConcatDataset([range(end - size, end) for size, end in zip(sizes, ends, strict=True)])


def stream(sizes, count=None, **options):
    return list(itertools.islice(sk.BlendedSampler(data_of(sizes), **options), count))


def by_part(indices, sizes):
    ends = list(itertools.accumulate(sizes))
    return [[i - end + size for i in indices if end - size <= i < end] for size, end in zip(sizes, ends, strict=True)]


def reference(sizes, weights, count):
    taken, live = [0] * len(sizes), [part for part, weight in enumerate(weights) if weight]
    for _ in range(count):
        part = min(live, key=lambda part: Fraction(2 * taken[part] + 1) / Fraction(weights[part]))
        yield sum(sizes[:part]) + taken[part] % sizes[part]
        taken[part] += 1


def consume(sizes, saved, world_size, batch_size, steps, **options):
    """The global stream that some ranks consume from a saved state on, and their state after it."""
    data, taken, states = data_of(sizes), [], []
    for rank in range(world_size):
        sampler = sk.BlendedSampler(data, rank=rank, world_size=world_size, **options)
        if saved:
            sampler.load_state_dict(saved)
        batches = itertools.islice(sampler.track(DataLoader(data, batch_size, sampler=sampler, collate_fn=list)), steps)
        taken.append([index for batch in batches for index in batch])
        states.append(sampler.state_dict())
    assert states == states[:1] * world_size
    return [index for turn in zip(*taken, strict=True) for index in turn], states[0]


@pytest.mark.parametrize("seed", range(30))
def test_resumes_at_random_sizes_follow_the_reference(seed):
    rng = random.Random(seed)
    sizes = [rng.randrange(1, 40) for _ in range(rng.randrange(1, 7))]
    weights = [rng.choice([0, 1, 2, 3, 50, rng.random()]) for _ in sizes[1:]] + [1] if seed % 3 else None
    options = {"weights": weights, "total": 10**6}
    for shuffle in (False, True):
        seen, saved = [], None
        for _ in range(4):
            layout = rng.randrange(1, 6), rng.randrange(1, 6), rng.randrange(12)
            more, saved = consume(sizes, saved, *layout, shuffle=shuffle, **options)
            seen += more
        expected = list(reference(sizes, weights or sizes, len(seen)))
        assert saved["consumed"] == tuple(map(len, by_part(expected, sizes)))
        assert seen == (stream(sizes, len(seen), **options) if shuffle else expected)


def test_the_stream_is_unbroken_across_blocks():
    sizes, weights = [700, 5, 1300], [0.3, 0.001, 0.699]
    assert stream(sizes, 3500, weights=weights, shuffle=False) == list(reference(sizes, weights, 3500))


def test_the_order_is_fixed_for_good():
    assert stream([5, 9], seed=7) == [7, 0, 6, 11, 2, 12, 1, 5, 10, 3, 13, 8, 4, 9]
    assert stream([10**12, 3], 4, weights=[3, 1], seed=2**64 - 1) == [
        447088179399,
        776934774747,
        1000000000000,
        302095033604,
    ]


@pytest.mark.parametrize("sizes", [[1], [2, 0, 17], [16, 64, 65], [1025, 3]])
def test_each_epoch_has_every_sample_once_in_a_new_order(sizes):
    size = sum(sizes)
    indices = stream(sizes, total=3 * size)
    epochs = [indices[at : at + size] for at in range(0, 3 * size, size)]
    assert all(sorted(epoch) == list(range(size)) for epoch in epochs)
    assert stream(sizes) == epochs[0]
    assert size == 1 or len({*map(tuple, epochs), tuple(stream(sizes, seed=1))}) == 4


def test_the_shuffle_is_uniform():
    size, passes = 10, 4000
    indices = stream([size], total=size * passes)
    places = Counter((at % size, index) for at, index in enumerate(indices))
    pairs = Counter(zip(indices[::size], indices[1::size], strict=True))
    for counts, cells in ((places, size * size), (pairs, size * (size - 1))):
        mean = sum(counts.values()) / cells
        assert len(counts) == cells and sum((count - mean) ** 2 / mean for count in counts.values()) < 1.6 * cells
    first, second = by_part(stream([500, 500]), [500, 500])
    assert sum(a == b for a, b in zip(first, second, strict=True)) < 8


def test_changed_weights_and_an_appended_dataset_go_on_from_each_count():
    sizes = [50, 70, 30]
    first, saved = consume(sizes[:2], None, 2, 5, 4, weights=[3, 1])
    second, saved = consume(sizes, saved, 3, 2, 7, weights=[0, 1, 1])
    third, saved = consume(sizes, saved, 1, 1, 11, weights=[1, 2, 1])
    fourth, saved = consume(sizes, saved, 7, 7, 1, weights=[1, 2, 1])
    counts = [list(map(len, by_part(each, sizes))) for each in (first, second, third + fourth)]
    assert counts == [[30, 10, 0], [0, 21, 21], [15, 30, 15]]
    for part, items in enumerate(by_part(first + second + third + fourth, sizes)):
        alone = stream(sizes, len(items), weights=[other == part for other in range(3)])
        assert items == by_part(alone, sizes)[part]


def test_dropping_the_weights_uses_up_what_is_left():
    first, saved = consume([40, 20], None, 2, 3, 4, weights=[1, 2])
    second, saved = consume([40, 20, 9], saved, 1, 4, 3)
    third, saved = consume([40, 20, 9], saved, 1, 4, 99)
    assert sorted(first + second + third) == list(range(69))
    assert sorted(consume([40, 20, 9], saved, 3, 4, 99, total=138)[0]) == list(range(69))


def test_all_ranks_end_together_and_the_remainder_waits():
    seen, saved = consume([23], None, 3, 2, 99)
    rest, saved = consume([23], saved, 2, 2, 99)
    assert (len(seen), seen + rest) == (21, stream([23]))
    assert consume([23], saved, 1, 1, 99)[0] == []


@pytest.mark.parametrize(("batch_size", "drop_last", "consumed"), [(4, False, 10), (4, True, 8), (None, False, 10)])
def test_the_length_and_the_last_batch(batch_size, drop_last, consumed):
    sampler = sk.BlendedSampler(range(10))
    loader = DataLoader(range(10), batch_size, sampler=sampler, drop_last=drop_last)
    assert len(loader) == len(list(sampler.track(loader)))
    assert (sampler.state_dict()["consumed"], len(sampler)) == ((consumed,), 10 - consumed)


@pytest.mark.parametrize("billions", [1, 1000])
def test_a_far_position_needs_no_replay(billions):
    sizes, weights = [10**13, 10**13, 7], [5, 3, 2]
    sampler = sk.BlendedSampler(data_of(sizes), weights=weights, shuffle=False)
    consumed = tuple(weight * billions * 10**8 for weight in weights)  # a whole number of periods
    sampler.load_state_dict(sampler.state_dict() | {"consumed": consumed})
    assert sampler.state_dict()["consumed"] == consumed
    expected = [
        [(count + n) % size for n in range(10 * w)] for count, size, w in zip(consumed, sizes, weights, strict=True)
    ]
    assert by_part(list(itertools.islice(sampler, 100)), sizes) == expected


@pytest.mark.parametrize("weights", [[1e308, 1e308], [5e-324, 5e-324], torch.ones(2)])
def test_only_the_ratio_of_the_weights_counts(weights):
    assert stream([3, 4], 20, weights=weights) == stream([3, 4], 20, weights=[1, 1])
    assert by_part(stream([3, 4], 20, weights=[5e-324, 1e308]), [3, 4])[0] == []


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_prefetching_workers_and_another_world_size_and_blend(tmp_path):
    def job(rank, sizes, batch_size, steps):
        data = data_of(sizes)
        sampler = sk.BlendedSampler(data, weights=[2, 1, 0][: len(sizes)])
        loader = DataLoader(data, batch_size, sampler=sampler, num_workers=2, multiprocessing_context="fork")
        with sk.Checkpointer(tmp_path) as ckpt:
            start = ckpt.restore({"data": sampler}) or 0
            batches = sampler.track(loader)
            seen = torch.cat(list(itertools.islice(batches, steps))).tolist()
            ckpt.save(start + steps, {"data": sampler})
        return seen

    runs = [run_ranks(2, job, [31, 9], 3, 5), run_ranks(3, job, [31, 9], 2, 4), run_ranks(1, job, [31, 9, 4], 6, 2)]
    seen = [index for run in runs for turn in zip(*run, strict=True) for index in turn]
    assert seen == stream([31, 9], 66, weights=[2, 1])


def test_a_resume_in_the_second_epoch_keeps_its_shuffle(tmp_path):
    def job(rank, root, stop):
        sampler, seen = sk.BlendedSampler(range(20), total=60), []
        with sk.Checkpointer(root) as ckpt:
            start = ckpt.restore({"data": sampler}) or 0
            for step, batch in enumerate(sampler.track(DataLoader(range(20), sampler=sampler)), start + 1):
                seen.append(batch.item())
                if step == stop:
                    ckpt.save(step, {"data": sampler})
                    break
        return seen

    def runs(rank):
        return job(rank, tmp_path / "a", None), job(rank, tmp_path / "b", 15) + job(rank, tmp_path / "b", None)

    for unbroken, resumed in run_ranks(2, runs):
        assert resumed == unbroken and len(unbroken) == 30 and unbroken[:10] != unbroken[10:20]


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_load_inside_the_loop_drops_what_was_prefetched(workers):
    def job(rank):
        sampler, seen = sk.BlendedSampler(range(20)), []
        context = "fork" if workers else None
        loader = DataLoader(
            range(20), batch_sampler=BatchSampler(sampler, 2, False), multiprocessing_context=context, **workers
        )
        random_state = torch.get_rng_state()
        for step, batch in enumerate(sampler.track(loader), 1):
            seen += batch.tolist()
            if step == 2:
                saved = sampler.state_dict()
            if step == 5:
                sampler.load_state_dict(saved)
        assert torch.equal(torch.get_rng_state(), random_state)
        return seen

    assert run_ranks(1, job, init=False) == [stream([20])[:10] + stream([20])[4:]]


def test_a_loop_without_track_cannot_be_saved(tmp_path):
    sampler = sk.BlendedSampler(range(9))
    loader = DataLoader(range(9), 2, sampler=sampler)
    peeked = next(iter(loader))
    with pytest.raises(sk.CheckpointError, match=r"sampler\.track\(loader\)"):
        sk.save({"data": sampler}, tmp_path)
    assert torch.equal(next(sampler.track(loader)), peeked)
    assert sampler.state_dict()["consumed"] == (2,)


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        *[([3, 3], {"weights": [1, bad]}, "weight of dataset 1") for bad in (-1, math.nan, math.inf)],
        *[([3, 3], {"weights": bad}, "a number for each part") for bad in ([1], "12", {0: 1, 1: 1}, 1, [1, None])],
        ([3, 3], {"weights": [0, 0]}, "All weights are 0"),
        ([3, 0], {"weights": [1, 1]}, "Dataset 1 is empty"),
        ([0, 0], {}, "is empty"),
        ([3], {"rank": 0}, "both rank and world_size"),
        ([3], {"rank": 2, "world_size": 2}, "rank must be"),
        ([3], {"total": 1e9}, "total must be"),
        ([3], {"seed": -1}, "seed must be"),
    ],
)
def test_bad_arguments(sizes, options, message):
    with pytest.raises(sk.CheckpointError, match=message):
        sk.BlendedSampler(data_of(sizes), **options)


def test_loaders_and_datasets_that_cannot_be_tracked():
    with pytest.raises(sk.CheckpointError, match="a length and indices"):
        sk.BlendedSampler(ChainDataset([]))
    sampler = sk.BlendedSampler(range(9))
    for loader, message in [
        ([], "takes a DataLoader"),
        (DataLoader(range(9)), "does not read from this sampler"),
        (DataLoader(range(9), sampler=sampler, in_order=False), "in_order"),
        (DataLoader(range(10), sampler=sampler), "the same one"),
    ]:
        with pytest.raises(sk.CheckpointError, match=message):
            sampler.track(loader)


@pytest.mark.parametrize(
    ("sizes", "change", "message"),
    [
        ([5], {}, "weight of 0"),
        ([5, 7], {}, "Dataset 1 had 6 samples"),
        ([5, 6], {"seed": 1}, "seed=1"),
        ([5, 6], {"shuffle": False}, "shuffle=False"),
        ([5, 6], {"consumed": (1,)}, "not the state"),
        ([5, 6], {"origin": (9, 9)}, "not the state"),
    ],
)
def test_a_state_that_would_repeat_or_skip_samples_is_refused(sizes, change, message):
    saved = consume([5, 6], None, 1, 4, 1)[1]
    with pytest.raises(sk.StateError, match=message):
        sk.BlendedSampler(data_of(sizes)).load_state_dict(saved | change)
