"""Reads and requeues Procrastinate's jobs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jobctl.backends.counting import merged
from jobctl.backends.evidence import Fleet, Places, Traces
from jobctl.backends.sql import Database, SqlStore, health
from jobctl.backends.sql.times import from_unix
from jobctl.backends.store import BlindSpot, Finding, Options, Preview, Store, Traits
from jobctl.backends.wording import guard_finding
from jobctl.batches import job_batches
from jobctl.formats.guard import Parking
from jobctl.model import Count, Edit, Job, Record, Schedule, Selection, Skip, State, Traffic
from jobctl.spill import IdTally
from jobctl.systems.procrastinate.locks import Waiting, count_locked, overtaken
from jobctl.systems.procrastinate.places import places
from jobctl.systems.procrastinate.releases import CHANNELS
from jobctl.systems.procrastinate.schema import JOBS, Schema
from jobctl.values import known_keys

_INSTALL = "Call jobctl.guards.procrastinate.install(app) in workers and producers."
_NO_RECORDS = Finding(
    "workers",
    "note",
    "The guard has no table for its workers, so their queues and releases are unknown",
    "Upgrade the guard, and run one worker as a role that may create tables.",
)
_BLIND_SPOTS = (
    BlindSpot(
        "causes",
        "Procrastinate does not record why a job failed.",
        "Install jobctl.guards.procrastinate in the workers, or give --registry for a verdict.",
    ),
)


class _Locks(NamedTuple):
    """A job's `native`. Most jobs have neither lock, and their requeue asks about none."""

    has_lock: bool
    has_queueing_lock: bool


