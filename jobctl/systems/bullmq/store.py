"""The Store for BullMQ, which also reads the queues of Bull."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from functools import cached_property
from itertools import islice
from os import fsencode
from typing import Any

from jobctl.backends.counting import tally
from jobctl.backends.gaps import Evidence, Gap, Unseen
from jobctl.backends.liveness import Fleet
from jobctl.backends.recent import Recent
from jobctl.backends.redis import RedisServer, RedisStore, pairs, prefix_spellings, text
from jobctl.backends.redis.write_plan import WritePlan
from jobctl.backends.store import Finding, Options, Store, Traits
from jobctl.common.formatting import format_duration
from jobctl.common.option_values import stated_retention
from jobctl.common.redaction import redact
from jobctl.errors import JobctlError, WriteRefused
from jobctl.formats.guard_records import from_milliseconds, storable
from jobctl.formats.payload import load_json
from jobctl.model import (
    Action,
    Bundle,
    Call,
    Edit,
    Job,
    Losses,
    Payload,
    Queue,
    Record,
    Repair,
    Schedule,
    Selection,
    State,
)
from jobctl.systems.bullmq import (
    archive_records,
    bundles,
    drain_gaps,
    edits,
    flows,
    pausing,
    recent,
    workers,
    writes,
)
from jobctl.systems.bullmq.events import QueueEvents, read_events
from jobctl.systems.bullmq.job_format import location_of
from jobctl.systems.bullmq.keys import Namespace, find_prefixes
from jobctl.systems.bullmq.old_queues import old_queues
from jobctl.systems.bullmq.reader import Scan
from jobctl.systems.bullmq.retention import Retention
from jobctl.systems.bullmq.schedules import read_schedules

_NEWEST_RELEASE = 6
_MOST_CHILDREN = 1000  # that `show` lists
_MOST_LOG_LINES, _LONGEST_LOG_LINE = 100, 2000
_TOO_OLD = "These queues are in use by Bull, or by BullMQ 4 or earlier. Changes need BullMQ 5 or 6."
_PAUSE_TOO_OLD = (
    "This queue is in use by BullMQ 4 or earlier, so call its own queue.pause() or queue.resume()."
)
_UNROUTED = Gap(
    Unseen.UNROUTED_JOBS,
    "BullMQ gives a job of any name to its queue's processor, which may complete it unrun.",
    "Give --registry, so that such jobs are found.",
)
_SHOWN = {"priority": b"priority", "starts": b"ats", "stalls": b"stc", "parent": b"parentKey"}
# Applications make these from payload values.
_PRIVATE = {"options": b"opts", "deduplication_id": b"deid", "progress": b"progress"}


def detect(server: RedisServer, namespace: str | None, options: Options) -> list[str]:
    """Return the key prefixes that have queues, or only the named one if it has any."""
    if namespace is not None:
        return [name for name in prefix_spellings(namespace) if Namespace(server, name).queues][:1]
    return find_prefixes(server)


def attach(server: RedisServer, namespace: str, options: Options) -> Store:
    """Return the store for a key prefix, with the settings under [bullmq]."""
    return BullMQStore(server, namespace, stated_retention(options.table, "bullmq"))


class BullMQStore(RedisStore):
    """Reads and changes the jobs of the BullMQ queues under one key prefix."""

    lua_steps = writes.STEPS

    def __init__(self, server: RedisServer, namespace: str, retention: timedelta | None) -> None:
        self._space, self._retention = Namespace(server, namespace), retention
        self._newer = _newer_release({each.release for each in self._space.queues.values()})
        self._rules = Retention(self._space, retention)
        self._counters = drain_gaps.Counters()
        self._events: dict[bytes, QueueEvents] | None = None  # as the last search read them
        self._period: tuple[datetime, dict[bytes, QueueEvents]] | None = None
        self._old_queues = old = old_queues(self._space)
        self._planner = writes.WritePlanner(self._space, old)
        refusal = server.refuses_writes(namespace, runs_on_cluster=True)
        if self._newer:
            refusal = refusal or f"{self._newer} Upgrade jobctl."
        is_too_old = not refusal and bool(old) and old == self._space.queues.keys()
        traits = Traits(
            "bullmq",
            namespace,
            runs_after_requeue="the attempts that it had left, and at least one run",
            can_reset_attempts=True,
            reclaims=True,
            retries_unrouted=True,
            repairs=frozenset(Repair) - {Repair.QUEUE},
            can_pause=True,
            can_only_pause=is_too_old,
            can_unschedule=True,
            how_to_unschedule="call the queue's removeJobScheduler or removeRepeatableByKey",
            refuses_writes=_TOO_OLD if is_too_old else refusal,
        )
        key = min(self._space.queues, default=self._space.prefix) + b"meta"
        super().__init__(server, traits, key, writes.REQUEUE_COMMANDS)

    def renew(self) -> None:
        super().renew()
        self._space.find_queues()
        self._events = None
        self._rules = Retention(self._space, self._retention)

    def jobs(self, selection: Selection, *, details: bool = False) -> Iterator[Job]:
        return Scan(self._space, details=details, retention=self._rules).jobs(selection)

    def search(self, names: frozenset[str]) -> Evidence:
        scan = Scan(self._space, details=True)
        counts = tally(scan.jobs(Selection(names=names, states=frozenset(State))))
        counts += tally(scan.missed(names))
        self._events = events = read_events(self._space)
        gone, gaps = drain_gaps.find_traces(self._space, events, self._counters, names, counts)
        if self._newer:
            gaps = [Gap(Unseen.QUEUES, self._newer, "Upgrade jobctl."), *gaps]
        return Evidence([*counts, *gone], gaps)

    def fleet(self) -> Fleet:
        return workers.fleet(self._space)

    def queues(self) -> list[Queue]:
        return [Queue(each.name, each.is_paused) for each in self._space.queues.values()]

    def set_paused(self, queue: str, is_paused: bool) -> bool:
        queues, base = self._space.queues, self._space.prefix + fsencode(queue) + b":"
        # A queue that has no keys yet is taken to be like the others.
        alike = [queues[base]] if base in queues else queues.values()
        is_bull = all(each.is_bull for each in alike)
        if base in self._old_queues and not is_bull:
            raise WriteRefused(_PAUSE_TOO_OLD)
        return pausing.set_paused(self.server, base, is_paused, is_bull=is_bull)

    def dropped(self, since: datetime) -> Losses:
        space, events = self._space, self._events_since(since)
        return Losses(
            recent.dropped(space, events, since), recent.deleted_failures(space, events, since)
        )

    def recent(self, since: datetime) -> Recent:
        return recent.read_recent(self._space, self._events_since(since), since)

    def _events_since(self, since: datetime) -> dict[bytes, QueueEvents]:
        """Return the events. Two questions in a row about one period share a read."""
        if self._events:
            return self._events
        if not self._period or self._period[0] != since:
            self._period = since, read_events(self._space, since)
        return self._period[1]

    def unknown_keys(self) -> Iterator[bytes]:
        return self._space.unknown_keys()

    def schedules(self) -> list[Schedule]:
        return read_schedules(self._space)

    def store_gaps(self) -> list[Gap]:
        return [*super().store_gaps(), _UNROUTED]

    def describe(self, job: Job) -> dict[str, Any]:
        key = location_of(job).key
        stored, lines, total = self.server.pipeline(
            [
                ("HGETALL", key),
                ("LRANGE", key + b":logs", -_MOST_LOG_LINES, -1),
                ("LLEN", key + b":logs"),
            ]
        )
        fields = pairs(stored)
        details: dict[str, Any] = {k: text(fields[f]) for k, f in _SHOWN.items() if f in fields}
        details["private"] = {k: text(fields[f]) for k, f in _PRIVATE.items() if f in fields}
        if isinstance(stacks := load_json(fields.get(b"stacktrace", b"")), list) and stacks:
            details["traceback"] = storable(str(stacks[-1]))
        if job.state is State.FINISHED:
            details["finished_at"] = from_milliseconds(fields.get(b"finishedOn"))
        if lines:
            details["log"] = [_log_line(line) for line in lines]
            details["log_lines"] = total
        return details | self._relatives(key, fields.get(b"parentKey"))

    def _relatives(self, key: bytes, parent: bytes | None) -> dict[str, Any]:
        """Return a job's `parents` and `children`, for `describe`."""
        space = self._space
        children = dict(islice(flows.children_of(space, key), _MOST_CHILDREN))
        parents = [parent] if parent else []
        keys = [each for each in (*parents, *children) if each.startswith(space.prefix)]
        stored = {job.id: job for job in Scan(space, details=False).jobs_at(keys)}

        def relative(key: bytes) -> dict[str, Any]:
            if not key.startswith(space.prefix):  # it is in another namespace, and was not read
                return {"id": text(key), "wire_name": None, "state": None}
            if job := stored.get(space.job_id(key)):
                return {"id": job.id, "wire_name": job.wire_name, "state": job.state}
            state = State.FINISHED if children.get(key) else "gone"
            return {"id": space.job_id(key), "wire_name": None, "state": state}

        found = {"parents": list(map(relative, parents)), "children": list(map(relative, children))}
        return {name: each for name, each in found.items() if each}

    def examine(self) -> list[Finding]:
        if self._retention:
            kept = Finding(
                "retention", "ok", f"Failed jobs stay for {format_duration(self._retention)}."
            )
        else:
            assumed = (
                "Failed jobs are assumed to stay, unless a job in their queue has removeOnFail."
            )
            fix = "If the workers' removeOnFail has an age, set retention under [bullmq]."
            kept = Finding("retention", "note", assumed, fix)
        return [*super().examine(), kept]

    def states(self, jobs: Sequence[Job]) -> Mapping[str, State]:
        found = Scan(self._space, details=False).jobs_at(location_of(job).key for job in jobs)
        return {job.id: job.state for job in found if job.state is not State.FINISHED}

    def bundles(self, jobs: Sequence[Job], action: Action) -> Iterable[Bundle]:
        return bundles.find(self._space, jobs) if action is Action.DELETE else ()

    def plan_writes(self, jobs: Sequence[Job], edit: Edit, *, is_preview: bool) -> WritePlan:
        return self._planner.plan(jobs, edit, is_preview=is_preview)

    def dump(self, jobs: Sequence[Job]) -> Mapping[str, Record]:
        return archive_records.dump(self._space, jobs)

    def payload_of(self, record: Record) -> Call:
        return edits.payload_of(record)

    def revised(self, job: Job, record: Record, edit: Edit, payload: Payload | None) -> Record:
        return edits.revised(record, edit, payload, self._planned_at)

    @cached_property
    def _planned_at(self) -> datetime:
        return self.now()


def _log_line(stored: bytes) -> str:
    """Return a line of `job.log()`, cut short if it is long."""
    # Passwords go first, since the cut could take away what marks one.
    line = redact(text(stored))
    return line if len(line) <= _LONGEST_LOG_LINE else line[:_LONGEST_LOG_LINE] + "..."


def _newer_release(releases: set[str]) -> str | None:
    """Return a sentence about a release that is newer than jobctl knows. Refuse BullMQ Pro."""
    for release in sorted(releases):
        if release.startswith("bullmq-pro:"):
            raise JobctlError("jobctl does not support BullMQ Pro, whose groups it cannot read.")
        if (found := re.match(r"bullmq:(\d{1,4})\.", release)) and int(found[1]) > _NEWEST_RELEASE:
            return f"A queue is in use by BullMQ {found[1]}, which is newer than jobctl knows."
    return None
