"""RQ behind the Store protocol."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any

from jobctl.backends.gaps import Evidence, Gap
from jobctl.backends.liveness import Fleet
from jobctl.backends.recent import Recent
from jobctl.backends.redis import RedisServer, RedisStore, pairs, prefix_spellings, text
from jobctl.backends.redis.guard_records import RedisGuardRecords
from jobctl.backends.redis.write_plan import WritePlan
from jobctl.backends.store import Finding, Options, Store, Traits
from jobctl.common.option_values import choice, known_keys
from jobctl.model import (
    Action,
    Bundle,
    Call,
    CheckResult,
    Edit,
    Job,
    Payload,
    Queue,
    Record,
    Repair,
    Schedule,
    Selection,
    SkipReason,
    State,
)
from jobctl.systems.rq import archive_records, bundles, edits, failures, release_differences, writes
from jobctl.systems.rq.drain_gaps import DrainScan
from jobctl.systems.rq.indexes import Indexes, find_prefixes, is_in_use
from jobctl.systems.rq.keys import JSON, PICKLE, Keys, entry_time, host_id
from jobctl.systems.rq.parents_and_children import read_relatives
from jobctl.systems.rq.rate_limit_admission import RateLimits
from jobctl.systems.rq.reader import Scan
from jobctl.systems.rq.recent import read_recent
from jobctl.systems.rq.schedules import read_schedules, schedule_gaps
from jobctl.systems.rq.serializers import Serializers, latest_failures
from jobctl.systems.rq.workers import WorkerSnapshot

_WITH_SCHEDULER = "Start a worker with --with-scheduler."
_SHOWN_FIELDS = (
    *("created_at", "started_at", "worker_name", "timeout", "ttl", "failure_ttl", "retries_left"),
    *("repeats_left", "dependency_ids", "group_id", "success_callback_name"),
    *("failure_callback_name", "stopped_callback_name"),
)
# A rate limit's key is often made of a payload value, such as a customer's id.
_PRIVATE_FIELDS = ("description", "rate_limit_key")


def detect(server: RedisServer, namespace: str | None, options: Options) -> list[str]:
    """Return the key prefixes that hold RQ's queues: all of them, or the one that was named."""
    if namespace is None:
        return find_prefixes(server)
    return [prefix for prefix in prefix_spellings(namespace) if is_in_use(server, prefix)][:1]


def attach(server: RedisServer, namespace: str, options: Options) -> Store:
    """Return the store, or raise UsageError if its workers run a release that is too old."""
    for version in _worker_releases(server, Keys(namespace)):
        release_differences.require_supported(version)
    return RqStore(server, namespace, options)


def _worker_releases(server: RedisServer, keys: Keys) -> list[str]:
    """Return the releases of RQ that the registered workers run."""
    workers = WorkerSnapshot(server, keys).registered.values()
    return sorted({text(each.version) for each in workers if each.version})


