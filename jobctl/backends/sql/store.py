"""A Store for any system that keeps one job to a row."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from operator import itemgetter
from typing import Any, TypeVar, cast

from jobctl.backends.counting import tally
from jobctl.backends.sql.catalog import quote
from jobctl.backends.sql.counting import UnknownState, count_jobs
from jobctl.backends.sql.database import Database, Row
from jobctl.backends.sql.failures import BadValue, Violation, damaged_record
from jobctl.backends.sql.layout import STATES, Ids, Layout, as_text, storable, stored_ids
from jobctl.backends.sql.paging import pages
from jobctl.backends.sql.rows import dump_rows, insert_rows
from jobctl.backends.sql.stamps import body_sql, read_stamp, stamp_sql
from jobctl.backends.sql.standby import replica_spots
from jobctl.backends.sql.times import from_unix
from jobctl.backends.store import BlindSpot, Record, Store, Traits
from jobctl.batches import read_ahead
from jobctl.errors import JobctlError, StoreError
from jobctl.formats.payload import version_of
from jobctl.model import PARKED, Count, Entry, Job, Selection, Skip, State

T = TypeVar("T")
Skips = dict[str, Skip]

_MOST_IDS = 5000  # more than this are not sent as a filter
_PARKED = {STATES.index(state) for state in PARKED}
_FINISHED = STATES.index(State.FINISHED)


class SqlStore(Store):
    """An adapter supplies `holding`, `move` and `examine`, and may replace the other hooks."""

    def __init__(self, db: Database, layout: Layout, traits: Traits) -> None:
        self.db = db
        self.layout = layout
        self.traits = traits
        self.id_sql = as_text(db, layout.id)
        # Whether `j` is one of the jobs in the parameter `ids`, which `self.ids` makes.
        self.chosen = db.among(str(layout.id), "ids")
        self._missed: list[BlindSpot] | None = None  # by the last read

    def holding(self, states: frozenset[State]) -> str:
        """SQL for the rows that may be in one of `states`, or in a state that is not known."""
        raise NotImplementedError

    def move(self, jobs: Sequence[Job], *, reset_attempts: bool) -> Mapping[str, Skip]:
        """Requeue jobs that are locked and still parked as they were, in the open transaction."""
        raise NotImplementedError

    def complete(self, job: Job, extras: Sequence[Any]) -> None:
        """Fill in what SQL did not, from the values of the layout's `extras`."""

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
        self._missed = replica_spots(self.db)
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
                return tally(self._jobs(where, parameters))

    def count(self, where: str, parameters: Mapping[str, Any], *, timed: bool) -> list[Count]:
        return count_jobs(self.db, self.layout, where, parameters, timed=timed)

    def jobs(self, selection: Selection) -> Iterator[Job]:
        return self._jobs(*self.where(selection), ahead=True)

    def _jobs(
        self, where: str, parameters: Mapping[str, Any], *, ahead: bool = False
    ) -> Iterator[Job]:
        layout = self.layout
        more = [
            *(layout.queue, layout.native_state, layout.attempts, layout.reason, layout.error),
            *map(self.db.unix, (layout.enqueued_at, layout.due_at, layout.failed_at)),
            *(layout.stalled, layout.token, *layout.extras),
        ]
        for page in self._pages(more, layout.joins, where, parameters, ahead=ahead):
            for row in page:
                _, body, job_id, name, stamp, state, queue, native, attempts, reason = row[:10]
                error, enqueued_at, due_at, failed_at, stalled, token = row[10:16]
                job = Job(
                    job_id,
                    name,
                    _version(stamp, body),
                    queue,
                    STATES[state],
                    native,
                    body,
                    attempts,
                    reason,
                    error,
                    from_unix(enqueued_at),
                    from_unix(due_at),
                    from_unix(failed_at),
                    None,
                    bool(stalled),
                    token,
                )
                self.complete(job, row[16:])
                yield job

    def entries(self, selection: Selection) -> Iterator[list[Entry]]:
        for page in self._pages([], "", *self.where(selection), ahead=True):
            _, bodies, ids, names, stamps, states = zip(*page, strict=True)
            versions = map(_version, stamps, bodies) if None in stamps else map(read_stamp, stamps)
            yield list(
                zip(ids, names, versions, map(STATES.__getitem__, states), bodies, strict=True)
            )

    def _pages(
        self,
        more: Sequence[str],
        joins: str,
        where: str,
        parameters: Mapping[str, Any],
        *,
        ahead: bool,
    ) -> Iterator[list[Row]]:
        """Another thread reads `ahead`, so that is not for use inside a transaction."""
        db, layout = self.db, self.layout
        # While the caller works on one page, Postgres has time to find the versions of the next.
        parsing = (True, False) if ahead and db.is_postgres else (False,)
        head = f"{layout.key}, {body_sql(db, layout.payload)}, {self.id_sql}, {layout.wire_name}"
        rest = f"{', '.join([layout.state, *more])} FROM {layout.table} j {joins} WHERE {where}"
        selects = [f"SELECT {head}, {stamp_sql(db, layout, parse=p)}, {rest}" for p in parsing]
        found = pages(db, selects, str(layout.key), parameters)
        for page in read_ahead(found) if ahead else found:
            if None in map(itemgetter(5), page):
                raise self._unknown_state()
            yield page

    def _unknown_state(self) -> JobctlError:
        layout = self.layout
        rows = self.db.rows(
            f"SELECT DISTINCT {layout.native_state} FROM {layout.table} j"
            f" WHERE {layout.state} IS NULL ORDER BY 1 LIMIT 10"
        )
        return self.unknown_state(["NULL" if value is None else repr(value) for (value,) in rows])

    def blind_spots(self) -> list[BlindSpot]:
        return replica_spots(self.db) if self._missed is None else list(self._missed)

    def states(self, jobs: Sequence[Job]) -> Mapping[str, State]:
        found = dict(self._select(self.layout.state, self.ids(jobs)))
        if None in found.values():
            raise self._unknown_state()
        return {job_id: STATES[state] for job_id, state in found.items() if state != _FINISHED}

    def _select(self, values: str, ids: Ids, joins: str = "", tail: str = "") -> list[Any]:
        """The id and `values` of each of `ids`."""
        source = f"{self.layout.table} j {joins} WHERE {self.chosen} {tail}"
        return self.db.rows(f"SELECT {self.id_sql}, {values} FROM {source}", ids=ids)

    def requeue(self, jobs: Sequence[Job], *, reset_attempts: bool) -> Mapping[str, Skip]:
        move = partial(self.move, reset_attempts=reset_attempts)
        return self._change({job.id: job for job in jobs}, partial(self._if_unchanged, move))

    def discard(self, jobs: Sequence[Job]) -> Mapping[str, Skip]:
        by_id = {job.id: job for job in jobs}
        return self._change(by_id, partial(self._if_unchanged, self._delete))

    def restore(self, records: Mapping[str, Record]) -> Mapping[str, Skip]:
        return self._change(records, self._insert)

    def _change(self, items: Mapping[str, T], step: Callable[[Mapping[str, T]], Skips]) -> Skips:
        """Run `step` in one transaction. If one job makes it fail, find that job by halving."""
        if not items:
            return {}
        if self.traits.refuses_writes:
            raise StoreError(f"Nothing was changed. {self.traits.refuses_writes}")
        try:
            with self.db.writing(self.layout.table.schema):
                return step(items)
        except Violation as violation:
            if len(items) == 1:
                return dict.fromkeys(items, violation.skip)
        pairs, half = list(items.items()), len(items) // 2
        return self._change(dict(pairs[:half]), step) | self._change(dict(pairs[half:]), step)

    def _if_unchanged(
        self, act: Callable[[Sequence[Job]], Mapping[str, Skip]], jobs: Mapping[str, Job]
    ) -> Skips:
        layout = self.layout
        ids = stored_ids(self.db, layout.id, jobs)
        # Whoever holds a row's lock is changing it.
        lock = "FOR NO KEY UPDATE SKIP LOCKED" if self.db.is_postgres else ""
        if lock and (layout.joins or not layout.id.is_unique):
            # Locking reads the row again, but neither other tables nor a row that it skips.
            locked, lock = self._select("1", ids, tail=lock), ""
            if len(locked) < len(jobs):
                ids = stored_ids(self.db, layout.id, (row[0] for row in locked))
        found = self._select(f"{layout.state}, {layout.token}", ids, layout.joins, lock)
        # An id that several rows share would take them all along.
        rows_of = Counter(map(itemgetter(0), found))
        held = {
            job_id
            for job_id, state, token in found
            if state in _PARKED and rows_of[job_id] == 1 and job_id in jobs
            if token == jobs[job_id].token
        }
        skips = {job_id: Skip.CHANGED for job_id in jobs if job_id not in held}
        if held:
            skips |= act([job for job in jobs.values() if job.id in held])
        return skips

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

    def protected(self, jobs: Sequence[Job]) -> Mapping[str, str]:
        return {
            job_id: reason
            for reason, test in self.protections().items()
            for job_id, _ in self._select("1", self.ids(jobs), tail=f"AND ({test})")
        }

    def _delete(self, jobs: Sequence[Job]) -> Skips:
        db, layout = self.db, self.layout
        kept = set(self.protected(jobs))
        ids = self.ids([job for job in jobs if job.id not in kept])
        for table, name in layout.dependents.values():
            db.rows(f"DELETE FROM {table} WHERE {db.among(quote(name), 'ids')}", ids=ids)
        db.rows(f"DELETE FROM {layout.table} AS j WHERE {self.chosen}", ids=ids)
        # A trigger can decline a deletion without an error.
        kept |= {job_id for job_id, _ in self._select("1", ids)}
        return dict.fromkeys(kept, Skip.PROTECTED)

    def _insert(self, records: Mapping[str, Record]) -> Skips:
        db, layout = self.db, self.layout
        ids = stored_ids(db, layout.id, records)
        present = {job_id: Skip.PRESENT for job_id, _ in self._select("1", ids)}
        absent = {job_id: record for job_id, record in records.items() if job_id not in present}
        parts = [(layout.table, [record.get("row") for record in absent.values()])]
        for part, (table, _) in layout.dependents.items():
            parts.append((table, [row for each in absent.values() for row in each.get(part, ())]))
        for table, rows in parts:
            if not all(row and isinstance(row, dict) for row in rows):
                raise damaged_record()
            try:
                insert_rows(db, table, cast("list[Record]", rows))
            except BadValue:
                raise damaged_record() from None
        states = dict(self._select(layout.state, ids))
        if any(states.get(job_id) not in _PARKED for job_id in absent):
            raise damaged_record()
        return present


def _version(stamp: str | None, body: bytes | str) -> int | None:
    return version_of(body) if stamp is None else read_stamp(stamp)
