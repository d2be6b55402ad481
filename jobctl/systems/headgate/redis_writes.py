"""What each edit writes, modelled on the admin script of Headgate 0.1.10."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from jobctl.backends.redis import Command, RedisServer, Write, expect, paging, pairs, text
from jobctl.backends.redis.connection import Denied, Word
from jobctl.backends.redis.key_dumps import from_plain, key_commands
from jobctl.backends.redis.write_plan import WritePlan
from jobctl.backends.redis.writes import write
from jobctl.common.batches import batched
from jobctl.common.disk_collections import IdCounter
from jobctl.formats.payload import load_json
from jobctl.model import PARKED, Job, Record, Skip, SkipReason, State
from jobctl.systems.headgate import edits, requeue_obstacles
from jobctl.systems.headgate.job_format import CRASHED, DEFERRED, NATIVE_PARKED, integer
from jobctl.systems.headgate.redis_keys import Keys
from jobctl.systems.headgate.redis_reader import TOKEN, PayloadHash, payload_hash_of

REQUEUE_COMMANDS = ("SET", "HSET", "HDEL", "HINCRBY", "SADD", "SREM", "ZADD", "ZREM", "DEL", "TIME")

_WAITING = ("available", *DEFERRED)  # the states of the jobs that workers draw from
_STEP = 250  # jobs in one write, during which Redis serves nobody else
_CAN_GROW = re.compile(rb"0|[1-9][0-9]{0,17}").fullmatch  # or else HINCRBY fails


class _Fields(NamedTuple):
    """The fields of a job's hash that say which other keys list the job."""

    queue: bytes
    partition_key: bytes
    sticky_worker: bytes
    fingerprint: bytes
    deadline_ms: bytes
    unique_key: bytes
    unique_window_ms: bytes
    tags: bytes


