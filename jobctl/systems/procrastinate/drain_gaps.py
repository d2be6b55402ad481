"""What a drain cannot see on Procrastinate.

A job is a row from its defer to its end, and holds no other job. That leaves periodic tasks,
finished jobs that have been deleted, and a paused worker's copy of a job that has been retried.
"""

from datetime import datetime

from jobctl.backends import liveness
from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.liveness import Fleet
from jobctl.backends.sql import Database
from jobctl.backends.sql.catalog import printable
from jobctl.backends.sql.server_facts import server_facts
from jobctl.backends.sql.times import from_unix
from jobctl.formats.guard_records import OTHER_NAMES
from jobctl.model import Worker
from jobctl.systems.procrastinate.schema import Schema

_EVENTS_LOOKED_AT = 50_000
_UNSEEN_SCHEDULES = Gap(
    Unseen.SCHEDULES,
    "A periodic task leaves no trace until it first fires.",
    "Give the app as --registry, or add --ignore unseen.",
    is_in_code=True,
)
_COPY = Gap(
    Unseen.RUNNING_JOBS,
    "A worker that is silent, or has been, may still run a job that was taken from it.",
    "End it and start another, or add --ignore unseen.",
)
_UNSEEN_COPY = Gap(
    Unseen.RUNNING_JOBS, "A job that was retried while a worker with no guard still runs it."
)
_DELETED = Gap(
    Unseen.RECENT_ENQUEUES,
    "Recent jobs have left no trace, as under --delete-jobs.",
    "Install the guard in workers and producers, or add --ignore unseen.",
    is_enqueue=True,
)


def drain_gaps(db: Database, schema: Schema, names: frozenset[str]) -> list[Gap]:
    """Return the gaps in what a drain of these names can see."""
    fleet, records, now = schema.workers.read()
    is_published = not fleet.gap and fleet.live and all(each.guarded for each in fleet.live)
    unseen_schedules = [] if is_published else [_UNSEEN_SCHEDULES]
    failures = liveness.guard_failure_gaps(records, now)
    copies = _reassigned_job_gaps(db, schema, fleet, names) + _paused_worker_gaps(
        db, schema, records, now
    )
    return [*copies, *failures, *unseen_schedules, *_deleted_job_gaps(db, schema, fleet, names)]


def _reassigned_job_gaps(
    db: Database, schema: Schema, fleet: Fleet, names: frozenset[str]
) -> list[Gap]:
    """Return a gap if a worker may run a job that the store has since given to another."""
    # Only a guard records its connection, and only the primary shows whether that is open.
    silent = liveness.silent(fleet.workers)
    has_untraceable = any(db.server.is_standby or not each.guarded for each in silent)
    if has_untraceable or schema.workers.runs_reassigned_job(names):
        return [_COPY]
    return [] if all(each.guarded for each in fleet.workers) and not fleet.gap else [_UNSEEN_COPY]


def _paused_worker_gaps(
    db: Database, schema: Schema, records: list[Worker], now: datetime
) -> list[Gap]:
    """Return a gap if a guarded worker that is silent may only be paused."""
    if db.server.is_standby or not liveness.silent(records):
        return []
    connected = schema.workers.connected()
    return liveness.paused_worker_gaps(
        records,
        now,
        is_connected=lambda worker: worker.id in connected,
        read_server=lambda: server_facts(db),
    )


def _deleted_job_gaps(
    db: Database, schema: Schema, fleet: Fleet, names: frozenset[str]
) -> list[Gap]:
    """Return a gap if a job of these names may have been deleted with no guard to count it."""
    if not (until := _last_deletion(db, schema)):
        return []
    if not schema.guard.last_worker() or not all(each.guarded for each in fleet.workers):
        return [_DELETED._replace(until=until)]
    # The guard has seen every run. More runs than defers show a producer that has no guard.
    return [
        _DELETED._replace(until=min(until, each.last_dequeued_at))
        for each in schema.guard.traffic()
        if each.wire_name in (*names, OTHER_NAMES)
        and each.last_dequeued_at
        and each.dequeued > each.enqueued
    ]


def _last_deletion(db: Database, schema: Schema) -> datetime | None:
    """Return the latest that a job which has run, and is gone, can have been deferred.

    The store does not show --delete-jobs, but such a job leaves at least two holes among the ids of
    events. A defer that is refused for its queueing lock leaves none.
    """
    events = schema.events
    [(issued, highest, deletions)] = db.rows(
        f"""SELECT (SELECT coalesce(pg_sequence_last_value(ids), 0)
                    FROM to_regclass(pg_get_serial_sequence(:table, 'id')) ids
                    WHERE has_sequence_privilege(ids, 'SELECT, USAGE')),
                   (SELECT coalesce(max(id), 0) FROM {events}),
                   pg_stat_get_tuples_deleted(CAST(:table AS regclass))""",
        table=printable(str(events)),
    )
    # A replica's sequences run ahead of its primary's, and it has no statistics.
    is_top_known = issued is not None and not db.server.is_standby
    top = issued if is_top_known else highest
    first = max(1, top - _EVENTS_LOOKED_AT)
    recent = f"SELECT FROM {events} WHERE id >= {first}"
    is_suspect = not is_top_known and (deletions or db.server.is_standby)
    if is_suspect and not db.value(f"SELECT EXISTS ({recent} AND type = 'succeeded')"):
        return db.now()
    # The time of a `scheduled` event is the due time.
    then = f"SELECT at FROM {events} WHERE id > hole AND type <> 'scheduled' ORDER BY id LIMIT 1"
    after_hole = db.value(
        f"""SELECT {db.unix(f"coalesce(({then}), now())")} FROM (
                SELECT hole FROM generate_series({first}, {top}) hole
                WHERE NOT EXISTS ({recent} AND id = hole)
                ORDER BY hole DESC OFFSET 1 LIMIT 1) holes"""
    )
    return _last_pruning(db, schema, first) if after_hole is None else from_unix(after_hole)


def _last_pruning(db: Database, schema: Schema, before: int) -> datetime | None:
    """Return when the oldest job that is kept succeeded, if events from before that are gone.

    `remove_old_jobs` deletes the oldest, whose events have ids below `before` on a busy queue.
    """
    events = schema.events
    return from_unix(
        db.value(
            f"""SELECT {db.unix("at")} FROM (
                    SELECT id, at FROM {events} WHERE type = 'succeeded' ORDER BY id LIMIT 1) oldest
                WHERE {before} > 1
                  AND (SELECT count(*) FROM {events} WHERE id <= oldest.id) < oldest.id - 1"""
        )
    )
