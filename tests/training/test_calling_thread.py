"""What a save leaves alone in the calling process: its thread's deadline, its collector and its exit status."""

import gc
import signal
import subprocess
import sys
import threading

import pytest
import storage_faults as faults
import torch
from async_saves import held
from models import refusal
from runs import fill, folder, state_at

import shardkeep as sk
from shardkeep._save.local_plan import LocalPlan
from shardkeep._save.staging import StagedPayload


def use_everything(place):
    (place / "notes").write_text("text")
    state, files = state_at(1), {"notes": place / "notes"}
    yield "save", lambda: sk.save(state, place / "a", files=files)
    yield "save_async", lambda: sk.save_async(state, place / "b", files=files).wait()
    yield "load", lambda: sk.load(state, place / "a")
    yield "read", lambda: sk.read(place / "a")
    yield "exists", lambda: sk.exists(place / "a")
    yield "verify", lambda: sk.verify(place / "a")
    yield "strip", lambda: sk.strip(place / "a", drop="value")
    made = []
    yield "Checkpointer", lambda: made.append(sk.Checkpointer(place / "run", local_dir=place / "local", files=files))
    yield "restore of nothing", lambda: made[0].restore(state)
    yield "a step", lambda: made[0].save(1, state).wait()
    yield "steps and path", lambda: (made[0].steps(), made[0].path(1))
    yield "restore", lambda: made[0].restore(state)
    yield "close", made[0].close
    yield "follow", lambda: list(sk.follow(place / "run", idle_timeout=0))


def test_no_storage_call_runs_on_the_calling_thread(tmp_path):
    def note(call, proceed):
        (own if threading.current_thread() is threading.main_thread() else others).append((name, *call[:2]))
        return proceed()

    own, others = [], []
    for name, call in use_everything(tmp_path):  # noqa: B007
        with faults.intercepting(tmp_path, note, also=("close", "readlink", "fstat", "access")):
            call()
    assert own == [] and len(others) > 100


CALLS = {
    "files=": lambda frozen, sound, _: sk.save_async(
        {"a": 1}, sound / "a", files={"f": frozen / "f"}, timeout=1
    ).wait(),
    "Checkpointer": lambda frozen, sound, _: sk.Checkpointer(frozen, local_dir=sound, timeout=1),
    "local_dir": lambda frozen, sound, _: sk.Checkpointer(sound, local_dir=frozen, timeout=1),
    "steps": lambda frozen, sound, ckpt: ckpt.steps(),
    "restore": lambda frozen, sound, ckpt: ckpt.restore(state_at(0)),
    "exists": lambda frozen, sound, _: sk.exists(folder(frozen, 1), timeout=1),
    "follow": lambda frozen, sound, _: next(sk.follow(frozen, timeout=1)),
}


@pytest.mark.clocked
@pytest.mark.parametrize("name", CALLS)
def test_a_frozen_mount_is_an_error_on_time(tmp_path, name):
    def freeze(call, proceed):
        assert thawed.wait(30), "the caller waited for the mount"
        return proceed()

    frozen, thawed = tmp_path / "frozen", threading.Event()
    fill(frozen, [1])
    (frozen / "f").write_text("text")
    ckpt = sk.Checkpointer(frozen, timeout=1)
    with faults.intercepting(frozen, freeze):
        try:
            assert "No progress in 1 s" in refusal(CALLS[name], frozen, tmp_path / "sound", ckpt)
        finally:
            thawed.set()


def test_a_collector_that_is_turned_off_during_a_save_stays_off(tmp_path):
    class TurnsItOff:
        def state_dict(self):
            gc.disable()
            return {}

        def load_state_dict(self, state):
            pass

    try:
        sk.save({"a": TurnsItOff(), "w": torch.ones(3)}, tmp_path / "a")
        assert not gc.isenabled()
        gc.enable()
        with held(LocalPlan, "_rank_node") as planning:  # on the save's thread, inside its pause of the collector
            saver = threading.Thread(target=sk.save, args=({"own": sk.PerRank(1)}, tmp_path / "b"))
            saver.start()
            assert planning.wait(20)
            gc.disable()
        saver.join()
        assert not gc.isenabled()
    finally:
        gc.enable()


