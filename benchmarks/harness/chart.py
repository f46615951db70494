"""The README's chart: a panel for each headline row, with a bar for each contender's best variant."""

from harness.suite import SUBJECT

ROWS = {
    "save": "Durable save, 2 GiB",
    "cold-load": "Cold load, 2 GiB",
    "rows-to-columns": "Resharded load, 2 GiB",
    "small-save": "Save, 20,000 small tensors",
    "overlap-pause": "Pause with overlap, 2 GiB",
    "megatron-save": "Megatron save, 2 GiB",
}
_NAMES = {"dcp": "PyTorch DCP", "megatron": "Megatron Core", "raw": "bare disk", "safetensors": "safetensors*"}
_NAMES["torch.save"] = "torch.save*"
_COLOURS = {SUBJECT: "#0b6bcb", "raw": "#d5d9de"}
_COLUMNS = 3


def draw(results, path):
    import matplotlib
    from matplotlib.figure import Figure

    by_name = {row["row"]: row for row in results["rows"]}
    rows = [by_name[name] for name in ROWS if name in by_name]
    lines = [rows[at : at + _COLUMNS] for at in range(0, len(rows), _COLUMNS)]
    heights = [max(len(_best(row)) for row in line) for line in lines]
    # Text stays text, and equal figures give an equal file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": SUBJECT, "font.size": 9}):
        figure = Figure(figsize=(10, 0.6 + sum(0.45 + 0.27 * height for height in heights)), layout="constrained")
        grid = figure.add_gridspec(len(lines), _COLUMNS, height_ratios=heights, hspace=0.1)
        for number, row in enumerate(rows):
            _panel(figure.add_subplot(grid[divmod(number, _COLUMNS)]), row, heights[number // _COLUMNS])
        figure.supxlabel(_caption(results), fontsize=8, color="#555555")
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _best(row):
    """For each contender, the median and the samples of its fastest variant."""
    best = {}
    for variant in sorted(row["medians"], key=row["medians"].get):
        best.setdefault(variant.partition(":")[0], (row["medians"][variant], row["samples"][variant]))
    return dict(sorted(best.items(), key=lambda item: (item[0] != SUBJECT, item[0] == "raw", item[0])))


def _panel(axes, row, height):
    best = _best(row)
    widest = max(max(samples) for _, samples in best.values())
    for at, (name, (median, samples)) in enumerate(best.items()):
        axes.barh(at, median, height=0.7, color=_COLOURS.get(name, "#9aa3ad"))
        axes.plot([min(samples), max(samples)], [at, at], color="#222222", linewidth=0.8)
        axes.text(max(samples) + widest * 0.03, at, f"{median:#.3g} s", va="center")
    axes.set_yticks(range(len(best)), [_NAMES.get(name, name) for name in best])
    axes.set(xlim=(0, widest * 1.35), ylim=(height - 0.5, -0.5), xticks=[])
    axes.set_title(ROWS[row["row"]], loc="left", fontsize=9, fontweight="bold")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _caption(results):
    machine = results["machine"]
    scaled = "" if results["scale"] == 1 else f", at {results['scale']:g} of the sizes shown"
    return (
        f"Shorter is better. Bars are medians, lines are ranges. {results['ranks']} ranks on {machine['cores']} CPU "
        f"cores, {machine['filesystem']}, torch {machine['torch']}{scaled}.\n"
        "* A file for each rank: no hashes, no commit and no resharding."
    )
