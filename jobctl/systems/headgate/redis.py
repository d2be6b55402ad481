"""Headgate on Redis."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from os import fsdecode
from typing import Any

from jobctl.backends.counting import tally
from jobctl.backends.redis import pairs, spellings, text
from jobctl.backends.redis.legacy import RedisServer, RedisStore, landmark
from jobctl.backends.store import BlindSpot, Finding, Options, Preview, Store
from jobctl.batches import BATCH, batched
from jobctl.model import (
    Count,
    Destination,
    Edit,
    Entry,
    Job,
    Record,
    Schedule,
    Selection,
    Skip,
    State,
)
from jobctl.spill import IdTally
from jobctl.systems.headgate import jobs as meaning
from jobctl.systems.headgate import obstacles, redis_moves
from jobctl.systems.headgate.jobs import CRASHED, NATIVE_STATES, integer
from jobctl.systems.headgate.redis_reading import Keys, Reading, members
from jobctl.values import known_keys

# Deleting a queue unlists it, so the indexes of its jobs may be all that is left.
_LANDMARKS = landmark(f":(?:queues|schedules|idx:.*:(?:{'|'.join(NATIVE_STATES)}))$".encode())
_SCHEDULE_FIELDS = ("kind", "queue", "spec", "next_run_ms", "paused", "payload")


def detect(server: RedisServer, namespace: str | None, options: Options) -> list[str]:
    server = RedisServer(server)
    if namespace is None:
        return sorted(_search(server))
    listed = [prefix for prefix in spellings(namespace) if _lists_queues(server, Keys(prefix))]
    return (listed or [prefix for prefix in spellings(namespace) if prefix in _search(server)])[:1]


def attach(server: RedisServer, namespace: str, options: Options) -> Store:
    server = RedisServer(server)
    known_keys(options.table, (), "[headgate]")
    return HeadgateStore(server, namespace)


def _search(server: RedisServer) -> set[str]:
    found = set()
    for key in server.search(_LANDMARKS):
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
    return any(
        any(server.each("HEXISTS", [keys.of("enqueue", queue) for queue in page], "entered"))
        for page in server.members(keys.queues)
    )


class HeadgateStore(RedisStore):
    def __init__(self, server: RedisServer, namespace: str) -> None:
        self._keys = Keys(namespace)
        self._claimed = IdTally()
        refusal = server.refuses_writes(namespace, runs_on_cluster=True)
        traits = meaning.traits(namespace, refusal)
        super().__init__(server, traits, self._keys.queues, redis_moves.REQUEUE_COMMANDS)

    def _read(self, selection: Selection) -> Reading:
        return Reading(self.server, self._keys, selection)

    def jobs(self, selection: Selection, *, details: bool = False) -> Iterator[Job]:
        return self._read(selection).jobs()

    def count(self, selection: Selection, *, timed: bool) -> list[Count]:
        reading = self._read(selection)
        return tally(reading.timed_jobs()) if timed else reading.counts()

    def entries(self, selection: Selection) -> Iterator[list[Entry]]:
        return self._read(selection).entries()

    def states(self, jobs: Sequence[Job]) -> Mapping[str, State]:
        return self._read(Selection()).states([job.id for job in jobs])

    def schedules(self) -> list[Schedule]:
        server, keys, found = self.server, self._keys, []
        for page in server.items("ZSCAN", keys.of("schedules")):
            rows = server.each("HMGET", [keys.of("schedule", s) for s in page], *_SCHEDULE_FIELDS)
            for schedule_id, row in zip(page, rows, strict=True):
                if row and row[0]:
                    kind, queue, spec, next_ms, paused, payload = (each or b"" for each in row)
                    found.append(
                        meaning.schedule(
                            *(text(schedule_id), text(kind), text(queue), text(spec)),
                            *(integer(next_ms) or 0, paused == b"1", payload),
                        )
                    )
        return sorted(found, key=lambda each: each.id)

    def blind_spots(self) -> list[BlindSpot]:
        return [*super().blind_spots(), *meaning.BLIND_SPOTS]

    def describe(self, job: Job) -> dict[str, Any]:
        fields = pairs(self.server.call("HGETALL", self._keys.of("job", job.id)))
        return meaning.details({text(name): text(value) for name, value in fields.items()})

    def examine(self) -> list[Finding]:
        server, keys = self.server, self._keys
        queues = members(server, keys.queues)
        sizes = server.each("ZCARD", [keys.of("idx", queue, "available") for queue in queues])
        waiting = [text(queue) for queue, size in zip(queues, sizes, strict=True) if size]
        return super().examine() + self._queues.findings(waiting)

    @cached_property
    def _queues(self) -> obstacles.Queues:
        server, keys = self.server, self._keys
        since = self.now().timestamp() * 1000 - obstacles.SILENT_WORKER_MS
        served = set()
        for page in server.members(keys.of("workers")):
            workers = [keys.of("worker", each) for each in page]
            for row in server.each("HMGET", workers, "heartbeat_at_ms", "queues"):
                if row and (integer(row[0]) or 0) > since:
                    served.update(text(row[1] or b"").split(","))
        return obstacles.Queues(set(map(text, members(server, keys.of("paused")))), served)

    def bundle(self, name: str) -> Iterator[Job]:
        ids = sorted(map(text, members(self.server, self._keys.of("qjobs", name))))
        return (job for job in self._read(Selection()).named(ids) if job.native_state == CRASHED)

    def _hindrances(self, jobs: Sequence[Job]) -> dict[str, obstacles.Hindrance]:
        server, keys, now_ms = self.server, self._keys, self.now().timestamp() * 1000
        fields = ("deadline_ms", "fingerprint", "unique_key", "unique_window_ms")
        rows = server.each("HMGET", keys.jobs(job.id for job in jobs), *fields)
        rows = [row or (None,) * len(fields) for row in rows]
        listed = server.call("SMISMEMBER", keys.of("quarantine"), *(r[1] or b"" for r in rows))
        locks = list({keys.of("unique", row[2]) for row in rows if row[2]})
        holders = dict(zip(locks, server.each("GET", locks), strict=True))
        found = {}
        for job, row, is_blocked in zip(jobs, rows, listed or [0] * len(jobs), strict=True):
            is_overdue = 0 < (integer(row[0]) or 0) <= now_ms
            key = row[2] if row[2] and not integer(row[3]) else None
            if is_overdue or is_blocked or key:
                is_held = key and holders[keys.of("unique", key)] not in (None, job.id.encode())
                found[job.id] = obstacles.Hindrance(is_overdue, is_blocked, key, bool(is_held))
        return found

    def preview(self, jobs: Sequence[Job], edit: Edit) -> Preview:
        if edit.to is not Destination.QUEUE:
            return Preview({})
        skipped: dict[str, Skip] = {}
        for batch in batched(jobs, BATCH):
            skipped |= obstacles.skips(batch, self._hindrances(batch), self._claimed)
        live = [self._keys.of("fpi", name) for name in {job.bundle for job in jobs} if name]
        samples = self.server.each("SRANDMEMBER", live, obstacles.NAMED_JOBS + 1)
        freed = sorted(text(job_id) for sample in samples for job_id in sample or ())
        return obstacles.preview(jobs, skipped, self._queues, freed)

    def requeue(self, jobs: Sequence[Job], *, reset_attempts: bool) -> Mapping[str, Skip]:
        return redis_moves.requeue(self.server, self._keys, jobs)

    def dump(self, jobs: Sequence[Job]) -> Mapping[str, Record]:
        return redis_moves.dump(self.server, self._keys, jobs)

    def discard(self, jobs: Sequence[Job]) -> Mapping[str, Skip]:
        return redis_moves.discard(self.server, self._keys, jobs)

    def restore(self, records: Mapping[str, Record]) -> Mapping[str, Skip]:
        return redis_moves.restore(self.server, self._keys, records)
