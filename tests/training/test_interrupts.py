"""Ctrl-C, or a signal whose handler saves, at each line of shardkeep that the calling thread runs."""

import contextlib
import gc
import logging
import os
import signal
import socket
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from async_saves import held, hurry
from ranks import run_ranks

import shardkeep as sk
from shardkeep._comm import collective, process_groups, store_host
from shardkeep._save import async_save
from shardkeep._save.pipeline import Save

PACKAGE = os.path.dirname(sk.__file__) + os.sep
#: The files in which a rank could fall out of step with the others.
SHARED = ("_api/", "_comm/", "_training/", "_save/async_save", "_save/pipeline", "_save/commit", "_load/pipeline")
#: The files that only compute. Two scenarios cover them, and the rest leave them out.
COMPUTING = ("_state/", "_formats/", "_mapping/", "_torch_internals", "_core/keys", "_core/planner", "_core/t")


class Lines:
    """Runs `action` in each `with` block, at the next line that no earlier block has come to, or one in `stride`."""

    def __init__(self, action, wanted, stride=1):
        self._action, self._wanted, self._stride, self.seen, self.hit = action, wanted, stride, set(), None

    def _call(self, frame, event, arg):
        name = frame.f_code.co_filename
        return self._line if name.startswith(PACKAGE) and self._wanted(name.removeprefix(PACKAGE)) else None

    def _line(self, frame, event, arg):
        line = frame.f_code.co_filename.removeprefix(PACKAGE), frame.f_lineno
        if event == "line" and not self.hit and line not in self.seen:
            self.seen.add(line)
            if (len(self.seen) - 1) % self._stride == 0:
                self.hit = line
                sys.settrace(None)
                self._action()
        return self._line

    def __enter__(self):
        self.hit = None
        sys.settrace(self._call)

    def __exit__(self, *_):
        sys.settrace(None)


class Run:
    """A run in which every value of a step is its number. Each scenario prepares a call, and returns it."""

    def __init__(self, root, rank=0, world_size=1):
        self.root, self.rank, self.world_size, self.step, self.trial = root, rank, world_size, 0, 0
        self.weight = torch.nn.Parameter(torch.zeros(4))
        self.weight.grad = torch.zeros(4)
        self.optimizer = torch.optim.SGD([self.weight], lr=1)
        self.state = {"x": sk.Shard(torch.zeros(4), (4 * world_size,), (4 * rank,)), "w": self.weight}
        self.ckpt, self.stepped = None, threading.Event()
        self.open()
        self.ckpt.save(self.advance(), self.state).wait()
        sk.save(self.state, root / "plain")

    def open(self, **options):
        if self.ckpt:
            self.ckpt.close()
            self.trial += 1
        self.ckpt = sk.Checkpointer(self.root / f"run{self.trial}", keep_last=2, timeout=20, **options)

    def advance(self):
        self.step += 1
        self.state["x"].tensor.fill_(self.step)
        self.weight.data.fill_(self.step)
        self.state["step"] = self.step
        return self.step

    def save(self):
        self.ckpt.save(self.advance(), self.state)  # still pending, so the next waits for it
        step = self.step + 1
        return lambda: self.ckpt.save(step, self.state)

    def first_save(self):
        self.open(local_dir=self.root / f"local{self.trial}", files={"notes": __file__})
        return lambda: self.ckpt.save(self.step, self.state)

    def wait(self):
        self.ckpt.save(self.advance(), self.state)
        return self.ckpt.wait

    def after_step(self):
        self.open(preemption=True)
        signal.raise_signal(signal.SIGTERM)
        while self.world_size > 1 and not self.ckpt._agreement._agreed:
            threading.Event().wait(0.002)
        return lambda: self.ckpt.after_step(self.step, self.state)

    def close(self):
        self.open(local_dir=self.root / f"local{self.trial}", upload_every=2, preemption=True)
        self.ckpt.save(self.advance(), self.state)
        return self.ckpt.close

    def restore(self):
        self.advance()
        return lambda: self.ckpt.restore(self.state)

    def blocking_save(self):
        return lambda: sk.save(self.state, self.root / "plain", overwrite=True, timeout=20)

    def save_async(self):
        self.state["optimizer"] = self.optimizer
        return lambda: sk.save_async(self.state, self.root / "plain", overwrite=True, overlap=True, timeout=20).wait()

    def load(self):
        self.advance()
        return lambda: sk.load(self.state, self.root / "plain", timeout=20)

    def gated_step(self):
        """The plan is late, so the step copies the weights itself."""

        def late_plan(*args):
            while not (phase.free.is_set() or stepped.wait(0.002)):
                pass
            return Save.plan(pending._saving, *args)

        def step():
            try:
                self.optimizer.step()
            finally:
                stepped.set()

        hurry(0)
        self.state["optimizer"] = self.optimizer
        stepped = self.stepped = threading.Event()
        with held(Save, "run"):
            pending = sk.save_async(self.state, self.root / "plain", overwrite=True, overlap=True)
            phase, pending._saving.plan = pending._staging._step, late_plan
        return step

    def check(self, scenario):
        """Change the state, as a loop would. Then a save must work, and every checkpoint must be of one step."""
        if scenario == "gated_step":
            self.optimizer.step()
        elif scenario == "save_async":
            async_save._before_step()
        elif scenario == "after_step":  # at the same step, since another rank may have been told to stop at it
            assert self.ckpt.after_step(self.step, self.state) and self.step in self.ckpt.steps()
        step = self.advance()
        if scenario == "close":
            self.ckpt.close()
            assert sk.read(self.ckpt.path(step - 1))["step"] == step - 1 and "local" not in self.ckpt.path(step - 1)
            self.open()
        self.ckpt.save(step := self.advance(), self.state).wait()
        assert not async_save.exit_status.unseen
        if scenario == "first_save":
            self.ckpt.close()
        assert sk.read(self.ckpt.path(step))["step"] == step
        for path in [self.root / "plain", *map(self.ckpt.path, self.ckpt.steps())]:
            saved = sk.read(path)
            assert {*saved["x"].tolist(), *saved["w"].tolist()} == {saved["step"]}, path


