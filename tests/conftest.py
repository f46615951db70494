import contextlib
import functools
import gc
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import doc_pages
import one_process
import pytest
from packaging.version import Version

from shardkeep._save import exit_status, folder

# The fork server starts with no knowledge of pytest's `pythonpath`.
_SUPPORT = str(Path(__file__).parent / "support")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_SUPPORT, os.environ.get("PYTHONPATH")]))


#: These take longest, so they start first. One that began last would keep a single core busy while the others idle.
_LONG_FILES = (
    "test_interrupts.py",
    "test_torchtitan.py",
    "test_trainer_resume.py",
    "test_mounts.py",
    "test_crashes.py",
)


@pytest.fixture(autouse=True, scope="module")
def freeze_what_was_imported():
    """A collection of the whole heap takes a second once transformers is there, and the Trainer asks for many."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def forget_registered_classes():
    """A class that one test registers would otherwise stand in for another test's class of that name."""
    with mock.patch.dict("shardkeep._state.records._registered"):
        yield


@pytest.fixture(autouse=True)
def forget_unseen_failures():
    """A failed save that a test never waits for would otherwise set pytest's own exit status."""
    yield
    exit_status.unseen.clear()


@pytest.fixture(autouse=True)
def finish_clean_ups(request):
    """A failed save waits only briefly for its files to go. On a busy machine, a test would see some that are left."""
    with mock.patch.object(folder, "_CLEAN_UP_WAIT", folder._CLEAN_UP_WAIT if _is_clocked(request) else 20):
        yield


@pytest.fixture(scope="session")
def quick_folder(tmp_path_factory):
    """Makes folders in memory, if there is room. To a timeout of seconds, one slow sync is a stalled disk."""
    has_room = os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 1 << 30
    with tempfile.TemporaryDirectory(dir="/dev/shm" if has_room else tmp_path_factory.getbasetemp()) as root:
        yield lambda: Path(tempfile.mkdtemp(dir=root))


@pytest.fixture
def tmp_path(request, tmp_path):
    return request.getfixturevalue("quick_folder")() if _is_clocked(request) else tmp_path


@pytest.fixture
def stride(request):
    """A test with thousands of cases takes one in so many of them."""
    return 1 if request.config.getoption("exhaustive") else 5


@pytest.fixture
def clock():
    """A virtual clock, for the ranks of a `thread_ranks.ThreadJob`."""
    from thread_ranks import virtual_time

    with virtual_time() as clock:
        yield clock


@pytest.fixture
def in_process(monkeypatch, capsys):
    """`diff` needs torch, which a new process takes seconds to import."""
    from shardkeep._cli.main import main
    from shardkeep._errors import log

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["shardkeep", *map(str, args)])
        monkeypatch.setattr(log, "handlers", [])
        monkeypatch.setattr(log, "propagate", True)
        with pytest.raises(SystemExit) as ended:
            main()
        return subprocess.CompletedProcess(args, ended.value.code, *capsys.readouterr())

    return run


def _is_clocked(request):
    return request.node.get_closest_marker("clocked") is not None


@functools.cache
def _release(package):
    """NGC's `2.10.0a0+b4e4ee81d3.nv25.12` counts as 2.10."""
    try:
        return Version(importlib.metadata.version({"megatron": "megatron-core"}.get(package, package))).release[:2]
    except importlib.metadata.PackageNotFoundError:
        return None  # the test then skips, or fails


def _applies(item):
    for name, holds in ("since", tuple.__ge__), ("before", tuple.__lt__):
        for package, bound in (pair for mark in item.iter_markers(name) for pair in mark.kwargs.items()):
            if (found := _release(package)) and not holds(found, Version(bound).release):
                return False
    # The wheels of Megatron Core have its training loop from 0.17 on. For an older one, set MEGATRON_LM.
    is_old = (_release("megatron") or (1,)) < (0, 17)
    return not (item.get_closest_marker("megatron_loop") and is_old and not os.environ.get("MEGATRON_LM"))


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests that are clocked or start a process")
    parser.addoption("--exhaustive", action="store_true", help="run only the tests that take `stride`, with every case")


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if config.getoption("exhaustive") and "stride" not in item.fixturenames:
            return False
        return _applies(item) and not (config.getoption("quick") and item.get_closest_marker("clocked"))

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = sorted(filter(is_wanted, items), key=lambda item: item.path.name not in _LONG_FILES)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with one_process.skipping_at_new_processes() if item.config.getoption("quick") else contextlib.nullcontext():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    with contextlib.ExitStack() as stack:
        for page in doc_pages.pages_run_by(pyfuncitem.path, pyfuncitem.originalname):
            stack.enter_context(doc_pages.every_block_must_run(page))
        return (yield)


def _refuse_skip(report, may_skip):
    if os.environ.get("CI") and report.skipped and not may_skip and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"In CI, only a cuda test may skip. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _refuse_skip((yield), item.get_closest_marker("cuda") or item.config.getoption("quick"))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield), False)
