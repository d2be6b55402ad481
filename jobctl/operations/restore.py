"""Parks discarded jobs again, once only."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from jobctl.backends.store import BATCH, Record
from jobctl.batches import batched
from jobctl.errors import UsageError
from jobctl.model import Job, Selection, Skip, State
from jobctl.operations.archive import DELETED, KEPT, RESTORED, SAVED, mark_line, read_archive
from jobctl.operations.change import UNKNOWN, Change
from jobctl.operations.history import changes
from jobctl.operations.journal import Journal
from jobctl.operations.lines import DurableLines
from jobctl.operations.plan import Plan
from jobctl.operations.shapes import JOB
from jobctl.spill import IdTally, Spool

ALREADY_RESTORED = "already-restored"
_IN_DOUBT = (
    "the discard was cut off, so they may have stayed and run since; if not, --force restores them"
)


@dataclass
class Restoration:
    path: Path
    plan: Plan
    records: Spool[dict[str, Record]]  # batch by batch, beside the plan's


def plan_restore(path: Path, journal: Journal, *, force: bool) -> Restoration:
    restoration = Restoration(path, Plan(), Spool())
    plan = restoration.plan
    marks = {kind: IdTally() for kind in (DELETED, KEPT, RESTORED)}
    first = None
    for number, line in read_archive(path):
        if line is None:
            plan.skip(f"line {number}", None, Skip.CORRUPT, "the line is damaged or cut short")
        elif line["kind"] == SAVED:
            first = first or line
            _require_same_store(line["store"], journal, force)
        else:
            marks[line["kind"]].add(line["ids"])
    if first is None:
        if plan.skipped:
            raise UsageError(f"{path} holds no job. Give an archive that `jobctl discard` wrote.")
        return restoration
    lived_on = _lived_on(journal, datetime.fromisoformat(first["at"]))
    for lines in batched(_saved_lines(path), BATCH):
        ids = [line["id"] for line in lines]
        deleted, kept, restored = (tally.counts(ids) for tally in marks.values())
        journalled = lived_on.counts(list(map(_parking, lines)))
        taken = []
        for line in (each for each in lines if each["id"] not in kept):
            if line["id"] in restored or _parking(line) in journalled:
                plan.skip(line["id"], line["wire_name"], ALREADY_RESTORED)
            elif line["id"] in deleted or force:
                taken.append(line)
            else:
                plan.skip(line["id"], line["wire_name"], UNKNOWN, _IN_DOUBT)
        if taken:
            plan.take([_job(line) for line in taken])
            restoration.records.append({line["id"]: line["record"] for line in taken})
    return restoration


def _lived_on(journal: Journal, since: datetime) -> IdTally:
    """The journal covers a copy of the archive, and a run that died before it wrote its mark."""
    tally = IdTally()
    revivals = (
        change
        for change in changes(journal.path, Selection(since=since))
        if change["outcome"] in ("restored", "requeued") and journal.is_about(change["store"])
    )
    for batch in batched(map(_parking, revivals), BATCH):
        tally.add(batch)
    return tally


def _parking(job: dict[str, Any]) -> str:
    # A table may give a deleted job's id to a new one.
    return repr((job["id"], job["wire_name"], job["failed_at"]))


def restore(change: Change, restoration: Restoration) -> None:
    with change.accounted(), closing(DurableLines(restoration.path)) as archive:
        for jobs, records in zip(restoration.plan.batches, restoration.records, strict=True):
            change.pause()
            act = partial(change.store.restore, records)
            if restored := change.apply(jobs, act, archive=str(archive.path)):
                archive.append(mark_line(RESTORED, [job.id for job in restored]))


def _saved_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Each job once, even where two copies of an archive were joined."""
    seen = IdTally()
    saved = (line for _, line in read_archive(path) if line and line["kind"] == SAVED)
    for lines in batched(saved, BATCH):
        by_id = {line["id"]: line for line in lines}
        yield from map(by_id.__getitem__, seen.fresh(list(by_id)))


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
    job = Job(**{key: line[key] for key in (*JOB, "native_state")})
    job.state = State(job.state)
    job.failed_at = line["failed_at"] and datetime.fromisoformat(line["failed_at"])
    return job
