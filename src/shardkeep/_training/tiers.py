"""A Checkpointer's root and local tier as one run: which directories are the run's, and what they hold together."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from shardkeep._comm.collective import Collective, run_alone
from shardkeep._errors import CheckpointError, log, some
from shardkeep._runs import identity
from shardkeep._runs.catalog import Catalog, Listing, is_first_here
from shardkeep._runs.identity import LocalDirectory, Run
from shardkeep._runs.naming import namings_of, usual_step
from shardkeep._runs.steps import Step, in_order
from shardkeep._runs.strays import find_strays
from shardkeep._runs.tier import Tier
from shardkeep._storage.directory import Directory
from shardkeep._storage.mounts import UnfitMount

Listings = dict[Tier, Listing]


class Tiers:
    """`first` is the tier that saves commit to: the local one if there is one, or else the root."""

    def __init__(self, root: Tier, local: Tier | None) -> None:
        self.root, self.first = root, local or root
        self.all = [local, root] if local else [root]  # nearest first
        self._base = local.root if local else None
        self._last_job = 0
        self._run: Run | None = None  # until the root has been asked
        self._is_claimed = self._has_warned = False
        self._other_runs: set[str] = set()
        if local and local.root.resolved() == root.root.resolved():
            raise CheckpointError("local_dir and root are the same directory. Give each tier its own.")
        self._local = LocalDirectory(local.root, root.root, root.catalog.naming) if local else None

    def catalogs_here(self) -> list[Catalog]:
        """Return new catalogs of this rank's directories, nearest first, for use apart from the other ranks."""
        roots = [tier.root for tier in self.all]
        if self._local and not self._is_claimed:
            roots[0] = self._local.find(identity.read_run(self.root.root)[1])
        return [Catalog(root, self.root.catalog.naming) for root in roots]

    def list_afresh(self, call: Collective) -> Listings:
        """List all tiers, and write nothing."""
        if self._local and not self._is_claimed:
            self._read_run(call)
            if not (self._run and self._run.ids):
                call.run(self._local.check_not_orphaned, f"examining {self.first.root.location}")
            self._move(call, self._local.find)
            self._warn_of_other_runs(call, self._local)
        for tier in self.all:
            tier.catalog.forget()
        return {tier: tier.listing(call) for tier in self.all}

    def start_job(self, call: Collective) -> tuple[int, Listings]:
        """Number this job, claim the local tier, and list the tiers. A root that is down stops no local save."""
        local, root = self._local, self.root.root
        if local is None:
            listing = self.root.listing(call)
            job = call.run(lambda: identity.read_run(root)[0], f"reading {root.location}") if call.rank == 0 else 0
            return _next_job(call.broadcast(job, int) or 0, {self.root: listing}), {self.root: listing}
        is_up = call.broadcast(call.rank == 0 and self._try_root(call, self.root.catalog.numbers), bool)
        listings = {}
        if is_up:
            self._read_run(call)
            listings[self.root] = self.root.listing(call)
        self._move(call, local.find)
        job = _next_job(self._last_job, listings | {self.first: self.first.listing(call)})
        if is_up:
            self._record(call, job)
        self._move(call, lambda run: local.claim(run, job))
        self._is_claimed = True
        self._warn_of_other_runs(call, local)
        return job, {self.first: self.first.listing(call)} | listings

    def _warn_of_other_runs(self, call: Collective, local: LocalDirectory) -> None:
        if call.rank == 0:
            for other in call.run(lambda: local.others(self.first.root), f"listing {self.first.root.location}"):
                if other not in self._other_runs:
                    self._other_runs.add(other)
                    log.warning("%s. This run neither resumes from them nor removes them.", other)

    def _read_run(self, call: Collective) -> None:
        root = self.root.root
        asks = is_first_here(call, root)
        own = call.run(lambda: identity.read_run(root), f"reading {root.location}") if asks else (0, Run())
        self._last_job, self._run = call.gather(own, _latest_record, (tuple[int, Run], tuple[int, Run]))

    def _move(self, call: Collective, choose: Callable[[Run | None], Directory]) -> None:
        self.first.move_to(call.run(lambda: choose(self._run), f"examining {self.first.root.location}"))

    def _record(self, call: Collective, job: int) -> None:
        """Write the run's record to the root of every node. Rank 0 is first, so that a shared root is written once."""
        root = self.root.root
        run = call.gather(None, lambda _: identity.next_record(self._run, self.first.steps), (None, Run))

        def record() -> bool:
            return self._try_root(call, lambda: identity.record_job(root, job, run))

        if call.broadcast(call.rank == 0 and record(), bool):
            self._run = run
            if is_first_here(call, root) and call.rank:
                record()

    def _try_root(self, call: Collective, work: Callable[[], object]) -> bool:
        """Return whether `work` succeeded. It gives up before the save does."""

        def attempt() -> bool:
            try:
                with call.progress.waiting():
                    run_alone("save", work, doing, call.timeout)
            except UnfitMount:
                raise
            except CheckpointError as error:
                log.warning("The root cannot be used now. Steps still go to local_dir. %s", error)
                return False
            return True

        doing = f"reaching {self.root.root.location}"
        return call.run(attempt, doing)

    def check_empty(self, call: Collective, steps: Sequence[Step]) -> None:
        """With no step to restore: raise if there is anything that a job must not start from zero beside."""
        root, naming = self.root.root, self.root.catalog.naming

        def check() -> None:
            if steps:
                raise CheckpointError(
                    f"Step {steps[-1].step} of {root.location} cannot be restored. {steps[-1].damage} To start over, "
                    "choose another root."
                )
            if is_first and (strays := find_strays(root, naming, self._base.location if self._base else "")):
                others = namings_of(strays)
                resume = f"pass name={others[0].template!r} to the Checkpointer" if others else "give its path to load"
                raise CheckpointError(
                    f"{root.location} has no step named like {naming.of(100)}, but has {some(strays, 4)}. To resume "
                    f"from that, {resume}. To start over, choose another root."
                )

        is_first = is_first_here(call, root)
        call.run(check, f"listing {root.location}")
        call.barrier()

    def warn_of_higher_steps(self, rank: int, current: int, listings: Listings) -> None:
        """Say once that the run is below steps that it has saved before."""
        root, naming = self.root.root, self.root.catalog.naming
        steps = [step for tier in listings for step in listings[tier].steps if step.save_id not in tier.unusable]
        higher = {step.step: step.state for step in steps if step.step > current}
        names = {
            naming.of(number): number for number, state in higher.items() if state not in ("damaged", "unreadable")
        }
        others = (name for name in self.root.catalog.names if naming.step_of(name) is None)
        names |= {name: number for name in others if (number := usual_step(name) or 0) > current}
        if names and rank == 0 and not self._has_warned:
            self._has_warned = True
            log.warning(
                "This job is at step %d, and %s has higher ones: %s. They stay until the job passes them. A resume "
                "takes the step that was committed last, unless restore is given a step.",
                *(current, root.location, some(sorted(names, key=names.__getitem__)[::-1], 4)),
            )


def all_steps(listings: Listings) -> list[Step]:
    """Return the steps of all tiers in the order of their commits. A save that two tiers have comes twice."""
    return in_order(step for listing in listings.values() for step in listing.steps)


def _next_job(last: int, listings: Listings) -> int:
    return max([last, *(step.job for listing in listings.values() for step in listing.steps)]) + 1


def _latest_record(records: list[tuple[int, Run]]) -> tuple[int, Run]:
    return max(records, key=lambda record: (bool(record[1].ids), record[0]))
