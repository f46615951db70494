"""`diff` of only the keys that match patterns."""

import json

import pytest
import torch
from commands import command

import shardkeep as sk


@pytest.fixture
def pair(tmp_path):
    for name, number in ("a", 0), ("b", 1):
        model = {"layers.0.weight": torch.ones(2), "layers.1.weight": torch.ones(2) * number}
        state = {"model": model, "step": number, "own": sk.PerRank({"cursor": number}), f"only_{name}": 1}
        (tmp_path / "vocab").write_text(name)
        sk.save(state, tmp_path / name, files={"vocab": tmp_path / "vocab"})
    return tmp_path / "a", tmp_path / "b"


@pytest.mark.parametrize(
    ("keys", "compared", "changed", "alone"),
    [
        ("model", 2, ["model/layers.1.weight"], []),
        ("model.layers.0.*", 1, [], []),
        (["*.0.weight", "step"], 2, ["step"], []),
        ("own/cursor", 1, ["own/cursor@0"], []),
        ("only_b", 0, [], ["only_b"]),
    ],
)
def test_only_what_matches_is_compared(pair, keys, compared, changed, alone):
    report = sk.diff(*pair, keys=keys)
    assert (report.compared, [change.key for change in report.changed]) == (compared, changed)
    assert report.only_in_a + report.only_in_b == alone and report.ok == (not changed + alone)


@pytest.mark.parametrize(
    ("keys", "message"), [(["model", "modle"], "matches 'modle'.*'only_b'"), ([], "is empty"), (3, "glob patterns")]
)
def test_a_pattern_that_selects_nothing_is_an_error(pair, keys, message):
    with pytest.raises(sk.CheckpointError, match=message):
        sk.diff(*pair, keys=keys)


def test_an_export_matches_under_the_name_of_its_model(pair, tmp_path):
    sk.convert(pair[0], tmp_path / "hf", to="hf")
    report = sk.diff(pair[0], tmp_path / "hf", keys="model")
    assert report.ok and report.compared == 2


def test_the_command_takes_several_patterns(pair):
    done = command("diff", *pair, "--keys", "step", "--keys", "model/*.0.*", "--json")
    assert done.returncode == 1 and json.loads(done.stdout)["compared"] == 2
    done = command("diff", *pair, "--keys", "modle")
    assert done.returncode == 2 and "'modle'" in done.stderr
