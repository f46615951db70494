"""What a suite declares, what it is asked to measure, and the order to measure it in."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

SUBJECT = "shardkeep"


@dataclass(frozen=True)
class Ratio:
    """A target: the peer's figure is at least `least` times ours. Of a peer's variants ("dcp:x"), the best counts."""

    peer: str
    least: float


@dataclass(frozen=True)
class Limit:
    """A target: our figure is at most this, in the row's unit."""

    most: float


@dataclass(frozen=True)
class Row:
    """One piece of work. Lower figures are better, and the targets are for the contender `subject`."""

    name: str
    contenders: tuple[str, ...]
    targets: tuple[Ratio | Limit, ...] = ()
    unit: str = "s"
    subject: str = SUBJECT

    def among(self, names):
        return replace(self, contenders=tuple(name for name in self.contenders if not names or name in names))


@dataclass(frozen=True)
class Plan:
    """The selected rows, with only the selected contenders. `directory` is empty, and is removed afterwards."""

    rows: list[Row]
    directory: Path
    ranks: int
    scale: float
    repeats: int
    device: str = "cpu"

    def scaled(self, size):
        return max(1, round(size * self.scale))

    @property
    def contenders(self):
        return list(dict.fromkeys(name for row in self.rows for name in row.contenders))

    def rows_of(self, contender):
        return [row.name for row in self.rows if contender in row.contenders]


def interleave(plan, turn):
    """Collect samples from `turn(contender)`, which gives `{row name: figure}`.

    Contenders take turns, and each round starts with another, so that a drift in the machine's speed falls on all.
    """
    samples = defaultdict(dict)
    names = plan.contenders
    for number in range(plan.repeats):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            for row, figure in turn(name).items():
                samples[row].setdefault(name, []).append(figure)
    return samples
