"""`strip`, `rm` and `verify` on the steps of a run."""

import json
import os

import pytest
import storage_faults as faults
import torch
import torch.distributed as dist
from models import refusal
from nodes import load_and_check, state_of
from object_store import s3, seaweed  # noqa: F401
from ranks import run_ranks
from reference_reader import Reader
from runs import damage, fill, folder, restored, state_at, steps_in
from safetensors.torch import save_file

import shardkeep as sk


def training():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Linear(512, 512))
    model[0].requires_grad_(False)
    return {"model": model, "optimizer": torch.optim.AdamW(model[1].parameters()), "step": 0}


def train(root, steps, **options):
    """Return each step's weights."""
    state, weights = training(), {}
    with sk.Checkpointer(root, **options) as ckpt:
        ckpt.restore(state)
        for step in steps:
            state["model"](torch.ones(512)).sum().backward()
            state["optimizer"].step()
            state["step"] = step
            weights[step] = {key: value.clone() for key, value in state["model"].state_dict().items()}
            ckpt.save(step, state, metric=step)
    return weights


def listed(run, root):
    report = json.loads(run("ls", root, "--json").stdout)
    return report["latest"], [(each["step"], each["committed_at"], each["metric"]) for each in report["steps"]]


@pytest.mark.parametrize("kind", ["filesystem", "bucket"])
def test_old_steps_lose_their_optimizer_and_keep_their_place(tmp_path, in_process, request, kind):
    root = str(tmp_path / "run") if kind == "filesystem" else request.getfixturevalue("s3").url("run")
    (tmp_path / "notes").write_text("text")
    weights = train(root, [100, 200, 300, 310, 320], files={"notes": tmp_path / "notes"})
    before, ckpt = listed(in_process, root), sk.Checkpointer(root)
    dry = json.loads(in_process("strip", root, "--drop", "optimizer", "--before", 300, "--dry-run", "--json").stdout)
    assert all("optimizer" in sk.read(ckpt.path(step)) for step in weights)
    done = json.loads(in_process("strip", root, "--drop", "optimizer", "--before", 300, "--json").stdout)
    assert done == dry | {"dry_run": False} and done["bytes"] == 2 * (2 * 4 * 513 * 512 + 2 * 4)
    for step, expected in weights.items():
        saved = sk.read(ckpt.path(step))
        assert list(saved) == ["model", *["optimizer"] * (step >= 300), "step"]
        torch.testing.assert_close(dict(saved["model"]), expected, rtol=0, atol=0)
        with open(sk.load({"step": 0}, ckpt.path(step)).files["notes"]) as file:
            assert file.read() == "text"
    assert listed(in_process, root) == before and in_process("verify", root).returncode == 0
    train(root, [330], keep_last=3, keep_every=100)
    assert ckpt.steps() == [100, 200, 300, 310, 320, 330]


def test_the_space_is_freed_and_linked_files_stay_linked(tmp_path):
    def stored():
        return sum({path.stat().st_ino: path.stat().st_size for path in tmp_path.rglob("rank-*")}.values())

    train(tmp_path, [1, 2, 3])
    before = stored()
    report = sk.strip(folder(tmp_path, 2), drop="optimizer")
    assert report.dropped == ["optimizer"] and 0 <= before - stored() - report.bytes < 8192 < report.bytes
    assert len(os.listdir(folder(tmp_path, 2))) == 2


def test_the_latest_step_is_stripped_only_by_its_own_path(tmp_path, in_process):
    train(tmp_path, [1, 2])
    for _ in range(2):
        assert in_process("strip", tmp_path, "--drop", "optimizer", "--before", 9).returncode == 0
    assert sk.Checkpointer(tmp_path).restore(training()) == 2
    assert in_process("strip", folder(tmp_path, 2), "--drop", "optimizer").returncode == 0
    assert "optimizer" in refusal(sk.Checkpointer(tmp_path).restore, training())


def test_shards_ties_and_state_by_rank_survive(tmp_path):
    def save(rank):
        state = state_of()
        own = {"keep": torch.full((3,), rank), "go": torch.ones(3)}
        tied = {"first": state["w"], "first_norm": state["norm"]}
        sk.save(tied | state | {"own": sk.PerRank(own), "gone": sk.PerRank(rank), "text": "x" * 9000}, tmp_path)

    def load(rank):
        load_and_check(tmp_path, dim=1)
        target = {"own": sk.PerRank({"keep": torch.zeros(3, dtype=torch.int64)}), "text": ""}
        sk.load(target, tmp_path)
        return target["own"].value["keep"].tolist() == [dist.get_rank()] * 3 and target["text"] == "x" * 9000

    run_ranks(2, save)
    report = sk.strip(tmp_path, drop=["first*", "own/go", "gone"])
    assert sorted(report.dropped) == ["first", "first_norm", "gone", "own/go"]
    assert run_ranks(2, load) == [True, True] and sk.verify(tmp_path).ok
    assert list(Reader(tmp_path).manifest["tree"]) == ["", "w", "norm", "step", "own", "text"]
    assert Reader(tmp_path).leaves()["text"] == "x" * 9000


