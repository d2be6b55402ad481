"""What each edit writes, modelled on the admin script of Headgate 0.1.10."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from jobctl.backends.redis import Command, RedisServer, Write, expect, pairs, text, walks
from jobctl.backends.redis.link import Denied
from jobctl.backends.redis.records import from_plain, key_commands
from jobctl.backends.redis.writes import write
from jobctl.batches import batched
from jobctl.formats.payload import load_json
from jobctl.model import Job, Skip
from jobctl.spill import IdTally
from jobctl.systems.headgate import obstacles
from jobctl.systems.headgate.jobs import CRASHED, NATIVE_PARKED, integer
from jobctl.systems.headgate.redis_reading import TOKEN, Keys

REQUEUE_COMMANDS = ("SET", "HSET", "HDEL", "HINCRBY", "SADD", "SREM", "ZADD", "ZREM", "DEL", "TIME")

_STEP = 250  # jobs in one write, during which Redis serves nobody else
_CAN_GROW = re.compile(rb"0|[1-9][0-9]{0,17}").fullmatch  # or else HINCRBY fails


class _Fields(NamedTuple):
    """Of a job's hash, by their own names. They say which other keys list the job."""

    queue: bytes
    partition_key: bytes
    sticky_worker: bytes
    fingerprint: bytes
    deadline_ms: bytes
    unique_key: bytes
    unique_window_ms: bytes
    tags: bytes


class Parked:
    """A batch of parked jobs as they are now. Each write checks again what it relies on."""

    def __init__(self, server: RedisServer, keys: Keys, jobs: Sequence[Job]) -> None:
        self._server, self._keys, self._jobs = server, keys, jobs
        self._now_ms = int(server.now().timestamp() * 1000)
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

    def skips(self, claimed: IdTally) -> dict[str, Skip]:
        """What a requeue would meet."""
        prints = [fields.fingerprint for fields in self._fields.values()]
        listed = prints and self._server.call("SMISMEMBER", self._keys.of("quarantine"), *prints)
        found = {}
        for job, is_blocked in zip(self._jobs, listed or [0] * len(prints), strict=True):
            is_overdue = 0 < (integer(self._fields[job.id].deadline_ms) or 0) <= self._now_ms
            lock = self._locks.get(job.id)
            if is_overdue or is_blocked or lock:
                is_held = self._holders.get(job.id) not in (None, job.id.encode())
                found[job.id] = obstacles.Hindrance(is_overdue, bool(is_blocked), lock, is_held)
        return obstacles.skips(self._jobs, found, claimed)

    def requeue(self) -> dict[str, Skip]:
        skipped = self.skips(IdTally()) | self._uncountable()
        bundles = obstacles.bundles(self._jobs)
        listed, crashed = self._listed_and_crashed(bundles)
        skipped |= obstacles.held_back(bundles, crashed, skipped)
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

    def _write(self, writes: dict[str, Write]) -> dict[str, Skip]:
        return write(self._server, self._keys.queues, writes)

    def _uncountable(self) -> dict[str, Skip]:
        queues = list({fields.queue for fields in self._fields.values()})
        rows = self._server.each("HMGET", [self._keys.of("enqueue", q) for q in queues], "entered")
        sound = {q for q, n in zip(queues, rows, strict=True) if n and _CAN_GROW(n[0] or b"0")}
        return {i: Skip.CORRUPT for i, fields in self._fields.items() if fields.queue not in sound}

    def _listed_and_crashed(
        self, fingerprints: Iterable[str]
    ) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        """By fingerprint: the ids that its set lists, and those that are crashed jobs indeed."""
        name_of = {self._keys.of("qjobs", name): name for name in fingerprints}
        listed, crashed = defaultdict(list), defaultdict(list)
        for pages in walks.sets(self._server, name_of):
            found = [(name_of[key], text(each)) for key, page in pages.items() for each in page]
            states = self._server.each("HGET", [self._keys.job(i) for _, i in found], "state")
            for (name, job_id), state in zip(found, states, strict=True):
                listed[name].append(job_id)
                if state == CRASHED.encode():
                    crashed[name].append(job_id)
        return listed, crashed

    def _release(self, fingerprint: str, jobs: list[Job], listed: int) -> dict[str, Skip]:
        """Each step checks that no job has joined the rest."""
        crashed = self._keys.of("qjobs", fingerprint)
        for done in range(0, len(jobs), _STEP):
            checks, commands = self._enqueue(jobs[done : done + _STEP])
            forget: Command = ("DEL", self._keys.of("qmeta", fingerprint))
            if done + _STEP >= len(jobs):
                forget = (*forget, crashed)  # which may still list jobs that are gone
            step = Write([*checks, expect(listed - done, "SCARD", crashed)], [*commands, forget])
            if refused := self._write({fingerprint: step}):
                return {job.id: refused[fingerprint] for job in jobs[done:]}
        return {}

    def _enqueue(self, jobs: Sequence[Job]) -> Write:
        """Moves all of `jobs`, or none."""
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
                checks.append(expect(holder, "GET", lock, otherwise=Skip.CONFLICT))
                commands.append(("SET", lock, job.id))
        for (native, queue, partition, worker), ids in lines.items():
            scored = [word for job_id in ids for word in (now, job_id)]
            sticky = ("worker", worker) if worker else ()
            # First, since it is the one command that a stored value can make fail.
            commands.insert(0, ("HINCRBY", keys.of("enqueue", queue), "entered", len(ids)))
            commands += [
                ("ZREM", keys.of("idx", queue, native), *ids),
                ("ZREM", keys.of("ret"), *ids),
                ("ZADD", keys.of("idx", queue, "available"), *scored),
                ("ZADD", keys.of("avail", queue, partition), *scored),
                ("ZADD", keys.of("pending", queue, partition, *sticky), *scored),
                ("SADD", keys.of("pending-routes", queue, partition), worker or "*"),
                ("SADD", keys.of("parts", queue), partition),
                ("ZADD", keys.of("metricparts", queue), now, partition),
            ]
        return Write(checks, commands)

    def discard(self, job: Job) -> Write:
        keys, fields = self._keys, self._fields[job.id]
        key, index = keys.job(job.id), keys.of("idx", job.queue or "", job.native_state)
        commands: list[Command] = [("ZREM", each, job.id) for each in (index, keys.of("ret"))]
        if job.obstacle is Skip.MISSING:
            checks = [expect(0, "EXISTS", key), expect(job.token, "ZSCORE", index, job.id)]
            return Write(checks, commands)
        checks = [expect(job.token, "HMGET", key, *TOKEN)]
        sets = [keys.of(name, fields.fingerprint) for name in ("fpi", "qjobs")]
        commands += [("SREM", each, job.id) for each in (*sets, *_tag_sets(keys, fields.tags))]
        if self._holders.get(job.id) == job.id.encode():
            checks.append(expect(job.id, "GET", self._locks[job.id]))
            commands.append(("DEL", self._locks[job.id]))
        return Write(checks, [*commands, ("DEL", key)])


