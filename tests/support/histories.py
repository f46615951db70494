"""Random histories of two runs, held against a model of the rules for keeping and restoring steps.

The model knows each save's true parent and the true order of commits. It reads the directories by itself.
"""

import contextlib
import itertools
import json
import logging
import random
import shutil
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from ranks import run_ranks

import shardkeep as sk

RANKS, ROWS = 3, 6
_BLOCK = 10


@dataclass(eq=False)
class Saved:
    number: int  # in the order of commits
    run: str
    step: int
    parent: "Saved | None"
    is_damaged: bool = False

    def line(self):
        return [self, *(self.parent.line() if self.parent else ())]


class History:
    """Every rank makes the same draws. Those outside a job's group only follow in the model."""

    def __init__(self, seed, folder, groups):
        self.chance, self.folder, self.groups = random.Random(seed), folder, groups
        self.rank = dist.get_rank() if groups else 0
        self.saves, self.events, self.held = [], Counter(), None
        draw = self.chance.choice
        self.options = {
            run: {"keep_last": draw([1, 2, 3]), "keep_every": draw([None, 5]), "upload_every": draw([1, 2, 4])}
            for run in "ab"
        }
        self.is_tiered = self.chance.random() < 0.6

    def play(self):
        real = time.time
        for _ in range(self.chance.randint(3, 6)):
            jump = self.chance.choice([0, 0, 3600, -3600])
            with mock.patch.object(time, "time", lambda jump=jump: real() + jump):
                self.job(self.chance.choice("aaab"))
            if self.saves and self.chance.random() < 0.3:
                self.damage(self.chance.choice(self.saves[-2:]))
        return self.events

    def meet(self):
        if self.groups:
            dist.barrier()

    def look(self):
        """The save in each step's folder."""
        self.meet()
        manifests = self.folder.glob("**/step-*/shardkeep-*.json")
        found = {path.parent: self.saves[_number_in(json.loads(path.read_bytes()))] for path in manifests}
        self.meet()
        return found

    def damage(self, saved):
        for folder, each in self.look().items():
            if each is saved and not saved.is_damaged and self.rank == 0:
                for path in folder.glob("*/rank-00000-*"):
                    data = bytearray(path.read_bytes())
                    data[4096] ^= 1
                    path.write_bytes(data)
        saved.is_damaged = True
        self.meet()

    def state(self, number):
        start, stop = (ROWS * each // self.size for each in (self.rank, self.rank + 1))
        return {"w": sk.Shard(torch.arange(start, stop) + 100 * number, (ROWS,), (start,)), "number": number}

    def job(self, run):
        chance, self.root = self.chance, self.folder / run
        self.size = chance.randint(1, RANKS) if self.groups else 1
        self.local = self.folder / chance.choice(["nodes", "nodes", "other-nodes"]) if self.is_tiered else None
        where = {"group": self.groups[self.size]} if self.groups else {"collective": False}
        options = self.options[run] | where | {"local_dir": self.local, "local_keep_last": 2, "timeout": 60}
        ckpt = sk.Checkpointer(self.root, **options) if self.rank < self.size else None
        with contextlib.ExitStack() as stack:
            self.hold_a_step(stack)
            visible = self.visible(run)
            how = chance.choice(["resume"] * 4 + ["roll back", "forget"])
            parent = None if how == "forget" else self.restore(ckpt, run, how)
            step = parent.step if parent else 0
            for count in range(chance.randint(1, 4)):
                step += chance.choice([1, 1, 2, 3, 7])
                if count == 0 and parent is None and visible and visible[-1].step < step:
                    parent = visible[-1]  # it may have been loaded in another way
                parent = self.save(ckpt, Saved(len(self.saves), run, step, parent), is_first=count == 0)
                if chance.random() < 0.1:
                    parent = self.restore(ckpt, run, "roll back") or parent
                    step = parent.step
            is_killed, before = chance.random() < 0.5, self.look()
            if ckpt:
                ckpt.close(abort=is_killed)
            self.check_removals(before, after := self.look(), run)
            if not is_killed:
                assert after[self.root / f"step-{self.saves[-1].step:08d}"] is self.saves[-1]

    def hold_a_step(self, stack):
        self.held = None
        if self.chance.random() < 0.25 and (steps := self.within(self.look(), self.root)):
            self.held = min(steps, key=lambda folder: steps[folder].number)
            self.events["holds"] += 1
            if self.rank == 0:
                reader = stack.enter_context(contextlib.closing(sk.follow(self.root, collective=False)))
                assert next(reader).path == str(self.held)
            self.meet()

    @staticmethod
    def within(found, directory):
        return {folder: saved for folder, saved in found.items() if directory in folder.parents}

    def visible(self, run):
        """The run's saves that this job can reach, in the order of their commits."""
        found = self.look()
        reached = {*self.within(found, self.root).values(), *self.within(found, self.local).values()}
        return sorted((saved for saved in reached if saved.run == run), key=lambda saved: saved.number)

    def restore(self, ckpt, run, how):
        visible, step = self.visible(run), None
        choices = [saved for saved in visible[-1].line() if saved in visible] if visible else []
        if how == "roll back" and visible:
            step = self.chance.choice(visible).step
            choices = [saved for saved in reversed(visible) if saved.step == step][:1]
        expected = next((saved for saved in choices if not saved.is_damaged), None)
        self.events[how if not choices or expected is choices[0] else "fallbacks" if expected else "refusals"] += 1
        if ckpt:
            state = self.state(-1)
            try:
                restored = ckpt.restore(state, step=step)
            except sk.DamageError:
                assert choices and not expected
                return None
            assert restored == (expected and expected.step) and (expected or not choices)
            if expected:
                assert state["number"] == expected.number
                assert torch.equal(state["w"].tensor, self.state(expected.number)["w"].tensor)
        return expected

    def save(self, ckpt, saved, is_first):
        before = self.look()
        self.saves.append(saved)
        if ckpt:
            ckpt.save(saved.step, self.state(saved.number)).wait()
            if self.local:
                ckpt._series.uploads.wait()
        after = self.look()
        self.events["saves"] += 1
        self.check_removals(before, after, saved.run)
        assert saved in self.within(after, self.local or self.root).values()
        for folder in (folder for folder, each in after.items() if each is saved and self.rank == 0):
            assert sk.read(folder)["w"].tolist() == [100 * saved.number + row for row in range(ROWS)]
        in_root = self.within(after, self.root)
        if saved in in_root.values():
            passed = [each for folder, each in in_root.items() if each.step <= saved.step and folder != self.held]
            counted = [each for each in passed if not (each.is_damaged or self.is_milestone(each))]
            assert len(counted) <= self.options[saved.run]["keep_last"]
        for each in (*self.within(before, self.local).values(), saved) if is_first else [saved]:
            if each.run == saved.run and self.is_milestone(each) and not each.is_damaged and each.step != saved.step:
                assert in_root[self.root / f"step-{each.step:08d}"].number >= each.number
        return saved

    def is_milestone(self, saved):
        every = self.options[saved.run]["keep_every"]
        return bool(every) and saved.step % every == 0

    def check_removals(self, before, after, run):
        for folder, saved in before.items():
            if after.get(folder) is saved:
                continue
            assert saved.run == run and (folder.parent == self.root or self.local in folder.parents)
            if folder in after:  # saved again
                assert after[folder].run == run and after[folder].number > saved.number
                continue
            self.events["removals"] += 1
            tier = [each for other, each in (*before.items(), *after.items()) if other.parent == folder.parent]
            left = [each for other, each in after.items() if other.parent == folder.parent]
            assert folder != self.held and (folder.parent != self.root or not self.is_milestone(saved))
            head = max(left, key=lambda each: each.number)
            keep = self.options[run]["keep_last"] if folder.parent == self.root else 2
            line = [each for each in head.line() if each in tier]
            assert saved.step < head.step and (saved.is_damaged or saved not in line[:keep])


def _number_in(manifest):
    return manifest["values"][manifest["tree"]["number"]["index"]]


def _play(rank, seeds, scratch):
    logging.getLogger("shardkeep").setLevel(logging.CRITICAL)
    groups = {size: dist.new_group(list(range(size))) for size in range(1, RANKS + 1)}
    events = Counter()
    for block in range(0, len(seeds), _BLOCK):  # the ranks play the first of a block together, and the rest apart
        together, *apart = seeds[block : block + _BLOCK]
        for seed in itertools.chain([together], apart[rank::RANKS]):
            folder, is_own = scratch / str(seed), seed != together or rank == 0
            try:
                played = History(seed, folder, groups if seed == together else None).play()
            except Exception as error:
                raise AssertionError(f"The history of seed {seed} failed.") from error
            if seed == together:
                dist.barrier()
            if is_own:
                events += played + Counter(histories=1)
                shutil.rmtree(folder)
    return events


def play_histories(seeds, scratch=None):
    """Return the counts of what happened."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        batches = (seeds[start : start + 200] for start in range(0, len(seeds), 200))
        results = (run_ranks(RANKS, _play, batch, Path(folder), deadline=900, group_timeout=200) for batch in batches)
        return sum(itertools.chain.from_iterable(results), Counter())
