"""Which jobs of a plan cannot wait, because another waits with their queueing lock, or will."""

from collections.abc import Mapping

from jobctl.backends.sql import Database
from jobctl.backends.sql.layout import Ids, storable
from jobctl.backends.sql.unique_keys import PlannedKeys
from jobctl.model import Record, SkipReason
from jobctl.systems.procrastinate.schema import Schema


class Twins:
    def __init__(self, db: Database, schema: Schema) -> None:
        self._db, self._jobs = db, schema.jobs
        self._planned = PlannedKeys()

    def of_stored(self, ids: Ids) -> dict[str, SkipReason]:
        rows = self._db.rows(
            f"""SELECT j.id::text, j.queueing_lock, EXISTS (
                    SELECT FROM {self._jobs} twin
                    WHERE twin.queueing_lock = j.queueing_lock AND twin.status = 'todo')
                FROM {self._jobs} j
                WHERE j.id = ANY(:ids) AND j.status <> 'todo' AND j.queueing_lock IS NOT NULL
                ORDER BY j.id""",
            ids=ids,
        )
        return self._planned.conflicts(rows)

    def of_archived(self, rows: Mapping[str, Record]) -> dict[str, SkipReason]:
        locks = {key: str(lock) for key, row in rows.items() if (lock := row.get("queueing_lock"))}
        if not locks:
            return {}
        query = f"""SELECT queueing_lock FROM {self._jobs}
            WHERE status = 'todo' AND queueing_lock = ANY(:locks)"""
        held = {lock for (lock,) in self._db.rows(query, locks=storable(locks.values()))}
        return self._planned.conflicts((key, lock, lock in held) for key, lock in locks.items())
