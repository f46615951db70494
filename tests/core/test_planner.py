"""Plans for made-up ranks, checked by counting what each rank would write."""

import random
from collections import Counter

import numpy as np
import pytest
from models import random_tiling

from shardkeep._core import planner
from shardkeep._core.boxes import Box, whole
from shardkeep._core.plans import UNKNOWN_TIE, BranchItem, Cut, Rule, TensorItem
from shardkeep._core.tree import chunk_of
from shardkeep._core.union import RankGroup
from shardkeep._errors import StateError


def make_plan(ranks, ties=None):
    """From each rank's cuts by key: the plan, and the seats and chunks of each key on each rank."""
    rank_groups = {}
    for rank, cuts in enumerate(ranks):
        tied = ties[rank] if ties else {}
        structure = {"": BranchItem("dict")}
        structure |= {
            key: TensorItem("float32", n, Rule.STRICT, -1, tied.get(key, ""), False) for n, key in enumerate(cuts)
        }
        rank_group = rank_groups.setdefault(tuple(structure.items()), RankGroup(structure, contents=[[]]))
        rank_group.ranks.append(rank)
        rank_group.geometries.append(list(cuts.values()))
    plan, work = planner.plan_save(list(rank_groups.values())), []
    for rank_group in rank_groups.values():
        for rank in rank_group.ranks:
            for key, assignment in plan.assignments[rank_group].tensors.items():
                for box, replica_index in zip(
                    ranks[rank][key].boxes, plan.replica_indexes[rank].get(assignment.group, ()), strict=True
                ):
                    work.append(
                        (
                            key,
                            rank,
                            replica_index,
                            chunk_of(
                                box,
                                replica_index.index,
                                replica_index.holders,
                                assignment.turn,
                                assignment.split,
                            ),
                        )
                    )
    return plan, work


def chunks_for_readers(plan, key):
    node = plan.tree[key]
    if node.layout is None:
        return [(whole(node.shape), node.rank)]
    layout = plan.layouts[node.layout]
    return [chunk for index in range(len(layout.holders)) for chunk in layout.chunks(index, node.turn, node.split)]


@pytest.mark.parametrize("smallest_part", [4, 64, 1 << 20])
def test_each_element_is_written_once_where_readers_look_for_it(smallest_part, monkeypatch):
    monkeypatch.setattr(planner, "_SMALLEST_PART", smallest_part)
    rng = random.Random(smallest_part)
    for _ in range(100):
        ranks = [{} for _ in range(rng.randint(1, 7))]
        shapes = {f"t{n}": tuple(rng.randint(1, 7) for _ in range(rng.randrange(4))) for n in range(8)}
        for key, shape in shapes.items():
            held = [[] for _ in ranks]
            for box in random_tiling(rng, whole(shape), rng.randrange(4)):
                for boxes in rng.sample(held, rng.randint(1, len(ranks))):
                    boxes.append(box)
            for cuts, boxes in zip(ranks, held, strict=True):
                if boxes or rng.random() < 0.5:
                    cuts[key] = Cut(shape, tuple(boxes))
        plan, work = make_plan(ranks)
        for key, shape in shapes.items():
            written = [(chunk, rank) for name, rank, _, chunk in work if name == key and chunk]
            counts = np.zeros(shape, int)
            for chunk, _ in written:
                counts[chunk.within(whole(shape))] += 1
            assert (counts == 1).all()
            assert sorted(written) == sorted(chunks_for_readers(plan, key))


@pytest.mark.parametrize("shards", [1, 4])
def test_replicas_share_the_writing(shards):
    rng = random.Random(0)
    rows = [50_000, *(rng.randint(1, 3000) for _ in range(200))]
    ranks = [
        {
            f"t{n}": Cut((size * shards, 1024), (Box((rank % shards * size, 0), (size, 1024)),))
            for n, size in enumerate(rows)
        }
        for rank in range(6 * shards)
    ]
    loads = Counter()
    for _, rank, _, chunk in make_plan(ranks)[1]:
        loads[rank] += chunk.numel if chunk else 0
    assert max(loads.values()) < 1.02 * min(loads.values())


@pytest.mark.parametrize(("families", "compared"), [((1, 1), False), ((1, 2), True), ((0, 0), True), ((0, 1), True)])
def test_only_declared_replicas_go_uncompared(families, compared):
    _, work = make_plan([{"w": Cut((2,), (whole((2,)),), family)} for family in families])
    assert [replica_index.compare for _, _, replica_index, _ in work] == [compared] * 2


@pytest.mark.parametrize(("second", "same_as"), [("a", "a"), ("", None)])
def test_a_tie_holds_only_if_all_ranks_with_data_see_it(second, same_as):
    cuts = [Cut((2,), boxes) for boxes in ((Box((0,), (1,)),), (Box((1,), (1,)),), ())]
    ties = [{"b": "a"}, {"b": second}, {"a": UNKNOWN_TIE, "b": UNKNOWN_TIE}]
    plan, work = make_plan([{"a": cut, "b": cut} for cut in cuts], ties)
    assert plan.tree["b"].same_as == same_as
    assert {key for key, *_ in work} == ({"a"} if same_as else {"a", "b"})


@pytest.mark.parametrize(("rows", "fault"), [(1, r"gap.*\[1401\]"), (3, r"overlap.*\[1402\]")])
def test_one_wrong_shard_among_many_is_found(rows, fault):
    ranks = [{"w": Cut((2048,), (Box((2 * rank,), (rows if rank == 700 else 2,)),))} for rank in range(1024)]
    with pytest.raises(StateError, match=f"'w'.*{fault}"):
        make_plan(ranks)
