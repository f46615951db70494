"""What users install: a wheel built from the source distribution, and a git URL."""

import ast
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys

import pytest
from folders import ROOT, TESTS
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=150, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_in(package):
    return {path.relative_to(package) for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.fixture
def checkout(tmp_path):
    copy = tmp_path / "checkout"
    shutil.copytree(ROOT / "src" / "shardkeep", copy / "src" / "shardkeep")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def wheel(checkout):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=checkout)
    (built,) = (checkout / "dist").glob("*-py3-none-any.whl")
    return shutil.copy(built, checkout.parent)


def git_url(checkout):
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "All"]):
        run(*git, *step)
    return f"git+{checkout.as_uri()}"


@pytest.mark.timeout(300)
@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_is_whole_and_runs_the_demo(source, checkout, tmp_path):
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
    run(sys.executable, "-m", "pip", "install", *offline, "--no-compile", "--target", site, source(checkout))
    shutil.rmtree(checkout)
    assert files_in(site / "shardkeep") == files_in(ROOT / "src" / "shardkeep")
    assert (site / "shardkeep" / "py.typed").exists()
    elsewhere.mkdir()
    there = {"cwd": elsewhere, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import shardkeep; print(shardkeep.__file__)", **there).startswith(str(site))
    assert "inspect" in run(site / "bin" / "shardkeep", "--help", **there)
    assert json.loads(run(sys.executable, "-m", "shardkeep", "demo", "--json", **there))["ok"] is True


def test_every_import_is_declared():
    """The tests' own packages would hide one that is not."""
    requirements = map(Requirement, importlib.metadata.requires("shardkeep"))
    declared = {
        canonicalize_name(each.name)
        for each in requirements
        if not (each.marker and any(each.marker.evaluate({"extra": name}) for name in ("bench", "dev", "test")))
    }
    imported = set()
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    assert imported - sys.stdlib_module_names - {"shardkeep"} == declared - {"opentelemetry-sdk"}  # a bound for torchft


@pytest.mark.parametrize(("ci", "outcome"), [("", "3 skipped"), ("1", "1 failed, 1 skipped, 1 error")])
def test_in_ci_only_a_cuda_test_may_skip(ci, outcome, tmp_path):
    (tmp_path / "conftest.py").write_text((TESTS / "conftest.py").read_text())
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('absent')\n")
    skips = "def test_{}(): pytest.skip('why')\n"
    (tmp_path / "test_skips.py").write_text(f"import pytest\n{skips.format('a')}@pytest.mark.cuda\n{skips.format('b')}")
    command = [sys.executable, "-m", "pytest", "--continue-on-collection-errors", "-W", "ignore", "--color=no"]
    ran = subprocess.run(command, cwd=tmp_path, env=os.environ | {"CI": ci}, capture_output=True, text=True, timeout=90)
    assert f" {outcome} in " in ran.stdout
