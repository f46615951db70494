"""Saving, loading and the commands on a real S3 server."""

import json
import os
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from object_store import s3, seaweed  # noqa: F401
from ranks import run_ranks

import shardkeep as sk
from shardkeep._tools.gc import collect_garbage

# ruff: noqa: F811, SIM118


def noise(count, seed=0):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


def data_keys(s3, name=""):
    return [key for key in s3.keys(name) if key.endswith(".safetensors")]


@pytest.fixture(autouse=True)
def private_downloads(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_one_rank_lists_and_replicas_are_read_once(s3, tmp_path):
    url, count, endpoints = s3.url("ckpt"), 10 << 20, [(proxy := s3.new_proxy()).endpoint, s3.proxy.endpoint]

    def job(rank, operation):
        tempfile.tempdir = str(tmp_path)
        options = {"storage_options": {"endpoint": endpoints[rank > 0]}}
        if operation == "save":
            state = {"w": noise(count), "rows": sk.Shard(torch.full((1, 3), rank), (4, 3), (rank, 0))}
            return sk.save(state, url, files={"src/code.py": __file__}, **options).bytes
        state = {"w": torch.zeros(count), "rows": torch.zeros(4, 3, dtype=torch.int64)}
        report = sk.load(state, url, **options)
        assert torch.equal(state["w"], noise(count)) and state["rows"][:, 0].tolist() == [0, 1, 2, 3]
        return report.files["src/code.py"]

    size = run_ranks(4, job, "save")[0]
    assert size == sum(len(s3.get(key)) for key in s3.keys()) and not s3.uploads()
    assert all(".safetensors" in request.path for request in s3.proxy.requests)
    (path,) = set(run_ranks(4, job, "load"))
    assert Path(path).read_bytes() == Path(__file__).read_bytes() and path.endswith("/code.py")
    assert proxy.seen("LIST") and not s3.proxy.seen("LIST|HEAD") and not s3.proxy.seen(path="shardkeep-0")
    assert size <= sum(request.sent for each in (proxy, s3.proxy) for request in each.seen("GET")) <= 1.1 * size


def test_a_large_file_streams_in_parts_and_is_stock_safetensors(s3):
    sk.save({"w": noise(9 << 20)}, s3.url())
    (key,) = data_keys(s3)
    parts = sorted(s3.proxy.seen("PUT", "partNumber"), key=lambda request: request.path)
    assert [part.received for part in parts[:-1]] == [16 << 20] * 2
    stored = safetensors.torch.load(s3.get(key))
    assert any(torch.equal(tensor, noise(9 << 20)) for tensor in stored.values() if tensor.is_floating_point())


def test_an_overwrite_leaves_one_save(s3):
    sk.save({"a": noise(5)}, s3.url("c"), files={"deep/er/x": __file__})
    with pytest.raises(sk.ExistsError):
        sk.save({"a": noise(5, 1)}, s3.url("c"))
    sk.save_async({"a": noise(5, 2)}, s3.url("c"), overwrite=True).wait()
    assert torch.equal(sk.read(s3.url("c"))["a"], noise(5, 2)) and sk.verify(s3.url("c")).ok
    assert s3.keys() == [*data_keys(s3), "c/shardkeep-000002.json"] and len(data_keys(s3)) == 1
    assert not collect_garbage(s3.url(), remove=False)


def test_absence_and_damage_are_told_apart(s3):
    sk.save({"a": noise(5000)}, s3.url("run/c"))
    with pytest.raises(sk.NotFoundError, match=f"Did you mean {s3.url('run/c')}"):
        sk.load({}, s3.url("run"))
    with pytest.raises(sk.NotFoundError, match="does not exist. Checkpoints beside it"):
        sk.read(s3.url("run/d"))
    (key,) = data_keys(s3)
    data, target = s3.get(key), {"a": torch.zeros(5000)}
    for spoil, fault in [
        (lambda: s3.put(key, data[:9000] + b"\xff" * 4 + data[9004:]), "does not match its hash"),
        (lambda: s3.put(key, data[:-1]), "cut short"),
        (lambda: s3.delete(key), "is missing"),
    ]:
        spoil()
        with pytest.raises(sk.DamageError, match=fault):
            sk.load(target, s3.url("run/c"))
        assert not target["a"].any()


def test_a_downloaded_file_that_was_changed_is_fetched_again(s3):
    sk.save({"a": 1}, s3.url(), files={"code.py": __file__})
    path = Path(sk.load({"a": 0}, s3.url()).files["code.py"])
    assert sk.load({"a": 0}, s3.url()).files == {"code.py": str(path)} and len(s3.proxy.seen("GET", "code.py")) == 1
    path.write_bytes(bytes(path.stat().st_size))
    assert Path(sk.load({"a": 0}, s3.url()).files["code.py"]).read_bytes() == Path(__file__).read_bytes()
    os.chmod(path.parent.parent, 0o777)
    assert sk.load({"a": 0}, s3.url()).files["code.py"] != str(path)


def test_the_checkpointer_prunes_links_and_restores(s3, in_process):
    url, endpoints = s3.url("run"), [s3.new_proxy().endpoint, s3.proxy.endpoint]

    def job(rank):
        model = torch.nn.Linear(2048, 2048).requires_grad_(False)
        model.weight.copy_(noise(2048 * 2048).view(2048, 2048))
        model.bias.zero_()
        state = {"model": model, "step": 0}
        with sk.Checkpointer(url, keep_last=2, storage_options={"endpoint": endpoints[rank]}) as ckpt:
            assert ckpt.restore(state) is None
            for step in (1, 2, 3):
                ckpt.save(step, state | {"step": step})
            ckpt.wait()
            model.weight.zero_()
            assert ckpt.restore(state) == state["step"] == 3
        assert torch.equal(model.weight.flatten(), noise(2048 * 2048))

    run_ranks(2, job)
    assert {key.split("/")[1] for key in s3.keys()} == {"step-00000002", "step-00000003"}
    assert s3.proxy.seen("COPY") and not s3.proxy.seen("LIST")
    listed = json.loads(in_process("ls", url, "--json").stdout)
    assert ([step["step"] for step in listed["steps"]], listed["latest"], listed["unfinished"]) == ([2, 3], 3, [])
    s3.delete(data_keys(s3, "run/step-00000003")[0])
    assert json.loads(in_process("ls", url, "--json").stdout)["latest"] == 2
    assert "does not exist" in in_process("ls", s3.url("other")).stderr


def test_gc_removes_only_what_is_surely_dead(s3, in_process):
    sk.save({"a": 1}, s3.url("c"))
    before = s3.keys()
    dead, early = "c/" + "d" * 16, "c/" + "e" * 16
    s3.put(f"{dead}/.writing", b"0 another-machine 0 1 1\n")
    for folder in (dead, early):
        s3.put(f"{folder}/rank-00001-0.safetensors", b"data")
    s3.put("c/notes.txt", b"mine")
    assert "Removed 0 leftovers" in in_process("gc", s3.url()).stdout
    sk.save({"a": 2}, s3.url("c"), overwrite=True)
    assert "Kept 2" in in_process("gc", s3.url()).stdout
    assert in_process("gc", s3.url(), "--stale-after", 0).returncode == 0
    assert len(s3.keys()) == len(before) + 1 and "c/notes.txt" in s3.keys() and sk.read(s3.url("c")) == {"a": 2}


def test_copy_goes_both_ways_and_resumes(s3, tmp_path, in_process):
    def save(rank):
        state = {"w": sk.Shard(noise(1 << 20, rank), (2 << 20,), (rank << 20,))}
        sk.save(state, tmp_path / "ab"[rank], files={"src/code.py": __file__})

    run_ranks(2, save)
    command = ["copy", tmp_path / "a", tmp_path / "b", s3.url("one"), "--json"]
    s3.proxy.fail("403", method="PUT", path="rank-00001")
    assert in_process(*command).returncode == 2 and not s3.keys("one/shardkeep")
    s3.proxy.heal()
    report = json.loads(in_process(*command).stdout)
    files = {str(file.relative_to(top)): file for top in map(tmp_path.joinpath, "ab") for file in top.glob("*/**/*.*")}
    assert len(files) == 3 and all(s3.get(f"one/{name}") == file.read_bytes() for name, file in files.items())
    assert report["copied"] == sum(file.stat().st_size for name, file in files.items() if "rank-00000" not in name)
    assert in_process("copy", s3.url("one"), s3.url("two")).returncode == 0
    assert in_process("gather", s3.url("two"), tmp_path / "back").returncode == 0
    assert all((tmp_path / "back" / name).read_bytes() == file.read_bytes() for name, file in files.items())
    key = data_keys(s3, "two")[0]
    s3.put(key, s3.get(key)[:-9000] + bytes(4) + s3.get(key)[-8996:])
    assert in_process("copy", s3.url("two"), s3.url("three")).returncode == 1 and not s3.keys("three/shardkeep")


def test_ranks_may_load_from_different_copies(s3, tmp_path, in_process):
    sk.save({"w": noise(100)}, tmp_path / "c")
    assert in_process("gather", tmp_path / "c", s3.url("c")).returncode == 0
    paths = [s3.url("nothing"), s3.url("c"), tmp_path / "c"]

    def job(rank):
        sk.load(state := {"w": torch.zeros(100)}, paths[rank])
        return torch.equal(state["w"], noise(100))

    assert run_ranks(3, job) == [True] * 3


def test_ranks_must_save_to_one_url(s3):
    urls = [s3.url("a/c"), s3.url("b/c")]

    def job(rank):
        with pytest.raises(sk.CheckpointError, match="one URL"):
            sk.save({"w": sk.PerRank(rank)}, urls[rank])

    run_ranks(2, job)
    assert not [key for key in s3.keys() if key.endswith(".json")]


def test_one_url_with_two_endpoints_does_not_commit(s3):
    url, elsewhere = s3.url("c"), s3.new_proxy()
    elsewhere.fail("200", method="PUT")  # it takes the file, and the first store never sees it
    endpoints = [s3.proxy.endpoint, elsewhere.endpoint]

    def job(rank):
        with pytest.raises(sk.CheckpointError, match=r"What rank 1 wrote is not at .* same endpoint"):
            sk.save({"w": sk.PerRank(noise(9, rank))}, url, storage_options={"endpoint": endpoints[rank]})

    run_ranks(2, job)
    assert not s3.keys("c/shardkeep")


def upload(s3, directory, name):
    for file in filter(Path.is_file, directory.rglob("*")):
        s3.put(f"{name}/{file.relative_to(directory)}", file.read_bytes())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_other_formats_load_and_convert_and_one_rank_lists(s3, tmp_path):
    weights = {"w": noise(6000).view(60, 100), "b": noise(7, 1)}
    dcp.save(weights, checkpoint_id=tmp_path / "in/dcp")
    (tmp_path / "in/hf").mkdir()
    safetensors.torch.save_file(weights, tmp_path / "in/hf/model.safetensors")
    torch.save(weights, tmp_path / "in/one.pt")
    upload(s3, tmp_path / "in", "in")
    urls = [s3.url(f"in/{name}") for name in ("dcp", "hf", "hf/model.safetensors", "one.pt")]
    endpoints = [s3.new_proxy().endpoint, s3.proxy.endpoint]

    def job(rank):
        for url in urls:
            state = {"w": sk.Shard(rows := torch.zeros(30, 100), (60, 100), (30 * rank, 0)), "b": torch.zeros(7)}
            sk.load(state, url, storage_options={"endpoint": endpoints[rank]})
            assert torch.equal(rows, weights["w"].chunk(2)[rank]) and torch.equal(state["b"], weights["b"])

    run_ranks(2, job)
    assert s3.proxy.seen("GET") and not s3.proxy.seen("LIST")
    for number, url in enumerate(urls):
        assert sk.verify(url).ok
        sk.convert(url, ours := s3.url(f"out/{number}"), to="shardkeep")
        sk.convert(ours, tmp_path / f"hf{number}", to="hf")
        exported = safetensors.torch.load_file(tmp_path / f"hf{number}/model.safetensors")
        torch.testing.assert_close(exported, weights, rtol=0, atol=0)
    with pytest.raises(sk.ExistsError):
        sk.convert(urls[0], ours, to="shardkeep")
    with pytest.raises(sk.CheckpointError, match="only be written to a filesystem"):
        sk.convert(ours, s3.url("out/dcp"), to="dcp")
    assert not s3.keys("out/dcp")


def test_ranks_with_different_urls_each_look_for_another_format(s3, tmp_path):
    for name in "ab":
        s3.put(f"{name}/model.safetensors", safetensors.torch.save({"w": noise(9)}))
    safetensors.torch.save_file({"w": noise(9)}, tmp_path / "model.safetensors")
    first, second, absent = map(s3.url, "abc")

    def job(rank):
        for paths in ([first, second], [tmp_path, second], [first, tmp_path]):
            sk.load(state := {"w": torch.zeros(9)}, paths[rank])
            assert torch.equal(state["w"], noise(9))
        with pytest.raises(sk.NotFoundError, match="nothing on rank 1"):
            sk.load(state, [first, absent][rank])

    run_ranks(2, job)


@pytest.mark.parametrize("first_has_url", [False, True])
def test_a_url_beside_a_directory_is_refused_or_loads(s3, tmp_path, first_has_url):
    paths = [tmp_path / "c", s3.url("c")][:: -1 if first_has_url else 1]

    def job(rank):
        if not first_has_url:
            with pytest.raises(sk.CheckpointError, match="one URL"):
                sk.save({"w": sk.PerRank(noise(9, rank))}, paths[rank])
            return
        sk.save({"w": sk.Shard(noise(9, rank), (18,), (9 * rank,))}, paths[rank])
        sk.load(state := {"w": torch.zeros(18)}, paths[rank])
        assert torch.equal(state["w"], torch.cat([noise(9), noise(9, 1)]))

    run_ranks(2, job)


@pytest.mark.parametrize("name", ["lr=1e-3, a+b", "größe 50%", "a%2Fb#[1]~"])
def test_odd_names_are_kept_as_they_are(s3, name):
    with sk.Checkpointer(s3.url(name), keep_last=1) as ckpt:
        for step in (1, 2):
            ckpt.save(step, {"a": noise(5, step)})
        ckpt.wait()
        assert ckpt.restore(state := {"a": torch.zeros(5)}) == 2 and torch.equal(state["a"], noise(5, 2))
    assert {tuple(key.split("/")[:2]) for key in s3.keys()} == {(name, "step-00000002")}
    sk.save({"a": 1}, s3.url("c"), files={name: __file__})
    assert Path(sk.load({"a": 0}, s3.url("c")).files[name]).read_bytes() == Path(__file__).read_bytes()