SCENARIOS = [
    "save",
    "first_save",
    "wait",
    "after_step",
    "close",
    "restore",
    "blocking_save",
    "save_async",
    "load",
    "gated_step",
]


def lines_of(scenario, action, stride):
    """The scenarios that mostly wait have few lines, and take them all."""
    computes, waits = scenario in ("blocking_save", "load"), scenario in ("wait", "close", "gated_step")
    return Lines(action, lambda name: computes or not name.startswith(COMPUTING), 1 if waits else stride)


def quieten():
    logging.getLogger("shardkeep").setLevel(logging.CRITICAL)
    collective._GRACE = 0.05


def ctrl_c():
    raise KeyboardInterrupt


@contextlib.contextmanager
def naming(lines):
    try:
        yield
    except BaseException as error:
        raise AssertionError(f"after the line {lines.hit}") from error


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_ctrl_c_at_each_line(quick_folder, stride, scenario):
    def job(rank, root):
        quieten()
        run, lines, collector = (
            Run(root),
            lines_of(scenario, ctrl_c, stride),
            (gc.isenabled(), gc.get_threshold()),
        )
        while True:
            with naming(lines):
                call, interrupted = getattr(run, scenario)(), False
                try:
                    with lines:
                        call()
                except KeyboardInterrupt:
                    interrupted = True
                    run.check(scenario)
                assert interrupted == bool(lines.hit)
                if not interrupted:
                    return len(lines.seen)
                assert (gc.isenabled(), gc.get_threshold()) == collector

    assert run_ranks(1, job, quick_folder(), deadline=170)[0] > 15


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_handler_that_saves_at_each_line(quick_folder, stride, scenario):
    def job(rank, root):
        def handler():
            run.stepped.set()
            try:
                run.ckpt.save(run.step, run.state)
                run.ckpt.wait()
                outcomes.add("saved")
            except sk.CheckpointError as error:
                assert "in the middle of another call" in str(error) or "is closed" in str(error)
                outcomes.add("refused")

        quieten()
        run, lines, outcomes = Run(root), lines_of(scenario, handler, stride), set()
        while True:
            with naming(lines):
                call = getattr(run, scenario)()
                with lines:
                    call()
                run.check(scenario)
                if not lines.hit:
                    return outcomes

    assert run_ranks(1, job, quick_folder(), deadline=170) == [{"saved", "refused"}]


@pytest.mark.parametrize(
    ("scenario", "victim"),
    [
        ("save", 1),
        ("first_save", 0),
        ("after_step", 1),
        ("restore", 1),
        ("blocking_save", 0),
        ("blocking_save", 1),
        ("load", 0),
    ],
)
def test_ctrl_c_at_each_line_of_one_rank_leaves_the_ranks_in_step(quick_folder, stride, scenario, victim):
    def job(rank, root):
        quieten()
        run, lines = Run(root, rank, 2), Lines(ctrl_c, lambda name: rank == victim and name.startswith(SHARED), stride)
        channel, unmade = process_groups._channel_of(dist.group.WORLD), 0
        while True:
            with naming(lines):
                call, interrupted = getattr(run, scenario)(), False
                calls = channel.calls
                try:
                    with lines:
                        call()
                except KeyboardInterrupt:
                    interrupted = True
                except sk.CheckpointError as error:
                    assert rank != victim and error.ranks == [victim] and "KeyboardInterrupt" in str(error)
                assert interrupted == bool(lines.hit)
                if channel.calls == calls:  # as if the interrupt had come just before the call
                    unmade += 1
                    call()
                run.check(scenario)
                dist.broadcast(more := torch.tensor(int(interrupted)), victim)
                if not more:
                    return len(lines.seen), unmade

    seen, unmade = run_ranks(2, job, quick_folder(), deadline=170)[victim]
    assert unmade < 50 < seen - unmade


def test_ctrl_c_in_the_search_for_the_store_closes_no_socket_of_the_program():
    lines = Lines(ctrl_c, lambda name: name == "_comm/store_host.py")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        while not lines.seen or lines.hit:
            with contextlib.suppress(KeyboardInterrupt), lines:
                assert store_host._listening_port(server.fileno()) == port
            gc.collect()
            assert server.getsockname()[1] == port
