"""The Store for Dramatiq on Redis."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import chain
from os import fsdecode
from typing import Any

from jobctl.backends.counting import tally
from jobctl.backends.django_history import history_of
from jobctl.backends.gaps import Evidence, Gap, Unseen
from jobctl.backends.liveness import Fleet
from jobctl.backends.recent import Recent
from jobctl.backends.redis import RedisServer, RedisStore, prefix_spellings, text
from jobctl.backends.redis.connection import Denied
from jobctl.backends.redis.guard_records import RedisGuardRecords
from jobctl.backends.redis.write_plan import WritePlan
from jobctl.backends.store import Finding, Options, Store, Traits
from jobctl.common.formatting import format_duration, pluralize
from jobctl.common.option_values import duration, known_keys
from jobctl.common.program import program
from jobctl.errors import UsageError
from jobctl.formats.guard_records import from_milliseconds, storable
from jobctl.model import (
    Action,
    Call,
    Count,
    Edit,
    Job,
    Payload,
    Record,
    Repair,
    Schedule,
    Selection,
    SkipReason,
    State,
)
from jobctl.systems.dramatiq import archive_records, claims, edits, writes
from jobctl.systems.dramatiq.broker_config import BrokerConfig, actors_leading_to
from jobctl.systems.dramatiq.dead_letters import failure_record_of
from jobctl.systems.dramatiq.drain_gaps import drain_gaps
from jobctl.systems.dramatiq.job_format import location_of, parse_message, relatives
from jobctl.systems.dramatiq.keys import DEAD, DELAYED, READY, Keys
from jobctl.systems.dramatiq.namespace import Namespace
from jobctl.systems.dramatiq.reader import Scan
from jobctl.systems.dramatiq.recent import describe_finished, read_recent
from jobctl.systems.dramatiq.requeue_tracker import RequeueTracker
from jobctl.systems.dramatiq.workers import WorkerSnapshot

_DEFAULT_TTL, _DEFAULT_TIMEOUT = timedelta(days=7), timedelta(seconds=60)
_LONGEST_BARE_TTL = 366 * 86400  # seconds; more is likely to be milliseconds
_INSTALL = (
    "Call jobctl.guards.dramatiq.install(broker) in workers and producers, or add "
    "jobctl.guards.dramatiq_auto to the modules that `dramatiq` is given."
)
_SHOWN_OPTIONS = ("max_retries", "max_age", "time_limit", "min_backoff", "max_backoff")
_NO_CAUSES = "Dramatiq does not record why it gave up on a message that it never retried."


def detect(server: RedisServer, namespace: str | None, options: Options) -> list[str]:
    """Return the Dramatiq namespaces on the server, or only the named one if it exists."""
    if namespace is None:
        found = server.keyspace.search(rb":__heartbeats__$")
        return [fsdecode(key).rpartition(":")[0] for key in found]
    named = [
        each for each in prefix_spellings(namespace) if server.call("ZCARD", Keys(each).heartbeats)
    ]
    return named[:1]


def attach(server: RedisServer, namespace: str, options: Options) -> Store:
    """Return the store for a namespace, with the settings under [dramatiq]."""
    given = known_keys(options.table, ("dead_message_ttl",), "[dramatiq]").get("dead_message_ttl")
    if str(given).isdecimal() and int(str(given)) > _LONGEST_BARE_TTL:
        raise UsageError(
            f"[dramatiq] dead_message_ttl: {given} could be seconds, or milliseconds as in "
            "Dramatiq. Write it like 7d."
        )
    ttl = None if given is None else duration(given, "[dramatiq] dead_message_ttl")
    return DramatiqStore(server, namespace, ttl, options.app)


class DramatiqStore(RedisStore):
    """Reads and changes the jobs of one Dramatiq namespace."""

    redis_guard_records: RedisGuardRecords
    lua_steps = claims.STEPS

    def __init__(
        self, server: RedisServer, namespace: str, ttl: timedelta | None, app: BrokerConfig | None
    ) -> None:
        self._callbacks = app.callbacks if app else None
        timeout = (app and app.heartbeat_timeout) or _DEFAULT_TIMEOUT
        self._space = Namespace(server, namespace, _DEFAULT_TTL if ttl is None else ttl, timeout)
        self._keys, self._tracker = self._space.keys, RequeueTracker(self._space)
        self.redis_guard_records = self._space.guard_records
        self.redis_guard_records.last_worker()  # refuses a newer format
        traits = Traits(
            system="dramatiq",
            namespace=namespace,
            how_to_unschedule="take it out of the scheduler that sends it, such as periodiq",
            runs_after_requeue="one run, plus any retries that it had left",
            expiry_assumed=ttl is None,
            drain_passes=3,
            repairs=frozenset(Repair),
            refuses_writes=server.refuses_writes(namespace, runs_on_cluster=True),
        )
        super().__init__(server, traits, self._keys.heartbeats, writes.REQUEUE_COMMANDS)

    def jobs(self, selection: Selection, *, details: bool = False) -> Iterator[Job]:
        unfinished = Scan(self._space, selection, details=details).jobs()
        if State.FINISHED in selection.states and (table := history_of(self.app_store)):
            return chain(unfinished, table.jobs(selection, self.now(), self.server.timeout))
        return unfinished

    def recent(self, since: datetime) -> Recent:
        table = history_of(self.app_store)
        return read_recent(table, since, self.now(), self.server.timeout) if table else Recent()

    def unknown_keys(self) -> Iterable[bytes]:
        return self._space.unknown_keys()

    def search(self, names: frozenset[str]) -> Evidence:
        hosts = {name: actors_leading_to(name, self._callbacks or {}) for name in names}
        scan = Scan(self._space, Selection(names=names.union(*hosts.values())), details=True)
        counts = tally(chain(scan.jobs(), scan.missed()))
        # The callbacks to come have whichever version the worker will stamp.
        counts += [
            Count(name, None, State.BLOCKED, each.count, last_due_at=each.last_due_at)
            for each in counts
            for name in names
            if each.wire_name in hosts[name]
        ]
        gaps = drain_gaps(self._space, names, self._callbacks, has_jobs=scan.has_met_jobs)
        # A long key scan misses a queue whose only job changes keys meanwhile. That takes a worker.
        if (age := self.server.keyspace.age) and self._space.active_within(age):
            self.server.keyspace.forget()
        return Evidence(counts, gaps)

    def plan_writes(self, jobs: Sequence[Job], edit: Edit, *, is_preview: bool) -> WritePlan:
        return writes.WritePlanner(self._space, jobs, edit, is_preview=is_preview).plan()

    def write_jobs(self, jobs: Sequence[Job], edit: Edit) -> Mapping[str, SkipReason]:
        if edit.to is Action.QUEUE:
            self._tracker.note_requeue(jobs)
        skips = super().write_jobs(jobs, edit)
        writes.update_record_sizes(self._space, [job for job in jobs if job.id not in skips])
        return skips

    def states(self, jobs: Sequence[Job]) -> Mapping[str, State]:
        return self._tracker.states(jobs)

    def dump(self, jobs: Sequence[Job]) -> Mapping[str, Record]:
        return archive_records.dump(self._space, jobs)

    def payload_of(self, record: Record) -> Call:
        return edits.payload_of(record)

    def revised(self, job: Job, record: Record, edit: Edit, payload: Payload | None) -> Record:
        return edits.revised(record, edit, payload)

    def fleet(self) -> Fleet:
        try:
            return WorkerSnapshot(self._space).fleet()
        except Denied as error:
            return Fleet([], Gap(Unseen.WORKERS, "The workers were not read.", str(error)))

    def schedules(self) -> list[Schedule]:
        """Return the periodiq schedules that the guarded workers' actors declare."""
        names = {name for each in WorkerSnapshot(self._space).details() for name in each.periodic}
        return [Schedule(name, name, inferred=True) for name in sorted(names)]

    def store_gaps(self) -> list[Gap]:
        first = "Give" if self.redis_guard_records.last_worker() else f"{_INSTALL} Or give"
        remedy = f"{first} --registry for a verdict."
        return [*super().store_gaps(), Gap(Unseen.FAILURE_CAUSES, _NO_CAUSES, remedy)]

    def describe(self, job: Job) -> dict[str, Any]:
        if job.state is State.FINISHED:
            return describe_finished(job)
        keys, (queue, part, redis_id) = self._keys, location_of(job).address
        raw, record = self.server.pipeline(
            [
                ("HGET", keys.messages(queue, part), redis_id),
                ("HGET", keys.failure_records(queue), redis_id),
            ]
        )
        fields, _ = parse_message(raw)
        options = fields["options"] if isinstance(fields, dict) and not job.host_state else {}
        details = {name: options[name] for name in _SHOWN_OPTIONS if type(options.get(name)) is int}
        details["redis_message_id"] = text(redis_id)
        events = (
            ("enqueued", job.enqueued_at),
            ("last retried", from_milliseconds(options.get("requeue_timestamp"))),
            ("parked", job.failed_at),
        )
        details["history"] = [{"at": at, "event": event} for event, at in events if at]
        failure = failure_record_of(location_of(job).score, record) if part == DEAD else None
        if isinstance(stored := failure.traceback if failure else options.get("traceback"), str):
            details["traceback"] = storable(stored)
        if isinstance(fields, dict):
            details |= relatives(job, fields)
        return details

    def examine(self) -> list[Finding]:
        text = f"Dead letters are deleted after {format_duration(self._space.dead_message_ttl)}"
        retention = Finding("retention", "ok", f"{text}.")
        if self.traits.expiry_assumed:
            fix = "Give the broker as --registry, or set dead_message_ttl under [dramatiq]."
            retention = Finding("retention", "note", f"{text}, by default.", fix)
        return [
            *super().examine(),
            self.redis_guard_records.examine(_INSTALL),
            retention,
            *self._examine_queues(),
        ]

    def _examine_queues(self) -> Iterator[Finding]:
        """Yield findings on jobs that silent workers hold, and on queues that no worker reads."""
        space, snapshot = self._space, WorkerSnapshot(self._space)
        fleet = snapshot.fleet()
        if held := sum(len(space.claims(part, snapshot.is_silent)) for part in (READY, DELAYED)):
            fix = (
                f"Dramatiq frees them on about one fetch in 1,000. Use {program()} requeue "
                "--stalled."
            )
            yield Finding("queues", "problem", f"A silent worker holds {pluralize(held)}.", fix)
        if not fleet.gap and all(each.guarded for each in fleet.live):
            return
        # The queues of a worker without the guard are not known, so this is a hint and no proof.
        read = {queue for worker, queue in space.claim_holders() if not snapshot.is_silent(worker)}
        idle = sorted(space.queues - {queue.removesuffix(DELAYED) for queue in read})
        lengths = self.server.each("LLEN", [self._keys.index(queue, READY) for queue in idle])
        for queue, waiting in zip(idle, lengths, strict=True):
            if waiting:
                what = f"No worker holds a job of '{text(queue)}', which has {waiting:,} waiting."
                fix = "A worker serves only the queues that its actors declare."
                yield Finding("queues", "note", what, fix)
