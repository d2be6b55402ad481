"""Headgate on Redis."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

from jobctl.backends.gaps import Evidence, Gap, Unseen
from jobctl.backends.liveness import Fleet
from jobctl.backends.recent import Recent, sample_finished
from jobctl.backends.redis import RedisServer, RedisStore, paging, pairs, prefix_spellings, text
from jobctl.backends.redis.connection import Denied
from jobctl.backends.redis.finished_sample import sample_keys
from jobctl.backends.redis.key_dumps import dump_keys, to_plain
from jobctl.backends.redis.write_plan import WritePlan
from jobctl.backends.store import Options, Store
from jobctl.common.batches import BATCH, batched
from jobctl.common.disk_collections import IdCounter
from jobctl.common.option_values import known_keys
from jobctl.errors import NotEditable, StoreDown, StoreError, WriteRefused
from jobctl.formats import lossless_json
from jobctl.model import (
    Action,
    Bundle,
    Call,
    Edit,
    Job,
    Payload,
    Queue,
    Record,
    Schedule,
    Selection,
    Skip,
    SkipReason,
    State,
)
from jobctl.systems.headgate import edits, job_format, requeue_obstacles, workers, workflows
from jobctl.systems.headgate.job_format import CRASHED, integer
from jobctl.systems.headgate.redis_keys import Keys, find_prefixes, lists_queues, unknown_keys
from jobctl.systems.headgate.redis_reader import Scan
from jobctl.systems.headgate.redis_writes import REQUEUE_COMMANDS, WritePlanner, fields_of, restore

_SCHEDULE_FIELDS = ("kind", "queue", "spec", "next_run_ms", "paused", "payload")
# KEYS[1]: the paused queues. ARGV: the set of all queues, SADD or SREM, and the queue.
_SET_PAUSED = """
redis.call('SADD', ARGV[1], ARGV[3])
return redis.call(ARGV[2], KEYS[1], ARGV[3])
"""


def detect(server: RedisServer, namespace: str | None, options: Options) -> list[str]:
    """Return the key prefixes that hold Headgate's data: all of them, or the one that was named."""
    if namespace is None:
        return sorted(find_prefixes(server))
    listed = [
        prefix for prefix in prefix_spellings(namespace) if lists_queues(server, Keys(prefix))
    ]
    return (
        listed
        or [prefix for prefix in prefix_spellings(namespace) if prefix in find_prefixes(server)]
    )[:1]


def attach(server: RedisServer, namespace: str, options: Options) -> Store:
    known_keys(options.table, (), "[headgate]")
    return HeadgateStore(server, namespace)


