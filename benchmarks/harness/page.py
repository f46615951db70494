"""The manual's page of figures. It has measurements and their method, and no targets."""

import textwrap
from pathlib import Path

from harness.captions import CONTENDERS, SECTIONS


def write(results, path, chart=None):
    by_name, machine = {row["row"]: row for row in results["rows"]}, results["machine"]
    scaled = "" if results["scale"] == 1 else f" All sizes are multiplied by {results['scale']:g}."
    parts = [
        "<!-- `make bench` writes this page. Its text is in benchmarks/harness. -->",
        "# Benchmarks",
        _paragraph(
            "These figures compare shardkeep with other libraries, and with what the hardware does with no library. "
            "Lower is better. Each figure is a median, and *n* is the number of its samples. Disks drift in speed, so "
            "compare figures only within a row. The [method](#method) is at the end."
        ),
        _paragraph(
            f"They were measured with {results['ranks']} ranks on {machine['cores']} cores of an {machine['cpu']}, on "
            f"{machine['filesystem']}, with torch {machine['torch']}. "
            + (f"The GPU is an {machine['gpu']}." if "gpu" in machine else "No GPU took part.")
            + scaled
        ),
    ]
    if chart:
        parts.append(f"![Seconds for six kinds of save and load]({chart.name})")
    for section in SECTIONS:
        lines = (_by_column if section.columns else _by_contender)(section, by_name)
        if len(lines) > 1:
            lines.insert(1, ["---"] * len(lines[0]))
            table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
            parts += [f"## {section.title}", _paragraph(section.text), table]
    parts.append(Path(__file__).with_name("method.md").read_text())
    path.write_text("\n\n".join(parts))


def _paragraph(text):
    return textwrap.fill(text, 120, break_on_hyphens=False)


def _best(row):
    """Return the figure of each contender's best variant, under the contender's caption."""
    best = {}
    for name, median in row["medians"].items():
        caption = CONTENDERS.get(name) or CONTENDERS[name.partition(":")[0]]
        best[caption] = min(median, best.get(caption, median))
    return {caption: _figure(median, row["unit"]) for caption, median in best.items()}


def _figure(value, unit):
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 3 if unit == 's' else 2):.3g}"
    return number + (unit if unit in ("%", "x") else f" {unit}")


def _count(row):
    return str(len(row["samples"].get(row["subject"]) or next(iter(row["samples"].values()))))


def _by_contender(section, by_name):
    rows = [(caption, _best(by_name[name]), by_name[name]) for name, caption in section.rows.items() if name in by_name]
    columns = sorted(
        dict.fromkeys(name for _, best, _ in rows for name in best), key=lambda name: name[:9] != "shardkeep"
    )
    lines = [[caption, *(best.get(name, "") for name in columns), _count(row)] for caption, best, row in rows]
    return [["Work", *columns, "*n*"], *lines]


def _by_column(section, by_name):
    lines = [["Work", "Library", *(f"`{column}`" for column in section.columns)]]
    for name, caption in section.rows.items():
        cells = [_best(row) if (row := by_name.get(name.format(column))) else {} for column in section.columns]
        for contender in dict.fromkeys(contender for cell in cells for contender in cell):
            lines.append([caption, contender, *(cell.get(contender, "") for cell in cells)])
    return lines
