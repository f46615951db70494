"""Versions in a directory or a bucket."""

import shutil
import threading
from unittest import mock

import pytest
import reference_reader
import storage_faults
import torch
from faults import attempt
from nodes import flip
from object_store import s3, seaweed  # noqa: F401
from publishing import SHAPES, blank, holds, size_of, state_at, versions_in, weights
from publishing_soak import soak
from ranks import run_ranks

import shardkeep as sk
from shardkeep._formats.native import delta_blocks

FULL = sum(each.nbytes for each in weights(0).values())


def publish(root, versions, **options):
    with sk.Publisher(root, **options) as publisher:
        for version in versions:
            publisher.publish(version, state_at(version))


def folder(root, version):
    return root / f"step-{version:08d}"


def data_file(root, version):
    return next(folder(root, version).glob("*/rank-*"))


def test_every_tool_opens_a_delta(tmp_path):
    publish(root := tmp_path / "versions", range(1, 5))
    assert size_of(root, 1) > FULL and all(size_of(root, each) < FULL * 0.012 + 8000 for each in (2, 3, 4))
    (tmp_path / "latest").symlink_to(path := folder(root, 4))
    assert holds(sk.read(path), 4) and holds(sk.read(tmp_path / "latest"), 4)
    assert sk.verify(path, finite=True) and sk.exists(path) and sk.inspect(path)
    assert not sk.diff(path, folder(root, 3)).ok
    for to in "shardkeep", "dcp":
        sk.convert(path, tmp_path / to, to=to)
    assert run_ranks(3, lambda rank: sk.load(state := blank(-1), path) and holds(state, 4, -1)) == [True] * 3
    with pytest.raises(sk.CheckpointError, match="only the changes"):
        sk.strip(path, drop="version")
    shutil.rmtree(folder(root, 2))
    assert holds(sk.read(tmp_path / "shardkeep"), 4) and holds(sk.read(tmp_path / "dcp"), 4)
    assert "step-00000002. It is not there" in sk.verify(path).problems[0] and not sk.exists(path)


def test_a_reader_written_from_the_format_page_agrees(tmp_path):
    publish(tmp_path, range(1, 4))
    leaves = reference_reader.Reader(folder(tmp_path, 3)).leaves()
    for name, tensor in weights(3).items():
        assert leaves[f"model/{name}"].data == tensor.view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("dtype", [torch.bool, torch.float8_e4m3fn, torch.float32, torch.int64, torch.complex128])
def test_any_bits_of_any_dtype_arrive(tmp_path, dtype):
    generator, top = torch.Generator().manual_seed(0), 2 if dtype is torch.bool else 256
    raw = torch.randint(top, (1100, 1024), dtype=torch.uint8, generator=generator)
    rows, columns = (torch.zeros(1100, 1024, dtype=torch.uint8).view(dtype) for _ in range(2))
    columns = columns.t().contiguous().t()
    subscribers = sk.Subscriber(tmp_path), sk.Subscriber(tmp_path)
    with sk.Publisher(tmp_path, keep=9) as publisher:
        for version, count in enumerate([0, 1, 0, 5000, 3_000_000, 9]):
            places = torch.randint(raw.numel(), (count,), generator=generator)
            raw.view(-1)[places] = torch.randint(top, (count,), dtype=torch.uint8, generator=generator)
            publisher.publish(version, {"w": raw.view(dtype)}).wait()
            for subscriber, target in zip(subscribers, (rows, columns), strict=True):
                assert subscriber.pull({"w": target}) == version
                assert torch.equal(target.contiguous().view(torch.uint8), raw)
            assert torch.equal(sk.read(folder(tmp_path, version))["w"].view(torch.uint8), raw)
            assert size_of(tmp_path, version) <= size_of(tmp_path, 0) + 100
    assert (subscribers[1].last_load.bytes < 1000) == (dtype is not torch.complex128)


