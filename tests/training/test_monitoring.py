"""What a user sees of a save or a load: its log line, its phases, and an error about many keys."""

import logging
import re
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from ranks import run_ranks

import shardkeep as sk


def state():
    return {"w": torch.ones(1000)}


def test_each_save_and_load_logs_one_line_on_rank_0(tmp_path):
    def work(rank):
        lines, logger = [], logging.getLogger("shardkeep")
        logger.addHandler(mock.Mock(level=0, handle=lambda record: lines.append(record.getMessage())))
        logger.setLevel(logging.INFO)
        sk.save(state(), tmp_path / "a")
        sk.save_async(state(), tmp_path / "b").wait()
        sk.load(state(), tmp_path / "b")
        with sk.Checkpointer(tmp_path / "run") as ckpt:
            ckpt.save(7, state())
            ckpt.restore(state())
        return [line.replace(f"{tmp_path}/", "").split(":")[0].split(" in ")[0] for line in lines]

    saves = ["Saved a checkpoint to a", "Saved a checkpoint to b"]
    expected = [*saves, "Loaded b", "Saved step 7 to run/step-00000007", "Loaded run/step-00000007"]
    assert run_ranks(2, work) == [expected, []]


def test_what_acts_alone_logs_one_line_too(tmp_path, caplog):
    with sk.Publisher(tmp_path / "versions") as publisher:
        publisher.publish(3, {"model": state()})
    sk.save(state(), tmp_path / "a")
    caplog.set_level(logging.INFO, "shardkeep")
    sk.read(tmp_path / "a")
    sk.convert(tmp_path / "a", tmp_path / "b", to="shardkeep")
    sk.Subscriber(tmp_path / "versions").pull_folder(tmp_path / "c")
    dict(sk.Subscriber(tmp_path / "versions").pull_tensors()[1])
    lines = [each.getMessage().replace(f"{tmp_path}/", "") for each in caplog.records if each.levelname == "INFO"]
    expected = ["Loaded a", "Converted a to b", "Pulled version 3 to c", "Pulled the tensors of version 3"]
    assert [line.split(":")[0].split(" in ")[0] for line in lines] == expected


def test_on_save_gets_the_phases_and_the_slowest_rank(tmp_path):
    def work(rank):
        calls = []
        with sk.Checkpointer(tmp_path, on_save=calls.append) as ckpt:
            report = ckpt.save(1, state()).wait()
        assert isinstance(calls[0], sk.SaveMetrics) and isinstance(report, sk.SaveReport)
        assert calls[0].phases | {"pause": calls[0].pause} == report.seconds
        return list(calls[0].phases), calls[0].slowest_rank == report.slowest_rank

    assert run_ranks(2, work) == [(["wait", "plan", "stage", "write", "commit"], True)] * 2


@pytest.mark.clocked
@pytest.mark.parametrize("save", [sk.save, lambda *args: sk.save_async(*args).wait()])
def test_the_wait_for_the_save_before_is_counted(tmp_path, save):
    called = threading.Event()

    def on_save(metrics):
        called.wait(60)
        time.sleep(0.3)

    with sk.Checkpointer(tmp_path / "run", on_save=on_save) as ckpt, torch.profiler.profile() as profile:
        ckpt.save(1, state())
        called.set()
        seconds = save(state(), tmp_path / "ckpt").seconds
    assert seconds.get("pause", seconds["wait"]) >= seconds["wait"] > 0.1
    assert "shardkeep.wait" in {event.name for event in profile.events()}


@pytest.mark.clocked
@pytest.mark.parametrize("api", ["dcp", "megatron"])
def test_a_blocking_save_of_an_integration_counts_the_wait(tmp_path, caplog, api):
    import torch.distributed.checkpoint as dcp

    from shardkeep.integrations.dcp import ShardkeepWriter
    from shardkeep.megatron import dist_checkpointing

    caplog.set_level(logging.INFO, "shardkeep")
    with sk.Checkpointer(tmp_path / "run", on_save=lambda metrics: time.sleep(1)) as ckpt:
        ckpt.save(1, state())
        if api == "dcp":
            dcp.save(state(), storage_writer=ShardkeepWriter(tmp_path), no_dist=True)
        else:
            dist_checkpointing.save(state(), tmp_path)
    assert float(re.search(r"Saved a checkpoint.*\(wait ([\d.]+)", caplog.text)[1]) > 0.1


