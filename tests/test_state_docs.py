"""The examples of docs/state.md run as they stand."""

import os
import re
from pathlib import Path

from ranks import run_ranks


def test_examples(tmp_path):
    page = (Path(__file__).parents[1] / "docs" / "state.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert examples

    def job(rank):
        os.chdir(tmp_path)
        exec("\n".join(examples), {"__name__": "__main__"})

    run_ranks(1, job, init=False)
