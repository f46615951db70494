"""The same calls on real Megatron Core and on shardkeep give the same results and the same errors."""

import importlib.util
import sys
from pathlib import Path

import megatron_cases as cases
import pytest
from ranks import run_ranks

OLDER = Path(sys.prefix) / "megatron-0.15"

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core")


@pytest.mark.parametrize(
    ("group", "world_size", "release"), [("ALONE", 1, "0.15"), ("TOGETHER", 2, "0.15"), ("ALONE", 1, "installed")]
)
def test_results_and_errors_are_megatrons(group, world_size, release, tmp_path):
    if release == "0.15" and not OLDER.is_dir():
        pytest.skip(f"needs megatron-core 0.15 in {OLDER}")

    def work(rank):
        if release == "0.15":
            sys.path.insert(0, str(OLDER))
        results = cases.run_on_both(rank, group, tmp_path)
        assert cases.has_flat_ranges() == (release == "0.15")
        return results

    for results in run_ranks(world_size, work):
        assert list(results) == list(getattr(cases, group))
        differences = [line for name, pair in results.items() for line in differences_of(name, *pair)]
        assert not differences, "\n".join(differences)


def differences_of(where, real, ours):
    if real == ours:
        return
    if type(real) is type(ours) and isinstance(real, dict) and real.keys() == ours.keys():
        for name in real:
            yield from differences_of(f"{where}/{name}", real[name], ours[name])
    elif type(real) is type(ours) and isinstance(real, list | tuple) and len(real) == len(ours):
        for index, pair in enumerate(zip(real, ours, strict=True)):
            yield from differences_of(f"{where}/{index}", *pair)
    else:
        yield f"{where}: Megatron gives {real!r:.300}, and shardkeep {ours!r:.300}"
