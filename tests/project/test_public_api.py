"""A program written against a release keeps working. `public_api.txt` lists what has been released."""

import subprocess
import sys

import pytest
from folders import TESTS
from public_api import NOT_INSTALLED

_ABSENT = tuple(f"shardkeep.integrations.{name}" for name in NOT_INSTALLED)
RELEASED = {line for line in (TESTS / "public_api.txt").read_text().splitlines() if not line.startswith(_ABSENT)}


@pytest.fixture(scope="module")
def present():
    """From a new process, in which no other test has patched or imported anything."""
    command = [sys.executable, TESTS / "support/public_api.py"]
    return set(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=150).stdout.splitlines())


def test_nothing_released_is_gone_or_changed(present):
    assert sorted(RELEASED - present) == [], "Users' programs depend on these. Put them back."


def test_nothing_is_public_by_accident(present):
    assert sorted(present - RELEASED) == [], "Make these private, or add them to public_api.txt for good."
