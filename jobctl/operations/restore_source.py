"""Finds the archive that `restore` was given: a file, or that of a run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from jobctl.backends.store import Store
from jobctl.common.option_values import expand_path
from jobctl.common.program import program
from jobctl.errors import NotFound, UsageError
from jobctl.operations.journal import JournalFile
from jobctl.operations.shared_journal import RUN_ID, Document, SharedJournal

_HOW_TO_REVERSE = {
    "requeue": "Its jobs may have run. To cancel those that wait, use discard --state ready.",
    "restore": "Discard or edit the jobs again.",
    "pause": "Use resume.",
    "resume": "Use pause.",
}


class ArchiveSource(NamedTuple):
    """An archive to restore."""

    path: Path
    run: str | None = None  # where the user named it
    made_by: str | None = None  # where the file is a temporary copy from the shared journal

    @property
    def is_shared(self) -> bool:
        return self.made_by is not None


def run_id_in(typed: str) -> str | None:
    """Return the run that `typed` names, or None if it names a file."""
    run = typed.strip().lower()
    return run if RUN_ID.fullmatch(run) and not os.path.lexists(typed) else None


def archive_file(typed: str) -> ArchiveSource:
    return ArchiveSource(expand_path(typed).absolute())


@contextmanager
def archive_of_run(run: str, journal: JournalFile, store: Store) -> Iterator[ArchiveSource]:
    """Yield a run's own archive if it is on this machine, and else the shared journal's copy."""
    lines = (line for _, line in journal.backwards(None, containing=run) if line["run"] == run)
    local = next((line for line in lines if line["event"] == "intent"), None)
    if local:
        _require_undoable(run, local)
        if os.path.isfile(local.get("archive") or ""):
            yield ArchiveSource(Path(local["archive"]), run)
            return
    shared = SharedJournal(store)
    summary = shared.summary(run) if shared.limits else None
    if not (found := summary or local):
        where = "the shared journal or in" if shared.limits else "the journal"
        raise NotFound(
            f"No run {run} is in {where} {journal.path}, and no file has that name. "
            f"`{program()} history` lists the runs."
        )
    _require_undoable(run, found)
    if not (summary and summary.get("archive_parts")):
        raise NotFound(
            f"The archive of {run} is not here or in a shared journal. {found['who']} saved it as "
            f"{found.get('archive')}. Restore it there, or get a copy of that file."
        )
    with TemporaryDirectory(prefix="jobctl-") as folder:
        path = Path(folder, f"run-{run}.jsonl")
        shared.download_archive(run, summary["archive_parts"], path)
        yield ArchiveSource(path, run, summary["who"])


def _require_undoable(run: str, found: Document) -> None:
    if advice := _HOW_TO_REVERSE.get(found["action"]):
        raise UsageError(
            f"{run} is a {found['action']}, and restore undoes only a discard or an edit. {advice}"
        )
