"""Which due jobs wait for another job with their lock.

No index covers that question, so it is put once for all jobs, and only when some job has a lock.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jobctl.backends.sql import Database, Layout, state_case
from jobctl.backends.sql.counting import count_jobs
from jobctl.backends.sql.layout import STATES
from jobctl.model import Count, State
from jobctl.spill import IdTally


def _lines(layout: Layout) -> str:
    """Each live job with a lock, and its place in line as procrastinate_fetch_job_v2 sees it."""
    priority = "priority DESC, " if "priority" in layout.table.columns else ""
    return f"""(
        SELECT *, row_number() OVER (PARTITION BY lock ORDER BY status = 'todo', {priority}id) place
        FROM {layout.table} WHERE lock IS NOT NULL AND status IN ('todo', 'doing'))"""


def count_locked(
    db: Database, layout: Layout, where: str, parameters: Mapping[str, Any], *, timed: bool
) -> list[Count]:
    """The jobs that the layout calls blocked, split into those that are and those that are not."""
    exact = replace(layout, state=state_case(("j.place > 1", State.BLOCKED), ("true", State.READY)))
    where = f"{where} AND {layout.state} = {STATES.index(State.BLOCKED)}"
    return count_jobs(db, exact, where, parameters, timed=timed, source=_lines(layout))


class Waiting:
    """The jobs that are not first in line, as of the first time that it matters."""

    def __init__(self, db: Database, layout: Layout) -> None:
        self._db = db
        self._layout = layout
        self._ids: IdTally | None = None

    def first_in_line(self, ids: Sequence[str]) -> Collection[str]:
        if not ids:
            return ()
        if self._ids is None:
            self._ids = IdTally()
            query = f"SELECT id::text FROM {_lines(self._layout)} j WHERE place > 1"
            with self._db.reading():
                self._db.rows(f"DECLARE waiting NO SCROLL CURSOR FOR {query}")
                while rows := self._db.rows("FETCH 10000 FROM waiting"):
                    self._ids.add([job_id for (job_id,) in rows])
        return set(ids) - self._ids.counts(ids).keys()
