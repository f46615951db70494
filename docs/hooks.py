"""MkDocs hooks that bring the README and the other files outside `docs` into the site, with their links."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
PAGES = {"README.md": "index.md", "CHANGELOG.md": "CHANGELOG.md", "CONTRIBUTING.md": "CONTRIBUTING.md"}
LISTINGS = {"LICENSE": "LICENSE.md", "tests/support/reference_reader.py": "examples/reference_reader.md"} | {
    f"examples/{path.name}": f"examples/{path.stem}.md" for path in sorted(ROOT.glob("examples/*.py"))
}


def on_files(files, config):
    for source, page in (PAGES | LISTINGS).items():
        text = (ROOT / source).read_text()
        if source in LISTINGS:
            text = f"# {source}\n\n````{'python' if source.endswith('.py') else 'text'}\n{text}````\n"
        files.append(File.generated(config, page, content=text))


def on_page_markdown(markdown, page, **_):
    def moved(link):
        path = link[1].removeprefix("docs/" if page.file.src_uri in PAGES.values() else "../")
        return "](" + (PAGES | LISTINGS).get(path, path)

    return markdown if page.file.src_uri in LISTINGS.values() else re.sub(r"\]\(([^)#]+)", moved, markdown)
