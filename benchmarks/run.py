"""Run the benchmarks, and print each row beside its targets. `docs/benchmarks.md` describes the method."""

import argparse
import importlib
import json
import pkgutil
import sys
import tempfile
from pathlib import Path

import suites
from harness import chart, machine, page, report
from harness.suite import Plan

ROOT = Path(__file__).resolve().parent.parent


def main():
    found = {
        module.name: importlib.import_module(f"suites.{module.name}")
        for module in pkgutil.iter_modules(suites.__path__)
    }
    options = parse(found)
    chosen = options.suites or [name for name in found if name != "gpu" or options.device == "cuda" or options.list]
    selection = {name: rows for name in chosen if (rows := select(found[name].ROWS, options))}
    if not selection:
        sys.exit("No row matches that selection. --list shows the rows and their contenders.")
    if options.list:
        for name, rows in selection.items():
            for row in rows:
                print(f"{name:10} {row.name:20} {' '.join(row.contenders)}")
        return
    if (
        options.chart
        and not options.keep
        and not any(row.name in chart.ROWS for rows in selection.values() for row in rows)
    ):
        sys.exit(f"--chart needs one of these rows: {', '.join(chart.ROWS)}.")
    options.directory.mkdir(parents=True, exist_ok=True)
    options.json.parent.mkdir(parents=True, exist_ok=True)
    results = {"command": sys.argv[1:], "ranks": options.ranks, "scale": options.scale, "device": options.device}
    results |= {"machine": machine.describe(options.directory), "rows": []}
    if options.keep and options.json.exists():
        earlier, again = json.loads(options.json.read_text()), {row.name for rows in selection.values() for row in rows}
        if any(earlier[name] != results[name] for name in ("ranks", "scale", "device", "machine")):
            sys.exit(f"{options.json} is from another machine or has other settings. Run without --keep.")
        results["rows"] = [row for row in earlier["rows"] if row["row"] not in again]
    print(", ".join(f"{name} {value}" for name, value in results["machine"].items()))
    for name, rows in selection.items():
        suite = found[name]
        with tempfile.TemporaryDirectory(prefix=f"{name}-", dir=options.directory) as scratch:
            repeats = options.repeats or suite.REPEATS
            samples = suite.measure(Plan(rows, Path(scratch), options.ranks, options.scale, repeats, options.device))
        judged = [report.judge(name, row, samples[row.name]) for row in rows]
        print(f"\n{name}: {suite.__doc__.splitlines()[0]}\n{report.table(judged)}", flush=True)
        results["rows"] += judged
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    print(f"\n{report.summary(results['rows'])} Every sample is in {options.json}.")
    if options.chart:
        chart.draw(results, options.chart)
    if options.page:
        page.write(results, options.page, options.chart)


def parse(found):
    rows = [row for suite in found.values() for row in suite.ROWS]
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, names in [
        ("--suites", found),
        ("--rows", {row.name for row in rows}),
        ("--contenders", {name for row in rows for name in row.contenders}),
    ]:
        parser.add_argument(flag, nargs="+", choices=sorted(names), metavar="NAME", help="default: all")
    parser.add_argument("--list", action="store_true", help="show the suites, rows and contenders")
    parser.add_argument("--scale", type=positive(float), default=1.0, help="multiplies every size; targets are for 1")
    parser.add_argument("--repeats", type=positive(int), help="default: each suite's own")
    parser.add_argument("--ranks", type=positive(int), default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="for the suite gpu")
    parser.add_argument("--directory", type=Path, default=ROOT / "build", help="a directory on the disk to measure")
    parser.add_argument("--json", type=Path, default=ROOT / "build" / "benchmarks.json")
    parser.add_argument("--chart", type=Path, help="draw the headline rows to this SVG or PNG file")
    parser.add_argument("--page", type=Path, help="write the figures to this Markdown file, beside the chart")
    parser.add_argument("--keep", action="store_true", help="keep the other rows that --json has from an earlier run")
    return parser.parse_args()


def positive(kind):
    def number(text):
        if not kind(text) > 0:
            raise ValueError(text)
        return kind(text)

    return number


def select(rows, options):
    rows = [row.among(options.contenders) for row in rows if not options.rows or row.name in options.rows]
    return [row for row in rows if row.contenders]


if __name__ == "__main__":
    main()
