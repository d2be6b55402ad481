"""Procrastinate's workers, from its heartbeats and the guard's records.

Either shows life. A heartbeat stops while a worker shuts down or a job blocks its event loop, and
the next worker to start then unlinks that worker's jobs. A guard's record goes on, and lists them.
"""

from collections.abc import Collection
from datetime import datetime

import orjson

from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.liveness import Fleet
from jobctl.backends.sql import Database, Table
from jobctl.backends.sql.database import Row
from jobctl.backends.sql.layout import storable
from jobctl.backends.sql.times import from_unix
from jobctl.common.program import program
from jobctl.formats import worker_records as records
from jobctl.model import Schedule, Worker, WorkerState
from jobctl.systems.procrastinate.guard_schema import RELEASES_TABLE, WORKERS_TABLE
from jobctl.systems.procrastinate.release_differences import Release

_TOO_OLD = Gap(
    Unseen.WORKERS, "Procrastinate lists its workers only once every migration of 3.1 is applied."
)


class Workers:
    """Reads the workers, and writes the SQL that relates a job `j` to its worker."""

    def __init__(self, db: Database, jobs: Table, release: Release) -> None:
        self._db, self._jobs, self._has_heartbeats = db, jobs, release.has_heartbeats
        names = ("procrastinate_workers", WORKERS_TABLE, RELEASES_TABLE)
        self.table, records_table, releases = (db.table(jobs.schema, name) for name in names)
        self.guard_tables = [each for each in (records_table, releases) if each]
        with db.reading():
            self._allowed = [t for t in (self.table, *self.guard_tables) if t and t.is_readable]
        self._records = records_table if records_table in self._allowed else None
        self._hides_records = self._records is not records_table
        self._silence_cutoff = f"now() - interval '{records.SILENCE.total_seconds()} seconds'"

    @property
    def stalled(self) -> str:
        """SQL for whether the job is running under a silent worker."""
        if not self._has_heartbeats:
            return "false"
        beating = f"SELECT id FROM {self.table} WHERE last_heartbeat > {self._silence_cutoff}"
        alive = [f"j.worker_id IN ({beating})"]
        if self._records:
            fresh = f"FROM {self._records} WHERE seen_at > {self._silence_cutoff}"
            alive.append(f"j.worker_id IN (SELECT id {fresh})")
            alive.append(f"j.worker_id IS NULL AND j.id IN (SELECT unnest(held) {fresh})")
        return f"j.status = 'doing' AND ({' OR '.join(alive)}) IS NOT TRUE"

    @property
    def holder(self) -> str:
        """SQL for the id of a running job's worker."""
        return f"CASE WHEN j.status = 'doing' THEN {self._holder_id}::text END"

    def last_seen_at(self, started_at: str) -> str:
        """Return SQL for the last sign of life of a running job's worker.

        Of a worker that has been unlinked and had no guard, only the job's start is left.
        """
        if not self._has_heartbeats or self._hides_records:
            return "NULL"
        signs = [started_at, f"(SELECT last_heartbeat FROM {self.table} WHERE id = j.worker_id)"]
        if self._records:
            signs.append(f"(SELECT seen_at FROM {self._records} WHERE id = {self._holder_id})")
        return f"CASE WHEN j.status = 'doing' THEN greatest({', '.join(signs)}) END"

    @property
    def _holder_id(self) -> str:
        if not self._has_heartbeats:
            return "NULL"
        if not self._records:
            return "j.worker_id"
        return f"""coalesce(j.worker_id, (
            SELECT id FROM {self._records} WHERE j.id = ANY(held) ORDER BY seen_at DESC LIMIT 1))"""

    def fleet(self) -> Fleet:
        return self.read()[0]

    def read(self) -> tuple[Fleet, list[Worker], datetime]:
        """Return the fleet, the guarded workers as their guards wrote them, and the time."""
        db = self._db
        with db.reading():
            now = db.now()
            beats = self._rows(self.table, f"id::text, {db.unix('last_heartbeat')}")
            posted = self._rows(self._records, f"id::text, {db.unix('seen_at')}, record")
        written = [records.read_worker(key, text, from_unix(at), now) for key, at, text in posted]
        found = {each.id: each for each in written}
        for key, at in beats:
            bare, guarded = records.read_worker(key, b"", from_unix(at), now), found.get(key)
            # A record that has lapsed under a live id may be that of an earlier worker.
            if not guarded or (guarded.state, bare.state) == (WorkerState.SILENT, WorkerState.LIVE):
                found[key] = bare
        return Fleet([found[key] for key in sorted(found, key=int)], self._gap()), written, now

    def _gap(self) -> Gap | None:
        """Return why there may be more workers than the tables show."""
        if not self._has_heartbeats:
            return _TOO_OLD
        if self.table in self._allowed and not self._hides_records:
            return None
        step = f"`{program()} doctor` prints the grants."
        return Gap(Unseen.WORKERS, "This role may not read the workers.", step)

    def _rows(self, table: Table | None, columns: str) -> list[Row]:
        return self._db.rows(f"SELECT {columns} FROM {table}") if table in self._allowed else []

    def runs_reassigned_job(self, names: Collection[str]) -> bool:
        """Return whether a live guarded worker runs a job of these names that is no longer its."""
        return self._records is not None and bool(
            self._db.value(
                f"""SELECT EXISTS (
                    SELECT FROM {self._records} w, unnest(held, held_names) h (id, name)
                    WHERE seen_at > {self._silence_cutoff} AND h.name = ANY(:names) AND NOT EXISTS (
                        SELECT FROM {self._jobs} WHERE id = h.id AND worker_id = w.id))""",
                names=storable(names),
            )
        )

    def connected(self) -> set[str]:
        """Return the ids of the guarded workers whose guard's connection is open."""
        if not self._records:
            return set()
        rows = self._db.rows(
            f"""SELECT id::text FROM {self._records} WHERE backend IN (
                    SELECT pid FROM pg_stat_activity
                    WHERE datname = current_database() AND pid <> pg_backend_pid())"""
        )
        return {worker_id for (worker_id,) in rows}

    def schedules(self) -> list[Schedule]:
        """Return the periodic tasks of the guarded workers that are running now."""
        if not self._records:
            return []
        rows = self._db.rows(
            f"SELECT DISTINCT schedules FROM {self._records} WHERE seen_at > {self._silence_cutoff}"
        )
        found = {each for (text,) in rows for each in _read_schedules(text)}
        return sorted(found, key=repr)


def _read_schedules(text: str) -> list[Schedule]:
    try:
        return [
            Schedule(str(key), str(name), version and int(version), str(queue), str(spec))
            for key, name, version, queue, spec, *_ in orjson.loads(text)
        ]
    except (ValueError, TypeError):
        return []
