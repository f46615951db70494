"""The benchmark's runner, with real processes and launchers. Every host is this one."""

import contextlib
import lzma
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import pytest
from folders import TESTS
from object_store import s3, seaweed  # noqa: F401
from ports import free_port
from safetensors import safe_open

import shardkeep as sk
from shardkeep._bench import checks, launch, rendezvous
from shardkeep._bench.control import Address
from shardkeep._bench.data import Data
from shardkeep._bench.measured import Results
from shardkeep._bench.page_cache import evict
from shardkeep._bench.run import describe, run
from shardkeep._bench.settings import Host, Settings
from shardkeep._bench.sizing import sizes
from shardkeep._bench.workload import LLAMAS
from shardkeep._storage.mounts import mount_of

JOB = str(TESTS / "support/scripts/bench_job.py")
MPIRUN = shutil.which("mpirun")
needs_mpi = pytest.mark.skipif(not MPIRUN, reason="needs Open MPI: apt install openmpi-bin")


def settings_for(folder, model="llama3-70b", **changes):
    model, layout = LLAMAS[model]
    given = {"processes": 2, "writes": 1, "reads": 1, "scale": 1e-4, "pause": 0.0, "timeout": 60.0} | changes
    return Settings(model=model, layout=layout, folder=str(folder), **given)


def quietly(line):
    pass


@pytest.fixture(autouse=True)
def started(monkeypatch):
    """Yield a function that finds the test's processes by a mark in their environment. None may outlive the test."""
    mark = secrets.token_hex(8)
    monkeypatch.setenv("SHARDKEEP_TEST_MARK", mark)

    def find():
        found = {}
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if mark.encode() in (path / "environ").read_bytes():
                    found[int(path.name)] = int((path / "stat").read_text().rpartition(")")[2].split()[1])
        return found

    yield find
    deadline = time.monotonic() + 30
    while (left := find()) and time.monotonic() < deadline:
        time.sleep(0.05)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert not left


def last_rank(started):
    """The pid of the rank that was forked last."""
    parents = started()
    (parent,) = (pid for pid in parents if parents[pid] == os.getpid())
    return int(Path(f"/proc/{parent}/task/{parent}/children").read_text().split()[-1])


def listening(pids):
    sockets = set()
    for pid in pids:
        for path in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                sockets.add(os.readlink(path))
    tables = [path for path in map(Path, ("/proc/net/tcp", "/proc/net/tcp6")) if path.exists()]
    rows = [line.split() for path in tables for line in path.read_text().splitlines()[1:]]
    return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


def stored_bytes(checkpoint):
    """Each rank's tensor bytes, as the safetensors library reads them."""
    counts = []
    for path in sorted(checkpoint.glob("*/rank-*.safetensors")):
        with safe_open(path, "pt") as file:
            names = [name for name in file.keys() if name.startswith(("model.", "optimizer."))]  # noqa: SIM118
            counts.append(sum(file.get_tensor(name).nbytes for name in names))
    return counts