@pytest.mark.clocked
def test_a_rank_that_calls_late_is_the_slowest(tmp_path):
    def work(rank):
        slowest = []
        for late in (1, 0):
            torch.distributed.barrier()
            time.sleep(1.0 * (rank == late))
            slowest.append(sk.save(state(), tmp_path / str(late)).slowest_rank)
        return slowest

    assert run_ranks(2, work) == [[1, 0]] * 2


@pytest.mark.clocked
@pytest.mark.parametrize("save", [sk.save, lambda *args: sk.save_async(*args).wait()])
def test_a_rank_whose_state_dict_is_slow_is_the_slowest(tmp_path, save):
    def work(rank):
        def slowest(late):
            slow = SimpleNamespace(state_dict=lambda: time.sleep(0.5 * (rank == late)) or {}, load_state_dict=print)
            return save(state() | {"slow": slow}, tmp_path / str(late)).slowest_rank

        return [slowest(1), slowest(0)]

    assert run_ranks(2, work) == [[1, 0]] * 2


def test_the_profiler_shows_the_phases(tmp_path):
    with torch.profiler.profile() as profile:
        sk.save(state(), tmp_path / "a")
        sk.save_async(state(), tmp_path / "b").wait()
        sk.load(state(), tmp_path / "a")
    names = {event.name.removeprefix("shardkeep.") for event in profile.events() if "shardkeep" in event.name}
    assert names == {"save.plan", "save.write", "save.commit", "save.pause", "load.plan", "load.read", "load.restore"}


def test_no_range_is_made_without_a_profiler(tmp_path):
    with mock.patch("torch.profiler.record_function") as ranges, mock.patch("torch.cuda.nvtx.range_push") as pushes:
        sk.save(state(), tmp_path)
    assert not ranges.called and pushes.called == torch.cuda.is_initialized()


def test_nvtx_gets_the_phases_of_the_background_too(tmp_path):
    depths, names = {}, set()

    def move(by, name=None):
        depths[threading.get_ident()] = depths.get(threading.get_ident(), 0) + by
        names.add(name)

    with mock.patch("shardkeep._io.phases.torch") as seen:
        seen.cuda.nvtx.range_push, seen.cuda.nvtx.range_pop = lambda name: move(1, name), lambda: move(-1)
        sk.save_async(state(), tmp_path).wait()
    assert names - {None} == {f"shardkeep.save.{name}" for name in ("pause", "plan", "stage", "write", "commit")}
    assert list(depths.values()) == [0, 0]


def test_an_error_about_many_keys_gives_each_piece_of_advice_once(tmp_path):
    names = [f"model.layers.{number}.self_attn.q_proj.weight" for number in range(40)]
    sk.save({name: torch.ones(2) for name in names[:20]}, tmp_path)
    with pytest.raises(sk.StateError) as raised:
        sk.load({name: torch.ones(2).bfloat16() for name in names}, tmp_path)
    message = str(raised.value)
    assert message.count("cast=True") == message.count("allow_missing=") == 1
    assert names[0] in message and names[20] in message and "and 15 more" in message
    assert max(map(len, message.splitlines()[1:])) <= 120


def test_other_errors_about_many_keys_fit_a_terminal(tmp_path):
    names = [f"model.layers.{number}.self_attn.q_proj.parametrizations.weight" for number in range(40)]

    def work(rank):
        def check_finite():
            with sk.Checkpointer(tmp_path / "run", check_finite=True) as ckpt:
                ckpt.save(1, {name: torch.full((2,), torch.nan) for name in names})

        for size in (2, 3):
            sk.save({name: torch.ones(size) for name in names}, tmp_path / str(size))
        widths = []
        for fail in (
            check_finite,
            lambda: sk.save({name: torch.full((2,), rank) for name in names}, tmp_path / "replicas"),
            lambda: sk.average([tmp_path / "2", tmp_path / "3"], tmp_path / f"mean-{rank}"),
        ):
            with pytest.raises(sk.StateError, match=names[0]) as raised:
                fail()
            widths.append(max(map(len, str(raised.value).replace(str(tmp_path), "").splitlines())))
        return max(widths)

    assert max(run_ranks(2, work)) <= 200