class WritePlanner:
    """Plans the writes of some jobs from their current state. Each write checks that again."""

    def __init__(self, server: RedisServer, keys: Keys, jobs: Sequence[Job]) -> None:
        self._server, self._keys, self._jobs = server, keys, jobs
        self.now = server.now()
        self._now_ms = int(self.now.timestamp() * 1000)
        rows = server.each("HMGET", [keys.job(job.id) for job in jobs], *_Fields._fields)
        self._fields = {
            job.id: _Fields(*[each or b"" for each in row or [None] * len(_Fields._fields)])
            for job, row in zip(jobs, rows, strict=True)
        }
        # The key that each job needs while it is live, and the id that it holds now.
        self._locks = {
            job_id: keys.of("unique", fields.unique_key)
            for job_id, fields in self._fields.items()
            if fields.unique_key and not integer(fields.unique_window_ms)
        }
        holders = server.each("GET", list(self._locks.values()))
        self._holders = dict(zip(self._locks, holders, strict=True))

    def skips(self, claimed: IdCounter) -> dict[str, SkipReason]:
        """Return, by id, why each job that cannot be requeued is skipped."""
        prints = [fields.fingerprint for fields in self._fields.values()]
        listed = prints and self._server.call("SMISMEMBER", self._keys.of("quarantine"), *prints)
        found = {}
        for job, is_blocked in zip(self._jobs, listed or [0] * len(prints), strict=True):
            is_overdue = 0 < (integer(self._fields[job.id].deadline_ms) or 0) <= self._now_ms
            lock = self._locks.get(job.id)
            if is_overdue or is_blocked or lock:
                is_held = self._holders.get(job.id) not in (None, job.id.encode())
                found[job.id] = requeue_obstacles.RequeueObstacles(
                    is_overdue, bool(is_blocked), lock, is_held
                )
        return requeue_obstacles.skips(self._jobs, found, claimed)

    def requeue(self) -> dict[str, SkipReason]:
        """Requeue the jobs, wake their queues' workers, and return the skips by id."""
        skipped = self.skips(IdCounter()) | self._damaged_counter_skips("entered")
        bundles = requeue_obstacles.bundles(self._jobs)
        listed, crashed = self._listed_and_crashed(bundles)
        skipped |= requeue_obstacles.incomplete_bundle_skips(bundles, crashed, skipped)
        alone = [job for job in self._jobs if not (job.bundle or job.id in skipped)]
        steps = {step[0].id: step for step in batched(alone, _STEP)}
        refused = self._write({first: self._enqueue(step) for first, step in steps.items()})
        # One job's trouble is its own, so a step that is refused is tried job by job.
        skipped |= self._write({j.id: self._enqueue([j]) for i in refused for j in steps[i]})
        for name, jobs in bundles.items():
            if jobs[0].id not in skipped:
                skipped |= self._release(name, jobs, len(listed[name]))
        woken = {self._fields[job.id].queue for job in self._jobs if job.id not in skipped}
        with suppress(Denied):  # workers also poll
            self._server.pipeline([("PUBLISH", self._keys.of("wake"), queue) for queue in woken])
        return skipped

    def _write(self, writes: dict[str, Write]) -> dict[str, SkipReason]:
        return write(self._server, self._keys.queues, writes)

    def _damaged_counter_skips(self, counter: str) -> dict[str, SkipReason]:
        """Return a skip for each job whose queue has a damaged counter of this name."""
        queues = list({fields.queue for fields in self._fields.values()})
        rows = self._server.each("HMGET", [self._keys.of("enqueue", q) for q in queues], counter)
        sound = {q for q, n in zip(queues, rows, strict=True) if n and _CAN_GROW(n[0] or b"0")}
        return {
            i: SkipReason.CORRUPT for i, fields in self._fields.items() if fields.queue not in sound
        }

    def _listed_and_crashed(
        self, fingerprints: Iterable[str]
    ) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        """Return, by fingerprint, the ids that its set lists, and those that are still crashed."""
        name_of = {self._keys.of("qjobs", name): name for name in fingerprints}
        listed, crashed = defaultdict(list), defaultdict(list)
        for pages in paging.sets(self._server, name_of):
            found = [(name_of[key], text(each)) for key, page in pages.items() for each in page]
            states = self._server.each("HGET", [self._keys.job(i) for _, i in found], "state")
            for (name, job_id), state in zip(found, states, strict=True):
                listed[name].append(job_id)
                if state == CRASHED.encode():
                    crashed[name].append(job_id)
        return listed, crashed

    def _release(self, fingerprint: str, jobs: list[Job], listed: int) -> dict[str, SkipReason]:
        """Requeue the crashed jobs of one fingerprint in steps, and return the skips.

        Each step checks that no job has joined the rest.
        """
        crashed = self._keys.of("qjobs", fingerprint)
        for done in range(0, len(jobs), _STEP):
            checks, commands, *_ = self._enqueue(jobs[done : done + _STEP])
            forget: Command = ("DEL", self._keys.of("qmeta", fingerprint))
            if done + _STEP >= len(jobs):
                forget = (*forget, crashed)  # which may still list jobs that are gone
            step = Write([*checks, expect(listed - done, "SCARD", crashed)], [*commands, forget])
            if refused := self._write({fingerprint: step}):
                return {job.id: refused[fingerprint] for job in jobs[done:]}
        return {}

    def _enqueue(self, jobs: Sequence[Job]) -> Write:
        """Return one Write that makes all of `jobs` available, or none."""
        keys, now = self._keys, b"%d" % self._now_ms
        blocklist, live = keys.of("quarantine"), keys.of("fpi", "")
        checks: list[Command] = []
        commands: list[Command] = []
        lines: dict[tuple[str, bytes, bytes, bytes], list[str]] = defaultdict(list)
        for job in jobs:
            key = keys.job(job.id)
            queue, partition, worker, fingerprint, *_ = self._fields[job.id]
            lines[job.native_state, queue, partition, worker].append(job.id)
            checks.append(expect(job.token, "HMGET", key, *TOKEN))
            commands.append(("HSET", key, "state", "available", "scheduled_at_ms", now))
            commands.append(("HDEL", key, "finalized_at_ms"))
            if fingerprint:
                commands.append(("SADD", live + fingerprint, job.id))
            if job.native_state == CRASHED:
                commands.append(("SREM", blocklist, fingerprint))
                commands.append(("SREM", keys.of("qjobs", fingerprint), job.id))
            else:
                checks.append(expect(0, "SISMEMBER", blocklist, fingerprint))
            if lock := self._locks.get(job.id):
                holder = self._holders[job.id] or b""
                checks.append(expect(holder, "GET", lock, otherwise=SkipReason.CONFLICT))
                commands.append(("SET", lock, job.id))
        for (native, queue, partition, worker), ids in lines.items():
            scored = [word for job_id in ids for word in (now, job_id)]
            # First, since it is the one command that a stored value can make fail.
            commands.insert(0, ("HINCRBY", keys.of("enqueue", queue), "entered", len(ids)))
            commands += [
                ("ZREM", keys.of("idx", queue, native), *ids),
                ("ZREM", keys.of("ret"), *ids),
                *_index_waiting(keys, "available", queue, partition, worker, scored),
                ("ZADD", keys.of("metricparts", queue), now, partition),
            ]
        return Write(checks, commands)

    def plan_discard(self) -> WritePlan:
        """Plan each job's deletion, and then the clean-up of what is left empty."""
        waiting = [job for job in self._jobs if job.state not in PARKED]
        uncountable = self._damaged_counter_skips("exited") if waiting else {}
        skips = {job.id: Skip(SkipReason.CORRUPT) for job in waiting if job.id in uncountable}
        skips |= edits.discard_skips(self._jobs)
        writes = {job.id: self._deletion(job) for job in self._jobs if job.id not in skips}
        return WritePlan(writes | self._cleanup_writes(waiting), skips)

    def _cleanup_writes(self, jobs: Sequence[Job]) -> dict[str, Write]:
        """Return writes that unlist the routes and partitions left empty. No job has their ids."""
        keys, writes = self._keys, []
        for queue, partition, worker in {self._fields[job.id][:3] for job in jobs}:
            routes = keys.of("pending-routes", queue, partition)
            own, plain = (_pending_key(keys, queue, partition, each) for each in (worker, b""))
            is_idle = [expect(0, "SCARD", routes), expect(0, "ZCARD", plain)]
            writes += [
                Write([expect(0, "ZCARD", own)], [("SREM", routes, worker or "*")]),
                Write(is_idle, [("SREM", keys.of("parts", queue), partition)]),
            ]
        return {f"\0{number}": each for number, each in enumerate(writes)}

    def _deletion(self, job: Job) -> Write:
        """Return the Write that deletes a job, its index entries and its unique key."""
        keys, fields = self._keys, self._fields[job.id]
        key, index = keys.job(job.id), keys.of("idx", job.queue or "", job.native_state)
        commands: list[Command] = [("ZREM", each, job.id) for each in (index, keys.of("ret"))]
        if job.obstacle is SkipReason.MISSING:
            checks = [expect(0, "EXISTS", key), expect(job.token, "ZSCORE", index, job.id)]
            return Write(checks, commands)
        checks = [expect(job.token, "HMGET", key, *TOKEN)]
        if job.state not in PARKED:
            commands.insert(0, ("HINCRBY", keys.of("enqueue", fields.queue), "exited", 1))
            lines = (
                _pending_key(keys, *fields[:3]),
                keys.of("avail", *fields[:2]),
                keys.of("sched"),
            )
            commands += [("ZREM", each, job.id) for each in lines]
        sets = [keys.of(name, fields.fingerprint) for name in ("fpi", "qjobs")]
        commands += [("SREM", each, job.id) for each in (*sets, *_tag_sets(keys, fields.tags))]
        if self._holders.get(job.id) == job.id.encode():
            checks.append(expect(job.id, "GET", self._locks[job.id]))
            commands.append(("DEL", self._locks[job.id]))
        return Write(checks, [*commands, ("DEL", key)])

    def replacement(self, job: Job, payload: bytes | None) -> Write | Skip:
        """Plan giving a job the payload and due time of its record. `payload` is the stored one."""
        keys, was, fields = self._keys, self._fields[job.id], fields_of(job.record or {})
        if job.state is State.RUNNING or payload is None:
            return Skip(SkipReason.CHANGED)
        if PayloadHash(hash(payload)) != payload_hash_of(job):
            return Skip(SkipReason.CHANGED)
        key, due_ms = keys.job(job.id), int(fields[b"scheduled_at_ms"])
        edited = (b"payload", b"schema_version", b"fingerprint")
        commands: list[Command] = [("HSET", key, *(w for n in edited for w in (n, fields[n])))]
        is_listed = job.native_state == CRASHED or job.state not in PARKED
        if is_listed and (fingerprint := fields[b"fingerprint"]) != was.fingerprint:
            sets = keys.of("qjobs" if job.native_state == CRASHED else "fpi", "")
            commands.append(("SREM", sets + was.fingerprint, job.id))
            if fingerprint:
                commands.append(("SADD", sets + fingerprint, job.id))
        if job.native_state in DEFERRED:
            commands.append(("HSET", key, "scheduled_at_ms", due_ms))
            commands += _index_waiting(keys, job.native_state, *was[:3], [due_ms, job.id])
        checks = [expect(job.token, "HMGET", key, *TOKEN), expect(payload, "HGET", key, "payload")]
        return Write(checks, commands)


