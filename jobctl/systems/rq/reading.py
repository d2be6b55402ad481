"""One read of RQ's jobs.

It walks the job hashes and not the indexes. A hash keeps its key through every state, so no job
is missed as it moves, nor one that a dying worker left in no index.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from jobctl.backends.counting import merged, tally
from jobctl.backends.redis import text
from jobctl.backends.redis.legacy import RedisServer, glob_escape
from jobctl.batches import BATCH, batched
from jobctl.formats.guard import Parking
from jobctl.model import (
    PARKED,
    UNRECORDED,
    Count,
    Failure,
    Job,
    Selection,
    Skip,
    State,
    Unreadable,
    Verdict,
)
from jobctl.systems.rq import failures
from jobctl.systems.rq.keys import (
    PARKED_STATUSES,
    Keys,
    entry_time,
    from_seconds,
    leased_id,
    read_time,
)
from jobctl.systems.rq.orphans import Orphans
from jobctl.systems.rq.payloads import glance, read_call

_CALLBACKS = ("success", "failure", "stopped")
_CALLBACK_MARK = "#"
# A worker renews a running job's heartbeat every 30 seconds, for a lease of 90.
_SILENCE = timedelta(seconds=90)
_NOT_A_HASH = Unreadable(Verdict.UNDECODABLE, "the job's key is not a hash")

# The first guess from `status`. Any other, such as `deferred` or `rate_limited`, is blocked.
_STATES: dict[bytes | None, State] = {
    b"queued": State.READY,
    b"started": State.RUNNING,
    b"scheduled": State.SCHEDULED,
    b"finished": State.FINISHED,
    b"canceled": State.FINISHED,
    **dict.fromkeys(PARKED_STATUSES, State.FAILED),
}
_REFINED = {
    State.READY: {State.READY, State.RUNNING},
    State.SCHEDULED: {State.SCHEDULED, State.RETRYING},
    State.FAILED: set(PARKED),
}


class Row(NamedTuple):
    """The fields of a job's hash that are read, by their own names."""

    status: bytes | None
    data: bytes | None
    meta: bytes | None
    origin: bytes | None
    ended_at: bytes | None
    success_callback_name: bytes | None
    failure_callback_name: bytes | None
    stopped_callback_name: bytes | None
    repeats_left: bytes | None
    enqueued_at: bytes | None
    created_at: bytes | None
    last_heartbeat: bytes | None
    started_at: bytes | None
    exc_info: bytes | None
    jobctl_parking: bytes | None  # the guard's RQ_FIELD

    @property
    def callbacks(self) -> tuple[bytes | None, ...]:
        return self[5:8]


_FIELDS_TO_COUNT = Row._fields[: Row._fields.index("enqueued_at")]
_NONE = (None,) * len(_FIELDS_TO_COUNT)


def host_id(job: Job) -> bytes:
    """The id of the hash that holds this job or callback."""
    return (job.id.rpartition(_CALLBACK_MARK)[0] if job.host_state else job.id).encode()


def queue_names(server: RedisServer, keys: Keys) -> list[bytes]:
    members = (member for page in server.members(keys.queues) for member in page)
    return sorted(key.removeprefix(keys.queue) for key in members if key.startswith(keys.queue))


