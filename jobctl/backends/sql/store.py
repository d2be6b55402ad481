"""A Store for any system that keeps one job to a row."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, cast

from jobctl.backends.base_store import BaseStore
from jobctl.backends.counting import tally
from jobctl.backends.gaps import Gap
from jobctl.backends.recent import NEWEST_WITHIN, SAMPLE_SIZE, Recent, sample_finished
from jobctl.backends.sql.catalog import quote
from jobctl.backends.sql.counting import UnknownState, count_jobs
from jobctl.backends.sql.database import Database, Row
from jobctl.backends.sql.driver_errors import BadValue, Violation, damaged_record
from jobctl.backends.sql.layout import STATES, Ids, Layout, as_text, storable, stored_ids
from jobctl.backends.sql.paging import pages
from jobctl.backends.sql.payload_versions import read_stamp, stamp_sql
from jobctl.backends.sql.payloads import read_payload, write_payload
from jobctl.backends.sql.receipts import SqlReceipts
from jobctl.backends.sql.recent import newest_ids
from jobctl.backends.sql.replica_lag import replica_gaps
from jobctl.backends.sql.row_dumps import dump_rows, insert_rows, update_rows
from jobctl.backends.sql.shared_journal import SqlSharedJournal
from jobctl.backends.sql.times import from_unix
from jobctl.backends.sql.write_plan import WritePlan
from jobctl.backends.store import Preview, Traits
from jobctl.common.batches import batched
from jobctl.errors import JobctlError, StoreDown, StoreError, WriteRefused
from jobctl.formats.payload import VERSION_KEY, version_of
from jobctl.model import (
    IN_FLIGHT,
    PARKED,
    Action,
    Call,
    Count,
    Edit,
    Job,
    Payload,
    Record,
    Repair,
    Selection,
    Skip,
    SkipReason,
    State,
    Verdict,
)

Skips = dict[str, SkipReason]

_MOST_IDS = 5000  # more than this are not sent as a filter
_WAITING = IN_FLIGHT - {State.RUNNING}
_ID_REUSED = "another job has its id"
_DECLINED = Skip(
    SkipReason.PROTECTED,
    "a trigger declined the change",
    "Ask the table's owner, or disable that trigger, and run this again.",
)
_RUNNING = STATES.index(State.RUNNING)
_FINISHED = STATES.index(State.FINISHED)
_ONLY_FINISHED = frozenset({State.FINISHED})


class _Steps(NamedTuple):
    """The two methods that carry out one `Action`."""

    plan: Callable[[WritePlan], None]
    write: Callable[[WritePlan], None]


class SqlStore(BaseStore):
    """A Store over the table that a `Layout` describes.

    An adapter supplies `state_filter`, `requeue` and `examine`. It states its own rules for a
    change by extending the steps of `plan_writes`, which the dry run and the write both call.
    """

    receipts: SqlReceipts
    shared_journal: SqlSharedJournal

    def __init__(self, db: Database, layout: Layout, traits: Traits) -> None:
        self.db, self.address = db, db.address
        self.layout = layout
        self.traits = traits
        self.receipts = SqlReceipts(db)
        self.shared_journal = SqlSharedJournal(db, layout.table, traits.system)
        self._refusals: dict[str, Skip] = {}  # what only a write could find, by job id
        self.id_sql = as_text(db, layout.id)
        # Whether `j` is one of the jobs in the parameter `ids`, which `self.ids` makes.
        self.id_filter = db.among(str(layout.id), "ids")
        # The same with no alias, which SQLite does not take in a write to a view.
        self.id_filter_for_writes = db.among(quote(layout.id.name), "ids")

    def state_filter(self, states: frozenset[State]) -> str:
        """Return SQL for the rows that may be in one of `states`, or in an unknown state."""
        raise NotImplementedError

    def requeue(self, plan: WritePlan) -> None:
        """Make the plan's remaining jobs ready. They are locked, in the open transaction."""
        raise NotImplementedError

    def add_details(self, job: Job, extras: Sequence[Any]) -> None:
        """Fill in the details that SQL did not, from the values of the layout's `extras`."""

    def unknown_state(self, native_states: Sequence[str]) -> JobctlError:
        """Return the error for rows in these states, which the layout does not map."""
        return StoreError(
            f"Jobs are in a state that jobctl does not know: {', '.join(native_states)}. "
            f"This {self.traits.system} may be newer than jobctl: upgrade jobctl."
        )

    def ids(self, jobs: Sequence[Job]) -> Ids:
        """Return the jobs' ids as the `ids` parameter of `id_filter`."""
        return stored_ids(self.db, self.layout.id, [job.id for job in jobs])

    def now(self) -> datetime:
        return self.db.now()

    def where(self, selection: Selection) -> tuple[str, dict[str, Any]]:
        """Return the SQL condition for a selection, and its parameters."""
        among, layout = self.db.among, self.layout
        tests = [self.state_filter(selection.states)]
        parameters: dict[str, Any] = {}
        if selection.names:
            tests.append(f"{among(layout.wire_name, 'names')} OR {layout.wire_name} IS NULL")
            parameters["names"] = storable(selection.names)
        if selection.queues:
            tests.append(among(layout.queue, "queues"))
            parameters["queues"] = storable(selection.queues)
        if 0 < len(selection.ids) <= _MOST_IDS:
            tests.append(self.id_filter)
            parameters["ids"] = stored_ids(self.db, layout.id, selection.ids)
        return " AND ".join(f"({test})" for test in tests), parameters

    def counts(self, selection: Selection, *, timed: bool = False) -> list[Count]:
        where, parameters = self.where(selection)
        try:
            return self.count(where, parameters, timed=timed)
        except UnknownState:
            raise self._unknown_state() from None
        except BadValue:
            # Some payload is not JSON, so each has to be read here.
            with self.db.reading():
                return tally(self._read(selection, details=True, ahead=False))

    def count(self, where: str, parameters: Mapping[str, Any], *, timed: bool) -> list[Count]:
        """Count the rows that meet `where`, on the server."""
        return count_jobs(self.db, self.layout, where, parameters, timed=timed)

    def jobs(self, selection: Selection, *, details: bool = False) -> Iterator[Job]:
        return self._read(selection, details=details, ahead=True)

    def _read(self, selection: Selection, *, details: bool, ahead: bool) -> Iterator[Job]:
        """Yield the selected jobs page by page. With `ahead`, a thread fetches the next page."""
        where, parameters = self.where(selection)
        db, layout = self.db, self.layout
        columns = [layout.state, self.id_sql, layout.wire_name]
        columns += (layout.queue, layout.native_state)
        if details:
            columns += (layout.attempts, layout.reason, layout.error, layout.token, layout.stalled)
            columns += map(db.unix, (layout.enqueued_at, layout.due_at, layout.failed_at))
            columns += (layout.holder, db.unix(layout.last_seen_at), layout.unrouted)
            columns += (layout.undecodable, layout.stuck, db.unix(layout.started_at))
            columns += layout.extras
        source = f"FROM {layout.table} j {layout.joins if details else ''} WHERE {where}"
        rest = f"{', '.join(columns)} {source}"
        for page in filter(None, pages(db, layout, rest, parameters, ahead=ahead)):
            _, bodies, stamps, states, ids, names, queues, natives, *_ = zip(*page, strict=True)
            if None in states:
                raise self._unknown_state()
            versions = map(_version, stamps, bodies) if None in stamps else map(read_stamp, stamps)
            known = map(STATES.__getitem__, states)
            jobs = map(Job, ids, names, versions, queues, known, natives, bodies, map(len, bodies))
            yield from map(self._with_details, jobs, page) if details else jobs

    def _with_details(self, job: Job, row: Row) -> Job:
        """Fill in a job's details from the rest of its row, and return it."""
        job.attempts, job.reason, job.error, job.token, stalled = row[8:13]
        job.enqueued_at, job.due_at, job.failed_at = map(from_unix, row[13:16])
        job.stalled, job.holder = bool(stalled), row[16]
        job.silent_since = from_unix(row[17]) if stalled else None
        is_unrouted, is_undecodable, is_stuck, started_at = row[18:22]
        job.stuck = self.layout.why_stuck if is_stuck else None
        job.started_at = from_unix(started_at)
        self.add_details(job, row[22:])
        if job.state is State.RETRYING and (is_unrouted or is_undecodable):
            job.reason = (Verdict.NO_HANDLER if is_unrouted else Verdict.UNDECODABLE).value
        return job

    def recent(self, since: datetime) -> Recent:
        now, name = self.now(), self.layout.wire_name
        sample = self._read_finished(self._sample_ids(since))
        is_other, names = self.other_names_filter({job.wire_name or "" for job in sample})
        older = self._newest_ids(now - NEWEST_WITHIN, name, 1, is_other, names=names)
        return sample_finished([*sample, *self._read_finished(older)], since, now)

    def other_names_filter(self, names: set[str]) -> tuple[str, list[str]]:
        """Return SQL for the jobs that have none of these names, and its parameter `names`."""
        return f"NOT ({self.db.among(self.layout.wire_name, 'names')})", storable(names)

    def recent_filter(self, since: datetime) -> str:
        """Return SQL that holds for each finished job that was enqueued since then.

        It may hold for some older ones too. An adapter states it in the terms of its own indexes.
        """
        return f"{self.layout.enqueued_at} >= {self.db.instant(since)}"

    def _sample_ids(self, since: datetime) -> list[str]:
        """Return the ids of a sample of each wire name and version that was enqueued since then."""

        def sample(*, parse: bool) -> list[str]:
            stamp = stamp_sql(self.db, self.layout, parse=parse)
            # Cut short, so that a `_v` of any length makes a small group name.
            group = f"{self.layout.wire_name} || ' ' || coalesce(substr({stamp}, 1, 10), '')"
            return self._newest_ids(since, group, SAMPLE_SIZE)

        try:
            return sample(parse=True)
        except BadValue:
            return sample(parse=False)  # some payload is not JSON

    def _newest_ids(
        self, since: datetime, group: str, size: int, condition: str = "true", **parameters: Any
    ) -> list[str]:
        """Return the newest finished jobs of each SQL `group` that meet a condition, by id."""
        named = f"{self.layout.wire_name} IS NOT NULL"
        tests = (self.state_filter(_ONLY_FINISHED), self.recent_filter(since), named, condition)
        where = " AND ".join(f"({test})" for test in tests)
        return newest_ids(
            self.db, self.layout, self.id_sql, where, parameters, group=group, size=size
        )

    def _read_finished(self, ids: Sequence[str]) -> list[Job]:
        """Return the finished jobs that have these ids, with their details."""
        jobs: list[Job] = []
        for some in batched(ids, _MOST_IDS):
            jobs += self.jobs(Selection(ids=frozenset(some), states=_ONLY_FINISHED), details=True)
        return jobs

    def _unknown_state(self) -> JobctlError:
        """Look up which stored states are not mapped, and return the error for them."""
        layout = self.layout
        rows = self.db.rows(
            f"SELECT DISTINCT {layout.native_state} FROM {layout.table} j"
            f" WHERE {layout.state} IS NULL ORDER BY 1 LIMIT 10"
        )
        return self.unknown_state(["NULL" if value is None else repr(value) for (value,) in rows])

    def store_gaps(self) -> list[Gap]:
        return replica_gaps(self.db)

    def states(self, jobs: Sequence[Job]) -> Mapping[str, State]:
        found = dict(self._select(self.layout.state, self.ids(jobs)))
        if None in found.values():
            raise self._unknown_state()
        return {job_id: STATES[state] for job_id, state in found.items() if state != _FINISHED}

    def _select(self, values: str, ids: Ids, joins: str = "", tail: str = "") -> list[Any]:
        """Return a row of the id and the SQL `values` for each of `ids` that exists."""
        source = f"{self.layout.table} j {joins} WHERE {self.id_filter} {tail}"
        return self.db.rows(f"SELECT {self.id_sql}, {values} FROM {source}", ids=ids)

    def _select_ids(self, jobs: Sequence[Job], condition: str = "true") -> list[str]:
        """Return the ids of those jobs whose rows exist and meet a SQL condition."""
        if not jobs:
            return []
        rows = self._select("1", self.ids(jobs), tail=f"AND ({condition})")
        return [job_id for job_id, _ in rows]

    def _steps(self, edit: Edit) -> _Steps:
        """Return the methods that plan and write this kind of edit."""
        return {
            Action.QUEUE: _Steps(self.plan_requeue, self.requeue),
            Action.DELETE: _Steps(self.plan_delete, self.delete),
            Action.RESTORE: _Steps(self.plan_restore, self._restore),
            Action.REPLACE: _Steps(self.plan_replace, self.replace),
        }[edit.to]

    def plan_writes(self, jobs: Sequence[Job], edit: Edit, *, is_dry_run: bool) -> WritePlan:
        """Decide which jobs the edit must skip. Unless it is a dry run, lock the others."""
        plan = WritePlan(jobs, edit, is_dry_run)
        self._steps(edit).plan(plan)
        return plan

    def plan_requeue(self, plan: WritePlan) -> None:
        """In a write, lock the jobs to be requeued, and skip those changed since they were read.

        An adapter calls this before its own checks.
        """
        self._lock_unchanged(plan)

    def plan_delete(self, plan: WritePlan) -> None:
        """In a write, lock the jobs to be deleted, and skip those changed since they were read.

        An adapter calls this before its own checks.
        """
        self._lock_unchanged(plan)

    def plan_replace(self, plan: WritePlan) -> None:
        """In a write, lock the jobs to be edited, and skip those changed since they were read.

        An adapter calls this before its own checks.
        """
        self._lock_unchanged(plan)

    def plan_restore(self, plan: WritePlan) -> None:
        """Skip the archived jobs whose id is in the table, which may have given it to a new job."""
        plan.skip(self._present_ids(plan.jobs), SkipReason.PRESENT)
        present = [job for job in plan.jobs if job.id in plan.skips]
        if not (plan.is_dry_run and present):
            return
        stored = self.dump(present)
        columns = filter(None, (self.layout.payload, self.layout.editable.get("name")))
        names = [column.name for column in columns]
        for job in present:
            archived, current = self._row(job.record or {}), self._row(stored.get(job.id, {}))
            if any(archived.get(name) != current.get(name) for name in names):
                plan.skip([job.id], SkipReason.CONFLICT, _ID_REUSED)

    def preview(self, jobs: Sequence[Job], edit: Edit) -> Preview:
        plan = self.plan_writes(jobs, edit, is_dry_run=True)
        refusals = {job.id: self._refusals[job.id] for job in jobs if job.id in self._refusals}
        return Preview(plan.skips | refusals, plan.notes)

    def apply(self, jobs: Sequence[Job], edit: Edit) -> Skips:
        """Change the jobs in one transaction, and return the skips.

        If one job breaks a constraint, the batch is halved until that job is found.
        """
        if jobs and self.traits.refuses_writes:
            raise WriteRefused(f"Nothing was changed. {self.traits.refuses_writes}")
        skips: Skips = {}
        parts = [jobs] if jobs else []
        while parts:
            part, written = parts.pop(), None
            try:
                with self.db.writing(self.layout.table.schema):
                    left = self._write_unclaimed(part, edit)
                    self.receipts.record([job.id for job in part if job.id not in left])
                    written = left
                skips |= written
            except Violation as violation:
                if half := len(part) // 2:
                    parts += (part[half:], part[:half])
                else:
                    skips[part[0].id] = violation.skip
                    if violation.skip is SkipReason.UNSUPPORTED:
                        self._refusals[part[0].id] = Skip(violation.skip, str(violation))
            except StoreError as error:
                if written is not None and isinstance(error, StoreDown):
                    raise  # only a commit that got no answer is in doubt
                rest = {job.id: SkipReason.REFUSED for some in (part, *parts) for job in some}
                if len(skips) + len(rest) == len(jobs):
                    raise WriteRefused(str(error)) from None
                return skips | rest
        return skips

    def _write_unclaimed(self, jobs: Sequence[Job], edit: Edit) -> Skips:
        """Write the jobs, and in a restore claim them in the shared journal's same transaction."""
        if not (claim := self.shared_journal.claim):
            return self._write(jobs, edit)
        skips = dict.fromkeys(claim.restored_among([job.id for job in jobs]), SkipReason.RESTORED)
        if rest := [job for job in jobs if job.id not in skips]:
            skips |= self._write(rest, edit)
        claim.add([job.id for job in jobs if job.id not in skips])
        return skips

    def _write(self, jobs: Sequence[Job], edit: Edit) -> Skips:
        """Plan and write the edit in the open transaction, and return the skips."""
        plan = self.plan_writes(jobs, edit, is_dry_run=False)
        if plan.remaining:
            self._steps(edit).write(plan)
        self._refusals |= {job_id: skip for job_id, skip in plan.skips.items() if skip == _DECLINED}
        return {job_id: skip.reason for job_id, skip in plan.skips.items()}

    def _present_ids(self, jobs: Sequence[Job]) -> list[str]:
        """Return the ids of the archived jobs that are in the table already."""
        return self._select_ids(jobs)

    def _lock_unchanged(self, plan: WritePlan) -> None:
        """Lock the jobs for a write, and skip those that have changed since they were read."""
        if plan.is_dry_run or plan.is_locked:
            return
        layout, ids = self.layout, self.ids(plan.jobs)
        if self.db.is_postgres:
            # Whoever holds a row's lock is changing it. The token is read afterwards, since
            # locking sees the latest of the row, but not of other tables.
            locked = self._select("1", ids, tail="FOR NO KEY UPDATE SKIP LOCKED")
            ids = stored_ids(self.db, layout.id, (job_id for job_id, _ in locked))
        values = f"{layout.state}, {layout.token}, {layout.stalled}"
        rows = self._select(values, ids, layout.joins)
        found = {row[0]: row[1:] for row in rows}
        # An id that several rows share would take them all along.
        rows_of = Counter(row[0] for row in rows)
        for job in plan.jobs:
            state, token, is_stalled = found.get(job.id, (None, None, None))
            if state == _RUNNING and (
                job.state in _WAITING or (job.silent_since and not is_stalled)
            ):
                plan.skip([job.id], SkipReason.CLAIMED)  # since the plan, or its worker is back
            elif rows_of[job.id] != 1 or token != job.token or not _is_same_stage(state, job.state):
                plan.skip([job.id], SkipReason.CHANGED)

    def payload_of(self, record: Record) -> Call:
        column = self.layout.payload
        return read_payload(column, self._row(record).get(column.name, ""))

    def revised(self, job: Job, record: Record, edit: Edit, payload: Payload | None) -> Record:
        layout, row = self.layout, dict(self._row(record))
        version = payload and payload.version
        due = edit.due and self.stored_due_time(edit.due)
        values = {"name": edit.name, "queue": edit.queue, "due": due, "version": version}
        for role, value in values.items():
            if value is not None and role in layout.editable:
                row[layout.editable[role].name] = value
        if payload:
            call = payload.call
            if version and "version" not in layout.editable:
                call = Call(call.args, {**call.kwargs, VERSION_KEY: version})
            row[layout.payload.name] = write_payload(layout.payload, row[layout.payload.name], call)
        return {"row": row}

    def stored_due_time(self, at: datetime) -> object:
        """Return a due time as a dumped row would have it."""
        return at.isoformat()

    def replace(self, plan: WritePlan) -> None:
        """Write the editable columns of the plan's remaining jobs, in the open transaction."""
        layout, jobs = self.layout, plan.remaining
        editable = (each for each in (layout.payload, *layout.editable.values()) if each.writable)
        names = [each.name for each in (layout.id, *editable)]
        rows = [job.record.get("row") if job.record else None for job in jobs]
        if not all(isinstance(row, dict) and row.keys() >= set(names) for row in rows):
            raise damaged_record()
        self._require_own_ids(jobs)
        try:
            values = [{name: row[name] for name in names} for row in rows if row]
            update_rows(self.db, layout.table, layout.id, values)
        except BadValue as error:
            reason = str(error).removeprefix(self.address.public)
            raise Violation(
                f"a column does not take the new value: the database{reason}",
                SkipReason.UNSUPPORTED,
            ) from None
        # A trigger can decline an update without an error.
        tokens = dict(self._select(layout.token, self.ids(jobs), layout.joins))
        plan.skips |= {job.id: _DECLINED for job in jobs if tokens.get(job.id) == job.token}

    def _require_own_ids(self, jobs: Sequence[Job]) -> None:
        """Refuse a record that has another job's id, since it would be written over that job."""
        name = self.layout.id.name
        ids = {job.id: self._row(job.record or {})[name] for job in jobs}
        # An id that is not stored as its text, such as a blob, is compared with the stored one.
        if unlike := [job for job in jobs if str(ids[job.id]) != job.id]:
            stored = self.dump(unlike)
            if any(self._row(stored.get(job.id, {})).get(name) != ids[job.id] for job in unlike):
                raise damaged_record()

    @staticmethod
    def _row(record: Record) -> Record:
        """Return the job's own row from its record. It is empty if the record is damaged."""
        return row if isinstance(row := record.get("row"), dict) else {}

    def dump(self, jobs: Sequence[Job]) -> Mapping[str, Record]:
        db, layout, ids = self.db, self.layout, self.ids(jobs)
        with db.reading():
            records: dict[str, Record] = {
                job_id: {"row": row, **{part: [] for part in layout.dependents}}
                for job_id, row in dump_rows(db, layout.table, self.id_sql, self.id_filter, ids=ids)
            }
            for part, (table, name) in layout.dependents.items():
                link = table.columns[name]
                order = ", ".join(str(column) for column in list(table.columns.values())[:2])
                where = f"{db.among(str(link), 'ids')} ORDER BY {order}"
                for job_id, row in dump_rows(db, table, as_text(db, link), where, ids=ids):
                    if job_id in records:
                        records[job_id][part].append(row)
        return records

    def delete(self, plan: WritePlan) -> None:
        """Delete the plan's remaining jobs, in the open transaction."""
        self._delete_rows(plan, plan.remaining)

    def _delete_rows(self, plan: WritePlan, jobs: Sequence[Job]) -> None:
        """Delete these jobs with their dependent rows, and skip any that is still there."""
        db, layout, ids = self.db, self.layout, self.ids(jobs)
        for table, name in layout.dependents.values():
            db.rows(f"DELETE FROM {table} WHERE {db.among(quote(name), 'ids')}", ids=ids)
        db.rows(f"DELETE FROM {layout.table} WHERE {self.id_filter_for_writes}", ids=ids)
        # A trigger can decline a deletion without an error.
        plan.skips |= dict.fromkeys(self._select_ids(jobs), _DECLINED)

    def _restore(self, plan: WritePlan) -> None:
        """Insert the plan's remaining jobs, and check that each has its archived name and state."""
        jobs = plan.remaining
        self.insert({job.id: job.record or {} for job in jobs})
        rows = self._select(f"{self.layout.state}, {self.layout.wire_name}", self.ids(jobs))
        states = {job_id: state for job_id, state, _ in rows}
        names = {job_id: name for job_id, _, name in rows}
        # Where the plan has shown a job's name, its record must bear that out.
        if any(job.wire_name not in (None, names.get(job.id)) for job in jobs):
            raise damaged_record()
        stalled = [job for job in jobs if job.state is State.RUNNING]
        if stalled and Repair.TAKE_BACK not in self.traits.repairs:
            raise damaged_record()
        for job in jobs:
            allowed = (job.state, State.READY) if job.state is State.RUNNING else (job.state,)
            if not any(_is_same_stage(states.get(job.id), state) for state in allowed):
                raise damaged_record()
        if running := [job for job in stalled if states[job.id] == _RUNNING]:
            self._requeue_restored(running)

    def _requeue_restored(self, jobs: Sequence[Job]) -> None:
        """Make ready the jobs that were archived as running, since no worker has them any more."""
        plan = WritePlan(
            jobs, Edit(Action.QUEUE, takes_back=True), is_dry_run=False, is_locked=True
        )
        self.plan_requeue(plan)
        if plan.skips:
            reason = min(skip.reason for skip in plan.skips.values())
            raise Violation("A stalled job cannot be made ready.", reason)
        self.requeue(plan)

    def insert(self, records: Mapping[str, Record]) -> None:
        """Insert the records of jobs that are known to be absent, in the open transaction."""
        db, layout = self.db, self.layout
        parts = [(layout.table, [record.get("row") for record in records.values()])]
        for part, (table, link) in layout.dependents.items():
            if not all(self._owns_rows(each, part, link) for each in records.values()):
                raise damaged_record()
            parts.append((table, [row for each in records.values() for row in each.get(part, ())]))
        for table, rows in parts:
            if not all(row and isinstance(row, dict) for row in rows):
                raise damaged_record()
            try:
                insert_rows(db, table, cast("list[Record]", rows))
            except BadValue:
                raise damaged_record() from None

    def _owns_rows(self, record: Record, part: str, link: str) -> bool:
        """Return whether each row in a part of a record belongs to the record's own job."""
        own_id, rows = self._row(record).get(self.layout.id.name), record.get(part, [])
        return isinstance(rows, list) and all(
            isinstance(row, dict) and str(row.get(link)) == str(own_id) for row in rows
        )


def _is_same_stage(number: int | None, seen: State) -> bool:
    """Return whether both states are parked, both waiting or both running.

    They need not be equal, since a waiting job changes its state as time passes, with no write.
    """
    groups = (PARKED, _WAITING, {State.RUNNING})
    return number is not None and any({STATES[number], seen} <= group for group in groups)


def _version(stamp: str | None, body: bytes | str) -> int | None:
    """Return the version from the server's stamp, or from the payload if there is none."""
    return version_of(body) if stamp is None else read_stamp(stamp)
