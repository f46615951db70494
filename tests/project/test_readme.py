import re

import pytest
import torch
from folders import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_examples_run_and_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    training, single = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    first, second = {}, {}
    exec(training, first)
    exec(training + single, second)
    assert first["step"] == 4 and "step" not in second
    assert second["ckpt"].steps() == [3, 4, 5]
    assert torch.equal(second["tree"]["model"]["weight"], first["model"].weight)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
