"""One rank's dealings with its directory during a save: join it, publish in it, and clear up."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence

from shardkeep._errors import CheckpointError, DamageError, ExistsError, log, name_ranks
from shardkeep._formats.native import discovery
from shardkeep._formats.native import manifest as manifests
from shardkeep._formats.native.discovery import ManifestSummary
from shardkeep._save import liveness
from shardkeep._storage.directory import Directory

#: In a save's folder while it is written. It names the rank and process that created it, and so leads the directory.
MARKER = ".writing"
#: In a save's folder from when another directory may commit the save until this one does. A copy of the manifest.
PREPARED = ".prepared"

_CLEAN_UP_WAIT = 0.4


def remove_save(directory: Directory, save_id: str) -> None:
    """Remove a save's folder, or only the link if it is one. The marker is last, so `gc` knows what a crash leaves."""
    directory.empty(save_id, MARKER)
    directory.remove(save_id)


class SaveFolder:
    def __init__(self, directory: Directory, save_id: str, rank: int) -> None:
        self.directory, self.save_id, self.rank = directory, save_id, rank
        self.leader = -1
        self.found = ManifestSummary()
        self.own_files: list[str] = []
        self.copies: list[str] = []  # of other ranks' files
        self._grown: list[Directory] = []
        self._marker = f"{rank} {liveness.own_signature()}\n".encode()
        self._renewal: liveness.Renewal | None = None

    @property
    def leads(self) -> bool:
        return self.leader == self.rank

    def claim(self) -> None:
        """Create the save's folder, and find who else writes here. Host names and paths do not tell."""
        directory, marker = self.directory, f"{self.save_id}/{MARKER}"
        self._grown = directory.make(self.save_id)
        own = self._marker
        if directory.is_object_store:  # all ranks share it, so none need ask
            self.leader = 0
            if self.leads:
                directory.publish(marker, own, durable=False)
            return
        seen = directory.read(marker, 4096)
        if seen is None and not directory.publish(marker, own, scratch=self.save_id, durable=False):
            seen = directory.read(marker, 4096)
        # If caching hides the marker, this directory gets two leaders, who then publish the same bytes.
        leader = (seen or b"").partition(b" ")[0]
        self.leader = int(leader) if leader.isdigit() else self.rank

    def join(self, overwrite: bool) -> None:
        if self.directory.is_object_store:
            if self.rank == 0:  # before the first write: some stores create a bucket whose name was mistyped
                self._look(overwrite)
            self.claim()
        else:
            self.claim()
            if self.leads:
                self._look(overwrite)

    def keep_renewed(self) -> None:
        """Show jobs on other machines that this save goes on, until `stop_renewing`."""
        if self.leads:
            self._renewal = liveness.Renewal(self.directory, f"{self.save_id}/{MARKER}", self._marker)

    def stop_renewing(self) -> None:
        if self._renewal:
            self._renewal.stop()

    def check_sizes(self, sizes: dict[str, int]) -> None:
        """Check this rank's files as a load will. Those in an object store are checked at the commit, all at once."""
        for name, size in () if self.directory.is_object_store else sizes.items():
            try:
                self.directory.check(name, size)
            except DamageError as error:
                raise CheckpointError(f"The storage did not keep what was written: {error}") from None

    def _look(self, overwrite: bool) -> None:
        self.found = discovery.look(self.directory).summary
        if self.found.generation and not overwrite:
            raise ExistsError(
                f"{self.directory.location} already holds a checkpoint. Pass overwrite=True to replace it."
            )

    def sync(self) -> None:
        """Make the names of this rank's files durable, and those of the directories above them."""
        if self.own_files:
            self.directory.sync(self.save_id)
        if self._grown or self.leads:
            self.directory.sync()
        if self.leads and not self.found.generation:
            self.directory.sync_parents()

    def _check_arrived(self, data: bytes) -> None:
        """Check that an object store has all ranks' files. Equal URLs can lead to different endpoints."""
        directory = self.directory
        if not directory.is_object_store:
            return
        manifest = manifests.decode(data, directory.location)
        ranks = {rank for start, stop in manifest.places[0].ranks for rank in range(start, stop)}
        files = [file for file in manifest.data_files if file.rank in ranks]
        found = directory.sizes(file.name for file in files)
        if absent := sorted({file.rank for file in files if found.get(file.name) != file.size}):
            raise CheckpointError(
                f"What {name_ranks(absent)} wrote is not at {directory.location}. Give all ranks one URL and the same "
                "endpoint, and let nothing remove files there during a save."
            )

    def prepare(self, manifest: bytes) -> None:
        self._check_arrived(manifest)
        self.directory.publish(f"{self.save_id}/{PREPARED}", manifest, scratch=self.save_id)
        self.directory.sync(self.save_id)

    def publish(self, manifest: bytes, generation: int) -> None:
        """Create the manifest. The caller then syncs the directory. After an error, check `holds`."""
        directory, name = self.directory, manifests.file_name(generation)
        self._check_arrived(manifest)
        created = directory.publish(name, manifest, scratch=self.save_id)
        if not created and not self.holds(manifest, generation):
            raise self._overtaken()

    def holds(self, manifest: bytes, generation: int) -> bool:
        return self.directory.read(manifests.file_name(generation), manifests.MAX_BYTES) == manifest

    def confirm(self, generation: int) -> None:
        """Withdraw a manifest that came too late: a free name may be one that another job has used and replaced."""
        if max(manifests.generations(self.directory.names()), default=0) > generation:
            self.directory.sync()  # or a power loss could leave this manifest the newest, with its data gone
            self.directory.remove_file(manifests.file_name(generation))
            raise self._overtaken()

    def _overtaken(self) -> ExistsError:
        return ExistsError(f"Another job committed a checkpoint at {self.directory.location} during this save.")

    def remove_superseded(self, generation: int, save_ids: Sequence[str]) -> None:
        """Remove the older saves. Manifests are removed first, so that what a crash leaves never looks whole."""
        directory = self.directory
        self.stop_renewing()
        try:
            for name in (MARKER, PREPARED):
                directory.remove_file(f"{self.save_id}/{name}")
            names = directory.names()
            older = [number for number in manifests.generations(names) if number < generation]
            for number in older:
                directory.remove_file(manifests.file_name(number))
            if older:
                directory.sync()
            for save_id in set(save_ids).intersection(names):
                remove_save(directory, save_id)
        except CheckpointError as error:
            log.warning("The new checkpoint is whole, but the one before it could not be removed. %s", error)

    def abandon(self, timeout: float | None) -> None:
        """Remove what a save that can no longer commit has written. Stalled storage does not hold up the error."""
        thread = threading.Thread(target=self._remove_own, name="shardkeep-clean-up", daemon=True)
        thread.start()
        thread.join(timeout or _CLEAN_UP_WAIT)

    def _remove_own(self) -> None:
        for name in [*self.own_files, *self.copies]:
            with contextlib.suppress(CheckpointError):
                self.directory.remove_file(name)
        with contextlib.suppress(CheckpointError):
            # With no marker, the leader has been here already, and has missed what this rank wrote since.
            # Its neighbours stand in for it, since it may be the rank that died.
            if abs(self.rank - self.leader) <= 2 or (
                not self.directory.is_object_store and self.directory.size(f"{self.save_id}/{MARKER}") is None
            ):
                remove_save(self.directory, self.save_id)
        self.directory.remove_if_empty(self.save_id)
        # Only the directories that this rank saw missing: the last of `_grown` was there before.
        for directory in self._grown[:-1]:
            directory.remove_if_empty()
