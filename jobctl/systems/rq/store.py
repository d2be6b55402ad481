"""RQ behind the Store protocol."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from os import fsdecode
from typing import Any

from jobctl.backends.counting import tally
from jobctl.backends.redis import pairs, spellings, text
from jobctl.backends.redis.ledger import GuardLedger
from jobctl.backends.redis.legacy import RedisServer, RedisStore, glob_escape, landmark
from jobctl.backends.store import BlindSpot, Finding, Options, Preview, Store, Traits
from jobctl.backends.wording import unserved_note
from jobctl.model import (
    Count,
    Destination,
    Edit,
    Job,
    Record,
    Schedule,
    Selection,
    Skip,
    State,
    Traffic,
)
from jobctl.systems.rq import failures, moves, releases
from jobctl.systems.rq.keys import Keys, entry_time
from jobctl.systems.rq.reading import Reading, host_id, queue_names
from jobctl.systems.rq.schedules import read_schedules
from jobctl.values import known_keys

_QUEUE_SETS = landmark(rb":queues$")
_SHOWN_FIELDS = (
    *("created_at", "started_at", "worker_name", "timeout", "ttl", "failure_ttl", "retries_left"),
    *("repeats_left", "dependency_ids", "group_id", "success_callback_name"),
    *("failure_callback_name", "stopped_callback_name"),
)
# A rate limit's key is often made of a payload value, such as a customer's id.
_PRIVATE_FIELDS = ("description", "rate_limit_key")


class RqStore(RedisStore):
    def __init__(self, server: RedisServer, namespace: str) -> None:
        self._keys = Keys(namespace)
        self._ledger = self.ledger = GuardLedger(server.server, self._keys.prefix)
        self._last_read: Reading | None = None
        self._noted_queues: set[str] = set()
        traits = Traits(
            system="rq",
            namespace=namespace,
            runs_after_requeue="one run, plus any retries that it had left",
            refuses_writes=server.refuses_writes(namespace, runs_on_cluster=True),
        )
        super().__init__(server, traits, self._keys.queues, moves.REQUEUE_COMMANDS)

    def _read(self, selection: Selection) -> Reading:
        self._last_read = Reading(self.server, self._keys, selection)
        return self._last_read

    def jobs(self, selection: Selection, *, details: bool = False) -> Iterator[Job]:
        return self._read(selection).jobs()

    def count(self, selection: Selection, *, timed: bool) -> list[Count]:
        return tally(self.jobs(selection)) if timed else self._read(selection).counts()

    def states(self, jobs: Sequence[Job]) -> Mapping[str, State]:
        return Reading(self.server, self._keys, Selection()).states([job.id for job in jobs])

    def schedules(self) -> list[Schedule]:
        return read_schedules(self.server, self._keys)

    def traffic(self) -> list[Traffic]:
        return self._ledger.traffic()

    def late_spots(self) -> list[BlindSpot]:
        return [each for each in self.blind_spots() if each.hides == "other"]

    def blind_spots(self) -> list[BlindSpot]:
        unseen = ["An `rq cron` definition that has not yet fired, while its scheduler is stopped."]
        if self._last_read and self._last_read.saw_repeats:
            unseen.append("The last run of a repeating job: its due time is that of its next run.")
        return [*super().blind_spots(), *(BlindSpot("other", what) for what in unseen)]

    def describe(self, job: Job) -> dict[str, Any]:
        names = (*_SHOWN_FIELDS, *_PRIVATE_FIELDS)
        reply = self.server.call("HMGET", self._keys.job + host_id(job), *names) or ()
        details: dict[str, Any] = {n: text(v) for n, v in zip(names, reply, strict=False) if v}
        details["private"] = {n: details.pop(n) for n in _PRIVATE_FIELDS if n in details}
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
        findings.append(self._ledger.examine("rq worker --worker-class jobctl.guards.rq.Worker"))
        versions = _worker_releases(server, keys)
        running = f"Workers run RQ {', '.join(versions)}." if versions else "No worker is running."
        findings.append(Finding("rq", "ok" if versions else "note", running))
        if server.call("EXISTS", keys.of(b"suspended")):
            findings.append(Finding("workers", "problem", "Workers are suspended.", "rq resume"))
        queued = self._queued_by_origin()
        for name in sorted({*queue_names(server, keys), *queued}):
            findings += self._examine_queue(name, queued[name])
        return findings

    def _queued_by_origin(self) -> Counter[bytes]:
        pages = self.server.scan(glob_escape(self._keys.job) + b"*")
        batches = self.server.stream("HMGET", pages, "status", "origin")
        rows = (row for _, rows in batches for row in rows if row)
        return Counter(origin for status, origin in rows if status == b"queued" and origin)

    def _examine_queue(self, name: bytes, queued: int) -> Iterator[Finding]:
        call, keys, queue = self.server.call, self._keys, text(name)
        listed = sum(call("LLEN", keys.queue + name + end) or 0 for end in (b"", b":intermediate"))
        is_served = self._is_served(name)
        if listed and not is_served:
            what = f"No worker serves the queue '{queue}', whose length is {listed}."
            yield Finding("queues", "problem", what, "Start an rq worker on that queue.")
        # Beside a worker, the two numbers are of different moments.
        if queued > listed and not is_served:
            what = f"The queue '{queue}' lists {listed} of its {queued} queued jobs."
            fix = "A worker died as it took the others. Enqueue them again with Queue.enqueue_job."
            yield Finding("queues", "problem", what, fix)
        if call("ZCARD", keys.of(b"scheduled", name)) and not call(
            "EXISTS", keys.of(b"scheduler-lock", name)
        ):
            what = f"No scheduler serves the queue '{queue}', so its scheduled jobs stay put."
            yield Finding("queues", "problem", what, "Start a worker with --with-scheduler.")

    def _is_served(self, queue: bytes) -> bool:
        pages = self.server.members(self._keys.of(b"workers", queue))
        return any(len(self.server.absent(page)) < len(page) for page in pages)

    def preview(self, jobs: Sequence[Job], edit: Edit) -> Preview:
        if edit.to is not Destination.QUEUE:
            return Preview({})
        notes = []
        for queue in sorted({job.queue or "" for job in jobs} - self._noted_queues):
            self._noted_queues.add(queue)
            if not self._is_served(queue.encode()):
                notes.append(unserved_note(queue))
        if any(job.reason == "success-callback" for job in jobs):
            notes.append(
                "Jobs whose success callback failed have done their work, and will repeat it."
            )
        return Preview({}, notes)

    def requeue(self, jobs: Sequence[Job], *, reset_attempts: bool) -> Mapping[str, Skip]:
        return moves.requeue(self.server, self._keys, jobs)

    def dump(self, jobs: Sequence[Job]) -> Mapping[str, Record]:
        return moves.dump(self.server, self._keys, jobs)

    def discard(self, jobs: Sequence[Job]) -> Mapping[str, Skip]:
        return moves.discard(self.server, self._keys, jobs)

    def restore(self, records: Mapping[str, Record]) -> Mapping[str, Skip]:
        return moves.restore(self.server, self._keys, records)


def detect(server: RedisServer, namespace: str | None, options: Options) -> list[str]:
    server = RedisServer(server)
    if namespace is None:
        prefixes = [fsdecode(key).removesuffix(":queues") for key in server.search(_QUEUE_SETS)]
        return [prefix for prefix in prefixes if _holds_rq(server, Keys(prefix))]
    return [prefix for prefix in spellings(namespace) if _holds_rq(server, Keys(prefix))][:1]


def _holds_rq(server: RedisServer, keys: Keys) -> bool:
    # Other systems have a set of this name too, but only RQ's members are whole keys.
    return any(key.startswith(keys.queue) for page in server.members(keys.queues) for key in page)


def _worker_releases(server: RedisServer, keys: Keys) -> list[str]:
    workers = [key for page in server.members(keys.of(b"workers")) for key in page]
    return sorted({text(each) for each in server.each("HGET", workers, "version") if each})


def attach(server: RedisServer, namespace: str, options: Options) -> Store:
    server = RedisServer(server)
    known_keys(options.table, (), "[rq]")
    for version in _worker_releases(server, Keys(namespace)):
        releases.require_supported(version)
    return RqStore(server, namespace)
