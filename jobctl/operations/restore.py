"""Parks discarded jobs again, once only."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from jobctl.errors import UsageError
from jobctl.operations.archive import KEPT, RESTORED, SAVED, mark_line, read_archive
from jobctl.operations.change import Change
from jobctl.operations.journal import Journal
from jobctl.operations.lines import JOB, DurableLines
from jobctl.operations.plan import Plan
from jobctl.records import Job, Skip, State
from jobctl.spill import IdTally, Spool, batched
from jobctl.stores.base import BATCH, Record

ALREADY_RESTORED = "already-restored"


@dataclass
class Restoration:
    path: Path
    plan: Plan
    records: Spool[dict[str, Record]]  # batch by batch, beside the plan's


def plan_restore(path: Path, journal: Journal, *, anywhere: bool) -> Restoration:
    restoration = Restoration(path, Plan(), Spool())
    plan = restoration.plan
    marks = {KEPT: IdTally(), RESTORED: IdTally()}
    first = None
    for number, line in read_archive(path):
        if line is None:
            plan.skip(f"line {number}", None, Skip.CORRUPT, "the line is damaged or cut short")
        elif line["kind"] == SAVED:
            first = first or line
            _require_same_store(line["store"], journal, anywhere)
        else:
            marks[line["kind"]].add(line["ids"])
    if first is None:
        if plan.skipped:
            raise UsageError(f"{path} holds no job. Give an archive that `jobctl discard` wrote.")
        return restoration
    # The journal covers a copy of the archive, and a run that died before it wrote its mark.
    lived_on = journal.changes_since(datetime.fromisoformat(first["at"]), ["restore", "requeue"])
    for lines in batched(_saved_lines(path), BATCH):
        ids = [line["id"] for line in lines]
        kept = marks[KEPT].counts(ids)
        back = marks[RESTORED].counts(ids) | lived_on.counts(ids)
        taken = []
        for line in lines:
            if line["id"] in back and line["id"] not in kept:
                plan.skip(line["id"], line["wire_name"], ALREADY_RESTORED)
            elif line["id"] not in kept:
                taken.append(line)
        if taken:
            plan.take([_job(line) for line in taken])
            restoration.records.append({line["id"]: line["record"] for line in taken})
    return restoration


def restore(change: Change, restoration: Restoration) -> None:
    with change.accounted(), closing(DurableLines(restoration.path)) as archive:
        for jobs, records in zip(restoration.plan.batches, restoration.records, strict=True):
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


def _require_same_store(source: dict[str, str], journal: Journal, anywhere: bool) -> None:
    if source["system"] != journal.store["system"]:
        raise UsageError(
            f"The archive holds {source['system']} jobs, and this store is "
            f"{journal.store['system']}. Check --url."
        )
    if source != journal.store and not anywhere:
        raise UsageError(
            f"The archive came from {source['url']}, namespace '{source['namespace']}'. "
            "If this is the same queue at another address, add --force."
        )


def _job(line: dict[str, Any]) -> Job:
    job = Job(**{key: line[key] for key in (*JOB, "native_state")})
    job.state = State(job.state)
    return job