def test_local_ranks_write_and_read_and_a_later_run_finds_damage(tmp_path, started):
    tmp_path /= "No progress in a name"  # is not taken for a stall
    settings, before, ports = settings_for(tmp_path, processes=3, writes=2), listening([os.getpid()]), set()
    results = run(settings, lambda line: ports.update(listening([os.getpid(), *started()]) - before))
    expected = sizes(settings).rank_bytes
    assert [timing.bytes for timing in results.writes + results.reads] == [expected] * 3
    assert stored_bytes(tmp_path / "bench-0002") == expected
    assert all(0 < results.writes[0].io_seconds[rank] < results.writes[0].seconds[rank] for rank in range(3))
    assert len(ports) == 2  # the supervisor and the Store
    assert {port.partition(":")[0] for port in ports} == {"0100007F"}
    assert sorted(os.listdir(tmp_path)) == ["bench-0001", "bench-0002"]
    first, second = (sk.read(tmp_path / name)["optimizer.master"].numpy().tobytes() for name in os.listdir(tmp_path))
    assert len(lzma.compress(first + second, preset=1)) > len(first + second)

    victim = next(tmp_path.glob("bench-0002/*/rank-00001-*"))
    with victim.open("r+b") as file:
        file.seek(victim.stat().st_size // 2)
        byte = file.peek(1)[0]
        file.write(bytes([byte ^ 1]))
    lines = []
    with pytest.raises(sk.DamageError, match=f"{victim.name} is damaged") as caught:
        run(settings_for(tmp_path, processes=3, writes=0, reads=2), lines.append)
    assert caught.value.ranks == [1]
    assert any(line.startswith("reading checkpoint 1 of 2") and "was last" in line for line in lines)
    assert not any("writing" in line for line in lines)


def test_an_object_store(s3):  # noqa: F811
    results = run(settings_for(s3.url("bench")), quietly)
    assert "object store" in results.cache
    assert sk.read(s3.url("bench/bench-0001"))["optimizer.master"].nbytes * 3 == sizes(results.settings).optimizer_bytes


@pytest.mark.clocked
def test_a_frozen_rank_is_named_with_its_stack(tmp_path, started):
    def freeze(line):
        if line == "writing checkpoint 2 of 2":
            os.kill(last_rank(started), signal.SIGSTOP)

    with pytest.raises(sk.CheckpointError, match=r"Rank 1 \(host") as caught:
        run(settings_for(tmp_path, writes=2, timeout=2.0), freeze)
    assert caught.value.ranks == [1]
    assert "Stack of rank 1:" in str(caught.value)
    assert "rank.py" in str(caught.value)
    assert not started()


def test_a_dead_rank_is_named_at_once(tmp_path, started):
    killed = []

    def kill(line):
        if line == "reading checkpoint 1 of 1":
            os.kill(last_rank(started), signal.SIGKILL)
            killed.append(time.monotonic())

    with pytest.raises(sk.CheckpointError, match=r"(?s)Rank 2 \(host .* died while .*killed by SIGKILL") as caught:
        run(settings_for(tmp_path, processes=3, timeout=300.0), kill)
    assert caught.value.ranks == [2]
    assert time.monotonic() - killed[0] < 20
    assert not started()


def test_a_rank_ends_if_its_supervisor_was_killed_before_it_connected():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = Address(["127.0.0.1"], closed.getsockname()[1], "token")
        ranks = launch.Launch(launch.worker_command("fork", 1, 300), address)
        deadline = time.monotonic() + 60
        while ranks.status() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        status, output = ranks.status(), ranks.output()
        ranks.end(0)
    assert status == 2 and "the supervisor is gone" in output


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"processes": 512, "host_memory": 1 << 30}, r"needs [\d.]+ GiB of memory for its 512 ranks, and .* 1.00 GiB"),
        ({"scale": 1.0, "writes": 10**6}, r"needs [\d,.]+ TiB of disk for 1000000 checkpoints of 24.\d+ GiB, and has"),
        ({"writes": 0, "reads": 2}, "lacks bench-0001, bench-0002"),
        ({"hosts": (Host("localhost", 2),), "mpi_bin": "/no/mpirun"}, "Cannot run /no/mpirun"),
    ],
)
def test_an_impossible_run_is_refused_before_any_rank_starts(tmp_path, started, changes, message):
    def none_started(line):
        assert not started()

    with pytest.raises(sk.CheckpointError, match=message):
        run(settings_for(tmp_path / "new", "llama3-405b", **changes), none_started)
    assert not os.listdir(tmp_path)


def test_hosts_that_share_a_folder_share_its_space(tmp_path):
    settings = settings_for(tmp_path, processes=3, hosts=(Host("a", 2), Host("b", 1)))
    needs = sizes(settings)

    def surveys(*directories):
        free = needs.hosts[0].disk_bytes
        return {name: checks.Survey(None, free, False, [], [], at) for name, at in zip("ab", directories, strict=True)}

    checks.check_fit(settings, needs, surveys(0, 2))
    with pytest.raises(sk.CheckpointError, match="on a, b needs"):
        checks.check_fit(settings, needs, surveys(0, 0))
    checks.check_placement(settings, ["a.example", "a.example", "b.example"])
    with pytest.raises(sk.CheckpointError, match="2 ranks on a, but the launcher started rank 0 on a; rank 1 on b"):
        checks.check_placement(settings, ["a", "b", "b"])


def test_what_if_shows_the_command_and_touches_nothing(tmp_path):
    hosts = (Host("localhost", 3),)
    text = describe(settings_for(tmp_path / "new", processes=3, hosts=hosts, mpi_bin="/no/mpirun", oversubscribe=True))
    assert "/no/mpirun -n 3 --host localhost:3 --bind-to none --oversubscribe" in text
    assert "would be refused" in describe(settings_for(tmp_path / "new", host_memory=1))
    assert not os.listdir(tmp_path)
    uneven = settings_for(tmp_path, processes=9, hosts=(Host("a", 5), Host("b", 4)), mpi_bin="/no/mpirun")
    assert "a:5,b:4" in launch.mpi_command(uneven, 1)


def job_for(settings, tmp_path):
    return [JOB, msgspec.json.encode(settings).decode(), str(tmp_path / "results.json")]


