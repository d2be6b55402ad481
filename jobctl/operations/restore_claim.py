"""Claims a run's jobs in the shared journal, so that no two machines both restore one.

A job is claimed in the same atomic step that restores it. So a restore holds no lock between its
batches, two can run at once, and one that is killed leaves nothing for the next to wait for.
"""

from collections.abc import Collection, Sequence

from jobctl.backends.shared_journal import Claim, Part
from jobctl.common.batches import batched
from jobctl.common.disk_collections import IdCounter
from jobctl.errors import JobctlError, StoreError
from jobctl.operations.shared_journal import SharedJournal, encode

_IDS_PER_PART = 1000


class RestoreClaim(Claim):
    """The shared journal's record of which jobs of one run are back."""

    def __init__(self, shared: SharedJournal, run: str) -> None:
        """Read the record. `run` is the id of the run, or a name for an archive that has none."""
        self._shared, self._run = shared, run
        self.restored = IdCounter()
        self._parts_read = 0
        self._read_new_parts()
        # The journal has had the run from its start, so every claim on it is on record. This is
        # read last, since a run that is being removed loses its summary first.
        self.is_complete = shared.summary(run) is not None

    def _read_new_parts(self) -> None:
        for ids in self._shared.restored_ids(self._run, self._parts_read):
            self.restored.add(ids)
            self._parts_read += 1

    def take(self) -> None:
        """Make sure, before any job is changed, that this user can add to the record."""
        self._write([[]], is_new=not (self.is_complete or self._parts_read))

    def restored_among(self, ids: Sequence[str]) -> Collection[str]:
        self._write([])
        self._read_new_parts()
        return self.restored.counts(ids)

    def add(self, ids: Sequence[str]) -> None:
        if ids:
            self._write(list(batched(ids, _IDS_PER_PART)))

    def _write(self, lists: Sequence[Sequence[str]], *, is_new: bool = False) -> None:
        parts = []
        for ids in lists:
            if not (data := encode({"ids": ids})):
                raise JobctlError("The ids of these jobs are too long for the shared journal.")
            parts.append((Part.RESTORED, data))
        if not self._shared.storage.write(self._run, parts, is_new=is_new):
            raise StoreError("The run has just left the shared journal. Run the command again.")
