"""A Store for any system that keeps one job to a row."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, cast

from jobctl.backends.base_store import BaseStore
from jobctl.backends.counting import tally
from jobctl.backends.gaps import Gap
from jobctl.backends.sql.catalog import quote
from jobctl.backends.sql.counting import UnknownState, count_jobs
from jobctl.backends.sql.database import Database, Row
from jobctl.backends.sql.driver_errors import BadValue, Violation, damaged_record
from jobctl.backends.sql.layout import STATES, Ids, Layout, as_text, storable, stored_ids
from jobctl.backends.sql.paging import pages
from jobctl.backends.sql.payload_versions import read_stamp
from jobctl.backends.sql.payloads import read_payload, write_payload
from jobctl.backends.sql.receipts import SqlReceipts
from jobctl.backends.sql.replica_lag import replica_gaps
from jobctl.backends.sql.row_dumps import dump_rows, insert_rows, update_rows
from jobctl.backends.sql.times import from_unix
from jobctl.backends.store import Preview, Traits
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
    SkipReason,
    State,
    Verdict,
)

Skips = dict[str, SkipReason]

_MOST_IDS = 5000  # more than this are not sent as a filter
_WAITING = IN_FLIGHT - {State.RUNNING}
_RUNNING = STATES.index(State.RUNNING)
_FINISHED = STATES.index(State.FINISHED)


class SqlStore(BaseStore):
    """An adapter supplies `holding`, `move` and `examine`, and may replace the other hooks."""

    def __init__(self, db: Database, layout: Layout, traits: Traits) -> None:
        self.db, self.address = db, db.address
        self.layout = layout
        self.traits = traits
        self._receipts = SqlReceipts(db)
        self.id_sql = as_text(db, layout.id)
        # Whether `j` is one of the jobs in the parameter `ids`, which `self.ids` makes.
        self.chosen = db.among(str(layout.id), "ids")
        # The same with no alias, which SQLite does not take in a write to a view.
        self.written = db.among(quote(layout.id.name), "ids")

    def holding(self, states: frozenset[State]) -> str:
        """SQL for the rows that may be in one of `states`, or in a state that is not known."""
        raise NotImplementedError

    def move(self, jobs: Sequence[Job], edit: Edit) -> Mapping[str, SkipReason]:
        """Requeue jobs that are locked and as they were seen, in the open transaction."""
        raise NotImplementedError

    def complete(self, job: Job, extras: Sequence[Any]) -> None:
        """Fill in what SQL did not, from the values of the layout's `extras`."""

    def foresee(self, jobs: Sequence[Job]) -> Preview:
        """What `move` would meet."""
        return Preview({})

    def protections(self) -> Mapping[str, str]:
        """Each reason why a job may not be deleted, with the SQL that tests for it."""
        return {}

    def unknown_state(self, native_states: Sequence[str]) -> JobctlError:
        return StoreError(
            f"Jobs are in a state that jobctl does not know: {', '.join(native_states)}. "
            f"This {self.traits.system} may be newer than jobctl: upgrade jobctl."
        )

    def ids(self, jobs: Sequence[Job]) -> Ids:
        return stored_ids(self.db, self.layout.id, [job.id for job in jobs])

    def now(self) -> datetime:
        return self.db.now()

    def where(self, selection: Selection) -> tuple[str, dict[str, Any]]:
        """The condition for a selection, and its parameters. Every read starts here."""
        among, layout = self.db.among, self.layout
        tests = [self.holding(selection.states)]
        parameters: dict[str, Any] = {}
        if selection.names:
            tests.append(f"{among(layout.wire_name, 'names')} OR {layout.wire_name} IS NULL")
            parameters["names"] = storable(selection.names)
        if selection.queues:
            tests.append(among(layout.queue, "queues"))
            parameters["queues"] = storable(selection.queues)
        if 0 < len(selection.ids) <= _MOST_IDS:
            tests.append(self.chosen)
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
        return count_jobs(self.db, self.layout, where, parameters, timed=timed)

    def jobs(self, selection: Selection, *, details: bool = False) -> Iterator[Job]:
        return self._read(selection, details=details, ahead=True)

    def _read(self, selection: Selection, *, details: bool, ahead: bool) -> Iterator[Job]:
        where, parameters = self.where(selection)
        db, layout = self.db, self.layout
        columns = [layout.state, self.id_sql, layout.wire_name]
        columns += (layout.queue, layout.native_state)
        if details:
            columns += (layout.attempts, layout.reason, layout.error, layout.token, layout.stalled)
            columns += map(db.unix, (layout.enqueued_at, layout.due_at, layout.failed_at))
            columns += (layout.holder, db.unix(layout.heard_at), layout.unrouted)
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
        job.attempts, job.reason, job.error, job.token, stalled = row[8:13]
        job.enqueued_at, job.due_at, job.failed_at = map(from_unix, row[13:16])
        job.stalled, job.holder = bool(stalled), row[16]
        job.silent_since = from_unix(row[17]) if stalled else None
        self.complete(job, row[19:])
        if row[18] and job.state is State.RETRYING:
            job.reason = Verdict.NO_HANDLER.value
        return job

    def _unknown_state(self) -> JobctlError:
        layout = self.layout
        rows = self.db.rows(
            f"SELECT DISTINCT {layout.native_state} FROM {layout.table} j"
            f" WHERE {layout.state} IS NULL ORDER BY 1 LIMIT 10"
        )
        return self.unknown_state(["NULL" if value is None else repr(value) for (value,) in rows])

    def standing_gaps(self) -> list[Gap]:
        return replica_gaps(self.db)

    def states(self, jobs: Sequence[Job]) -> Mapping[str, State]:
        found = dict(self._select(self.layout.state, self.ids(jobs)))
        if None in found.values():
            raise self._unknown_state()
        return {job_id: STATES[state] for job_id, state in found.items() if state != _FINISHED}

    def _select(self, values: str, ids: Ids, joins: str = "", tail: str = "") -> list[Any]:
        """The id and `values` of each of `ids`."""
        source = f"{self.layout.table} j {joins} WHERE {self.chosen} {tail}"
        return self.db.rows(f"SELECT {self.id_sql}, {values} FROM {source}", ids=ids)

    def preview(self, jobs: Sequence[Job], edit: Edit) -> Preview:
        if edit.to is Action.QUEUE:
            return self.foresee(jobs)
        if edit.to is Action.RESTORE:
            return self._foresee_restore(jobs)
        if edit.to is Action.REPLACE:
            return Preview({})
        reasons = self._protected(jobs)
        return Preview(dict.fromkeys(reasons, SkipReason.PROTECTED), details=reasons)

    def _foresee_restore(self, jobs: Sequence[Job]) -> Preview:
        """A table may have given a deleted job's id to a new one."""
        layout, skips = self.layout, self._present(jobs)
        present = [job for job in jobs if job.id in skips]
        stored = self.dump(present) if present else {}
        names = [each.name for each in (layout.payload, layout.editable.get("name")) if each]

        def is_another(job: Job) -> bool:
            was, now = self._row(job.record or {}), self._row(stored.get(job.id, {}))
            return any(was.get(name) != now.get(name) for name in names)

        others = [job.id for job in present if is_another(job)]
        details = dict.fromkeys(others, "another job has its id; restore it once that one is gone")
        return Preview(skips | dict.fromkeys(others, SkipReason.CONFLICT), details=details)

    def receipts(self) -> SqlReceipts:
        return self._receipts

    def apply(self, jobs: Sequence[Job], edit: Edit) -> Skips:
        """In one transaction. If one job makes that fail, it is found by halving."""
        if jobs and self.traits.refuses_writes:
            raise WriteRefused(f"Nothing was changed. {self.traits.refuses_writes}")
        skips: Skips = {}
        parts = [jobs] if jobs else []
        while parts:
            part, written = parts.pop(), None
            try:
                with self.db.writing(self.layout.table.schema):
                    left = self._write(part, edit)
                    self._receipts.record([job.id for job in part if job.id not in left])
                    written = left
                skips |= written
            except Violation as violation:
                if half := len(part) // 2:
                    parts += (part[half:], part[:half])
                else:
                    skips[part[0].id] = violation.skip
            except StoreError as error:
                if written is not None and isinstance(error, StoreDown):
                    raise  # only a commit that got no answer is in doubt
                rest = {job.id: SkipReason.REFUSED for some in (part, *parts) for job in some}
                if len(skips) + len(rest) == len(jobs):
                    raise WriteRefused(str(error)) from None
                return skips | rest
        return skips

    def _write(self, jobs: Sequence[Job], edit: Edit) -> Skips:
        is_restore = edit.to is Action.RESTORE
        skips = self._present(jobs) if is_restore else self._changed(jobs)
        if not (free := [job for job in jobs if job.id not in skips]):
            return skips
        if is_restore:
            self._restore(free)
            return skips
        if edit.to is Action.REPLACE:
            return {**skips, **self.replace(free)}
        is_discard = edit.to is Action.DELETE
        return {**skips, **(self._delete(free) if is_discard else self.move(free, edit))}

    def _present(self, jobs: Sequence[Job]) -> Skips:
        return {job_id: SkipReason.PRESENT for job_id, _ in self._select("1", self.ids(jobs))}

    def _changed(self, jobs: Sequence[Job]) -> Skips:
        """Lock the jobs that are still as they were seen, and give the others."""
        layout, ids = self.layout, self.ids(jobs)
        if self.db.is_postgres:
            # Whoever holds a row's lock is changing it. The token is read afterwards, since
            # locking sees the latest of the row, but not of other tables.
            locked = self._select("1", ids, tail="FOR NO KEY UPDATE SKIP LOCKED")
            ids = stored_ids(self.db, layout.id, (job_id for job_id, _ in locked))
        values = f"{layout.state}, {layout.token}, {layout.stalled}"
        rows = self._select(values, ids, layout.joins)
        found = {row[0]: row[1:] for row in rows}
        # An id that several rows share would take them all along.
        rows_of, skips = Counter(row[0] for row in rows), {}
        for job in jobs:
            state, token, is_stalled = found.get(job.id, (None, None, None))
            if state == _RUNNING and (
                job.state in _WAITING or (job.silent_since and not is_stalled)
            ):
                skips[job.id] = SkipReason.CLAIMED  # since the plan, or its worker is back
            elif rows_of[job.id] != 1 or token != job.token or not _is_like(state, job.state):
                skips[job.id] = SkipReason.CHANGED
        return skips

    def payload_of(self, record: Record) -> Call:
        column = self.layout.payload
        return read_payload(column, self._row(record).get(column.name, ""))

    def revised(self, job: Job, record: Record, edit: Edit, payload: Payload | None) -> Record:
        layout, row = self.layout, dict(self._row(record))
        version = payload and payload.version
        due = edit.due and self.written_due(edit.due)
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

    def written_due(self, at: datetime) -> object:
        """A due time as a dumped row would have it."""
        return at.isoformat()

    def replace(self, jobs: Sequence[Job]) -> Mapping[str, SkipReason]:
        """Write the editable columns of jobs that are locked, in the open transaction."""
        layout = self.layout
        editable = (each for each in (layout.payload, *layout.editable.values()) if each.writable)
        names = [each.name for each in (layout.id, *editable)]
        rows = [job.record.get("row") if job.record else None for job in jobs]
        if not all(isinstance(row, dict) and row.keys() >= set(names) for row in rows):
            raise damaged_record()
        try:
            values = [{name: row[name] for name in names} for row in rows if row]
            update_rows(self.db, layout.table, layout.id, values)
        except BadValue:
            raise Violation(
                "A column does not take the new value.", SkipReason.UNSUPPORTED
            ) from None
        # A trigger can decline an update without an error.
        tokens = dict(self._select(layout.token, self.ids(jobs), layout.joins))
        return {job.id: SkipReason.PROTECTED for job in jobs if tokens.get(job.id) == job.token}

    @staticmethod
    def _row(record: Record) -> Record:
        return row if isinstance(row := record.get("row"), dict) else {}

    def dump(self, jobs: Sequence[Job]) -> Mapping[str, Record]:
        db, layout, ids = self.db, self.layout, self.ids(jobs)
        with db.reading():
            records: dict[str, Record] = {
                job_id: {"row": row, **{part: [] for part in layout.dependents}}
                for job_id, row in dump_rows(db, layout.table, self.id_sql, self.chosen, ids=ids)
            }
            for part, (table, name) in layout.dependents.items():
                link = table.columns[name]
                order = ", ".join(str(column) for column in list(table.columns.values())[:2])
                where = f"{db.among(str(link), 'ids')} ORDER BY {order}"
                for job_id, row in dump_rows(db, table, as_text(db, link), where, ids=ids):
                    if job_id in records:
                        records[job_id][part].append(row)
        return records

    def _protected(self, jobs: Sequence[Job]) -> Mapping[str, str]:
        return {
            job_id: reason
            for reason, test in self.protections().items()
            for job_id, _ in self._select("1", self.ids(jobs), tail=f"AND ({test})")
        }

    def _delete(self, jobs: Sequence[Job]) -> Skips:
        db, layout = self.db, self.layout
        kept = set(self._protected(jobs))
        ids = self.ids([job for job in jobs if job.id not in kept])
        for table, name in layout.dependents.values():
            db.rows(f"DELETE FROM {table} WHERE {db.among(quote(name), 'ids')}", ids=ids)
        db.rows(f"DELETE FROM {layout.table} WHERE {self.written}", ids=ids)
        # A trigger can decline a deletion without an error.
        kept |= {job_id for job_id, _ in self._select("1", ids)}
        return dict.fromkeys(kept, SkipReason.PROTECTED)

    def _restore(self, jobs: Sequence[Job]) -> None:
        self.insert({job.id: job.record or {} for job in jobs})
        states = dict(self._select(self.layout.state, self.ids(jobs)))
        held = [job for job in jobs if job.state is State.RUNNING]
        if held and Repair.TAKE_BACK not in self.traits.repairs:
            raise damaged_record()
        for job in jobs:
            allowed = (job.state, State.READY) if job.state is State.RUNNING else (job.state,)
            if not any(_is_like(states.get(job.id), state) for state in allowed):
                raise damaged_record()
        # No worker has them any more.
        held = [job for job in held if states[job.id] == _RUNNING]
        if held and (skips := self.move(held, Edit(Action.QUEUE, takes_back=True))):
            raise Violation("A stalled job cannot be made ready.", min(skips.values()))

    def insert(self, records: Mapping[str, Record]) -> None:
        """Put back jobs that are known to be absent, in the open transaction."""
        db, layout = self.db, self.layout
        parts = [(layout.table, [record.get("row") for record in records.values()])]
        for part, (table, _) in layout.dependents.items():
            parts.append((table, [row for each in records.values() for row in each.get(part, ())]))
        for table, rows in parts:
            if not all(row and isinstance(row, dict) for row in rows):
                raise damaged_record()
            try:
                insert_rows(db, table, cast("list[Record]", rows))
            except BadValue:
                raise damaged_record() from None


def _is_like(number: int | None, seen: State) -> bool:
    """A waiting job changes its state as time passes, with no write."""
    groups = (PARKED, _WAITING, {State.RUNNING})
    return number is not None and any({STATES[number], seen} <= group for group in groups)


def _version(stamp: str | None, body: bytes | str) -> int | None:
    return version_of(body) if stamp is None else read_stamp(stamp)
