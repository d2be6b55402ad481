"""Undoes a discard or an edit, once only."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from jobctl.backends.store import Store
from jobctl.batches import BATCH, batched, job_batches
from jobctl.errors import JobctlError, UsageError
from jobctl.model import PARKED, REPLACE, RESTORE, Edit, Job, Selection, Skip
from jobctl.operations.archive import (
    DELETED,
    EDITED,
    KEPT,
    ORIGINAL,
    RESTORED,
    SAVED,
    mark_line,
    read_archive,
)
from jobctl.operations.change import UNKNOWN, Run
from jobctl.operations.history import changes
from jobctl.operations.journal import Journal
from jobctl.operations.lines import DurableLines
from jobctl.operations.plan import Plan
from jobctl.operations.progress import Progress
from jobctl.operations.shapes import JobShape
from jobctl.operations.undo import plan_undo
from jobctl.spill import IdTally

_ALSO_SAVED = ("native_state", "record", "size")
ALREADY_RESTORED = "already-restored"
_IN_DOUBT = (
    "the discard was cut off, so they may have stayed and run since; if not, --force restores them"
)


_CUT_OFF = "a restore of it was cut off, so it may be back, or have run since; if not, add --force"
_NOT_OURS = (
    "it was in flight, and this journal lacks its discard, so another copy of the archive may have "
    "been restored; if not, --force restores it"
)


@contextmanager
def sole_restore(archive: Path, journal: Path) -> Iterator[bool]:
    """Whether no other restore has either folder, which is then this one's until it ends.

    A restored job in flight may run and leave the store at once, and a second run that was planned
    meanwhile would then put it back again.
    """
    with ExitStack() as stack:
        try:
            for folder in {path.resolve().parent for path in (archive, journal)}:
                with suppress(FileNotFoundError, PermissionError):
                    stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # some network file systems lock no folder
            is_alone = not isinstance(error, BlockingIOError)
        else:
            is_alone = True
        yield is_alone


@dataclass
class Restore:
    path: Path
    is_alone: bool  # from `sole_restore`
    force: bool = False
    edit: Edit = RESTORE
    action = "restore"

    def plan(self, store: Store, journal: Journal, progress: Progress) -> Plan:
        plan, first = Plan(), None
        marks = {kind: IdTally() for kind in (DELETED, EDITED, KEPT, RESTORED)}
        for number, line in read_archive(self.path):
            if line is None:
                plan.skip(f"line {number}", None, Skip.CORRUPT, "the line is damaged or cut short")
            elif line["kind"] in marks:
                marks[line["kind"]].add(line["ids"])
            else:
                first = first or line
                _require_same_store(line["store"], journal, self.force)
                if line["kind"] == SAVED and line["state"] not in PARKED and not self.is_alone:
                    raise JobctlError("Another restore is running. Run this one once it has ended.")
        if first is None and plan.skipped:
            raise UsageError(
                f"{self.path} holds no job. Give an archive that discard or edit wrote."
            )
        if first and first["kind"] == ORIGINAL:
            self.edit = REPLACE
            plan_undo(store, self._unrestored(ORIGINAL, marks, plan), plan, progress)
        elif first:
            past = _Past(journal, self.path, first["at"])
            for batch in self._unrestored(SAVED, marks, plan):
                plan.take(
                    plan.foresee(store, self._certain(batch, marks[DELETED], past, plan), RESTORE)
                )
                progress(len(batch))
        plan.needs_consent = bool(plan.in_flight) and self.edit is RESTORE
        return plan

    def _unrestored(self, kind: str, marks: dict[str, IdTally], plan: Plan) -> Iterator[list[Job]]:
        seen = IdTally()
        saved = (line for _, line in read_archive(self.path) if line and line["kind"] == kind)
        for batch in job_batches(map(_job, saved)):
            # Each job once, even where two copies of an archive were joined.
            by_id = {job.id: job for job in batch}
            ids = seen.fresh(list(by_id))
            kept, restored = marks[KEPT].counts(ids), marks[RESTORED].counts(ids)
            for job_id in restored.keys() - kept.keys():
                plan.skip(job_id, by_id[job_id].wire_name, ALREADY_RESTORED)
            yield [by_id[each] for each in ids if each not in kept and each not in restored]

    def _certain(self, jobs: list[Job], deleted: IdTally, past: "_Past", plan: Plan) -> list[Job]:
        """Those that are known to have left the store, and not to have come back."""
        keys = [_parking(job.id, job.wire_name, job.failed_at) for job in jobs]
        gone, taken = deleted.counts([job.id for job in jobs]), []
        revived, discarded = past.revived.counts(keys), past.discarded.counts(keys)
        in_doubt = past.perhaps_revived.counts(keys)
        for job, key in zip(jobs, keys, strict=True):
            needs_proof = not self.force and job.state not in PARKED
            if key in revived:
                plan.skip(job.id, job.wire_name, ALREADY_RESTORED)
            elif not (self.force or job.id in gone):
                plan.skip(job.id, job.wire_name, UNKNOWN, _IN_DOUBT)
            elif needs_proof and key not in discarded:
                plan.skip(job.id, job.wire_name, UNKNOWN, _NOT_OURS)
            elif needs_proof and key in in_doubt:
                plan.skip(job.id, job.wire_name, UNKNOWN, _CUT_OFF)
            else:
                taken.append(job)
        return taken

    def carry_out(self, run: Run) -> None:
        with closing(DurableLines(self.path)) as archive:
            for jobs in run.paced():
                if restored := run.apply(jobs, archive=self.path):
                    archive.append(mark_line(RESTORED, [job.id for job in restored]))


class _Past:
    """The journal covers a copy of the archive, and a run that died before it wrote its mark."""

    def __init__(self, journal: Journal, archive: Path, since: datetime) -> None:
        self.revived, self.perhaps_revived, self.discarded = IdTally(), IdTally(), IdTally()
        tallies = {
            ("restore", "restored"): self.revived,
            ("requeue", "requeued"): self.revived,
            ("restore", "unknown"): self.perhaps_revived,
            ("discard", "discarded"): self.discarded,
        }
        found = changes(journal.file.forwards(since=since), Selection())
        # The archive may have been restored through another address.
        own = (e for e in found if e["archive"] == str(archive) or journal.is_about(e["store"]))
        for batch in batched(own, BATCH):
            for kind, tally in tallies.items():
                alike = (each for each in batch if (each["action"], each["outcome"]) == kind)
                tally.add([_parking(e["id"], e["wire_name"], e["failed_at"]) for e in alike])


def _parking(job_id: str, wire_name: str | None, failed_at: datetime | None) -> str:
    # A table may give a deleted job's id to a new one.
    return repr((job_id, wire_name, failed_at and failed_at.timestamp()))


def _require_same_store(source: dict[str, str], journal: Journal, force: bool) -> None:
    if source["system"] != journal.store["system"]:
        raise UsageError(
            f"The archive holds {source['system']} jobs, and this store is "
            f"{journal.store['system']}. Check --url."
        )
    if not (force or journal.is_about(source)):
        raise UsageError(
            f"The archive came from {source['url']}, namespace '{source['namespace']}'. "
            "If this is the same queue at another address, add --force."
        )


def _job(line: dict[str, Any]) -> Job:
    fields = {key: line[key] for key in (*JobShape.__annotations__, *_ALSO_SAVED)}
    return Job(**fields, native=line.get("left"))
