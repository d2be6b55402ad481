"""Headgate on Postgres."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from jobctl.backends.gaps import Gap, Unseen, newer_schema
from jobctl.backends.liveness import Fleet
from jobctl.backends.sql import Database, Layout, SqlStore, Table, doctor, pauses, state_case
from jobctl.backends.sql.driver_errors import damaged_record
from jobctl.backends.sql.layout import Ids
from jobctl.backends.sql.payloads import stored_bytes
from jobctl.backends.sql.write_plan import WritePlan
from jobctl.backends.store import Finding, Options, Store
from jobctl.common.disk_collections import IdCounter
from jobctl.common.option_values import known_keys
from jobctl.errors import StoreError
from jobctl.model import (
    PARKED,
    Action,
    Bundle,
    Call,
    Count,
    Edit,
    Job,
    Payload,
    Queue,
    Record,
    Schedule,
    Selection,
    State,
)
from jobctl.systems.headgate import edits, job_format, requeue_obstacles, workers, workflows
from jobctl.systems.headgate.job_format import CRASHED, DEFERRED, ENCRYPTED, NATIVE_STATES, body_of

NEWEST = 13
_SIGNATURE = {"ulid", "kind", "schema_version", "fingerprint"}
_NOW_MS = "CAST(date_part('epoch', now()) * 1000 AS bigint)"
_IS_DUE = f"j.scheduled_at_ms <= (SELECT {_NOW_MS})"
_WAITING = "('available', 'scheduled', 'retryable')"
_TO_READ = (
    *("job", "job_tag", "schedule", "quarantine", "queue_state", "queue_counter", "worker"),
    "schema_migration",
)
_TO_REQUEUE = {
    "job": "UPDATE",
    "quarantine": "DELETE",
    "active_partition": "SELECT, INSERT, UPDATE",
    "enqueue_counter": "SELECT, INSERT, UPDATE",  # a trigger writes it, with the caller's rights
}


def detect(db: Database, namespace: str | None, options: Options) -> list[str]:
    tables = db.tables_named("headgate_job", namespace)
    return [table.schema for table in tables if table.columns.keys() >= _SIGNATURE]


def attach(db: Database, namespace: str, options: Options) -> Store:
    known_keys(options.table, (), "[headgate]")
    return HeadgateStore(db, namespace)


def _layout(table: Table) -> Layout:
    columns = table.columns
    known = [native for native in NATIVE_STATES if native in columns["state"].labels]
    return Layout(
        table=table,
        id=columns["ulid"],
        key=columns["id"],
        payload=columns["payload"],
        wire_name="j.kind",
        version="j.schema_version",
        queue="j.queue",
        state=state_case(
            (f"j.state IN {DEFERRED} AND {_IS_DUE}", State.READY),
            *((f"j.state = '{native}'", NATIVE_STATES[native]) for native in known),
            ("true", State.BLOCKED),
        ),
        native_state="CAST(j.state AS text)",
        token="""concat_ws(' ', state, finalized_at_ms, fence, scheduled_at_ms, schema_version,
            fingerprint, md5(j.payload))""",
        editable={
            "due": columns["scheduled_at_ms"],
            "version": columns["schema_version"],
            "fingerprint": columns["fingerprint"],
        },
        attempts="j.attempt + j.crash_attempt",
        error="nullif(j.errors -> -1 ->> 'error', '')",
        stalled=f"j.state = 'running' AND j.lease_expires_at_ms < (SELECT {_NOW_MS})",
        holder="CASE WHEN j.state = 'running' THEN j.claimed_by END",
        started_at=_instant("CASE WHEN j.state = 'running' THEN j.claimed_at_ms END"),
        last_seen_at=_instant("j.lease_expires_at_ms"),
        due_at=_instant(f"least(greatest(j.scheduled_at_ms, 0), {job_format.LATEST_MS})"),
        failed_at=_instant("j.finalized_at_ms"),
        enqueued_at=_instant("j.enqueued_at_ms"),
        extras=(
            *("j.errors -> -1 ->> 'outcome'", "j.errors -> -1 ->> 'at_ms'"),
            *("coalesce(j.finalized_at_ms, 0)", "j.retention_ms", "j.fingerprint"),
        ),
    )


def _instant(milliseconds: str) -> str:
    return f"to_timestamp(CAST({milliseconds} AS float8) / 1000)"


class HeadgateStore(SqlStore):
    """Headgate's tables in one Postgres schema."""

    def __init__(self, db: Database, schema: str) -> None:
        self.db, self._schema = db, schema
        self._claimed = IdCounter()
        self._version = 0
        if history := self._find("schema_migration"):
            self._version = db.value(f"SELECT max(version) FROM {history} WHERE line = 'main'") or 0
        self._schema_problem = None
        if self._version > NEWEST:
            self._schema_problem = (
                f"Headgate's schema is version {self._version}, and jobctl knows up to {NEWEST}, "
                "so it only reads. Upgrade jobctl."
            )
        traits = job_format.traits(schema, self._schema_problem or db.refuses_writes)
        super().__init__(db, _layout(self._table("job")), traits)

    def _find(self, name: str) -> Table | None:
        """Return the table `headgate_NAME`, or None."""
        return self.db.table(self._schema, f"headgate_{name}")

    def _table(self, name: str) -> Table:
        """Return the table `headgate_NAME`, which has to exist."""
        if found := self._find(name):
            return found
        raise StoreError(f"Headgate's table headgate_{name} is missing. Run its migrations.")

    def state_filter(self, states: frozenset[State]) -> str:
        labels = self.layout.table.columns["state"].labels
        others = [self.db.literal(each) for each in labels if not job_format.may_be(each, states)]
        wanted = [self.db.literal(each) for each in labels if job_format.may_be(each, states)]
        if State.BLOCKED in states:
            return f"j.state NOT IN ({', '.join(others)})" if others else "true"
        return f"j.state IN ({', '.join(wanted) or 'NULL'})"

    def jobs(self, selection: Selection, *, details: bool = False) -> Iterator[Job]:
        jobs = super().jobs(selection, details=details)
        if details:
            jobs = workflows.mark_stuck(self, jobs)
        for job in jobs:
            if type(job.body) is bytes and job.body.startswith(ENCRYPTED):
                job.body = body_of(job.body)
            yield job

    def counts(self, selection: Selection, *, timed: bool = False) -> list[Count]:
        counts = super().counts(selection, timed=timed)
        if timed:
            workflows.count_stuck(self, counts)
        return counts

    def add_details(self, job: Job, extras: Sequence[Any]) -> None:
        outcome, at_ms, finalized_ms, retention_ms, fingerprint = extras
        if job.state in PARKED:
            job_format.add_parked_details(
                job, outcome, at_ms, finalized_ms, retention_ms, fingerprint
            )
        else:
            job.failed_at = None  # the same column says when a job succeeded

    def schedules(self) -> list[Schedule]:
        rows = self.db.rows(
            "SELECT id, kind, queue, spec, next_run_ms, paused, payload"
            f" FROM {self._table('schedule')} ORDER BY id"
        )
        return [job_format.schedule(*row) for row in rows]

    def drain_gaps(self, names: frozenset[str]) -> list[Gap]:
        return [*newer_schema(self._schema_problem), *self._recent_enqueue_gaps()]

    def _recent_enqueue_gaps(self) -> list[Gap]:
        """Return a gap if the counters show that more jobs succeeded than have been kept."""
        counter, minute = self._table("queue_counter"), job_format.MINUTE_MS
        if not counter.is_readable:
            return [
                _denied(
                    Unseen.RECENT_ENQUEUES,
                    counter,
                    "Whether jobs succeed without a trace is not known.",
                )
            ]
        since = f"(SELECT {_NOW_MS} - {job_format.COUNTED_MS})"
        latest = self.db.value(
            f"""SELECT max(bucket_ms) FROM {counter} LEFT JOIN (
                    SELECT queue, finalized_at_ms / {minute} * {minute} AS bucket_ms, count(*) AS n
                    FROM {self.layout.table}
                    WHERE state = 'completed' AND finalized_at_ms > {since} GROUP BY 1, 2
                ) kept USING (queue, bucket_ms)
                WHERE bucket_ms > {since} AND completed > coalesce(kept.n, 0)"""
        )
        return job_format.untraced_success_gaps(latest)

    def fleet(self) -> Fleet:
        table = self._table("worker")
        if not table.is_readable:
            return Fleet(
                [], _denied(Unseen.WORKERS, table, "This role may not read Headgate's workers.")
            )
        names = [name for name in workers.FIELDS if name in table.columns]
        rows = self.db.rows(
            f"SELECT worker_id, {', '.join(names)} FROM {table}"
            f" WHERE heartbeat_at_ms > (SELECT {_NOW_MS} - {job_format.COUNTED_MS})"
        )
        records = ((row[0], dict(zip(names, row[1:], strict=True))) for row in rows)
        return workers.fleet_of(records, self.now())

    def store_gaps(self) -> list[Gap]:
        unread = pauses.unread_pauses(self._find("queue_state"))
        return [*super().store_gaps(), *job_format.STANDING_GAPS, *unread]

    def describe(self, job: Job) -> dict[str, Any]:
        if not (record := self.dump([job]).get(job.id)):
            return {}
        details = job_format.details({**record["row"], "tags": record["tags"]})
        return details | workflows.relatives(self, job)

    def examine(self) -> list[Finding]:
        db, table = self.db, self.layout.table
        version = f"schema version {self._version}" if self._version else "installed by hand"
        system = self._schema_problem or f"Headgate in the schema {self._schema}, {version}"
        return [
            doctor.server(db),
            Finding("system", "problem" if self._schema_problem else "ok", system),
            *doctor.privileges(
                db,
                read=list(filter(None, map(self._find, _TO_READ))),
                requeue=[(t, need) for n, need in _TO_REQUEUE.items() if (t := self._find(n))],
            ),
            *doctor.missing_index(db, table, table.columns["kind"], "a drain check"),
        ]

    def queues(self) -> list[Queue]:
        return pauses.read_queues(self.db, self._find("queue_state"))

    def set_paused(self, queue: str, is_paused: bool) -> bool:
        """Make the write of set_queue_paused in Headgate 0.1.10, which notifies nobody."""
        table = self._table("queue_state")
        with pauses.pausing(self.db, [(table, "SELECT, INSERT, UPDATE")]):
            return pauses.set_paused_column(self.db, table, queue, is_paused)

    def bundles(self, jobs: Sequence[Job], action: Action) -> Iterator[Bundle]:
        for name in requeue_obstacles.bundles(jobs) if action is Action.QUEUE else ():
            if ids := frozenset(self._bundles.get(name, ())):
                dead = self.jobs(Selection(ids=ids, states=frozenset({State.DEAD})), details=True)
                yield Bundle([job for job in dead if job.bundle == name])

    @cached_property
    def _bundles(self) -> dict[str, list[str]]:
        """The crashed jobs' ids by fingerprint. No index finds them, so one scan serves all."""
        return self._crashed("true")

    def _crashed(self, where: str, **parameters: Any) -> dict[str, list[str]]:
        """Return the ids of the crashed jobs that meet `where`, by fingerprint."""
        source = f"{self.layout.table} WHERE state = '{CRASHED}' AND {where}"
        query = f"SELECT fingerprint, array_agg(ulid) FROM {source} GROUP BY 1"
        return dict(self.db.rows(query, **parameters))

    def _read_obstacles(self, jobs: Sequence[Job]) -> dict[str, requeue_obstacles.RequeueObstacles]:
        """Return the facts of each job that is overdue, quarantined or has a unique key."""
        table = self.layout.table
        # As in the index of unique keys, so that it is used.
        live: tuple[str, ...] = ("scheduled", "available", "running", "retryable")
        if "pending" in table.columns["state"].labels:
            live = ("pending", *live)
        rows = self.db.rows(
            f"""SELECT *, EXISTS (
                    SELECT FROM {table} WHERE unique_key = facts.key
                      AND unique_expires_at_ms IS NULL AND state IN {live})
                FROM (
                    SELECT ulid, deadline_ms BETWEEN 1 AND (SELECT {_NOW_MS}) AS overdue,
                           q.fingerprint IS NOT NULL AS blocked,
                           CASE WHEN unique_expires_at_ms IS NULL THEN unique_key END AS key
                    FROM {table} j LEFT JOIN {self._table("quarantine")} q USING (fingerprint)
                    WHERE {self.id_filter}
                ) facts WHERE overdue OR blocked OR key IS NOT NULL""",
            ids=self.ids(jobs),
        )
        return {job_id: requeue_obstacles.RequeueObstacles(*facts) for job_id, *facts in rows}

    def plan_delete(self, plan: WritePlan) -> None:
        """Also skip the waiting jobs that may be part of a workflow."""
        super().plan_delete(plan)
        plan.skips |= edits.discard_skips(plan.remaining)

    def plan_replace(self, plan: WritePlan) -> None:
        """Also skip the available jobs that the edit would make due later."""
        super().plan_replace(plan)
        if plan.is_dry_run:  # this rests on the state, which the token guards
            plan.skips |= edits.edit_skips(plan.jobs, self.now(), self._due_ms)

    def _due_ms(self, record: Record) -> object:
        return self._row(record).get("scheduled_at_ms")

    def _payload(self, record: Record) -> bytes:
        return stored_bytes(self.layout.payload, self._row(record).get("payload", ""))

    def payload_of(self, record: Record) -> Call:
        return edits.read_call(self._payload(record))

    def revised(self, job: Job, record: Record, edit: Edit, payload: Payload | None) -> Record:
        edits.require_editable(job, edit, record["row"]["deadline_ms"])
        revised = super().revised(job, record, edit, payload)
        if payload:
            row, old, new = revised["row"], self._payload(record), self._payload(revised)
            row["fingerprint"] = edits.next_fingerprint(row["fingerprint"], row["kind"], old, new)
        return revised

    def stored_due_time(self, at: datetime) -> object:
        return job_format.to_ms(at)

    def plan_requeue(self, plan: WritePlan) -> None:
        """Also skip jobs that are overdue, quarantined by fingerprint or in conflict."""
        super().plan_requeue(plan)
        if not (jobs := plan.remaining):
            return
        claimed = self._claimed if plan.is_dry_run else IdCounter()
        with self.db.reading():
            skipped = requeue_obstacles.skips(jobs, self._read_obstacles(jobs), claimed)
            bundles = requeue_obstacles.bundles(jobs)
            if plan.is_dry_run:
                freed = self._waiting_with(sorted(bundles))
                plan.notes += requeue_obstacles.requeue_notes(jobs, skipped, freed)
            elif bundles:
                # A bundle moves whole or not at all, and may have changed since the dry run.
                crashed = self._crashed("fingerprint = ANY(:names)", names=list(bundles))
                skipped |= requeue_obstacles.incomplete_bundle_skips(bundles, crashed, skipped)
        for job_id, reason in skipped.items():
            plan.skip([job_id], reason)

    def _waiting_with(self, fingerprints: list[str]) -> list[str]:
        """Return the ids of the first few waiting jobs that have one of these fingerprints."""
        if not fingerprints:
            return []
        rows = self.db.rows(
            f"SELECT ulid FROM {self.layout.table} WHERE state IN {_WAITING}"
            f" AND fingerprint = ANY(:fingerprints) LIMIT {requeue_obstacles.NAMED_JOBS + 1}",
            fingerprints=fingerprints,
        )
        return _first_column(rows)

    def requeue(self, plan: WritePlan) -> None:
        """Make the writes of operator_retry and quarantine_release in Headgate 0.1.10."""
        jobs = plan.remaining
        crashed = [job for job in jobs if job.native_state == CRASHED]
        if crashed:
            self.db.rows(
                f"DELETE FROM {self._table('quarantine')} WHERE fingerprint = ANY(:fingerprints)",
                fingerprints=sorted({job.bundle or "" for job in crashed}),
            )
        self._list_and_wake(
            f"""UPDATE {self.layout.table} j
                SET state = 'available', scheduled_at_ms = (SELECT {_NOW_MS}),
                    finalized_at_ms = NULL
                WHERE {self.id_filter} RETURNING j.queue, j.partition_key""",
            self.ids(jobs),
        )

    def _list_and_wake(self, available: str, ids: Ids) -> None:
        """Run a statement that returns queues and partitions, list those, and wake workers."""
        # An application listens on the second channel if it names its schema, which is not stored.
        digest = hashlib.sha256(self._schema.encode()).hexdigest()[:16]
        # Workers draw only from listed partitions. The idle update locks out their pruner.
        self.db.rows(
            f"""WITH moved AS ({available}), listed AS (
                    INSERT INTO {self._table("active_partition")} AS known (queue, partition_key)
                    SELECT queue, partition_key FROM moved GROUP BY 1, 2 ORDER BY 1, 2
                    ON CONFLICT (queue, partition_key) DO UPDATE SET queue = known.queue
                    RETURNING queue
                )
                SELECT pg_notify(channel, queue)
                FROM (SELECT DISTINCT queue FROM listed) woken,
                     unnest(ARRAY['headgate_wakeup', 'headgate_wakeup_{digest}']) channel""",
            ids=ids,
        )

    def dump(self, jobs: Sequence[Job]) -> Mapping[str, Record]:
        """Dump jobs with their tags, which refer to a job's internal number and not its id."""
        table = self._find("job_tag")
        tags = f"SELECT tag FROM {table} WHERE job_id = j.id ORDER BY tag"
        with self.db.reading():
            records = super().dump(jobs)
            found = dict(self._select(f"ARRAY({tags})", self.ids(jobs))) if table else {}
        return {key: {**record, "tags": found.get(key, [])} for key, record in records.items()}

    def insert(self, records: Mapping[str, Record]) -> None:
        super().insert(records)
        if ids := [key for key, each in records.items() if each["row"].get("state") == "available"]:
            source = f"{self.layout.table} j WHERE {self.id_filter}"
            self._list_and_wake(f"SELECT queue, partition_key FROM {source}", ids)
        for job_id, record in records.items():
            tags = record.get("tags", [])
            if not (isinstance(tags, list) and all(isinstance(tag, str) for tag in tags)):
                raise damaged_record()
            if tags:
                self.db.rows(
                    f"INSERT INTO {self._table('job_tag')} (job_id, tag)"
                    f" SELECT id, unnest(CAST(:tags AS text[])) FROM {self.layout.table}"
                    " WHERE ulid = :id",
                    tags=tags,
                    id=job_id,
                )


def _denied(unseen: Unseen, table: Table, what: str) -> Gap:
    """Return the gap for a table that this role may not read."""
    return Gap(unseen, what, f"Grant SELECT on {table.name}.")


def _first_column(rows: Sequence[tuple[Any, ...]]) -> list[str]:
    return [row[0] for row in rows]