def restore(keys: Keys, job: Job) -> Write | Skip:
    """A job's hash says which indexes list it."""
    record, key = job.record or {}, keys.job(job.id)
    fields = pairs([from_plain(each) for each in record["value"]])
    native = text(fields[b"state"])
    if record["type"] != "hash" or native not in NATIVE_PARKED:
        return Skip.CORRUPT
    parked_ms = integer(fields.get(b"finalized_at_ms")) or 0
    retention_ms = integer(fields.get(b"retention_ms")) or 0
    commands = key_commands(key, record)
    commands.append(("ZADD", keys.of("idx", fields.get(b"queue", b""), native), parked_ms, job.id))
    if native == CRASHED and fields.get(b"fingerprint"):
        commands.append(("SADD", keys.of("qjobs", fields[b"fingerprint"]), job.id))
    elif native != CRASHED and retention_ms > 0:
        commands.append(("ZADD", keys.of("ret"), parked_ms + retention_ms, job.id))
    commands += [("SADD", each, job.id) for each in _tag_sets(keys, fields.get(b"tags", b""))]
    return Write([expect(0, "EXISTS", key, otherwise=Skip.PRESENT)], commands)


def _tag_sets(keys: Keys, stored: bytes) -> list[bytes]:
    tags = load_json(stored or b"[]")
    return [keys.of("tag", str(tag)) for tag in tags] if isinstance(tags, list) else []