SCRIPT = """
import atexit, contextlib, os, sys
import shardkeep as sk

os.chdir(sys.argv[1])
open("file", "w").close()
log = open("log", "w")
log.write("kept")
atexit.register(print, "at exit")
{}
"""
ENDINGS = {
    "sk.save_async({'a': 1}, 'file/a')": 1,
    "sk.Checkpointer('file/run').save(1, {'a': 1}); sys.exit(0)": 1,
    "sk.Checkpointer('file/run', local_dir='local').save(1, {'a': 1})": 1,
    "sk.save_async({'a': 1}, 'a')": 0,
    "with contextlib.suppress(sk.CheckpointError): sk.save_async({'a': 1}, 'file/a').wait()": 0,
    "c = sk.Checkpointer('run', continue_on_failure=True); c.save(1, {'a': object()}); c.save(2, {'a': 1})": 0,
}


@pytest.mark.parametrize(("ending", "status"), ENDINGS.items(), ids=range(len(ENDINGS)))
def test_a_failure_that_the_script_never_saw_sets_its_exit_status(tmp_path, ending, status):
    line = [sys.executable, "-c", SCRIPT.format(ending), tmp_path]
    done = subprocess.run(line, capture_output=True, text=True, timeout=90)
    assert (done.returncode, "never waited for" in done.stderr) == (status, bool(status)), done.stderr
    assert done.stdout == "at exit\n" and (tmp_path / "log").read_text() == "kept"


def test_ctrl_c_while_python_waits_for_a_save_sets_the_exit_status(tmp_path):
    ending = """
import signal, threading, time
from shardkeep._save.folder import SaveFolder

def stall(*_):
    while threading.main_thread().is_alive():
        time.sleep(0.01)
    time.sleep(0.5)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    time.sleep(60)

signal.signal(signal.SIGINT, signal.default_int_handler)
SaveFolder.publish = stall
sk.save_async({'a': 1}, 'a')"""
    done = subprocess.run([sys.executable, "-c", SCRIPT.format(ending), tmp_path], capture_output=True, timeout=50)
    assert done.returncode == 1 and b"never waited for" in done.stderr, done.stderr


@pytest.mark.clocked
def test_a_users_file_on_storage_that_freezes_fails_the_save_on_time(tmp_path):
    def freeze(call, proceed):
        if call.name in ("pwrite", "close") and call.path.endswith("/notes") and "ckpt" in call.path:
            assert threading.current_thread() is not threading.main_thread()
            thawed.wait(30)
        return proceed()

    thawed = threading.Event()
    (tmp_path / "notes").write_text("text")
    with faults.intercepting(tmp_path, freeze, also=("close",)):
        error = refusal(sk.save, {"a": 1}, tmp_path / "ckpt", files={"notes": tmp_path / "notes"}, timeout=1)
        thawed.set()
    assert "No progress in 1 s while writing" in error


class Calling:
    def __init__(self, call):
        self.call = call

    def state_dict(self):
        self.call()
        return {"a": 1}

    def load_state_dict(self, state):
        self.call()


@pytest.fixture
def on_signal():
    before = signal.getsignal(signal.SIGUSR2)
    yield lambda handler: signal.signal(signal.SIGUSR2, handler)
    signal.signal(signal.SIGUSR2, before)


def test_the_states_own_methods_may_save_and_restore_and_a_handler_in_them_may_not(tmp_path, on_signal):
    def use_another_run():
        fill(tmp_path / "side", [len(calls) + 1], resume=True)
        calls.append(sk.Checkpointer(tmp_path / "side").restore(state_at(0)))

    calls, state = [], {"own": Calling(use_another_run)}
    sk.save(state, tmp_path / "a")
    with sk.Checkpointer(tmp_path / "run") as ckpt:
        ckpt.save(1, state)
        ckpt.restore(state)
    assert calls[:3] == [1, 2, 3]
    on_signal(lambda *_: sk.save({"a": 1}, tmp_path / "b"))
    state = {"own": Calling(lambda: signal.raise_signal(signal.SIGUSR2))}
    assert "middle of another call" in refusal(sk.save, state, tmp_path / "c")


@pytest.mark.parametrize("where", ["state_dict", "the copy"])
def test_a_handlers_own_exception_comes_out_of_a_save_as_itself(tmp_path, on_signal, monkeypatch, where):
    class Preempted(Exception):
        pass

    def handler(number, frame):
        raise Preempted

    def send(*_):
        signal.raise_signal(signal.SIGUSR2)

    on_signal(handler)
    with sk.Checkpointer(tmp_path, continue_on_failure=True) as ckpt:
        with monkeypatch.context() as patch, pytest.raises(Preempted):
            patch.setattr(StagedPayload, "hold_caller", send)
            ckpt.save(1, state_at(1) | ({"own": Calling(send)} if where == "state_dict" else {}))
        ckpt.save(2, state_at(2))
    assert ckpt.steps()[-1] == 2
