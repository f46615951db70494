"""The save pipeline: plan, stage, write to a sink, commit. Every save, upload, copy and conversion runs through it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from shardkeep._comm.collective import Collective, Reply
from shardkeep._errors import CheckpointError, ExistsError, log, size
from shardkeep._formats.native.discovery import ManifestSummary
from shardkeep._formats.native.manifest import DataFile
from shardkeep._io.phases import Phases, in_words
from shardkeep._save import replica_check
from shardkeep._save.commit import CommitDecision, Committer, Draft, Vote, count_votes, delay_of
from shardkeep._save.folder import SaveFolder
from shardkeep._save.incremental import IncrementalSink, SavedFiles
from shardkeep._save.local_plan import LocalPlan
from shardkeep._save.options import SaveOptions
from shardkeep._save.payloads import Payload, StatePayload
from shardkeep._save.replication import ReplicatedSink
from shardkeep._save.sinks import Batch, DirectorySink, Sink


@dataclass(frozen=True)
class SaveReport:
    """What a save did.

    Attributes:
        path: This rank's directory.
        bytes: The size of the checkpoint's files, over all ranks.
        seconds: This rank's time in each phase: "wait" for an earlier save, "plan", "write" and "commit". An async
            save adds "stage", and the "pause" for which its caller waited.
        slowest_rank: The rank that held the save up most, by calling late or by staging and writing slowly.
    """

    path: str
    bytes: int
    seconds: dict[str, float]
    slowest_rank: int


def log_save(call: Collective, what: str, report: SaveReport, seconds: float | None = None) -> None:
    """Log a save's one line. `seconds` is the time until its commit, if that is more than its phases took."""
    if call.rank == 0:
        phases = {name: each for name, each in report.seconds.items() if name != "pause"}
        seconds = seconds or sum(phases.values())
        slowest = f" Rank {report.slowest_rank} was slowest." if call.world_size > 1 else ""
        log.info(
            "Saved %s to %s: %s, paused %.3f s, committed after %.2f s (%s), %s/s.%s",
            *(what, report.path, size(report.bytes), report.seconds.get("pause", seconds), seconds, in_words(phases)),
            *(size(report.bytes / seconds), slowest),
        )


class Hooks:
    """What a caller adds to a save. Every rank runs these on the save's thread, so they may run rounds."""

    #: What the log calls the save.
    name = "a checkpoint"

    def before_plan(self, saving: Save, options: SaveOptions) -> None:
        pass

    def before_write(self, saving: Save, options: SaveOptions) -> None:
        pass

    def before_commit(self, saving: Save, options: SaveOptions) -> None:
        pass

    def after_commit(self, saving: Save) -> None:
        pass

    def after_async(self, saving: Save, report: SaveReport | None) -> None:
        """Called once an async save has ended and its pause is known. `report` is None after a failure."""
        if report:
            log_save(saving.call, self.name, report)


