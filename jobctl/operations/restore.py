"""Parks discarded jobs again, once only."""

from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from jobctl.backends.store import Store
from jobctl.batches import BATCH, batched, job_batches
from jobctl.errors import UsageError
from jobctl.model import RESTORE, Job, Selection, Skip
from jobctl.operations.archive import DELETED, KEPT, RESTORED, SAVED, mark_line, read_archive
from jobctl.operations.change import UNKNOWN, Run
from jobctl.operations.history import changes
from jobctl.operations.journal import Journal
from jobctl.operations.lines import DurableLines
from jobctl.operations.plan import Plan
from jobctl.operations.progress import Progress
from jobctl.operations.shapes import JobShape
from jobctl.spill import IdTally

_ALSO_SAVED = ("native_state", "record", "size")
ALREADY_RESTORED = "already-restored"
_IN_DOUBT = (
    "the discard was cut off, so they may have stayed and run since; if not, --force restores them"
)


@dataclass
class Restore:
    path: Path
    force: bool = False
    action = "restore"
    edit = RESTORE

    def plan(self, store: Store, journal: Journal, progress: Progress) -> Plan:
        plan, first = Plan(), None
        marks = {kind: IdTally() for kind in (DELETED, KEPT, RESTORED)}
        for number, line in read_archive(self.path):
            if line is None:
                plan.skip(f"line {number}", None, Skip.CORRUPT, "the line is damaged or cut short")
            elif line["kind"] == SAVED:
                first = first or line["at"]
                _require_same_store(line["store"], journal, self.force)
            else:
                marks[line["kind"]].add(line["ids"])
        if first is None:
            if plan.skipped:
                advice = "Give an archive that `jobctl discard` wrote."
                raise UsageError(f"{self.path} holds no job. {advice}")
            return plan
        lived_on, seen = _lived_on(journal, first), IdTally()
        saved = (line for _, line in read_archive(self.path) if line and line["kind"] == SAVED)
        for batch in job_batches(map(_job, saved)):
            # Each job once, even where two copies of an archive were joined.
            by_id = {job.id: job for job in batch}
            ids = seen.fresh(list(by_id))
            deleted, kept, restored = (tally.counts(ids) for tally in marks.values())
            journalled = lived_on.counts([_parking(j.id, j.wire_name, j.failed_at) for j in batch])
            taken = []
            for job in (by_id[each] for each in ids if each not in kept):
                if (
                    job.id in restored
                    or _parking(job.id, job.wire_name, job.failed_at) in journalled
                ):
                    plan.skip(job.id, job.wire_name, ALREADY_RESTORED)
                elif job.id in deleted or self.force:
                    taken.append(job)
                else:
                    plan.skip(job.id, job.wire_name, UNKNOWN, _IN_DOUBT)
            plan.take(plan.foresee(store, taken, self.edit))
            progress(len(batch))
        return plan

    def carry_out(self, run: Run) -> None:
        with closing(DurableLines(self.path)) as archive:
            for jobs in run.outcome.plan.batches:
                run.pause()
                if restored := run.apply(jobs, archive=self.path):
                    archive.append(mark_line(RESTORED, [job.id for job in restored]))


def _lived_on(journal: Journal, since: datetime) -> IdTally:
    """The journal covers a copy of the archive, and a run that died before it wrote its mark."""
    tally = IdTally()
    revivals = (
        _parking(change["id"], change["wire_name"], change["failed_at"])
        for change in changes(journal.file.forwards(since=since), Selection())
        if change["outcome"] in ("restored", "requeued") and journal.is_about(change["store"])
    )
    for batch in batched(revivals, BATCH):
        tally.add(batch)
    return tally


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
    return Job(**{key: line[key] for key in (*JobShape.__annotations__, *_ALSO_SAVED)})