@pytest.mark.parametrize(
    ("senders", "sent", "receivers", "received", "dtype"),
    [(2, 0, 3, 0, torch.bfloat16), (2, -1, 3, 0, torch.float32), (3, None, 2, -1, torch.bfloat16)],
)
def test_any_layout_on_both_sides_reads_only_the_changes(tmp_path, senders, sent, receivers, received, dtype):
    def send(rank):
        with sk.Publisher(tmp_path / "all", dtype=torch.bfloat16, keep=9) as publisher:
            for version in range(1, 6):
                publisher.publish(version, state_at(version, sent, torch.float32))

    def receive(rank):
        state, sizes = blank(received, dtype), []
        with sk.Subscriber(tmp_path / "shown") as subscriber:
            for shown in [1], [2], [3, 4, 5]:
                for version in shown if rank == 0 else ():
                    shutil.copytree(folder(tmp_path / "all", version), folder(tmp_path / "shown", version))
                assert subscriber.pull(state) == shown[-1] and holds(state, shown[-1], received)
                sizes.append(subscriber.last_load.bytes)
        return sizes

    run_ranks(senders, send)
    for sizes in run_ranks(receivers, receive):
        assert sizes[1] < FULL * 0.02 and sizes[2] < FULL * 0.06


def test_a_subscriber_that_has_changed_its_weights_or_is_far_behind(tmp_path):
    state, subscriber = blank(), sk.Subscriber(tmp_path)
    with sk.Publisher(tmp_path, keep=1, full_every=4) as publisher:
        for versions in [1], [2], [3], range(4, 12):
            for version in versions:
                publisher.publish(version, state_at(version)).wait()
            if version == 3:
                state["model"]["embedding"].data[699, 1023] += 1
            assert subscriber.pull(state) == version and holds(state, version)
            assert (subscriber.last_load.bytes < FULL / 10) == (version == 2)
    with pytest.raises(TimeoutError, match="after version 11"):
        subscriber.pull(state, timeout=0.05)


@pytest.mark.parametrize("axis", [None, -1])
def test_a_wrong_result_is_never_returned(tmp_path, axis):
    def run(rank):
        state, subscriber, decode = blank(axis), sk.Subscriber(tmp_path), delta_blocks.decode

        def faulty(*args):
            positions, differences = decode(*args)
            return positions, differences + (rank == 1)

        with sk.Publisher(tmp_path) as publisher:
            publisher.publish(1, state_at(1, 0)).wait()
            subscriber.pull(state)
            publisher.publish(2, state_at(2, 0)).wait()
        with mock.patch.object(delta_blocks, "decode", faulty), pytest.raises(sk.DamageError) as caught:
            subscriber.pull(state)
        assert caught.value.target_modified and "is not what was published" in str(caught.value)
        return holds(state, subscriber.pull(state), axis)

    assert run_ranks(2, run) == [True, True]


@pytest.mark.parametrize("where", [0.01, 0.5, 0.99])
def test_damage_is_loud_and_brings_a_full_version(tmp_path, where, caplog):
    state, subscriber = blank(), sk.Subscriber(tmp_path)
    with sk.Publisher(tmp_path) as publisher:
        publisher.publish(1, state_at(1)).wait()
        subscriber.pull(state)
        publisher.publish(2, state_at(2)).wait()
        flip(data_file(tmp_path, 2), where)
        with pytest.raises(sk.DamageError, match="step-00000002"):
            subscriber.pull(state)
        assert not sk.verify(folder(tmp_path, 2)) and attempt(sk.read, folder(tmp_path, 2)).error is sk.DamageError
        assert sk.Subscriber(tmp_path).pull(other := blank()) == 1 and holds(other, 1) and "a later one" in caplog.text
        for version in 3, 4:
            publisher.publish(version, state_at(version)).wait()
    assert size_of(tmp_path, 3) > FULL > size_of(tmp_path, 4)
    assert subscriber.pull(state) == 4 and holds(state, 4)


