"""A replica joins a real torchft quorum, and is healed through our transport."""

import importlib.util
import pickle
from datetime import timedelta
from unittest import mock

import pytest

if importlib.util.find_spec("torchft") is None:
    pytest.skip("needs torchft", allow_module_level=True)

import doc_pages
import torch
from faults import attempt, mark, wait_for
from ranks import run_ranks, serve_store
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

TIMEOUT = timedelta(seconds=30)
PRELOAD = ("shardkeep.integrations.torchft",)


def test_a_replica_that_joins_ends_bit_equal(tmp_path):
    (page,) = doc_pages.blocks_of("docs/torchft.md")

    def replica(number):
        import torchft
        from torchft._torchft import LighthouseServer

        if number == 0:
            lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=1, join_timeout_ms=100)
            (tmp_path / "address").write_text(f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}")
        else:
            wait_for(tmp_path / "trained")
        torch.manual_seed(number)
        model, store = torch.nn.Linear(8, 8), serve_store()
        optimizer = torch.optim.AdamW(model.parameters())

        def load(state):
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])

        options = {"pg": torchft.ProcessGroupGloo(TIMEOUT), "min_replica_size": 1, "replica_id": f"replica{number}"}
        options |= {"state_dict": lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()}}
        options |= {"load_state_dict": load, "store_addr": "127.0.0.1", "store_port": store.port, "rank": 0}
        options |= {"world_size": 1, "lighthouse_addr": (tmp_path / "address").read_text(), "hostname": "127.0.0.1"}
        exec(page, names := {"options": options, "host": "127.0.0.1"})
        manager, together = names["manager"], 0
        wrapped, stepper = torchft.DistributedDataParallel(manager, model), torchft.Optimizer(manager, optimizer)
        with mock.patch.object(pickle, "loads", None), mock.patch.object(torch, "load", None):
            while together < 3:
                stepper.zero_grad()
                wrapped(torch.randn(4, 8)).square().sum().backward()
                stepper.step()
                together += manager.num_participants() == 2
                if manager.current_step() == 5:
                    mark(tmp_path / "trained")
        mark(tmp_path / f"done{number}")
        wait_for(tmp_path / "done0", tmp_path / "done1")
        manager.shutdown()
        moments = [each for slots in optimizer.state.values() for each in slots.values()]
        return manager.current_step(), [each.detach() for each in (*model.parameters(), *moments)]

    (step, first), (other_step, second) = run_ranks(2, replica, init=False, preload=PRELOAD)
    assert step == other_step > 5 and len(first) == len(second) == 8 and all(map(torch.equal, first, second))


def test_dtensors_come_back_on_the_receivers_mesh():
    def run(rank):
        from shardkeep.integrations.torchft import ShardkeepTransport

        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
        whole = torch.arange(15.0).view(5, 3)
        state = {"w": distribute_tensor(whole, mesh, [Replicate(), Shard(0)]), "step": 3}
        state["list"] = [distribute_tensor(whole, mesh["tp"], [Shard(1)])]
        sender, receiver, bare = (ShardkeepTransport("127.0.0.1", meshes=each) for each in ([mesh], [mesh], []))
        assert "meshes=" in attempt(bare.send_checkpoint, [1], 3, state, TIMEOUT).message
        sender.send_checkpoint(dst_ranks=[1], step=3, state_dict=state, timeout=TIMEOUT)
        got = receiver.recv_checkpoint(src_rank=0, metadata=sender.metadata(), step=3, timeout=TIMEOUT)
        assert torch.equal((got["w"] + state["w"]).full_tensor(), 2 * whole) and got["step"] == 3
        assert torch.equal((got["list"][0] + state["list"][0]).full_tensor(), 2 * whole)
        soon = timedelta(seconds=0.3)
        assert "No version" in attempt(receiver.recv_checkpoint, 0, sender.metadata(), 4, soon).message
        sender.disallow_checkpoint()
        assert "No version" in attempt(receiver.recv_checkpoint, 0, sender.metadata(), 3, soon).message
        for each in sender, receiver, bare:
            each.shutdown()

    run_ranks(2, run, preload=PRELOAD)