class Reading:
    def __init__(self, server: RedisServer, keys: Keys, selection: Selection) -> None:
        self._server, self._keys, self._selection = server, keys, selection
        self._queues = {queue.encode(errors="replace") for queue in selection.queues}
        self._wanted = {s for s in State if selection.states & _REFINED.get(s, {s})}
        self._now = server.now()
        self.saw_repeats = False
        # By registry: how many of its entries were seen to have a job.
        self._with_hash: Counter[bytes] = Counter()

    def jobs(self) -> Iterator[Job]:
        if not self._selection.ids:
            yield from self._read(self._scan())
            yield from self._orphans.everywhere(self._queues, self._wanted, self._with_hash)
            return
        ids = self._selection.ids
        hosts = sorted({*ids, *(each.partition(_CALLBACK_MARK)[0] for each in ids)})
        job_keys = [self._keys.job + each.encode(errors="replace") for each in hosts]
        pages = list(batched(job_keys, BATCH))
        yield from self._read(pages)
        unexplained = False
        for page in pages:
            absent = self._server.absent(page)
            parked = list(self._orphans.parked(absent))
            unexplained |= len(parked) < len(absent)
            yield from parked
        if unexplained:
            yield from self._orphans.everywhere(self._queues, self._wanted - PARKED, {})

    def states(self, ids: Sequence[str]) -> dict[str, State]:
        """Most requeued jobs are ready or finished, which their status alone tells."""
        job_keys = [self._keys.job + each.encode() for each in ids]
        statuses = self._server.each("HGET", job_keys, "status")
        states, others = {}, []
        for job_id, key, status in zip(ids, job_keys, statuses, strict=True):
            if status == b"queued" and key not in self._claimed:
                states[job_id] = State.READY
            elif status and _STATES.get(status) is not State.FINISHED:
                others.append(key)
        jobs = self._read([others])
        return states | {job.id: job.state for job in jobs if job.host_state is None}

    def counts(self) -> list[Count]:
        """Untimed. A job that its own hash describes well enough is counted without a Job."""
        plain: Counter[tuple[str | None, int | None, State]] = Counter()
        counts = tally(self._read(self._count_plain(plain)))
        counts += tally(self._orphans.everywhere(self._queues, self._wanted, self._with_hash))
        return merged([*counts, *(Count(*key, number) for key, number in plain.items())])

    def _count_plain(
        self, plain: Counter[tuple[str | None, int | None, State]]
    ) -> Iterator[list[bytes]]:
        """Count the plain jobs, and yield the keys of the others."""
        queues, wanted, claimed = self._queues, self._wanted, self._claimed
        # Looking up an enum's member is slow enough to show in this loop.
        blocked, failed, scheduled = State.BLOCKED, State.FAILED, State.SCHEDULED
        for job_keys, rows in self._server.stream("HMGET", self._scan(), *_FIELDS_TO_COUNT):
            found, others = [], []
            for key, row in zip(job_keys, rows, strict=True):
                status, data, meta, origin, ended, success, failure, stopped, repeats = row or _NONE
                state = _STATES.get(status, blocked)
                if not status or success or failure or stopped or key in claimed:
                    others.append(key)
                elif state not in wanted or (queues and origin not in queues):
                    continue
                elif state is failed or repeats is not None:
                    others.append(key)
                else:
                    if ended and state is scheduled:
                        state = State.RETRYING
                    name, version = glance(data, meta)
                    found.append((name, version, state))
            plain.update(found)
            yield others

    def _scan(self) -> Iterator[list[bytes]]:
        return self._server.scan(glob_escape(self._keys.job) + b"*")

    @cached_property
    def _queue_names(self) -> list[bytes]:
        return queue_names(self._server, self._keys)

    @cached_property
    def _orphans(self) -> Orphans:
        return Orphans(self._server, self._keys, self._queue_names)

    @cached_property
    def _claimed(self) -> set[bytes]:
        """The keys of the few jobs that a worker has popped and not yet started."""
        lists = [self._keys.of(b"queue", name, b"intermediate") for name in self._queue_names]
        replies = (
            ids
            for some in batched(lists, BATCH)
            for ids in self._server.each("LRANGE", some, 0, BATCH)
        )
        return {self._keys.job + each for ids in replies for each in ids or ()}

    @cached_property
    def _leases(self) -> dict[bytes, float]:
        """When each running job's lease ends. There are about as many as there are workers."""
        leases: dict[bytes, float] = {}
        for name in self._queue_names:
            for page in self._server.items("ZSCAN", self._keys.of(b"wip", name)):
                for member, score in page.items():
                    job_id = leased_id(member)
                    leases[job_id] = max(float(score), leases.get(job_id, 0))
        return leases

    def _read(self, pages: Iterable[list[bytes]]) -> Iterator[Job]:
        start, queues, wanted = len(self._keys.job), self._queues, self._wanted
        with_callbacks = State.BLOCKED in wanted
        for job_keys, replies in self._server.stream("HMGET", pages, *Row._fields):
            rows: dict[bytes, Row] = {}
            for key, reply in zip(job_keys, replies, strict=True):
                if reply is None:
                    if not key.endswith((b":dependents", b":dependencies")) and not queues:
                        yield _not_a_hash(text(key[start:]))
                    continue
                row = Row._make(reply)
                # A late heartbeat leaves a stub of a deleted job.
                if not (row.status or row.data) or (queues and row.origin not in queues):
                    continue
                state = _STATES.get(row.status, State.BLOCKED)
                if state in wanted or (with_callbacks and any(row.callbacks)):
                    rows[key[start:]] = row
            yield from self._jobs(rows)

    def _jobs(self, rows: dict[bytes, Row]) -> list[Job]:
        server, keys = self._server, self._keys
        parked = [job_id for job_id, row in rows.items() if row.status in PARKED_STATUSES]
        waiting = [job_id for job_id, row in rows.items() if row.status == b"scheduled"]
        # The server works on these while the payloads are unpacked.
        failed_scores = self._ask_scores(b"failed", parked, rows)
        due_scores = self._ask_scores(b"scheduled", waiting, rows)
        expiries = server.ask_expiries([keys.job + job_id for job_id in rows])
        results = server.ask_each(
            "XREVRANGE", [keys.results + job_id for job_id in parked], "+", "-", "COUNT", 1
        )
        jobs = {job_id: self._job(job_id, row) for job_id, row in rows.items()}
        for job, expiry in zip(jobs.values(), expiries(), strict=True):
            if expiry > 0:
                job.expires_at = _from_whole_seconds(expiry // 1000)
        for job_id, score in due_scores().items():
            jobs[job_id].due_at = from_seconds(score)
        indexed = failed_scores()
        for job_id, newest in zip(parked, results(), strict=True):
            self._explain(jobs[job_id], rows[job_id], newest, job_id in indexed)
        hosts = [(jobs[job_id], row) for job_id, row in rows.items() if any(row.callbacks)]
        return [*jobs.values(), *(each for host in hosts for each in _callbacks(*host))]

    def _ask_scores(
        self, registry: bytes, ids: list[bytes], rows: dict[bytes, Row]
    ) -> Callable[[], dict[bytes, bytes]]:
        """The scores of those `ids` that their own queue's registry lists."""
        by_key = defaultdict(list)
        prefix = self._keys.of(registry, b"")
        for job_id in ids:
            by_key[prefix + (rows[job_id].origin or b"")].append(job_id)
        asked = self._server.ask_pipeline([("ZMSCORE", key, *some) for key, some in by_key.items()])

        def collect() -> dict[bytes, bytes]:
            scores: dict[bytes, bytes] = {}
            for (key, some), reply in zip(by_key.items(), asked(), strict=True):
                listed = {i: score for i, score in zip(some, reply or (), strict=False) if score}
                self._with_hash[key] += len(listed)
                scores |= listed
            return scores

        return collect

    def _job(self, job_id: bytes, row: Row) -> Job:
        status, data, meta, origin, ended, _, _, _, repeats, enqueued, created, heard, *_ = row
        name, version, body = read_call(data, meta)
        state = _STATES.get(status, State.BLOCKED)
        job = Job(
            text(job_id), name, version, _word(origin), state, _word(status) or "created", body
        )
        job.enqueued_at = read_time(enqueued or created)
        if status == b"queued" and self._keys.job + job_id in self._claimed:
            job.state = State.RUNNING
        elif status == b"scheduled" and ended and repeats is None:
            job.state = State.RETRYING
        elif status == b"started":
            lease = self._leases.get(job_id)
            if lease is not None:
                job.stalled = lease < self._now.timestamp()
            elif heartbeat := read_time(heard):
                job.stalled = heartbeat < self._now - _SILENCE
        if repeats and repeats != b"0" and state is not State.FINISHED:
            self.saw_repeats = True
        return job

    def _explain(self, job: Job, row: Row, newest: Any, is_indexed: bool) -> None:
        # RQ indexes a failure and records it in one step. Without the index entry, what is
        # recorded may be an earlier run's, and is no evidence about this one.
        cut_short = (row.ended_at or b"") < (row.started_at or b"")
        if not is_indexed:
            failure = UNRECORDED
        elif row.jobctl_parking and (guarded := _guard_record(row)):
            failure = Failure(guarded.state, guarded.reason, guarded.error)
        else:
            result = newest[0][1] if newest else None
            failure = failures.of_last_run(result, row.exc_info, cut_short=cut_short)
        job.state, job.reason, job.error = failure
        signs = (read_time(row.last_heartbeat), entry_time(newest[0][0]) if newest else None)
        ended_at = None if cut_short else read_time(row.ended_at)
        job.failed_at = ended_at or max(filter(None, signs), default=None)
        # Every way back to a queue rewrites enqueued_at, so this names one parking.
        job.token = text(b"%b|%b|%d" % (row.enqueued_at or b"", row.ended_at or b"", is_indexed))
        if not row.data:
            job.obstacle = Skip.MISSING
        elif not row.origin or (job.wire_name is None and _is_corrupt(job)):
            job.obstacle = Skip.CORRUPT


def _guard_record(row: Row) -> Parking | None:
    """A guard's record, if it is of this parking and not of an earlier one."""
    parking = Parking.load(row.jobctl_parking)
    times = [text(each or b"") for each in (row.enqueued_at, row.ended_at)]
    return parking if parking and parking.native.get("times") == times else None


@lru_cache(256)
def _word(raw: bytes | None) -> str | None:
    return text(raw) if raw else None


_from_whole_seconds = lru_cache(256)(from_seconds)


def _is_corrupt(job: Job) -> bool:
    return isinstance(job.body, Unreadable) and job.body.verdict is Verdict.UNDECODABLE


def _not_a_hash(job_id: str) -> Job:
    job = Job(job_id, None, None, None, State.FAILED, "corrupt", _NOT_A_HASH)
    job.error, job.obstacle = _NOT_A_HASH.detail, Skip.CORRUPT
    return job


def _callbacks(host: Job, row: Row) -> Iterator[Job]:
    for kind, name in zip(_CALLBACKS, row.callbacks, strict=True):
        if name and host.state is not State.FINISHED:
            job_id, native = f"{host.id}{_CALLBACK_MARK}{kind}", f"{kind}_callback"
            job = Job(job_id, text(name), 1, host.queue, State.BLOCKED, native)
            job.enqueued_at, job.host_state = host.enqueued_at, host.state
            yield job