def test_pruning_keeps_the_chains_that_are_kept_or_being_read(tmp_path, in_process):
    with sk.Publisher(tmp_path, keep=2, full_every=3) as publisher:

        def after(*versions):
            for version in versions:
                publisher.publish(version, state_at(version)).wait()
            assert all(holds(sk.read(folder(tmp_path, each)), each) for each in versions_in(tmp_path))
            return versions_in(tmp_path)

        assert after(1, 2, 3, 4) == [1, 2, 3, 4]
        for _ in sk.follow(tmp_path, after=1):
            assert after(5, 6, 7, 8) == [1, 2, 7, 8]
            break
        assert after(9) == [7, 8, 9]
    assert "build on 8" in in_process("rm", tmp_path, "--step", 8).stderr
    assert in_process("rm", tmp_path, "--before", 9).returncode == 0 and versions_in(tmp_path) == [7, 8, 9]


def test_a_publisher_that_restarts_at_an_earlier_version_and_another_world_size(tmp_path):
    publish(tmp_path, range(1, 6))
    state, subscriber = blank(), sk.Subscriber(tmp_path)
    assert subscriber.pull(state) == 5

    def again(rank):
        with sk.Publisher(tmp_path) as publisher:
            for version in 3, 4:
                publisher.publish(version, state_at(version + 40, 0))

    run_ranks(2, again)
    assert subscriber.pull(state) == 4 and holds(state, 44)


def test_a_version_after_a_lost_base_a_failure_or_a_new_shape(tmp_path):
    with sk.Publisher(tmp_path) as publisher:
        publisher.publish(1, state_at(1)).wait()
        shutil.rmtree(folder(tmp_path, 1))
        publisher.publish(2, state_at(2)).wait()
        with storage_faults.injecting(tmp_path, 0, storage_faults.fail(28), among=lambda call: call.name == "pwrite"):
            publisher.publish(3, state_at(3))
            with pytest.raises(sk.CheckpointError, match="No space"):
                publisher.publish(4, state_at(4))
        publisher.publish(4, state_at(4))
        publisher.publish(5, state_at(5, shapes=(grown := SHAPES | {"experts": (4, 10, 50), "new": (9,)})))
    assert versions_in(tmp_path) == [2, 4, 5] and size_of(tmp_path, 5) < FULL / 10
    assert holds(sk.read(folder(tmp_path, 2)), 2) and holds(sk.read(folder(tmp_path, 5)), 5, shapes=grown)


def test_publish_waits_for_neither_the_storage_nor_a_checkpoint(tmp_path):
    released, state = threading.Event(), state_at(1)

    def hold(call, proceed):
        assert call.name != "pwrite" or released.wait(30)
        return proceed()

    with sk.Publisher(tmp_path / "versions") as publisher, storage_faults.intercepting(tmp_path, hold):
        checkpoint = sk.save_async(state, tmp_path / "checkpoint")
        pending = publisher.publish(1, state)
        state["model"]["embedding"].zero_()
        assert not pending.done() and not checkpoint.done()
        released.set()
        assert checkpoint.wait() and "pause" in pending.wait().seconds
    assert holds(sk.read(folder(tmp_path / "versions", 1)), 1)


