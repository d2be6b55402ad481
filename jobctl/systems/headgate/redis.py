"""Headgate on Redis."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from os import fsdecode
from typing import Any

from jobctl.backends.evidence import Fleet, Gap, Places
from jobctl.backends.redis import RedisServer, RedisStore, pairs, spellings, text, walks
from jobctl.backends.redis.records import dump_keys
from jobctl.backends.store import BlindSpot, Finding, Options, Preview, Store
from jobctl.model import Destination, Edit, Job, Record, Schedule, Selection, Skip, State
from jobctl.spill import IdTally
from jobctl.systems.headgate import jobs as meaning
from jobctl.systems.headgate import obstacles
from jobctl.systems.headgate.jobs import CRASHED, NATIVE_STATES, integer
from jobctl.systems.headgate.redis_reading import Keys, Reading
from jobctl.systems.headgate.redis_writes import REQUEUE_COMMANDS, Parked, restore
from jobctl.values import known_keys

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
    counters = [keys.of("enqueue", queue) for queue in walks.members(server, keys.queues)]
    return any(server.each("HEXISTS", counters, "entered"))


class HeadgateStore(RedisStore):
    def __init__(self, server: RedisServer, namespace: str) -> None:
        self._keys = Keys(namespace)
        self._claimed = IdTally()
        refusal = server.refuses_writes(namespace, runs_on_cluster=True)
        traits = meaning.traits(namespace, refusal)
        super().__init__(server, traits, self._keys.queues, REQUEUE_COMMANDS)

    def jobs(self, selection: Selection, *, details: bool = False) -> Iterator[Job]:
        return Reading(self.server, self._keys, details=details).jobs(selection)

    def states(self, jobs: Sequence[Job]) -> Mapping[str, State]:
        found = Reading(self.server, self._keys, details=False).named(job.id for job in jobs)
        return {job.id: job.state for job in found if job.state is not State.FINISHED}

    def schedules(self) -> list[Schedule]:
        server, keys, found = self.server, self._keys, []
        pages = walks.sorted_sets(server, [keys.of("schedules")])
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

    def places(self) -> Places:
        return Places([], [], [], [], [meaning.UNKEPT])

    def fleet(self) -> Fleet:
        return Fleet([], Gap("jobctl does not read Headgate's workers."))

    def blind_spots(self) -> list[BlindSpot]:
        return [*super().blind_spots(), *meaning.BLIND_SPOTS]

    def describe(self, job: Job) -> dict[str, Any]:
        fields = pairs(self.server.call("HGETALL", self._keys.job(job.id)))
        return meaning.details({text(name): text(value) for name, value in fields.items()})

    def examine(self) -> list[Finding]:
        server, keys = self.server, self._keys
        queues = walks.members(server, keys.queues)
        sizes = server.each("ZCARD", [keys.of("idx", queue, "available") for queue in queues])
        waiting = [text(queue) for queue, size in zip(queues, sizes, strict=True) if size]
        return super().examine() + self._queues.findings(waiting)

    @cached_property
    def _queues(self) -> obstacles.Queues:
        server, keys = self.server, self._keys
        since = self.now().timestamp() * 1000 - obstacles.SILENT_WORKER_MS
        served = set()
        workers = [keys.of("worker", each) for each in walks.members(server, keys.of("workers"))]
        for row in server.each("HMGET", workers, "heartbeat_at_ms", "queues"):
            if row and (integer(row[0]) or 0) > since:
                served.update(text(row[1] or b"").split(","))
        return obstacles.Queues(set(map(text, walks.members(server, keys.of("paused")))), served)

    def bundle(self, name: str) -> Iterator[Job]:
        ids = sorted(map(text, walks.members(self.server, self._keys.of("qjobs", name))))
        found = Reading(self.server, self._keys, details=True).named(ids)
        return (job for job in found if job.native_state == CRASHED)

    def preview(self, jobs: Sequence[Job], edit: Edit) -> Preview:
        if edit.to is not Destination.QUEUE:
            return Preview({})
        skipped = Parked(self.server, self._keys, jobs).skips(self._claimed)
        live = [self._keys.of("fpi", name) for name in obstacles.bundles(jobs)]
        samples = self.server.each("SRANDMEMBER", live, obstacles.NAMED_JOBS + 1)
        freed = sorted(text(job_id) for sample in samples for job_id in sample or ())
        return obstacles.preview(jobs, skipped, self._queues, freed)

    def apply(self, jobs: Sequence[Job], edit: Edit) -> Mapping[str, Skip]:
        if edit.to is Destination.AS_RECORDED:
            return self.write_each(jobs, partial(restore, self._keys))
        parked = Parked(self.server, self._keys, jobs)
        if edit.to is Destination.NOWHERE:
            return self.write_each(jobs, parked.discard)
        return parked.requeue()

    def dump(self, jobs: Sequence[Job]) -> Mapping[str, Record]:
        id_of = {self._keys.job(job.id): job.id for job in jobs}
        return {id_of[key]: record for key, record in dump_keys(self.server, list(id_of)).items()}
