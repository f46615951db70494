"""From samples to medians, verdicts and a table."""

from statistics import median

from harness.suite import Limit


def judge(suite, row, samples):
    """A row's results, ready for JSON. Targets whose contenders were not run are left out."""
    medians = {name: median(samples[name]) for name in row.contenders}
    ours = medians.get(row.subject)
    verdicts = []
    for target in row.targets if ours is not None else ():
        if isinstance(target, Limit):
            verdicts.append({"most": target.most, "met": ours <= target.most})
        elif variants := [name for name in medians if target.peer in (name, name.partition(":")[0])]:
            peer = min(variants, key=medians.get)
            ratio = medians[peer] / ours
            verdicts.append({"peer": peer, "ratio": ratio, "least": target.least, "met": ratio >= target.least})
    return {
        "suite": suite,
        "row": row.name,
        "unit": row.unit,
        "subject": row.subject,
        "medians": medians,
        "samples": {name: samples[name] for name in row.contenders},
        "targets": verdicts,
    }


def table(rows):
    lines = [("row", "contender", "median", "range", "ratio", "target", "")]
    for row in rows:
        digits = {"s": 3, "%": 2}.get(row["unit"], 1)
        verdicts = {target.get("peer", row["subject"]): target for target in row["targets"]}
        for number, (name, figure) in enumerate(row["medians"].items()):
            samples = row["samples"][name]
            spread = f"{min(samples):.{digits}f} to {max(samples):.{digits}f}"
            measured = (name, f"{figure:.{digits}f} {row['unit']}", spread)
            lines.append(("" if number else row["row"], *measured, *_verdict(verdicts.get(name), row["unit"])))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _verdict(target, unit):
    if target is None:
        return "", "", ""
    outcome = "met" if target["met"] else "MISSED"
    if "most" in target:
        return "", f"<= {target['most']:g} {unit}", outcome
    return f"{target['ratio']:.2f}x", f">= {target['least']:g}x", outcome


def summary(rows):
    outcomes = [target["met"] for row in rows for target in row["targets"]]
    return f"{sum(outcomes)} of {len(outcomes)} targets met."