def joined(launcher, command, settings, tmp_path):
    done = subprocess.run([*command, *job_for(settings, tmp_path)], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(f"2 that {launcher} started") == 1
    return msgspec.json.decode((tmp_path / "results.json").read_bytes(), type=Results)


def test_ranks_that_torchrun_started_join(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    results = joined("torchrun", [*command, f"--master-port={free_port()}"], settings_for(tmp_path / "ckpt"), tmp_path)
    assert results.reads[0].bytes == stored_bytes(tmp_path / "ckpt/bench-0001")


@needs_mpi
def test_ranks_launched_through_mpirun_write_and_ranks_that_it_started_only_read(tmp_path):
    folder, flags = tmp_path / "ckpt", {"mpi_bin": MPIRUN, "oversubscribe": True, "allow_run_as_root": True}
    settings, lines = settings_for(folder, hosts=(Host("localhost", 1), Host("127.0.0.1", 1)), **flags), []
    run(settings, lines.append)
    assert f"starting the ranks: 2 through {MPIRUN}" in lines
    assert stored_bytes(folder / "bench-0001") == sizes(settings).rank_bytes

    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    command = [MPIRUN, "-n", "2", "--host", "localhost:2", "--allow-run-as-root", sys.executable]
    results = joined("mpirun", command, settings_for(folder, writes=0), tmp_path)
    assert not results.writes and [timing.bytes for timing in results.reads] == [sizes(settings).rank_bytes]
    assert results.cache.startswith("NOT bypassed" if mount_of(str(tmp_path)).is_memory else "evicted")
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before


def srun(settings, tmp_path, nodes):
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": str(settings.processes)}
    step |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    tasks = [
        subprocess.Popen(
            [sys.executable, *job_for(settings, tmp_path)],
            env=os.environ | step | {"SLURM_PROCID": str(rank), "SLURMD_NODENAME": node},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, node in enumerate(nodes)
    ]
    return [(task.communicate(timeout=120)[1], task.returncode) for task in tasks]


def test_ranks_of_srun_on_uneven_hosts(tmp_path):
    ends = srun(settings_for(tmp_path / "ckpt", processes=3), tmp_path, ["n1", "n1", "n2"])
    assert [status for _, status in ends] == [0, 0, 0], ends
    results = msgspec.json.decode((tmp_path / "results.json").read_bytes(), type=Results)
    assert results.hosts == ["n1", "n1", "n2"]
    assert results.reads[0].bytes == stored_bytes(tmp_path / "ckpt/bench-0001")
    assert not any("not shared" in note for note in results.notes)


@pytest.mark.clocked
def test_a_rank_that_never_starts_is_named(tmp_path):
    ends = srun(settings_for(tmp_path / "ckpt", processes=3, timeout=3.0), tmp_path, ["n1", "n1"])
    assert "No answer from rank 2 within 3 s. 2 of 3 ranks answered." in ends[0][0]
    assert all(status for _, status in ends)


def test_the_launcher_is_told_by_its_variables():
    batch = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}
    assert rendezvous.launched(batch) is None
    step = batch | {"SLURM_STEP_ID": "0", "SLURM_PROCID": "5"}
    assert rendezvous.launched(step) == rendezvous.Launched("srun", 5, 8, False)
    inner = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
    assert rendezvous.launched(step | inner) == rendezvous.Launched("mpirun", 1, 2, True)
    with pytest.raises(sk.CheckpointError, match="RANK=2 and WORLD_SIZE=2"):
        rendezvous.launched({"RANK": "2", "WORLD_SIZE": "2"})
    assert [*map(rendezvous.first_node, ["gpu[07-09,12],x", "a,b[1-2]", "r[1-2]n[03,05]"])] == ["gpu07", "a", "r1n03"]


def test_data_does_not_compress_or_repeat():
    made = []
    for data in (Data(), Data()):
        for name, start, size in [("a", 0, 300_001), ("a", 1 << 20, 1 << 18), ("b", 0, 1 << 18), ("c", 0, 6)]:
            buffer = memoryview(bytearray(size + 2))[2:]
            data.fill(name, start, buffer)
            made.append(bytes(buffer))
    assert len(set(made)) == len(made)
    assert len(lzma.compress(b"".join(made), preset=1)) > sum(map(len, made))


def test_eviction_empties_the_cache_or_says_that_it_could_not(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(bytes(1 << 20))
    assert evict([str(path)]).resident == (1 << 20) * mount_of(str(tmp_path)).is_memory
    with tempfile.TemporaryFile(buffering=0, dir="/dev/shm") as kept:
        kept.write(bytes(1 << 20))
        assert evict([f"/proc/self/fd/{kept.fileno()}"]).resident == 1 << 20
