"""Procrastinate's locks: which due jobs wait for one, and which changes they stop.

Jobs with the same `lock` run one at a time. No index shows which of them must wait, so that is
asked once for all jobs, and only when some job has a lock. Of the jobs with the same
`queueing_lock`, only one may wait.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jobctl.backends.sql import Database, Layout, state_case
from jobctl.backends.sql.counting import count_jobs
from jobctl.backends.sql.layout import STATES, Ids, storable
from jobctl.backends.sql.unique_keys import PlannedKeys
from jobctl.common.disk_collections import IdCounter
from jobctl.model import Count, Record, State
from jobctl.systems.procrastinate.edits import values_in
from jobctl.systems.procrastinate.schema import Schema


class QueueingLockConflicts:
    """Predicts which jobs of a plan cannot wait, because another has their queueing lock."""

    def __init__(self, db: Database, schema: Schema) -> None:
        self._db, self._jobs = db, schema.jobs
        self._planned = PlannedKeys()

    def of_stored(self, ids: Ids) -> list[str]:
        """Return those of `ids` whose queueing lock is taken, or will be by an earlier one."""
        rows = self._db.rows(
            f"""SELECT j.id::text, j.queueing_lock, EXISTS (
                    SELECT FROM {self._jobs} other
                    WHERE other.queueing_lock = j.queueing_lock AND other.status = 'todo')
                FROM {self._jobs} j
                WHERE j.id = ANY(:ids) AND j.status <> 'todo' AND j.queueing_lock IS NOT NULL
                ORDER BY j.id""",
            ids=ids,
        )
        return self._planned.conflicts(rows)

    def of_archived(self, rows: Mapping[str, Record]) -> list[str]:
        """Return the ids of the archived rows whose queueing lock is taken, or will be."""
        locks = {key: str(lock) for key, row in rows.items() if (lock := row.get("queueing_lock"))}
        if not locks:
            return []
        query = f"""SELECT queueing_lock FROM {self._jobs}
            WHERE status = 'todo' AND queueing_lock = ANY(:locks)"""
        held = {lock for (lock,) in self._db.rows(query, locks=storable(locks.values()))}
        return self._planned.conflicts((key, lock, lock in held) for key, lock in locks.items())


_LIVE = "status IN ('todo', 'doing', 'aborting')"


def _lock_queues(schema: Schema) -> str:
    """Return a subquery of the live jobs with a lock, each with its `place` in fetch order."""
    priority = "priority DESC, " if schema.release.locks_by_priority else ""
    return f"""(
        SELECT *, row_number() OVER (PARTITION BY lock ORDER BY status = 'todo', {priority}id) place
        FROM {schema.jobs} WHERE lock IS NOT NULL AND {_LIVE})"""


def count_locked(
    db: Database,
    schema: Schema,
    layout: Layout,
    where: str,
    parameters: Mapping[str, Any],
    *,
    timed: bool,
) -> list[Count]:
    """Count the due jobs with a lock: as ready if first in line, and otherwise as blocked."""
    exact = replace(layout, state=state_case(("j.place > 1", State.BLOCKED), ("true", State.READY)))
    where = f"{where} AND {layout.state} = {STATES.index(State.BLOCKED)}"
    return count_jobs(db, exact, where, parameters, timed=timed, source=_lock_queues(schema))


class LockWaiters:
    """The jobs that wait behind another with their lock. They are read once, on first use."""

    def __init__(self, db: Database, schema: Schema) -> None:
        self._db = db
        self._schema = schema
        self._ids: IdCounter | None = None

    def first_in_line(self, ids: Sequence[str]) -> Collection[str]:
        """Return those of `ids` that wait behind no other job."""
        if not ids:
            return ()
        if self._ids is None:
            self._ids = IdCounter()
            query = f"SELECT id::text FROM {_lock_queues(self._schema)} j WHERE place > 1"
            with self._db.reading():
                self._db.rows(f"DECLARE waiting NO SCROLL CURSOR FOR {query}")
                while rows := self._db.rows("FETCH 10000 FROM waiting"):
                    self._ids.add([job_id for (job_id,) in rows])
        return set(ids) - self._ids.counts(ids).keys()


def locked_by_newer_job(db: Database, schema: Schema, ids: Ids, *, hold: bool = False) -> list[str]:
    """Return those of `ids` whose lock a newer running job holds, on releases before 3.3.

    A worker that fetched one would exit. With `hold`, the job at the head of each line cannot start
    until the transaction ends.
    """
    if schema.release.locks_by_priority:
        return []
    chosen = f"SELECT id, lock FROM {schema.jobs} WHERE {db.among('id', 'ids')}"
    rows = db.rows(
        f"""WITH heads AS MATERIALIZED (
                SELECT id, lock, status FROM {schema.jobs} WHERE id IN (
                    SELECT min(id) FROM {schema.jobs}
                    WHERE {_LIVE} AND lock IN (SELECT lock FROM ({chosen}) j) GROUP BY lock, status)
                ORDER BY id {"FOR SHARE" if hold else ""})
            SELECT j.id::text FROM ({chosen}) j JOIN heads USING (lock)
            WHERE heads.id > j.id AND heads.status IN ('doing', 'aborting')""",
        ids=ids,
    )
    return [job_id for (job_id,) in rows]


def lock_holder_and_waiters(db: Database, schema: Schema, job_id: str) -> tuple[str | None, int]:
    """Return the job that is first in line for this job's lock, and how many wait behind it."""
    lock = f"(SELECT lock FROM {schema.jobs} WHERE id = :id AND {_LIVE})"
    [(first, waiting)] = db.rows(
        f"""SELECT min(id::text) FILTER (WHERE place = 1), count(*) FILTER (WHERE place > 1)
            FROM {_lock_queues(schema)} j WHERE lock = {lock}""",
        id=job_id,
    )
    return first, waiting


def mask_lock(lock: str, args: object) -> str:
    """Mask a lock but for a leading word that the payload lacks, as in `customer:...`."""
    word = re.match("([A-Za-z_-]+):", lock)
    is_plain = word and not any(
        part.casefold() in each.casefold()
        for each in values_in(args)
        for part in re.split("[_-]", word[1])
        if part
    )
    return f"{word[0] if word and is_plain else ''}..."