class Save:
    """One rank's part in a save. Use it as a context manager around the collective, so that a failure is cleared up."""

    # These three are set once the save is planned.
    folder: SaveFolder
    _options: SaveOptions
    _draft: Draft

    def __init__(self, call: Collective, hooks: Hooks | None = None) -> None:
        self.call, self._hooks = call, hooks or Hooks()
        self.save_id = ""
        self.verdict = CommitDecision()
        #: Whether the save has failed and is known never to commit.
        self.abandoned = False
        #: What this rank wrote, for the next save to link from. It is None unless `SaveOptions.earlier` is given.
        self.saved_files: SavedFiles | None = None
        self.copied_bytes = 0
        self.phase = Phases("save")
        self._committer = Committer(call)

    def __enter__(self) -> Save:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        call, committer = self.call, self._committer
        # The caller may keep the handle of an async save, and that must not keep a record of every tensor.
        self.saved_files = None
        vars(self).pop("_draft", None)
        options = vars(self).pop("_options", None)
        if self.save_id:
            self.folder.stop_renewing()
        if error is None:
            return
        if call.commit_round is None or committer.lost or (call.settled and call.rounds < call.commit_round):
            self.abandoned = True
            if self.save_id and not options.resume:
                self.folder.abandon(options.clean_up_timeout)
        elif isinstance(error, CheckpointError):
            outcome = (
                "The new checkpoint is committed all the same."
                if committer.published and not isinstance(error, ExistsError)
                else "The outcome is unknown: the path holds the old checkpoint or the new one, whole."
            )
            error.args = (f"{error} {outcome}",)

    def run(self, payload: Payload, options: SaveOptions) -> SaveReport:
        with self.phase("plan"):
            self._hooks.before_plan(self, options)
            self.folder = SaveFolder(options.directory, self.plan(payload, options), self.call.rank)
            self.save_id = self.folder.save_id
        sinks, batches = None, iter(payload.stage(self.call, options))
        while True:
            with self.phase(payload.stage_phase):
                batch = next(batches, None)
            if batch is None:
                break
            with self.phase("write"):
                if not sinks:
                    self._hooks.before_write(self, options)
                    sinks = self._open_sinks(payload)
                self.write(sinks[0], batch)
            del batch  # it may refer to tensors that the caller is free to drop
        assert sinks is not None
        with self.phase("commit"):
            self._hooks.before_commit(self, options)
            self.commit(payload, sinks[1])
        self._hooks.after_commit(self)
        return self.report(self.folder.directory.location)

    def plan(self, payload: Payload, options: SaveOptions) -> str:
        """Agree on who writes what, and return the save's id."""
        self._options, self._draft = options, payload.plan(self.call, options)
        return self._draft.save_id

    def write(self, sink: Sink, batch: Batch) -> None:
        """Write a batch durably."""

        def write() -> None:
            self._join()
            sink.write(batch)
            self.folder.sync()

        self.call.run(write, f"writing to {self.folder.directory.location}")

    def commit(self, payload: Payload, sink: DirectorySink) -> None:
        call, folder, files = self.call, self.folder, self._draft.user_files
        directory, self.copied_bytes = folder.directory, sink.copied_bytes
        if files and not payload.has_user_files:
            self._options.files.copy(call, directory, f"{folder.save_id}/files", files, folder.leader)
        if self._options.resume and folder.found.save_id == folder.save_id:  # only some of its files were missing
            call.run(lambda: folder.remove_superseded(folder.found.generation, []), f"tidying {directory.location}")
        else:
            sizes = {file.name: file.size for file in sink.files}
            call.run(lambda: folder.check_sizes(sizes), f"checking the files in {directory.location}")
            self.vote(payload, directory.label, folder.leader, folder.found, sink.files, sink.not_finite)
            self._committer.publish(folder, self.verdict)

    def vote(
        self,
        payload: Payload,
        location: str,
        leader: int,
        found: ManifestSummary,
        files: list[DataFile],
        not_finite: Iterable[str] = (),
    ) -> None:
        """Vote with the files that this rank has written. Once the vote has passed, `verdict` has its result."""
        call, hashes = self.call, replica_check.summarise(payload.replica_hashes)
        vote = Vote(call.host, location, leader, found, files, delay_of(self.phase), hashes)
        vote.object_to(not_finite)
        self.verdict = call.vote(vote, self._decide_commit, (Vote, CommitDecision))
        if self.verdict.mismatch:
            self._committer.lost = True
            replica_check.raise_mismatch(call, self.verdict.mismatch, payload.replica_hashes)

    def report(self, location: str) -> SaveReport:
        slowest = self.call.global_rank(self.verdict.slowest)
        return SaveReport(location, self.verdict.size, self.phase.seconds, slowest)

    def _open_sinks(self, payload: Payload) -> tuple[Sink, DirectorySink]:
        """Return the sink that takes the batches, and the one at the bottom of the stack."""
        call, options, earlier = self.call, self._options, self._options.earlier
        if options.is_step and options.directory.is_object_store:  # data with no marker would look like a lost step
            call.run(self._join, f"writing to {options.directory.location}")
            call.barrier()
        if options.replicas == 1:
            bottom = DirectorySink(self.folder, options.resume)
        else:
            call.run(self._join, f"writing to {options.directory.location}")
            links_from = earlier.directory if earlier else None
            bottom = call.closing(ReplicatedSink(call, self.folder, options.replicas, payload.size, links_from))
        if earlier is None:
            return bottom, bottom
        top = IncrementalSink(bottom, earlier, payload.guesses)
        self.saved_files = top.saved
        return top, bottom

    def _join(self) -> None:
        if self.folder.leader < 0:
            self.folder.join(self._options.overwrite)
            if self._options.is_step:
                self.folder.keep_renewed()

    def _decide_commit(self, votes: list[Vote]) -> Reply[CommitDecision]:
        options = self._options
        return count_votes(votes, dataclasses.replace(self._draft, notes=options.notes, not_before=options.not_before))


def run_save(
    call: Collective, prepare: Callable[[], tuple[LocalPlan, SaveOptions]], since: float, hooks: Hooks | None = None
) -> SaveReport:
    """Run a blocking save of a state. The time from `since` was spent waiting for an earlier save.

    `prepare` runs inside the collective, so that its errors are raised on every rank.
    """
    with Save(call, hooks) as saving, call:
        saving.phase.count_wait(since)
        local_plan, options = prepare()
        report = saving.run(StatePayload(local_plan), options)
    log_save(call, "a checkpoint", report)
    return report
