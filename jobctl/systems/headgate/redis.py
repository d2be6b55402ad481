"""Headgate on Redis."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from os import fsdecode
from typing import Any

from jobctl.backends.gaps import Evidence, Gap, Unseen
from jobctl.backends.liveness import Fleet
from jobctl.backends.redis import RedisServer, RedisStore, paging, pairs, spellings, text
from jobctl.backends.redis.connection import Denied
from jobctl.backends.redis.key_dumps import dump_keys, to_plain
from jobctl.backends.shared_messages import paused_finding
from jobctl.backends.store import Finding, Options, Preview, Store
from jobctl.common.batches import BATCH, batched
from jobctl.common.disk_collections import IdCounter
from jobctl.common.option_values import known_keys
from jobctl.errors import NotEditable
from jobctl.formats import lossless_json
from jobctl.model import (
    Action,
    Call,
    Edit,
    Job,
    Payload,
    Record,
    Schedule,
    Selection,
    SkipReason,
    State,
)
from jobctl.systems.headgate import jobs as meaning
from jobctl.systems.headgate import obstacles, repairs, workers
from jobctl.systems.headgate.jobs import CRASHED, NATIVE_STATES, integer
from jobctl.systems.headgate.redis_reader import Keys, Scan
from jobctl.systems.headgate.redis_writes import REQUEUE_COMMANDS, Batch, fields_of, restore

# Deleting a queue unlists it, so the indexes of its jobs may be all that is left.
_LANDMARKS = f":(?:queues|schedules|idx:.*:(?:{'|'.join(NATIVE_STATES)}))$".encode()
_SCHEDULE_FIELDS = ("kind", "queue", "spec", "next_run_ms", "paused", "payload")


def detect(server: RedisServer, namespace: str | None, options: Options) -> list[str]:
    if namespace is None:
        return sorted(_search(server))
    listed = [prefix for prefix in spellings(namespace) if _lists_queues(server, Keys(prefix))]
    return (listed or [prefix for prefix in spellings(namespace) if prefix in _search(server)])[:1]


def attach(server: RedisServer, namespace: str, options: Options) -> Store:
    known_keys(options.table, (), "[headgate]")
    return HeadgateStore(server, namespace)


def _search(server: RedisServer) -> set[str]:
    found = set()
    for key in server.keyspace.search(_LANDMARKS):
        # A prefix and a queue's name may both hold colons, so every reading of a key is tried.
        for mark in re.finditer(rb":(?=queues$|schedules$|idx:)", key):
            prefix = fsdecode(key[: mark.start()])
            if prefix not in found and _confirms(server, Keys(prefix), key):
                found.add(prefix)
    return found


def _confirms(server: RedisServer, keys: Keys, key: bytes) -> bool:
    if key == keys.queues:
        return _lists_queues(server, keys)
    kind, field = ("schedule", "on_missed") if key == keys.of("schedules") else ("job", "fence")
    ids = server.call("ZRANGE", key, -100, -1) or ()
    return any(server.each("HEXISTS", [keys.of(kind, each) for each in ids], field))


def _lists_queues(server: RedisServer, keys: Keys) -> bool:
    """Other systems have a set of this name too, but no counter for each member."""
    counters = [keys.of("enqueue", queue) for queue in paging.members(server, keys.queues)]
    return any(server.each("HEXISTS", counters, "entered"))


class HeadgateStore(RedisStore):
    def __init__(self, server: RedisServer, namespace: str) -> None:
        self._keys = Keys(namespace)
        self._claimed = IdCounter()
        refusal = server.refuses_writes(namespace, runs_on_cluster=True)
        traits = meaning.traits(namespace, refusal)
        super().__init__(server, traits, self._keys.queues, REQUEUE_COMMANDS)

    def jobs(self, selection: Selection, *, details: bool = False) -> Iterator[Job]:
        return Scan(self.server, self._keys, details=details).jobs(selection)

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
                    meaning.schedule(*words, integer(next_ms) or 0, paused == b"1", payload)
                )
        return found

    def search(self, names: frozenset[str]) -> Evidence:
        # One walk then serves both the jobs and the counts by the minute.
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
        return gaps + meaning.unkept(self._last_unkept(minutes))

    def _last_unkept(self, minutes: list[bytes]) -> int | None:
        keys = self._keys
        parts = ((key, *key.removeprefix(keys.of("hist", "")).rpartition(b":")) for key in minutes)
        found = [(int(at), queue, key) for key, queue, _, at in parts if at.isdigit()]
        for some in batched(sorted(found, reverse=True), BATCH):
            # In this order, a job that succeeds in between is not taken for a lost one.
            succeeded = self.server.each("HGET", [key for *_, key in some], "completed")
            kept = self.server.pipeline(
                [
                    ("ZCOUNT", keys.of("idx", queue, "completed"), at, at + meaning.MINUTE_MS - 1)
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

    def standing_gaps(self) -> list[Gap]:
        return [*super().standing_gaps(), *meaning.STANDING_GAPS]

    def describe(self, job: Job) -> dict[str, Any]:
        fields = pairs(self.server.call("HGETALL", self._keys.job(job.id)))
        return meaning.details({text(name): text(value) for name, value in fields.items()})

    def examine(self) -> list[Finding]:
        return super().examine() + [paused_finding(queue, "Headgate") for queue in self._paused]

    @cached_property
    def _paused(self) -> list[str]:
        return sorted(map(text, paging.members(self.server, self._keys.of("paused"))))

    def bundle(self, name: str) -> Iterator[Job]:
        ids = sorted(map(text, paging.members(self.server, self._keys.of("qjobs", name))))
        found = Scan(self.server, self._keys, details=True).named(ids)
        return (job for job in found if job.native_state == CRASHED)

    def preview(self, jobs: Sequence[Job], edit: Edit) -> Preview:
        if edit.to is Action.RESTORE:
            return Preview({})
        if edit.to is not Action.QUEUE:
            return repairs.preview(jobs, edit, self.now(), _due_ms)
        skipped = Batch(self.server, self._keys, jobs).skips(self._claimed)
        live = [self._keys.of("fpi", name) for name in obstacles.bundles(jobs)]
        samples = self.server.each("SRANDMEMBER", live, obstacles.NAMED_JOBS + 1)
        freed = sorted(text(job_id) for sample in samples for job_id in sample or ())
        return obstacles.preview(jobs, skipped, self._paused, freed)

    def apply(self, jobs: Sequence[Job], edit: Edit) -> Mapping[str, SkipReason]:
        if edit.to is Action.RESTORE:
            return self.write_each(jobs, partial(restore, self._keys))
        batch = Batch(self.server, self._keys, jobs)
        if edit.to is Action.REPLACE:
            found = self.server.each("HGET", [self._keys.job(job.id) for job in jobs], "payload")
            payloads = {job.id: payload for job, payload in zip(jobs, found, strict=True)}
            return self.write_each(jobs, lambda job: batch.replacement(job, payloads[job.id]))
        return batch.discard() if edit.to is Action.DELETE else batch.requeue()

    def payload_of(self, record: Record) -> Call:
        return repairs.read_call(_whole(record)[b"payload"])

    def revised(self, job: Job, record: Record, edit: Edit, payload: Payload | None) -> Record:
        fields = _whole(record)
        repairs.require_editable(job, edit, fields.get(b"deadline_ms"))
        if edit.due:
            fields[b"scheduled_at_ms"] = b"%d" % meaning.to_ms(edit.due)
        if payload:
            old, kind, stored = fields[b"payload"], job.wire_name or "", fields[b"fingerprint"]
            new = fields[b"payload"] = lossless_json.write_call(old, payload.call).encode()
            fields[b"fingerprint"] = repairs.next_fingerprint(text(stored), kind, old, new).encode()
            if payload.version:
                fields[b"schema_version"] = b"%d" % payload.version
        return {**record, "value": to_plain([word for pair in fields.items() for word in pair])}

    def dump(self, jobs: Sequence[Job]) -> Mapping[str, Record]:
        id_of = {self._keys.job(job.id): job.id for job in jobs}
        return {id_of[key]: record for key, record in dump_keys(self.server, list(id_of)).items()}


def _whole(record: Record) -> dict[bytes, bytes]:
    with suppress(ValueError, TypeError, KeyError):
        if (fields := fields_of(record)).keys() >= {b"payload", b"fingerprint", b"scheduled_at_ms"}:
            return fields
    raise NotEditable("its hash is damaged")


def _due_ms(record: Record) -> bytes | None:
    with suppress(NotEditable):
        return _whole(record)[b"scheduled_at_ms"]
    return None