def test_what_is_cast(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    with sk.Publisher(tmp_path, dtype="float16") as publisher:
        publisher.publish(1, {"model": model, "step": torch.tensor(2049.0)})
        with pytest.raises(sk.StateError, match="'w'.*infinite"):
            publisher.publish(2, {"w": torch.tensor([1.0, 1e5])}).wait()
    saved = sk.read(folder(tmp_path, 1))
    assert torch.equal(saved["model"]["0.weight"], model[0].weight.half()) and saved["step"] == 2049
    assert saved["model"]["1.running_var"].dtype is model[0].weight.dtype is torch.float32


def test_a_run_and_disks_that_are_not_shared_are_refused(tmp_path):
    with sk.Checkpointer(tmp_path / "run") as ckpt:
        ckpt.save(1, state_at(1))
    with pytest.raises(sk.CheckpointError, match="a directory of its own"):
        sk.Publisher(tmp_path / "run")
    for outcome in run_ranks(2, lambda rank: attempt(sk.Publisher, tmp_path / str(rank))):
        assert outcome.ranks == [1] and "shared filesystem" in outcome.message


def test_a_bucket(s3):  # noqa: F811
    state, subscriber = blank(), sk.Subscriber(s3.url("policy"))
    with sk.Publisher(s3.url("policy"), keep=1, full_every=3) as publisher:
        for version in range(1, 6):
            publisher.publish(version, state_at(version)).wait()
            assert subscriber.pull(state) == version and holds(state, version)
            assert (subscriber.last_load.bytes < FULL / 10) == (version not in (1, 4))
    assert {key.split("/")[1] for key in s3.keys("policy/")} == {"step-00000004", "step-00000005"}
    assert holds(sk.read(s3.url("policy/step-00000005")), 5)


def test_kills_on_both_sides_and_damaged_files(tmp_path):
    outcomes = soak(tmp_path, 40)
    assert outcomes["right"] and outcomes["kills"] and not outcomes["wrong"]


@pytest.mark.parametrize("rows", [50, 100])
def test_a_narrower_target_gets_the_rounded_weights(tmp_path, rows):
    sent = torch.randn(100, 100, generator=torch.Generator().manual_seed(0))
    target = torch.zeros(rows, 100, dtype=torch.bfloat16)
    with sk.Publisher(tmp_path) as publisher, sk.Subscriber(tmp_path) as subscriber:
        for version in range(4):
            sent[0] += 0.002
            publisher.publish(version, {"w": sent}).wait()
            assert subscriber.pull({"w": sk.Shard(target, (100, 100), (0, 0))}, cast=True) == version
            assert torch.equal(target, sent[:rows].bfloat16())


def test_a_subscriber_goes_on_after_the_directory_was_emptied(tmp_path):
    publish(root := tmp_path / "versions", [1])
    publish(root, [2])
    with sk.Subscriber(root) as subscriber:
        assert subscriber.pull(target := blank()) == 2
        shutil.rmtree(root)
        publish(root, [0, 1])
        assert subscriber.pull(target, timeout=0) == 1 and holds(target, 1)


def test_a_base_is_neither_stripped_nor_removed_by_its_path(tmp_path, in_process):
    publish(tmp_path, range(3))
    with pytest.raises(sk.CheckpointError, match="Later versions .* build on 0"):
        sk.strip(folder(tmp_path, 0), drop="model/norm")
    assert "build on 1" in in_process("rm", folder(tmp_path, 1)).stderr
    assert holds(sk.read(folder(tmp_path, 2)), 2)
    assert in_process("rm", folder(tmp_path, 1), folder(tmp_path, 2)).returncode == 0


def test_a_damaged_manifest_is_named_once(tmp_path, caplog):
    publish(tmp_path, [1, 2])
    next(folder(tmp_path, 2).glob("shardkeep-*.json")).write_text("{")
    with sk.Subscriber(tmp_path) as subscriber:
        assert subscriber.pull(blank()) == 1
        with pytest.raises(TimeoutError):
            subscriber.pull(blank(), timeout=0.05)
    assert [message.startswith("Version 2 is passed over") for message in caplog.messages] == [True]


@pytest.mark.parametrize("status", [0, 3])
def test_a_failed_last_version_fails_a_script_that_exits_well(tmp_path, status):
    with pytest.raises(SystemExit if status else sk.StateError), sk.Publisher(tmp_path) as publisher:
        publisher.publish(1, {"code": print})
        raise SystemExit(status)
