"""The same calls on real Megatron Core and on shardkeep give the same results and the same errors."""

import importlib.metadata
import importlib.util

import megatron_cases as cases
import pytest
from megatron_ranks import with_megatron

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("megatron.core"), reason="needs megatron-core")


@pytest.mark.before(megatron="0.17")  # the API that we offer is 0.15's, of which later releases drop parts
def test_results_and_errors_are_megatrons(tmp_path):
    is_oldest = importlib.metadata.version("megatron-core").startswith("0.15.")
    groups = {"ALONE": 1, "TOGETHER": 2} if is_oldest else {"ALONE": 1}

    def jobs(run):
        assert cases.has_flat_ranges() == is_oldest
        return {group: run(size, cases.run_on_both, group, tmp_path) for group, size in groups.items()}

    for group, ranks in with_megatron(jobs).items():
        for results in ranks:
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
