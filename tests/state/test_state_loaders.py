"""A stateful loader that is put in a state as it is resumes at the right batch, or raises."""

import itertools

import pytest
import torch
import torch.distributed as dist
from ranks import HUGGING_FACE, as_under_torchrun, run_ranks
from torch.utils.data import DataLoader, DistributedSampler
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import shardkeep as sk

pytestmark = pytest.mark.filterwarnings("ignore")
DATA = list(range(72))
PRELOAD = HUGGING_FACE


def torchdata_loaders():
    own = DATA[dist.get_rank() :: dist.get_world_size()]
    return {
        "distributed": StatefulDataLoader(DATA, 6, sampler=DistributedSampler(DATA)),
        "stateful sampler": StatefulDataLoader(DATA, 6, sampler=StatefulDistributedSampler(DATA)),
        "own data": StatefulDataLoader(own, 6),
        "sampler": StatefulDistributedSampler(DATA),
        "nodes": nodes.Loader(nodes.IterableWrapper(own)),
    }


def prepared(workers=0, **options):
    from accelerate import Accelerator, DataLoaderConfiguration

    loading = DataLoaderConfiguration(use_stateful_dataloader=True, **options)
    loader = DataLoader(DATA, 6, num_workers=workers, multiprocessing_context="fork" if workers else None)
    return Accelerator(cpu=True, dataloader_config=loading).prepare(loader)


def accelerate_loaders():
    return {"whole": prepared(), "workers": prepared(workers=1), "dispatched": prepared(dispatch_batches=True)}


def take(batches, count=None):
    return [torch.as_tensor(batch).tolist() for batch in itertools.islice(batches, count)]


def launch(world_size, make, job):
    def on_rank(rank):
        as_under_torchrun(rank)
        return job()

    return run_ranks(world_size, on_rank, init=make is torchdata_loaders)


@pytest.mark.parametrize("make", [torchdata_loaders, accelerate_loaders])
@pytest.mark.parametrize(("saving", "loading"), [(2, 1), (1, 2)])
def test_equal_positions_resume_only_at_their_own_world_size(tmp_path, make, saving, loading):
    def save():
        loaders = make()
        running = {name: iter(loader) for name, loader in loaders.items()}
        for batches in running.values():
            take(batches, 2)
        sk.save(loaders, tmp_path / "first")
        rest = {name: take(batches) for name, batches in running.items()}
        for source, copy in [("first", "second"), ("second", "third")]:  # no batch between a load and a save
            loaders = make()
            sk.load(loaders, tmp_path / source)
            sk.save(loaders, tmp_path / copy)
        assert all(rest.values()) and {name: take(loader) for name, loader in loaders.items()} == rest

    def load():
        for name, loader in make().items():
            with pytest.raises(sk.StateError, match=f"'{name}' differs by rank"):
                sk.load({name: loader}, tmp_path / "first")
        loaders = make()
        sk.load(loaders, tmp_path / "first", per_rank="keep")
        assert list(map(take, loaders.values())) == list(map(take, make().values()))

    launch(saving, make, save)
    launch(loading, make, load)


def test_split_batches_go_on_at_any_world_size(tmp_path):
    def job(steps):
        state = {"loader": prepared(split_batches=True)}
        with sk.Checkpointer(tmp_path) as checkpointer:
            step = checkpointer.restore(state) or 0
            batches = take(state["loader"], steps)
            checkpointer.save(step + 1, state)
        return batches

    samples = []
    for size, steps in [(1, 2), (2, 0), (3, 2), (1, 0), (2, 3)]:
        for parts in zip(*launch(size, None, lambda steps=steps: job(steps)), strict=True):
            samples += itertools.chain(*parts)
    assert samples == DATA[:42]


def test_a_loader_is_refused_as_the_whole_state(tmp_path):
    with pytest.raises(sk.StateError, match="needs a key"):
        sk.save(StatefulDataLoader(DATA), tmp_path)