class RqStore(RedisStore):
    """The RQ queues under one key prefix."""

    redis_guard_records: RedisGuardRecords
    jobs_expire = True
    lua_steps = writes.STEPS
    _rate_limits: RateLimits  # of the write that was planned last

    def __init__(self, server: RedisServer, namespace: str, options: Options) -> None:
        self._keys = Keys(namespace)
        self.redis_guard_records = RedisGuardRecords(server, self._keys.prefix)
        setting = known_keys(options.table, ("serializer",), "[rq]").get("serializer")
        setting = None if setting is None else choice(setting, (PICKLE, JSON), "[rq] serializer")
        read_failures = partial(latest_failures, server, self._keys)
        self._last_fleet: Fleet | None = None
        self._serializers = Serializers(
            setting, lambda: self._last_fleet or self.fleet(), options.app or {}, read_failures
        )
        traits = Traits(
            system="rq",
            namespace=namespace,
            runs_after_requeue="one run, plus any retries that it had left",
            repairs=frozenset(Repair),
            how_to_pause="run `rq suspend` or `rq resume`, which act on every queue",
            how_to_unschedule="take it out of the `rq cron` file, or call rq-scheduler's cancel()",
            refuses_writes=server.refuses_writes(namespace, runs_on_cluster=True),
        )
        super().__init__(server, traits, self._keys.queues, writes.REQUEUE_COMMANDS)

    def jobs(self, selection: Selection, *, details: bool = False) -> Iterator[Job]:
        return Scan(self.server, self._keys, selection, details=details).jobs()

    def search(self, names: frozenset[str]) -> Evidence:
        return DrainScan(self.server, self._keys, names).evidence()

    def store_gaps(self) -> list[Gap]:
        return [*super().store_gaps(), *schedule_gaps(self.server, self._keys)]

    def recent(self, since: datetime) -> Recent:
        return read_recent(self.server, self._keys, since)

    def unknown_keys(self) -> Iterator[bytes]:
        found = self.server.keyspace.starting(self._keys.prefix)
        return (key for key in found if not self._keys.is_known(key))

    def fleet(self) -> Fleet:
        self._last_fleet = WorkerSnapshot(self.server, self._keys).fleet()
        return self._last_fleet

    def queues(self) -> list[Queue]:
        """Return RQ's queues. `rq suspend` stops every worker, and so pauses them all."""
        is_suspended = bool(self.server.call("EXISTS", self._keys.of(b"suspended")))
        return [Queue(text(name), is_suspended) for name in Indexes(self.server, self._keys).queues]

    def objections(self, jobs: Sequence[Job]) -> Mapping[str, CheckResult]:
        return self._serializers.objections(jobs)

    def bundles(self, jobs: Sequence[Job], action: Action) -> Iterable[Bundle]:
        return bundles.find(self.server, self._keys, jobs) if action is Action.DELETE else ()

    def plan_writes(self, jobs: Sequence[Job], edit: Edit, *, is_preview: bool) -> WritePlan:
        now = self.now()
        planner = writes.WritePlanner(
            self.server, self._keys, jobs, edit, now, is_preview=is_preview
        )
        plan = planner.plan()
        if is_preview:
            plan.notes += self._scheduler_notes(jobs, edit)
        else:
            self._rate_limits = RateLimits(self.server, self._keys, planner.rate_limits, now)
            self._rate_limits.require_access()
        return plan

    def write_jobs(self, jobs: Sequence[Job], edit: Edit) -> Mapping[str, SkipReason]:
        skips = super().write_jobs(jobs, edit)
        self._rate_limits.fill_free_slots()
        return skips

    def states(self, jobs: Sequence[Job]) -> Mapping[str, State]:
        """Return the state of each unfinished job, by id. One that is queued is not read whole."""
        reading = Scan(self.server, self._keys, Selection(), details=False)
        key_of = {job.id: self._keys.job + job.id.encode() for job in jobs}
        statuses = self.server.each("HGET", list(key_of.values()), "status")
        queued = {i for i, status in zip(key_of, statuses, strict=True) if status == b"queued"}
        ready = queued.difference(map(text, reading.indexes.claimed))
        others = reading.read(key for job_id, key in key_of.items() if job_id not in ready)
        states = {j.id: j.state for j in others if j.id in key_of and j.state is not State.FINISHED}
        return states | dict.fromkeys(ready, State.READY)

    def dump(self, jobs: Sequence[Job]) -> Mapping[str, Record]:
        return archive_records.dump(self.server, self._keys, jobs)

    def payload_of(self, record: Record) -> Call:
        return edits.payload_of(record)

    def revised(self, job: Job, record: Record, edit: Edit, payload: Payload | None) -> Record:
        return edits.revised(job, record, edit, payload)

    def schedules(self) -> list[Schedule]:
        return read_schedules(self.server, self._keys)

    def describe(self, job: Job) -> dict[str, Any]:
        names = (*_SHOWN_FIELDS, *_PRIVATE_FIELDS)
        reply = self.server.call("HMGET", self._keys.job + host_id(job), *names) or ()
        details: dict[str, Any] = {n: text(v) for n, v in zip(names, reply, strict=False) if v}
        details["private"] = {n: details.pop(n) for n in _PRIVATE_FIELDS if n in details}
        details |= read_relatives(self.server, self._keys, host_id(job))
        details["history"] = []
        results = self.server.call("XRANGE", self._keys.results + host_id(job), "-", "+")
        for entry_id, flat in results or ():
            entry = pairs(flat)
            stored = failures.stored_traceback(entry.get(b"exc_string"))
            details["history"].append(
                {
                    "at": entry_time(entry_id),
                    "event": failures.RESULT_TYPES.get(entry.get(b"type", b""), "unknown"),
                    "worker": text(entry.get(b"worker_name", b"")) or None,
                    "error": failures.from_traceback(stored).error,
                }
            )
            if stored and job.reason not in failures.NO_TRACEBACK:
                details["traceback"] = stored
        return details

    def examine(self) -> list[Finding]:
        server, keys = self.server, self._keys
        findings = super().examine()
        findings.append(
            self.redis_guard_records.examine("rq worker --worker-class jobctl.guards.rq.Worker")
        )
        versions = _worker_releases(server, keys)
        running = f"Workers run RQ {', '.join(versions)}." if versions else "No worker is running."
        findings.append(Finding("rq", "ok" if versions else "note", running))
        if server.call("EXISTS", keys.of(b"suspended")):
            findings.append(Finding("workers", "problem", "Workers are suspended.", "rq resume"))
        return [*findings, *self._examine_queues()]

    def _examine_queues(self) -> Iterator[Finding]:
        """Yield a problem for each queue that has lost ids, or needs a scheduler and has none."""
        each, keys, indexes = self.server.each, self._keys, Indexes(self.server, self._keys)
        jobs = self.jobs(Selection(states=frozenset({State.READY})))
        queued = Counter(j.queue for j in jobs if j.native_state == "queued" and not j.obstacle)
        names = sorted({*indexes.queues, *(queue.encode() for queue in queued if queue)})
        unserved = {*names} - {q.encode() for w in self.fleet().live for q in w.queues or ()}
        for name, waiting, taken, scheduled, has_scheduler in zip(
            names,
            each("LLEN", [keys.queue + name for name in names]),
            each("LLEN", [keys.of(b"queue", name, b"intermediate") for name in names]),
            each("ZCARD", [keys.of(b"scheduled", name) for name in names]),
            each("EXISTS", [keys.of(b"scheduler-lock", name) for name in names]),
            strict=True,
        ):
            queue, listed = text(name), (waiting or 0) + (taken or 0)
            # Beside a worker, the two numbers are of different moments.
            if queued[queue] > listed and name in unserved:
                what = f"The queue '{queue}' lists {listed} of its {queued[queue]} queued jobs."
                fix = "A worker died as it took the others. Enqueue them again with "
                yield Finding("queues", "problem", what, f"{fix}Queue.enqueue_job.")
            if scheduled and not has_scheduler:
                yield Finding("queues", "problem", _no_scheduler(queue), _WITH_SCHEDULER)

    def _scheduler_notes(self, jobs: Sequence[Job], edit: Edit) -> list[str]:
        """Return a note for each queue in which no scheduler would see to the new due time."""
        if not edit.due or edit.is_due_now:
            return []
        queues = sorted({edit.queue or job.queue or "" for job in jobs})
        locks = [self._keys.of(b"scheduler-lock", each.encode()) for each in queues]
        served = zip(queues, self.server.each("EXISTS", locks), strict=True)
        return [f"{_no_scheduler(queue)} {_WITH_SCHEDULER}" for queue, lock in served if not lock]


def _no_scheduler(queue: str) -> str:
    return f"No scheduler serves the queue '{queue}', so its scheduled jobs stay put."