@pytest.mark.parametrize(
    ("drop", "message"),
    [
        ("optimiser", "No saved key matches 'optimiser'. The top-level keys are 'model', 'optimizer', 'step'"),
        (["step", "ema"], "No saved key matches 'ema'"),
        ([], "drop is empty"),
        ("*", "would leave nothing"),
        ("optimizer/state", "Drop all of 'optimizer', or none"),
        (7, "drop"),
    ],
)
def test_a_bad_pattern_changes_nothing(tmp_path, drop, message):
    train(tmp_path, [1])
    before = faults.tree_of(tmp_path)
    assert message in refusal(sk.strip, folder(tmp_path, 1), drop=drop) and faults.tree_of(tmp_path) == before


def test_damage_is_not_hashed_anew_and_stops_no_other_step(tmp_path, in_process):
    for step in (1, 2, 3):
        sk.save({"w": torch.ones(8), "x": torch.ones(8)}, folder(tmp_path, step))
    damage(tmp_path, 1)
    before = faults.tree_of(folder(tmp_path, 1))
    done = in_process("strip", tmp_path, "--drop", "x")
    assert done.returncode == 2 and "damaged" in done.stderr and "from 1 checkpoint" in done.stdout
    assert faults.tree_of(folder(tmp_path, 1)) == before


def test_a_crash_at_any_call_leaves_the_old_step_or_the_stripped_one(tmp_path):
    (root := tmp_path / "run").mkdir()
    with sk.Checkpointer(root) as ckpt:
        for step in (1, 2):
            ckpt.save(step, state_at(step) | {"x": torch.ones(4)})
    journal, outcomes, seen = faults.Journal(root), set(), []
    with journal.recording():
        sk.strip(folder(root, 1), drop="x")
    for tree in (tree for _, trees in journal.crashes() for tree in trees.values()):
        if tree not in seen:
            seen.append(tree)
            saved = sk.read(folder(left := faults.plant(tree, tmp_path / str(len(seen))), 1))
            assert saved["w"].tolist() == [1] * 8 and restored(left) == (2, 2)
            outcomes.add("x" in saved)
    assert outcomes == {True, False}


def test_a_step_that_is_pruned_meanwhile_does_not_come_back(tmp_path):
    def prune(call, proceed):
        run_ranks(1, lambda rank: fill(tmp_path, [2], resume=True, keep_last=1))
        return proceed()

    fill(tmp_path, [1])
    with faults.injecting(tmp_path, 0, prune, among=lambda call: call.name == "mkdir"):
        refusal(sk.strip, folder(tmp_path, 1), drop="value")
    assert steps_in(tmp_path) == [2]


def test_other_formats_and_one_nodes_part_are_refused(tmp_path):
    torch.save(state_at(1), tmp_path / "saved.pt")
    assert "convert --key" in refusal(sk.strip, tmp_path / "saved.pt", drop="value")
    run_ranks(2, lambda rank: sk.save(state_of(), tmp_path / f"node{rank}").bytes)
    assert "disks of several nodes" in refusal(sk.strip, tmp_path / "node0", drop="norm")


@pytest.mark.parametrize("line", ["rm RUN --step 1", "strip RUN --drop value"])
def test_a_step_that_another_job_holds_stays(tmp_path, in_process, line):
    fill(tmp_path, [1, 2])
    for step in sk.follow(tmp_path, idle_timeout=0):
        done = in_process(*line.replace("RUN", str(tmp_path)).split())
        assert done.returncode == 2 and "Another job is reading" in done.stderr and sk.read(step.path)["value"] == 1
        break


