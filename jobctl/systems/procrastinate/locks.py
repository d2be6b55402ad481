"""Which due jobs wait for another job with their lock, and which locks stop a change.

No index covers the first question, so it is put once for all jobs, and only when some job has a
lock.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jobctl.backends.sql import Database, Layout, state_case
from jobctl.backends.sql.counting import count_jobs
from jobctl.backends.sql.layout import STATES, Ids
from jobctl.common.disk_collections import IdCounter
from jobctl.model import Count, State
from jobctl.systems.procrastinate.edits import values_in
from jobctl.systems.procrastinate.schema import Schema

_LIVE = "status IN ('todo', 'doing', 'aborting')"


def _lines(schema: Schema) -> str:
    """Each live job with a lock, and its place in line as this release's fetch sees it."""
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
    """The jobs that the layout calls blocked, split into those that are and those that are not."""
    exact = replace(layout, state=state_case(("j.place > 1", State.BLOCKED), ("true", State.READY)))
    where = f"{where} AND {layout.state} = {STATES.index(State.BLOCKED)}"
    return count_jobs(db, exact, where, parameters, timed=timed, source=_lines(schema))


class Waiting:
    """The jobs that are not first in line, as of the first time that it matters."""

    def __init__(self, db: Database, schema: Schema) -> None:
        self._db = db
        self._schema = schema
        self._ids: IdCounter | None = None

    def first_in_line(self, ids: Sequence[str]) -> Collection[str]:
        if not ids:
            return ()
        if self._ids is None:
            self._ids = IdCounter()
            query = f"SELECT id::text FROM {_lines(self._schema)} j WHERE place > 1"
            with self._db.reading():
                self._db.rows(f"DECLARE waiting NO SCROLL CURSOR FOR {query}")
                while rows := self._db.rows("FETCH 10000 FROM waiting"):
                    self._ids.add([job_id for (job_id,) in rows])
        return set(ids) - self._ids.counts(ids).keys()


def overtaken(db: Database, schema: Schema, ids: Ids, *, hold: bool = False) -> list[str]:
    """Those of `ids` that would stop every worker, because a newer job runs with their lock.

    With `hold`, the job at the head of each line cannot start until the transaction ends.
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


def line_of(db: Database, schema: Schema, job_id: str) -> tuple[str | None, int]:
    """The job that has the turn for this job's lock, and how many wait behind that one."""
    lock = f"(SELECT lock FROM {schema.jobs} WHERE id = :id AND {_LIVE})"
    [(first, waiting)] = db.rows(
        f"""SELECT min(id::text) FILTER (WHERE place = 1), count(*) FILTER (WHERE place > 1)
            FROM {_lines(schema)} j WHERE lock = {lock}""",
        id=job_id,
    )
    return first, waiting


def masked(lock: str, args: object) -> str:
    """Only a leading word is shown, as in `customer:...`, and only if the payload lacks it."""
    word = re.match("([A-Za-z_-]+):", lock)
    is_plain = word and not any(
        part.casefold() in each.casefold()
        for each in values_in(args)
        for part in re.split("[_-]", word[1])
        if part
    )
    return f"{word[0] if word and is_plain else ''}..."
