"""One read of RQ's jobs.

It scans the job hashes and not the indexes. A hash keeps its key through every state, so no job
is missed as it moves, nor one that a dying worker left in no index.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime, timedelta
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from jobctl.backends.redis import Command, RedisServer, text
from jobctl.formats.guard_records import FailureRecord
from jobctl.model import (
    PARKED,
    UNRECORDED,
    Job,
    Selection,
    SkipReason,
    State,
    Unreadable,
    Verdict,
    WorkerState,
)
from jobctl.systems.rq import failures
from jobctl.systems.rq.indexes import Indexes
from jobctl.systems.rq.job_format import read_call
from jobctl.systems.rq.keys import (
    CALLBACK_MARK,
    JSON,
    PARKED_STATUSES,
    PARKED_TOKEN,
    PICKLE,
    WAITING_TOKEN,
    JobLocation,
    Keys,
    entry_time,
    from_seconds,
    location_of,
    rate_limit,
    read_time,
)
from jobctl.systems.rq.method_evidence import wider_names
from jobctl.systems.rq.stuck_jobs import StuckJobs
from jobctl.systems.rq.workers import WorkerSnapshot

# A worker renews a running job's heartbeat every 30 seconds, for a lease of 90.
_SILENCE = timedelta(seconds=90)
_NOT_A_HASH = Unreadable(Verdict.UNDECODABLE, "the job's key is not a hash")

# By `status`: the first guess at the state, and the registry that should list the job.
_STATUSES: dict[bytes | None, tuple[State, bytes | None]] = {
    b"queued": (State.READY, None),
    b"started": (State.RUNNING, None),
    b"scheduled": (State.SCHEDULED, b"scheduled"),
    b"deferred": (State.BLOCKED, b"deferred"),
    b"finished": (State.FINISHED, None),
    b"canceled": (State.FINISHED, None),
    **dict.fromkeys(PARKED_STATUSES, (State.FAILED, b"failed")),
}
_ANY_OTHER = (State.BLOCKED, None)  # such as `rate_limited`
_MAY_PROVE = {
    State.READY: {State.READY, State.RUNNING},
    State.SCHEDULED: {State.SCHEDULED, State.RETRYING},
    State.FAILED: set(PARKED),
}


class JobHash(NamedTuple):
    """The fields that are read, by their own names. Those with a default are for details."""

    status: bytes | None
    data: bytes | None
    meta: bytes | None
    origin: bytes | None
    success_callback_name: bytes | None
    failure_callback_name: bytes | None
    stopped_callback_name: bytes | None
    repeats_left: bytes | None
    enqueued_at: bytes | None
    started_at: bytes | None
    ended_at: bytes | None
    exc_info: bytes | None
    jobctl_parking: bytes | None  # FAILURE_FIELD
    created_at: bytes | None = None
    last_heartbeat: bytes | None = None
    jobctl_edit: bytes | None = None  # EDIT_FIELD
    worker_name: bytes | None = None
    ttl: bytes | None = None
    result_ttl: bytes | None = None
    group_id: bytes | None = None
    rate_limit_key: bytes | None = None
    rate_limit_concurrency: bytes | None = None

    @property
    def callbacks(self) -> tuple[bytes | None, ...]:
        return self[4:7]

    @property
    def was_cut_short(self) -> bool:
        """Whether the last run has a start and no end."""
        return (self.ended_at or b"") < (self.started_at or b"")


_parked_token = attrgetter(*map(text, PARKED_TOKEN))
_waiting_token = attrgetter(*map(text, WAITING_TOKEN))
_RUN_FIELDS = ("worker_name", "started_at", "last_heartbeat")
_LIGHT_FIELDS = JobHash._fields[: -len(JobHash._field_defaults)]


class Scan:
    """Reads the jobs that may match a selection."""

    def __init__(
        self,
        server: RedisServer,
        keys: Keys,
        selection: Selection,
        *,
        details: bool,
        running: Collection[bytes] = (),
        drained_names: frozenset[str] | None = None,
    ) -> None:
        """`running` are ids that workers say they run, whatever the status says.

        With `drained_names`, only the details that a drain of those names uses are read.
        """
        self._drained_names = drained_names
        self._running, self._snapshot = running, WorkerSnapshot(server, keys)
        self._server, self._keys, self._selection, self._details = server, keys, selection, details
        self._queues = {queue.encode(errors="replace") for queue in selection.queues}
        self._wanted = {s for s in State if selection.states & _MAY_PROVE.get(s, {s})}
        self._accounted: Counter[bytes] = Counter()  # by registry: its entries that have a job
        self.indexes = Indexes(server, keys)
        self._stuck_jobs = StuckJobs(server, keys, self.indexes)
        self.saw_repeats = False

    def jobs(self) -> Iterator[Job]:
        """Yield the selected jobs, then the index entries whose job is gone."""
        if not (ids := self._selection.ids):
            yield from self.read(self._server.keyspace.starting(self._keys.job))
            yield from self._orphans()
            return
        hosts = {each: each.rpartition(CALLBACK_MARK)[0] or each for each in ids}
        key_of = {i: self._keys.job + i.encode(errors="replace") for i in {*ids, *hosts.values()}}
        exists = dict(zip(key_of, self._server.each("EXISTS", list(key_of.values())), strict=True))
        yield from self.read(sorted(key for each, key in key_of.items() if exists[each]))
        if absent := {each for each in ids if not (exists[each] or exists[hosts[each]])}:
            yield from (job for job in self._orphans() if job.id in absent)

    def _orphans(self) -> Iterator[Job]:
        queues = [each for each in self.indexes.queues if not self._queues or each in self._queues]
        return self.indexes.orphans(queues, self._wanted, self._accounted)

    def read(self, job_keys: Iterable[bytes]) -> Iterator[Job]:
        """Yield the jobs at these keys, and their callbacks."""
        start, queues, wanted = len(self._keys.job), self._queues, self._wanted
        fields = JobHash._fields if self._details else _LIGHT_FIELDS
        with_callbacks = State.BLOCKED in wanted
        for some, replies in self._server.stream("HMGET", job_keys, *fields):
            rows: dict[bytes, JobHash] = {}
            for key, reply in zip(some, replies, strict=True):
                if reply is None:
                    if not key.endswith((b":dependents", b":dependencies")) and not queues:
                        yield _not_a_hash(text(key[start:]))
                    continue
                row = JobHash(*reply)
                # A late heartbeat leaves a stub of a deleted job.
                if (row.status or row.data) and (not queues or row.origin in queues):
                    rows[key[start:]] = row
            rows |= dict(self._with_true_status(rows))
            yield from self._unpack(
                {
                    job_id: row
                    for job_id, row in rows.items()
                    if _STATUSES.get(row.status, _ANY_OTHER)[0] in wanted
                    or (with_callbacks and any(row.callbacks))
                }
            )

    def _with_true_status(self, rows: dict[bytes, JobHash]) -> Iterator[tuple[bytes, JobHash]]:
        """Yield the corrected row of each job whose stored status is wrong.

        A job that a worker has taken runs even if it is cancelled. Older releases also schedule a
        repeat, or a job made by hand, without setting its status.
        """
        for job_id in rows.keys() & {*self._running, *self.indexes.claimed}:
            row = rows[job_id]
            if row.status == b"canceled" or (job_id in self._running and row.status != b"started"):
                yield job_id, row._replace(status=b"started", repeats_left=None)
        yield from self._rescheduled(rows)

    def _rescheduled(self, rows: dict[bytes, JobHash]) -> Iterator[tuple[bytes, JobHash]]:
        """Yield the corrected row of each job that was scheduled with no change of its status."""
        doubtful = {
            job_id: row
            for job_id, row in rows.items()
            if (row.repeats_left and row.status == b"finished")
            or (not row.enqueued_at and row.status == b"queued")
        }
        commands: list[Command] = []
        for job_id, row in doubtful.items():
            # In this order, so that a job that has just left the registry shows in its hash.
            commands.append(("ZSCORE", self._keys.of(b"scheduled", row.origin or b""), job_id))
            commands.append(("HMGET", self._keys.job + job_id, "status", "repeats_left"))
        replies = iter(self._server.pipeline(commands))
        for (job_id, row), score, again in zip(doubtful.items(), replies, replies, strict=True):
            status, repeats_left = again or (None, None)
            if score or (status and repeats_left != row.repeats_left):
                yield job_id, row._replace(status=b"scheduled")
            elif status in (b"queued", b"started"):
                yield job_id, row._replace(status=status)

    def _unpack(self, rows: dict[bytes, JobHash]) -> Iterator[Job]:
        """Yield a Job for each row. One is unpacked at a time, since payloads can be very large."""
        claimed, details = self.indexes.claimed, self._details
        timed = self._ids_needing_expiry(rows)
        ask_expiries = (
            self._server.ask_expiries([self._keys.job + i for i in timed]) if timed else list
        )
        scores, expiries = self._scores(rows), dict(zip(timed, ask_expiries(), strict=True))
        run_of, results = self._runs(rows), self._newest_results(rows)
        stuck = self._stuck(rows)
        for job_id, row in rows.items():
            status, newest = row.status, None
            name, version, body, size, encoding = read_call(row.data, row.meta)
            state, native = _STATUSES.get(status, _ANY_OTHER)[0], _word(status) or "created"
            job = Job(text(job_id), name, version, _word(row.origin), state, native, body, size)
            job.native = _ENCODED[encoding]
            if status in PARKED_STATUSES:
                newest = next(results)
                _add_failure(job, row, newest, is_indexed=job_id in scores)
            elif status == b"started":
                self._add_holder(job, job_id, *(run_of[job_id] or (None, None, None)))
            elif status == b"queued" and job_id in claimed:
                job.state = State.RUNNING
            elif status == b"scheduled" and row.ended_at and row.repeats_left is None:
                job.state = State.RETRYING
            if details and self._needs_details(name, row):
                self._add_details(
                    job, job_id, row, scores.get(job_id), expiries.get(job_id, 0), newest
                )
                job.stuck = stuck.get(job_id)
            yield job
            if any(row.callbacks) and state is not State.FINISHED:
                yield from _callbacks(job, row)

    def _stuck(self, rows: dict[bytes, JobHash]) -> dict[bytes, str]:
        """Return, by id, why each job that is stuck is so. A drain has no use for that."""
        if not self._details or self._drained_names is not None:
            return {}
        deferred = [job_id for job_id, row in rows.items() if row.status == b"deferred"]
        queued = {
            job_id: row.origin
            for job_id, row in rows.items()
            if row.status == b"queued" and row.origin and row.enqueued_at
        }
        return self._stuck_jobs.among_deferred(deferred) | self._stuck_jobs.among_queued(queued)

    def _ids_needing_expiry(self, rows: dict[bytes, JobHash]) -> list[bytes]:
        """Return the jobs whose expiry is read. A drain uses only those of finished jobs."""
        if self._drained_names is not None:
            return [job_id for job_id, row in rows.items() if row.status == b"finished"]
        return list(rows) if self._details else []

    def _needs_details(self, name: str | None, row: JobHash) -> bool:
        """Return False for a job of which a drain of other names needs only the count."""
        if self._drained_names is None or name in self._drained_names:
            return True
        if name and ("." not in name or not self._drained_names.isdisjoint(wider_names(name))):
            return True
        # These show how long finished jobs are kept, that jobs repeat, or a callback's time.
        return row.status == b"finished" or any((row.result_ttl, row.repeats_left, *row.callbacks))

    def _runs(self, rows: dict[bytes, JobHash]) -> dict[bytes, Any]:
        """Return the worker, start and heartbeat of each started job, by id."""
        started = [job_id for job_id, row in rows.items() if row.status == b"started"]
        runs = self._server.each("HMGET", [self._keys.job + each for each in started], *_RUN_FIELDS)
        return dict(zip(started, runs, strict=True))

    def _newest_results(self, rows: dict[bytes, JobHash]) -> Iterator[Any]:
        """Return the newest result of each parked job, or None, in the order of `rows`."""
        prefix = self._keys.results
        parked = [prefix + i for i, row in rows.items() if row.status in PARKED_STATUSES]
        batches = self._server.stream("XREVRANGE", parked, "+", "-", "COUNT", 1)
        return (reply[0] if reply else None for _, replies in batches for reply in replies)

    def _scores(self, rows: dict[bytes, JobHash]) -> dict[bytes, bytes]:
        """Return, by id, the score of each job that its own queue's registry lists."""
        by_registry = defaultdict(list)
        for job_id, row in rows.items():
            if registry := _STATUSES.get(row.status, _ANY_OTHER)[1]:
                by_registry[registry, row.origin or b""].append(job_id)
        asked = {self._keys.of(*registry): ids for registry, ids in by_registry.items()}
        replies = self._server.pipeline([("ZMSCORE", key, *ids) for key, ids in asked.items()])
        scores: dict[bytes, bytes] = {}
        for (key, ids), reply in zip(asked.items(), replies, strict=True):
            listed = {i: score for i, score in zip(ids, reply or (), strict=False) if score}
            self._accounted[key] += len(listed)
            scores |= listed
        return scores

    def _add_holder(
        self, job: Job, job_id: bytes, name: bytes | None, started: bytes | None, beat: bytes | None
    ) -> None:
        """Set which worker runs a started job, and whether the job is stalled.

        A guard's record outranks the lease, which a SimpleWorker does not renew.
        """
        job.holder, heartbeat = _word(name), read_time(beat)
        if job.holder and (guard := self._snapshot.guard_of(job.holder, read_time(started))):
            job.stalled = guard.state is WorkerState.SILENT
            job.silent_since = guard.seen_at if job.stalled else None
        elif (lease := self.indexes.leases.get(job_id)) is not None:
            job.stalled = lease < self._now.timestamp()
            job.silent_since = (heartbeat or from_seconds(lease)) if job.stalled else None
        elif heartbeat:
            job.stalled = heartbeat < self._now - _SILENCE

    def _add_details(
        self, job: Job, job_id: bytes, row: JobHash, score: bytes | None, expiry: int, newest: Any
    ) -> None:
        """Set a job's location, token and times."""
        limit = rate_limit(row.rate_limit_key, row.rate_limit_concurrency)
        repeats = row.repeats_left not in (None, b"0") and job.state is not State.FINISHED
        self.saw_repeats |= repeats
        # RQ notes no end for a run that it has only given up on.
        is_open = row.was_cut_short and not (job.error or "").startswith(failures.REPORTED_ENDS)
        job.native = _cached_location(
            *(row.origin or b"", row.status, score, row.ttl, row.group_id, limit, repeats),
            *(location_of(job).encoding, _word(row.worker_name)),
            read_time(row.started_at) if is_open else None,
            _result_ttl(row, expiry),
        )
        seen = _parked_token(row) if row.status in PARKED_STATUSES else _waiting_token(row)
        job.token = b"|".join([each or b"" for each in seen]).decode("latin-1")
        job.enqueued_at = read_time(row.enqueued_at or row.created_at)
        job.expires_at = _from_whole_seconds(expiry // 1000) if expiry > 0 else None
        if row.status == b"scheduled":
            job.due_at = from_seconds(score)
        elif row.status == b"started":
            job.started_at = read_time(row.started_at)
        elif row.status in PARKED_STATUSES:
            job.failed_at = None if row.was_cut_short else read_time(row.ended_at)
            if not job.failed_at:
                signs = (read_time(row.last_heartbeat), newest and entry_time(newest[0]))
                job.failed_at = max(filter(None, signs), default=None)

    @cached_property
    def _now(self) -> datetime:
        return self._server.now()


def _add_failure(job: Job, row: JobHash, newest: Any, *, is_indexed: bool) -> None:
    """Set a parked job's state, reason and error, and what would keep it from being requeued."""
    # RQ indexes a failure and records it in one step. Without the index entry, what is recorded
    # may be an earlier run's, and is no evidence about this one.
    if not is_indexed:
        job.state, job.reason, job.error = UNRECORDED
    elif record := _guard_record(row):
        job.state, job.reason, job.error = record.state, record.reason, record.error
        job.error_origin = record.origin
    else:
        result = newest and newest[1]
        failure = failures.of_last_run(result, row.exc_info, cut_short=row.was_cut_short)
        job.state, job.reason, job.error = failure
        if job.error and job.reason not in failures.NO_TRACEBACK:
            job.error_origin = failures.origin_of_last_run(result, row.exc_info)
    job.size += len(job.error or "")
    job.obstacle = _obstacle(job, row)


def _guard_record(row: JobHash) -> FailureRecord | None:
    """Return the guard's record of why it parked the job, unless that is of an earlier failure."""
    if not (row.jobctl_parking and (record := FailureRecord.load(row.jobctl_parking))):
        return None
    times = [text(each or b"") for each in (row.enqueued_at, row.ended_at)]
    return record if record.native.get("times") == times else None


def _result_ttl(row: JobHash, expiry: int) -> float | None:
    """Return the seconds for which a job is kept once finished, if anything says so.

    A finished job's expiry also shows a worker's own default.
    """
    if row.result_ttl and row.result_ttl.isdigit():
        return float(row.result_ttl)
    if row.status != b"finished":
        return None
    ended_at = read_time(row.ended_at)
    if not ended_at or expiry <= 0:
        return math.inf
    return max(0, round(expiry / 1000 - ended_at.timestamp()))


def _obstacle(job: Job, row: JobHash) -> SkipReason | None:
    """Return why a parked job cannot be requeued, if it cannot."""
    if not row.data:
        return SkipReason.MISSING
    is_corrupt = isinstance(job.body, Unreadable) and job.body.verdict is Verdict.UNDECODABLE
    return SkipReason.CORRUPT if not row.origin or (job.wire_name is None and is_corrupt) else None


@lru_cache(256)
def _word(raw: bytes | None) -> str | None:
    return text(raw) if raw else None


# Jobs that were parked together mostly have these in common.
_from_whole_seconds = lru_cache(256)(from_seconds)
_cached_location = lru_cache(256)(JobLocation)
_ENCODED = {each: JobLocation(b"", None, encoding=each) for each in (PICKLE, JSON, None)}


def _not_a_hash(job_id: str) -> Job:
    """Return the Job that stands for a job key of the wrong type."""
    job = Job(job_id, None, None, None, State.FAILED, "corrupt", _NOT_A_HASH)
    job.error, job.obstacle = _NOT_A_HASH.detail, SkipReason.CORRUPT
    job.native = JobLocation(b"", None)
    return job


def _callbacks(host: Job, row: JobHash) -> Iterator[Job]:
    """Yield a blocked Job for each callback that a job names."""
    for kind, name in zip(("success", "failure", "stopped"), row.callbacks, strict=True):
        if name:
            job_id, native = f"{host.id}{CALLBACK_MARK}{kind}", f"{kind}_callback"
            job = Job(job_id, text(name), 1, host.queue, State.BLOCKED, native)
            job.enqueued_at, job.host_state = host.enqueued_at, host.state
            job.native = location_of(host)._replace(encoding=None, result_ttl=None)
            yield job