class HeadgateStore(RedisStore):
    """The Headgate queues under one key prefix."""

    def __init__(self, server: RedisServer, namespace: str) -> None:
        self._keys = Keys(namespace)
        self._claimed = IdCounter()
        refusal = server.refuses_writes(namespace, runs_on_cluster=True)
        traits = job_format.traits(namespace, refusal)
        super().__init__(server, traits, self._keys.queues, REQUEUE_COMMANDS)

    def jobs(self, selection: Selection, *, details: bool = False) -> Iterator[Job]:
        jobs = Scan(self.server, self._keys, details=details).jobs(selection)
        return workflows.mark_stuck(self, jobs) if details else jobs

    def recent(self, since: datetime) -> Recent:
        server, keys = self.server, self._keys
        indexes = {
            keys.of("idx", queue, native): keys.jobs
            for queue in paging.members(server, keys.queues)
            for native in job_format.NATIVE_FINISHED
        }
        picked, gaps = sample_keys(server, indexes, ("kind", "enqueued_at_ms"), since)
        ids = (text(key.removeprefix(keys.jobs)) for key in picked)
        jobs = Scan(server, keys, details=True).named(ids)
        return sample_finished(jobs, since, self.now())._replace(gaps=gaps)

    def unknown_keys(self) -> Iterator[bytes]:
        return unknown_keys(self.server, self._keys)

    def states(self, jobs: Sequence[Job]) -> Mapping[str, State]:
        found = Scan(self.server, self._keys, details=False).named(job.id for job in jobs)
        return {job.id: job.state for job in found if job.state is not State.FINISHED}

    def schedules(self) -> list[Schedule]:
        server, keys, found = self.server, self._keys, []
        pages = paging.sorted_sets(server, [keys.of("schedules")])
        ids = sorted(each for page in pages for members in page.values() for each in members)
        rows = server.each("HMGET", [keys.of("schedule", each) for each in ids], *_SCHEDULE_FIELDS)
        for schedule_id, row in zip(ids, rows, strict=True):
            if row and row[0]:
                kind, queue, spec, next_ms, paused, payload = (each or b"" for each in row)
                words = (text(schedule_id), text(kind), text(queue), text(spec))
                found.append(
                    job_format.schedule(*words, integer(next_ms) or 0, paused == b"1", payload)
                )
        return found

    def search(self, names: frozenset[str]) -> Evidence:
        # One scan then serves both the jobs and the counts by the minute.
        self.server.keyspace.starting(self._keys.prefix)
        return super().search(names)

    def drain_gaps(self, names: frozenset[str]) -> list[Gap]:
        keyspace, keys = self.server.keyspace, self._keys
        minutes = list(keyspace.starting(keys.of("hist", "")))
        is_in_use = minutes or any(keyspace.starting(keys.jobs)) or self.fleet().workers
        abandoned = Gap(
            Unseen.QUEUES,
            "Nothing here shows a live queue: no job, and no worker or traffic in the last day.",
            "Check the URL's database and the namespace, or add --ignore unseen.",
        )
        gaps = [] if is_in_use or self.schedules() else [abandoned]
        return gaps + job_format.untraced_success_gaps(self._last_untraced_minute(minutes))

    def _last_untraced_minute(self, minutes: list[bytes]) -> int | None:
        """Return the latest minute in which more jobs succeeded than the store still has."""
        keys = self._keys
        parts = ((key, *key.removeprefix(keys.of("hist", "")).rpartition(b":")) for key in minutes)
        found = [(int(at), queue, key) for key, queue, _, at in parts if at.isdigit()]
        for some in batched(sorted(found, reverse=True), BATCH):
            # In this order, a job that succeeds in between is not taken for a lost one.
            succeeded = self.server.each("HGET", [key for *_, key in some], "completed")
            kept = self.server.pipeline(
                [
                    (
                        "ZCOUNT",
                        keys.of("idx", queue, "completed"),
                        at,
                        at + job_format.MINUTE_MS - 1,
                    )
                    for at, queue, _ in some
                ]
            )
            for (at, *_), number, left in zip(some, succeeded, kept, strict=True):
                if (integer(number) or 0) > (left or 0):
                    return at
        return None

    def fleet(self) -> Fleet:
        server, keys, records = self.server, self._keys, []
        try:
            ids = paging.members(server, keys.of("workers"))
            rows = server.each("HMGET", [keys.of("worker", each) for each in ids], *workers.FIELDS)
        except Denied as error:
            return Fleet([], Gap(Unseen.WORKERS, "Headgate's workers were not read.", str(error)))
        for worker_id, row in zip(ids, rows, strict=True):
            fields = {n: text(v) for n, v in zip(workers.FIELDS, row or (), strict=False) if v}
            queues = fields.get("queues", "").split(",")
            records.append((text(worker_id), {**fields, "queues": queues}))
        return workers.fleet_of(records, self.now())

    def store_gaps(self) -> list[Gap]:
        return [*super().store_gaps(), *job_format.STANDING_GAPS]

    def describe(self, job: Job) -> dict[str, Any]:
        fields = pairs(self.server.call("HGETALL", self._keys.job(job.id)))
        details = job_format.details({text(name): text(value) for name, value in fields.items()})
        return details | workflows.relatives(self, job)

    def queues(self) -> list[Queue]:
        listed, paused = self.server.each("SMEMBERS", [self._keys.queues, self._keys.of("paused")])
        paused = set(paused or ())
        return [Queue(text(name), name in paused) for name in paused.union(listed or ())]

    def set_paused(self, queue: str, is_paused: bool) -> bool:
        """Make the writes of set_queue_paused in Headgate 0.1.10."""
        words = (self._keys.queues, "SADD" if is_paused else "SREM", queue)
        try:
            return bool(self.server.script(_SET_PAUSED, self._keys.of("paused"), words))
        except StoreDown:
            raise  # the script may have run
        except StoreError as error:
            raise WriteRefused(str(error)) from None

    def bundles(self, jobs: Sequence[Job], action: Action) -> Iterator[Bundle]:
        for name in requeue_obstacles.bundles(jobs) if action is Action.QUEUE else ():
            ids = sorted(map(text, paging.members(self.server, self._keys.of("qjobs", name))))
            found = Scan(self.server, self._keys, details=True).named(ids)
            yield Bundle([job for job in found if job.native_state == CRASHED])

    def plan_writes(self, jobs: Sequence[Job], edit: Edit, *, is_preview: bool) -> WritePlan:
        plan_action = {
            Action.QUEUE: self._plan_requeue,
            Action.DELETE: self._plan_discard,
            Action.REPLACE: self._plan_replace,
            Action.RESTORE: self._plan_restore,
        }[edit.to]
        return plan_action(jobs)

    def write_jobs(self, jobs: Sequence[Job], edit: Edit) -> Mapping[str, SkipReason]:
        if edit.to is Action.QUEUE:
            # It moves many jobs in one write, and a bundle as a whole. A WritePlan cannot say so.
            return WritePlanner(self.server, self._keys, jobs).requeue()
        skipped = super().write_jobs(jobs, edit)
        # A discard also plans clean-up writes, which are no job's.
        return {job.id: skipped[job.id] for job in jobs if job.id in skipped}

    def _plan_requeue(self, jobs: Sequence[Job]) -> WritePlan:
        """Return the skips and notes of a requeue. `WritePlanner.requeue` finds the same skips."""
        skipped = WritePlanner(self.server, self._keys, jobs).skips(self._claimed)
        live = [self._keys.of("fpi", name) for name in requeue_obstacles.bundles(jobs)]
        samples = self.server.each("SRANDMEMBER", live, requeue_obstacles.NAMED_JOBS + 1)
        freed = sorted(text(job_id) for sample in samples for job_id in sample or ())
        notes = requeue_obstacles.requeue_notes(jobs, skipped, freed)
        return WritePlan(skips={job_id: Skip(why) for job_id, why in skipped.items()}, notes=notes)

    def _plan_discard(self, jobs: Sequence[Job]) -> WritePlan:
        return WritePlanner(self.server, self._keys, jobs).plan_discard()

    def _plan_replace(self, jobs: Sequence[Job]) -> WritePlan:
        batch = WritePlanner(self.server, self._keys, jobs)
        plan = WritePlan(skips=edits.edit_skips(jobs, batch.now, _due_ms))
        payloads = self.server.each("HGET", [self._keys.job(job.id) for job in jobs], "payload")
        for job, payload in zip(jobs, payloads, strict=True):
            if job.id not in plan.skips:
                plan.add(job, partial(batch.replacement, payload=payload))
        return plan

    def _plan_restore(self, jobs: Sequence[Job]) -> WritePlan:
        plan = WritePlan()
        for job in jobs:
            plan.add(job, partial(restore, self._keys))
        return plan

    def payload_of(self, record: Record) -> Call:
        return edits.read_call(_editable_fields(record)[b"payload"])

    def revised(self, job: Job, record: Record, edit: Edit, payload: Payload | None) -> Record:
        fields = _editable_fields(record)
        edits.require_editable(job, edit, fields.get(b"deadline_ms"))
        if edit.due:
            fields[b"scheduled_at_ms"] = b"%d" % job_format.to_ms(edit.due)
        if payload:
            old, kind, stored = fields[b"payload"], job.wire_name or "", fields[b"fingerprint"]
            new = fields[b"payload"] = lossless_json.write_call(old, payload.call).encode()
            fields[b"fingerprint"] = edits.next_fingerprint(text(stored), kind, old, new).encode()
            if payload.version:
                fields[b"schema_version"] = b"%d" % payload.version
        return {**record, "value": to_plain([word for pair in fields.items() for word in pair])}

    def dump(self, jobs: Sequence[Job]) -> Mapping[str, Record]:
        id_of = {self._keys.job(job.id): job.id for job in jobs}
        return {id_of[key]: record for key, record in dump_keys(self.server, list(id_of)).items()}


def _editable_fields(record: Record) -> dict[bytes, bytes]:
    """Return the fields of a record's hash, or raise NotEditable if it is damaged."""
    with suppress(ValueError, TypeError, KeyError):
        if (fields := fields_of(record)).keys() >= {b"payload", b"fingerprint", b"scheduled_at_ms"}:
            return fields
    raise NotEditable("its hash is damaged")


def _due_ms(record: Record) -> bytes | None:
    """Return the due time in a record, or None if the record is damaged."""
    with suppress(NotEditable):
        return _editable_fields(record)[b"scheduled_at_ms"]
    return None
