"""Which test runs the Python blocks of each page, and the proof that it does. conftest.py asks for the proof."""

import contextlib
import re
import tempfile
from pathlib import Path
from unittest import mock

from folders import ROOT

#: For each page, the test that runs every one of its blocks to the end. The test must read the page with
#: `Path.read_text`, and in its own process.
RUN_BY = {
    "README.md": "project/test_readme.py::test_the_examples_run_and_resume",
    "docs/accelerate.md": "integrations/test_accelerate.py::test_the_page_and_its_loader_with_batches_by_rank",
    "docs/async.md": "project/test_docs_code.py::test_async",
    "docs/convert.md": "project/test_docs_code.py::test_convert",
    "docs/dcp.md": "integrations/test_dcp_api.py::test_the_page",
    "docs/huggingface.md": "hf/test_hf_types.py::test_the_page",
    "docs/lightning.md": "integrations/test_lightning_docs.py::test_examples",
    "docs/megatron.md": "project/test_docs_code.py::test_megatron",
    "docs/monitoring.md": "project/test_docs_code.py::test_monitoring",
    "docs/node-local.md": "project/test_docs_code.py::test_node_local",
    "docs/object-stores.md": "storage/test_object_store_settings.py::test_the_example_of_the_page_runs",
    "docs/other-formats.md": "project/test_docs_code.py::test_other_formats",
    "docs/publishing.md": "publishing/test_engines.py::test_the_page",
    "docs/torchft.md": "integrations/test_torchft.py::test_a_replica_that_joins_ends_bit_equal",
    "docs/runs.md": "project/test_docs_code.py::test_runs",
    "docs/state.md": "project/test_docs_code.py::test_state",
    "docs/tiers.md": "project/test_docs_code.py::test_tiers",
    "docs/torchtitan.md": "integrations/test_torchtitan.py::test_the_page_and_the_way_back",
    "docs/trainer.md": "integrations/test_trainer_docs.py::test_the_page",
    "docs/training.md": "project/test_docs_code.py::test_training",
}

BLOCK = re.compile(r"^( *)```(?:python|py|pycon)\n.*?(?=^ *```)", re.DOTALL | re.MULTILINE)


def blocks_of(page):
    return [block[0].partition("\n")[2] for block in BLOCK.finditer((ROOT / page).read_text())]


def pages_run_by(file, function):
    tests = (ROOT / "tests").resolve()
    name = f"{file.resolve().relative_to(tests).as_posix()}::{function}" if tests in file.resolve().parents else ""
    return [ROOT / page for page, test in RUN_BY.items() if test == name]


@contextlib.contextmanager
def every_block_must_run(page):
    """Fail unless each of a page's Python blocks runs to its end, in any process, within the `with` statement.

    Meanwhile the page reads as if each block had one more line, which creates a file named for the block's first line.
    """
    text, read_text = page.read_text(), Path.read_text

    def line_of(block):
        return text.count("\n", 0, block.start()) + 1

    with tempfile.TemporaryDirectory() as marks:
        marked = BLOCK.sub(lambda block: f"{block[0]}{block[1]}open('{marks}/{line_of(block)}', 'w').close()\n", text)

        def read(path, *args, **options):
            return marked if path.resolve() == page.resolve() else read_text(path, *args, **options)

        with mock.patch.object(Path, "read_text", read):
            yield
        missed = [line for line in map(line_of, BLOCK.finditer(text)) if not Path(marks, str(line)).exists()]
    assert not missed, f"this test did not run the blocks of {page.name} at lines {missed}"