def fields_of(record: Record) -> dict[bytes, bytes]:
    """Return the fields of a job's hash from its archive record."""
    if record["type"] != "hash":
        raise ValueError(record["type"])
    return pairs([from_plain(each) for each in record["value"]])


def restore(keys: Keys, job: Job) -> Write | Skip:
    """Plan recreating a job from its archive record, in the indexes that its fields name."""
    record, key = job.record or {}, keys.job(job.id)
    fields = defaultdict(bytes, fields_of(record))
    native, queue, fingerprint = text(fields[b"state"]), fields[b"queue"], fields[b"fingerprint"]
    if native not in (NATIVE_PARKED if job.state in PARKED else _WAITING):
        return Skip(SkipReason.CORRUPT)
    checks = [expect(0, "EXISTS", key, otherwise=SkipReason.PRESENT)]
    commands = key_commands(key, record)
    commands += [("SADD", each, job.id) for each in _tag_sets(keys, fields[b"tags"])]
    if native in _WAITING:
        commands.insert(0, ("HINCRBY", keys.of("enqueue", queue), "entered", 1))
        line = (queue, fields[b"partition_key"], fields[b"sticky_worker"])
        commands += _index_waiting(keys, native, *line, [int(fields[b"scheduled_at_ms"]), job.id])
        commands.append(("SADD", keys.queues, queue))
        if fingerprint:
            commands.append(("SADD", keys.of("fpi", fingerprint), job.id))
        if fields[b"unique_key"] and not integer(fields[b"unique_window_ms"]):
            lock = keys.of("unique", fields[b"unique_key"])
            checks.append(expect("", "GET", lock, otherwise=SkipReason.CONFLICT))
            commands.append(("SET", lock, job.id))
        return Write(checks, commands)
    parked_ms = integer(fields[b"finalized_at_ms"]) or 0
    retention_ms = integer(fields[b"retention_ms"]) or 0
    commands.append(("ZADD", keys.of("idx", queue, native), parked_ms, job.id))
    if native == CRASHED and fingerprint:
        commands.append(("SADD", keys.of("qjobs", fingerprint), job.id))
    elif native != CRASHED and retention_ms > 0:
        commands.append(("ZADD", keys.of("ret"), parked_ms + retention_ms, job.id))
    return Write(checks, commands)


def _pending_key(keys: Keys, queue: bytes, partition: bytes, worker: bytes) -> bytes:
    """Return the key of the sorted set that workers draw such a job from."""
    return keys.of("pending", queue, partition, *(("worker", worker) if worker else ()))


def _index_waiting(
    keys: Keys, native: str, queue: bytes, partition: bytes, worker: bytes, scored: Sequence[Word]
) -> list[Command]:
    """Return the commands that index waiting jobs. `scored` has each job's due time and id."""
    by_time = keys.of("avail", queue, partition) if native == "available" else keys.of("sched")
    indexes = (keys.of("idx", queue, native), by_time, _pending_key(keys, queue, partition, worker))
    return [
        *(("ZADD", index, *scored) for index in indexes),
        ("SADD", keys.of("pending-routes", queue, partition), worker or "*"),
        ("SADD", keys.of("parts", queue), partition),
    ]


def _tag_sets(keys: Keys, stored: bytes) -> list[bytes]:
    """Return the key of the set of each tag in a job's `tags` field."""
    tags = load_json(stored or b"[]")
    return [keys.of("tag", str(tag)) for tag in tags] if isinstance(tags, list) else []