@pytest.mark.parametrize("kind", ["filesystem", "bucket"])
def test_rm_takes_the_chosen_steps_and_spares_the_latest(tmp_path, in_process, request, kind):
    root = tmp_path if kind == "filesystem" else request.getfixturevalue("s3").url("run")
    fill(root, [1, 2, 3, 4, 5])
    steps = sk.Checkpointer(root).steps
    for words, message in (([], "Choose its steps"), (["--step", 1, "--step", 7], "has no step 7")):
        done = in_process("rm", root, *words)
        assert done.returncode == 2 and message in done.stderr
    assert "Would remove 2 checkpoints" in in_process("rm", root, "--before", 3, "--dry-run").stdout
    assert steps() == [1, 2, 3, 4, 5]
    assert in_process("rm", root, "--step", 5, "--before", 2).returncode == 0 and steps() == [2, 3, 4]
    assert in_process("rm", root, "--before", 99).returncode == 0 and steps() == [4] and restored(root) == (4, 4)


def test_rm_leaves_what_is_not_shardkeeps(tmp_path, in_process):
    fill(tmp_path, [1, 2])
    (folder(tmp_path, 1) / "samples.txt").write_text("mine")
    torch.save(state_at(1), tmp_path / "saved.pt")
    assert in_process("rm", folder(tmp_path, 1), tmp_path / "saved.pt").returncode == 2 and steps_in(tmp_path) == [1, 2]
    assert in_process("rm", folder(tmp_path, 1)).returncode == 0
    assert os.listdir(folder(tmp_path, 1)) == ["samples.txt"] and (tmp_path / "saved.pt").exists()


def test_rm_takes_a_step_from_all_nodes(tmp_path, in_process):
    def job(rank):
        with sk.Checkpointer(tmp_path / f"node{rank}") as ckpt:
            for step in (1, 2):
                ckpt.save(step, state_of())

    run_ranks(2, job)
    assert in_process("rm", tmp_path / "node0", tmp_path / "node1", "--step", 1).returncode == 0
    assert [os.listdir(tmp_path / node) for node in ("node0", "node1")] == [["step-00000002"]] * 2


def test_verify_checks_every_step_of_a_run(tmp_path, in_process):
    fill(tmp_path, [1, 2, 3, 4])
    assert "4 steps, all whole and sound" in in_process("verify", tmp_path).stdout
    damage(tmp_path, 1)
    damage(tmp_path, 3, "lost manifest")
    done = in_process("verify", tmp_path, "--json")
    found = {each["step"]: each["ok"] for each in json.loads(done.stdout)["steps"]}
    assert done.returncode == 1 and found == {1: False, 2: True, 3: False, 4: True}
    assert "FAILED: 2 of 4 steps: 1, 3." in in_process("verify", tmp_path).stdout


def test_rm_on_several_runs_keeps_the_latest_of_each_and_names_all_that_it_removes(tmp_path, in_process):
    a, b = tmp_path / "a", tmp_path / "b"
    fill(a, [100, 200])
    fill(b, [100, 1000, 2000])
    planned = json.loads(in_process("rm", a, b, "--before", 5000, "--dry-run", "--json").stdout)["removed"]
    expected = [folder(a, 100), folder(b, 100), folder(b, 1000)]
    assert [each["paths"] for each in planned] == [[str(path)] for path in expected]
    assert in_process("rm", a, b, "--before", 5000).returncode == 0
    assert steps_in(a) == [200] and steps_in(b) == [2000]


def test_the_end_of_a_long_run_is_neither_stripped_nor_removed_in_passing(tmp_path, in_process):
    fill(tmp_path, [100, 200], name="checkpoint-{step}")
    fill(tmp_path, [100_000])
    fill(tmp_path, [1, 2])  # it forgot to restore
    stripped = json.loads(in_process("strip", tmp_path, "--drop", "w", "--json").stdout)["stripped"]
    assert [os.path.basename(each["path"]) for each in stripped] == ["step-00000001", "checkpoint-100"]
    assert in_process("rm", tmp_path, "--before", 10**6).returncode == 0
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-200", "step-00000002", "step-00100000"]


def test_a_root_with_an_exported_model_is_still_a_run(tmp_path, in_process):
    fill(tmp_path, [1, 2])
    save_file({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    damage(tmp_path, 2)
    assert in_process("verify", tmp_path).returncode == 1
    assert in_process("verify", tmp_path / "model.safetensors").returncode == 0


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, sk.PerRank])
def test_the_manifest_names_the_features_of_what_remains(tmp_path, wrap):
    def features():
        (manifest,) = tmp_path.glob("shardkeep-*.json")
        return json.loads(manifest.read_text())["required_features"]

    sk.save({"sparse": wrap(torch.eye(3).to_sparse()), "a": torch.ones(3), "b": torch.ones(2)}, tmp_path)
    sk.strip(tmp_path, drop="a")
    assert features() == ["sparse_tensors"]
    sk.strip(tmp_path, drop="sparse")
    assert features() == []