class ProcrastinateStore(SqlStore):
    def __init__(self, db: Database, schema: Schema, defined: Sequence[Schedule]) -> None:
        traits = Traits(
            "procrastinate",
            schema.name,
            runs_after_requeue="one more run, plus any retries that it has not used up",
            can_reset_attempts=True,
            sees_stalls=schema.release.has_heartbeats,
            internal_names=("builtin:procrastinate.", "procrastinate.builtin_tasks."),
            refuses_writes=db.refuses_writes,
        )
        super().__init__(db, schema.layout(), traits)
        self.schema, self._defined = schema, defined
        # The queueing locks that the plan so far will take, alone and with the job that does.
        self._planned_locks = IdTally()

    def holding(self, states: frozenset[State]) -> str:
        return f"NOT {self.schema.has_status(set(State) - states)}"

    def count(self, where: str, parameters: Mapping[str, Any], *, timed: bool) -> list[Count]:
        with self.db.reading():
            counts = super().count(where, parameters, timed=timed)
            settled = [count for count in counts if count.state is not State.BLOCKED]
            if len(settled) < len(counts):
                settled += count_locked(
                    self.db, self.schema, self.layout, where, parameters, timed=timed
                )
        return merged(settled)

    def jobs(self, selection: Selection, *, details: bool = False) -> Iterator[Job]:
        waiting = Waiting(self.db, self.schema)
        for jobs in job_batches(super().jobs(selection, details=details)):
            free = waiting.first_in_line([job.id for job in jobs if job.state is State.BLOCKED])
            for job in jobs if free else ():
                if job.id in free:
                    job.state = State.READY
            yield from jobs

    def complete(self, job: Job, extras: Sequence[Any]) -> None:
        record, *locks = extras
        job.native = _Locks(*locks)
        if record and (parking := Parking.load(record)):
            job.reason, job.error = parking.reason, parking.error

    def traffic(self) -> list[Traffic]:
        return self.schema.guard.traffic()

    def states(self, jobs: Sequence[Job]) -> Mapping[str, State]:
        # Either way the job is waiting, which is all that is asked, and asked for every batch.
        states = super().states(jobs).items()
        return {job_id: State.READY if s is State.BLOCKED else s for job_id, s in states}

    def schedules(self) -> list[Schedule]:
        deployed = self.schema.workers.schedules()
        rows = self.db.rows(f"SELECT DISTINCT task_name, periodic_id FROM {self.schema.defers}")
        fired = {f"{name}:{part}" if part else name: name for name, part in sorted(rows)}
        for each in deployed:
            fired.pop(each.id, None)
        # The registry's own definitions stand for these, and have their arguments too.
        defined = {(each.id, each.version) for each in self._defined}
        return [
            *(each for each in deployed if (each.id, each.version) not in defined),
            *(Schedule(key, name, None, inferred=True) for key, name in fired.items()),
        ]

    def traces(self, names: frozenset[str]) -> Traces:
        counts = self.counts(Selection(names=names, states=frozenset(State)), timed=True)
        return Traces(counts, places(self.db, self.schema, names))

    def places(self) -> Places:
        return places(self.db, self.schema, frozenset())

    def fleet(self) -> Fleet:
        return self.schema.workers.fleet()

    def manifests(self, releases: Sequence[str]) -> Mapping[str, str]:
        return self.schema.workers.manifests(releases)

    def blind_spots(self) -> list[BlindSpot]:
        return [*super().blind_spots(), *_BLIND_SPOTS]

    def describe(self, job: Job) -> dict[str, Any]:
        events = self.db.rows(
            f"SELECT type::text, {self.db.unix('at')} FROM {self.schema.events}"
            " WHERE job_id = :id ORDER BY id",
            id=job.id,
        )
        record = self.dump([job]).get(job.id, {})
        row, [guarded] = record.get("row", {}), record.get("guard") or [{}]
        parking = Parking.load(guarded.get("record")) if job.state is State.DEAD else None
        return {
            **({"traceback": parking.traceback} if parking else {}),
            "priority": row.get("priority"),
            "runs": sum(event == "started" for event, _ in events),
            "history": [{"at": from_unix(at), "event": event} for event, at in events],
            # Applications build their locks from a job's arguments.
            "private": {name: row.get(name) for name in ("lock", "queueing_lock")},
        }

    def examine(self) -> list[Finding]:
        db, schema = self.db, self.schema
        read = [schema.jobs, schema.events, schema.defers, *filter(None, [schema.workers.table])]
        release = schema.release.name
        findings = [
            health.server(db),
            Finding("system", "ok", f"Procrastinate in the schema {schema.name}: {release}"),
            *health.privileges(
                db,
                read=[*read, *schema.guard.tables, *schema.workers.guard_tables],
                requeue=[(schema.jobs, "UPDATE"), (schema.events, "INSERT")],
            ),
            *health.missing_index(
                db, schema.jobs, schema.jobs.columns["task_name"], "a drain check"
            ),
        ]
        if not health.can_read(findings):
            return findings
        findings.append(guard_finding(schema.guard.last_worker(), db.now(), _INSTALL))
        if schema.guard.tables and not schema.workers.guard_tables:
            findings.append(_NO_RECORDS)
        return findings

    def foresee(self, jobs: Sequence[Job]) -> Preview:
        skips = self._overtaken(jobs)
        return Preview(skips | self._twinned([job for job in jobs if job.id not in skips]))

    def _overtaken(self, jobs: Sequence[Job], *, hold: bool = False) -> dict[str, Skip]:
        if not (jobs := [job for job in jobs if job.native.has_lock]):
            return {}
        found = overtaken(self.db, self.schema, self.ids(jobs), hold=hold)
        return dict.fromkeys(found, Skip.CONFLICT)

    def _twinned(self, jobs: Sequence[Job]) -> dict[str, Skip]:
        """Those whose queueing lock a waiting job holds, or an earlier job of the plan will."""
        if not (jobs := [job for job in jobs if job.native.has_queueing_lock]):
            return {}
        rows = self.db.rows(
            f"""SELECT j.id::text, j.queueing_lock, EXISTS (
                    SELECT FROM {self.schema.jobs} twin
                    WHERE twin.queueing_lock = j.queueing_lock AND twin.status = 'todo')
                FROM {self.schema.jobs} j
                WHERE {self.chosen} AND j.status = 'failed' AND j.queueing_lock IS NOT NULL
                ORDER BY j.id""",
            ids=self.ids(jobs),
        )
        skips = {}
        for job_id, lock, is_held in rows:
            claim = [f":{lock}", f"{job_id}:{lock}"]
            if is_held or list(self._planned_locks.counts(claim)) == claim[:1]:
                skips[job_id] = Skip.CONFLICT
            else:
                self._planned_locks.add(claim)
        return skips

    def move(self, jobs: Sequence[Job], edit: Edit) -> Mapping[str, Skip]:
        """As procrastinate_retry_job_v2 (3.10), whose events come from triggers, plus a wake-up."""
        skips = self._overtaken(jobs, hold=True)
        changes = "status = 'todo', scheduled_at = now(), attempts = "
        # A job that never reached its handler has no attempt to pay for.
        spent = f"({self.schema.guard.parked_as(State.QUARANTINED)} IS NOT TRUE)::int"
        changes += "0" if edit.reset_attempts else f"attempts + {spent}"
        if self.schema.release.has_abort_flag:
            # A job that failed while being aborted keeps this flag, which `todo` does not allow.
            changes += ", abort_requested = false"
        channels = ", ".join(f"'{every}', '{one}' || queue_name" for every, one in CHANNELS)
        self.db.rows(
            f"""WITH moved AS (
                    UPDATE {self.schema.jobs} j SET {changes} WHERE {self.chosen}
                    RETURNING id, queue_name)
                SELECT pg_notify(
                    channel, json_build_object('type', 'job_inserted', 'job_id', min(id))::text)
                FROM moved, unnest(ARRAY[{channels}]) channel
                WHERE octet_length(channel) < 64 GROUP BY channel""",
            ids=self.ids([job for job in jobs if job.id not in skips]),
        )
        return skips

    def insert(self, records: Mapping[str, Record]) -> None:
        workers = self.schema.workers.table
        known = {row[0] for row in self.db.rows(f"SELECT id FROM {workers}")} if workers else set()
        super().insert(
            {job_id: _without_lost_worker(record, known) for job_id, record in records.items()}
        )


def _without_lost_worker(record: Record, workers: set[int]) -> Record:
    """The record as the job would be by now, since a worker that leaves unlinks its jobs."""
    row = record.get("row")
    if isinstance(row, dict) and isinstance(row.get("worker_id"), int):
        worker = row["worker_id"] if row["worker_id"] in workers else None
        return {**record, "row": {**row, "worker_id": worker}}
    return record


def detect(db: Database, namespace: str | None, options: Options) -> list[str]:
    return [table.schema for table in db.tables_named(JOBS, namespace)]


def attach(db: Database, namespace: str, options: Options) -> Store:
    known_keys(options.table, (), "[procrastinate]")
    return ProcrastinateStore(db, Schema(db, namespace), options.app or ())
