"""Celery behind the Store protocol."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from os import fsdecode, fsencode
from typing import Any

from jobctl.backends.counting import tally
from jobctl.backends.gaps import Evidence, Gap, Unseen
from jobctl.backends.liveness import Fleet
from jobctl.backends.redis import RedisServer, RedisStore, Write, list_removal
from jobctl.backends.redis.guard_records import RedisGuardRecords
from jobctl.backends.store import Finding, Options, Preview, Store, Traits
from jobctl.common.batches import BATCH, batched
from jobctl.common.disk_collections import IdCounter
from jobctl.common.option_values import format_duration, pluralize
from jobctl.formats.guard_records import STATS_KEY
from jobctl.formats.unicode import valid_unicode
from jobctl.model import (
    PARKED,
    Action,
    Call,
    Dropped,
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
from jobctl.systems.celery import writes
from jobctl.systems.celery.fleet_check import asked_fleet
from jobctl.systems.celery.held import VISIBILITY
from jobctl.systems.celery.messages import read_message
from jobctl.systems.celery.namespace import Namespace, Settings, binding_keys
from jobctl.systems.celery.parked import read_parked
from jobctl.systems.celery.reader import Scan
from jobctl.systems.celery.redbeat import read_redbeat
from jobctl.systems.celery.results import Results, read_results
from jobctl.systems.celery.taking import Refusal, Taking
from jobctl.systems.celery.workers import WorkerSnapshot

_INSTALL = "Add jobctl.guards.celery.install(app) to the application."
_SHOWN_FIELDS = ("root_id", "parent_id", "group", "origin", "expires")
_CENSUS_LIFE = 2.0  # seconds for which one command's several reads share a census
_BEAT = Gap(
    Unseen.SCHEDULES,
    "Beat's schedule is in the application's code.",
    "Give the app as --registry, or add --ignore schedules.",
    is_in_code=True,
)
_SEALED = Gap(
    Unseen.FOLLOW_UP_JOBS,
    "Some messages cannot be opened, and may hold chains.",
    "Give the app as --registry, or add --ignore unseen.",
)
_LIFELESS = Gap(
    Unseen.QUEUES,
    "Nothing here shows a live queue: no job, and no worker.",
    "Check the URL's database number, or add --ignore unseen.",
)
_TRACELESS = Gap(
    Unseen.RECENT_ENQUEUES,
    "Without the guard, a task that has just run leaves no trace.",
    "Once no code sends it, add --quiet-for 0.",
)
_UNANSWERED = Gap(
    Unseen.RUNNING_JOBS, "A worker did not say what it holds.", "Try again, or add --ignore unseen."
)


def detect(server: RedisServer, namespace: str | None, options: Options) -> list[str]:
    settings = Settings.read(options.table)
    found = sorted(map(fsdecode, binding_keys(server)))
    if (wanted := settings.global_keyprefix if namespace is None else namespace) is not None:
        # People also type the prefix without the colon that ends it.
        found = [each for each in (wanted, f"{wanted}:") if each in found][:1]
    return [each for each in found if Namespace(server, each, settings).holds_celery()]


def detect_by_content(server: RedisServer, namespace: str | None, options: Options) -> list[str]:
    """Clients in other languages push their tasks without declaring a queue."""
    settings = Settings.read(options.table)
    wanted = (settings.global_keyprefix if namespace is None else namespace) or ""
    spellings = (f"{wanted}:", wanted) if wanted else ("",)
    return [each for each in spellings if Namespace(server, each, settings).unbound_lists()][:1]


def attach(server: RedisServer, namespace: str, options: Options) -> Store:
    key = fsencode(namespace) + STATS_KEY.encode()
    stated = server.call("HGET", key, VISIBILITY) or b""
    of_guard = {"visibility_timeout": f"{int(stated)}s"} if stated.isdigit() else {}
    space = Namespace(server, namespace, Settings.read({**of_guard, **options.table}), options.app)
    return CeleryStore(space, namespace, asks_workers=options.ask_workers)


class CeleryStore(RedisStore):
    ledger: RedisGuardRecords

    def __init__(self, space: Namespace, namespace: str, *, asks_workers: bool) -> None:
        self._space, self._asks_workers, server = space, asks_workers, space.server
        self._known_results: Results | None = None
        self._known_census: WorkerSnapshot | None = None
        self._taken_out: Counter[bytes] = Counter()
        self._known_ids: IdCounter | None = None
        self._are_all_heard = False
        self.ledger = RedisGuardRecords(server, space.prefix)
        traits = Traits(
            system="celery",
            namespace=namespace,
            runs_after_requeue="one run, plus any retries that it had left",
            can_reset_attempts=True,
            redelivers_after=space.settings.visibility_timeout,
            drops_unrouted=True,
            repairs=frozenset(Repair),
            drain_passes=3,
            internal_names=("celery.",),
            refuses_writes=server.refuses_writes(namespace, runs_on_cluster=False),
        )
        super().__init__(server, traits, space.parked, writes.REQUEUE_COMMANDS)

    def renew(self) -> None:
        super().renew()
        old = self._space
        self._space = Namespace(self.server, self.traits.namespace, old.settings, old.habits)
        self._known_results = self._known_census = self._known_ids = None
        self._are_all_heard = False

    def _census(self, life: float = _CENSUS_LIFE) -> WorkerSnapshot:
        if not self._known_census or time.monotonic() - self._known_census.taken_at >= life:
            self._known_census = WorkerSnapshot(
                self._space, self.ledger, asks_workers=self._asks_workers
            )
        return self._known_census

    def jobs(self, selection: Selection, *, details: bool = False) -> Iterator[Job]:
        return Scan(self._space, self._census(0), selection, details=details).jobs()

    def search(self, names: frozenset[str]) -> Evidence:
        census = self._census(0)
        reading = Scan(self._space, census, Selection(names=names), details=True)
        counts = tally(reading.jobs())
        if not any(each.wire_name for each in counts):
            counts += tally(reading.missed())
        memory = census.unseen_jobs() if reading.all_workers_accounted_for else [_UNANSWERED]
        # Once is enough, since the passes that follow see what a worker has recorded meanwhile.
        is_open = not names <= {each.wire_name for each in counts}
        if is_open and not (self._are_all_heard or any(gap.step for gap in memory)):
            memory += (unheard := census.unheard())
            self._are_all_heard = not unheard
        is_live = self.home or reading.saw_job or census.shows_life()
        gaps = [] if is_live else [_LIFELESS]
        gaps += memory + census.guard_failures() + self._message_gaps(reading) + self._beat_gaps()
        if census.has_unguarded or not self.ledger.last_worker():
            gaps.append(_TRACELESS)
        return Evidence(counts, gaps)

    def _message_gaps(self, reading: Scan) -> list[Gap]:
        """Return a gap for each kind of message whose chain steps could not be read."""
        gaps = [_SEALED] if reading.saw_sealed else []
        if reading.untold:
            what = (
                f"Unguarded workers do not tell what follows {pluralize(reading.untold, 'task')}."
            )
            step = "If this name is never a step, add --ignore unseen."
            gaps.append(Gap(Unseen.FOLLOW_UP_JOBS, what, step))
        return gaps

    def _beat_gaps(self) -> list[Gap]:
        if scheduler := self._space.habits.own_scheduler:
            what = f"The entries of beat's scheduler, {scheduler}, cannot be read."
            return [_BEAT, Gap(Unseen.SCHEDULES, what, "Check them, and add --ignore schedules.")]
        return [_BEAT]

    def fleet(self) -> Fleet:
        return self._census().fleet

    def ask_workers(self) -> Fleet:
        return asked_fleet(self._space, self.ledger)

    def apply(self, jobs: Sequence[Job], edit: Edit) -> Mapping[str, SkipReason]:
        plan = writes.planner(self._space, self._census(), jobs, edit)
        leaving: dict[str, bytes] = {}

        def placed(job: Job) -> Write | SkipReason:
            if not isinstance(write := plan(job), Write):
                return write.skip
            if not write.entry:
                return write
            if list_removal.TAKE_OUT in write.checks:
                leaving[job.id] = write.entry[0]
            # Its position is from the plan, and earlier batches have shortened its list since.
            return write._replace(position=(write.position or 0) - self._taken_out[write.entry[0]])

        skips = self.write_each(jobs, placed)
        self._taken_out.update(key for job_id, key in leaving.items() if job_id not in skips)
        return skips

    def dump(self, jobs: Sequence[Job]) -> Mapping[str, Record]:
        return writes.dump(self._space, jobs)

    def payload_of(self, record: Record) -> Call:
        return writes.payload_of(self._space, record)

    def revised(self, job: Job, record: Record, edit: Edit, payload: Payload | None) -> Record:
        return writes.revised(self._space, record, edit, payload)

    def preview(self, jobs: Sequence[Job], edit: Edit) -> Preview:
        in_flight = [job for job in jobs if job.state not in PARKED]
        if edit.to is Action.RESTORE:
            stored = self._stored_ids().counts([job.id for job in in_flight]) if in_flight else {}
            bodiless = (job.id for job in in_flight if "held" in (job.record or {}))
            return Preview(
                dict.fromkeys(bodiless, SkipReason.MISSING)
                | dict.fromkeys(stored, SkipReason.PRESENT)
            )
        taking = Taking(self._space, self._census(), in_flight, edit)
        refused = {job.id: no for job in in_flight if isinstance(no := taking.out(job), Refusal)}
        notes = {n for job in jobs if job.id not in refused for n in _notes(job, edit)}
        if repeats := self._repeats_if_postponed(edit):
            refused = {job.id: repeats for job in in_flight} | refused
        return Preview(
            {job_id: each.skip for job_id, each in refused.items()},
            sorted(notes),
            {job_id: each.detail for job_id, each in refused.items() if each.detail},
        )

    def _repeats_if_postponed(self, edit: Edit) -> Refusal | None:
        """Refuse a due time so far ahead that unguarded workers would each run a copy."""
        timeout = self._space.settings.visibility_timeout
        if not edit.due or edit.due <= self.now() + timeout:
            return None
        if self._is_guarded() and not self._may_have_unguarded():
            return None
        return Refusal(
            SkipReason.UNSAFE,
            f"it would be due beyond the visibility timeout of {format_duration(timeout)}, so Celery would "
            "deliver it again meanwhile, and workers without the guard would run each copy",
        )

    def _stored_ids(self) -> IdCounter:
        if not self._known_ids:
            self._known_ids = IdCounter()
            for ids in batched((j.id for j in self.jobs(Selection()) if not j.host_state), BATCH):
                self._known_ids.add(ids)
        return self._known_ids

    def states(self, jobs: Sequence[Job]) -> Mapping[str, State]:
        if not (ids := [job.id for job in jobs]):
            return {}
        # A job leaves the followed ones in the step that parks it, so they are read first.
        keys = (self._space.followed, self._space.parked)
        followed, parked = self.server.pipeline([("HMGET", key, *ids) for key in keys])
        states = {
            job_id: State.RETRYING if mark == b"retrying" else State.READY
            for job_id, mark in zip(ids, followed or (), strict=False)
            if mark
        }
        for job_id, record in zip(ids, parked or (), strict=False):
            if record:
                parking = read_parked(record)[0]
                states[job_id] = parking.state if parking else State.FAILED
        return states

    def schedules(self) -> list[Schedule]:
        return read_redbeat(self._space.server_for("redbeat_redis_url"))

    def dropped(self, since: datetime) -> list[Dropped] | None:
        results = self._results()
        found = [*self.ledger.dropped(since), *results.dropped(since)]
        if found or not results.shortfall:
            return found
        return [] if self._is_guarded() and not self._may_have_unguarded() else None

    def _may_have_unguarded(self) -> bool:
        census = self._census()
        return census.has_unguarded or bool(census.fleet.gap)

    def _results(self) -> Results:
        self._known_results = self._known_results or read_results(self._space)
        return self._known_results

    def _is_guarded(self) -> bool:
        return bool(self.ledger.last_worker() or self.server.call("EXISTS", self._space.parked))

    def standing_gaps(self) -> list[Gap]:
        gaps = super().standing_gaps() + [gap for gap in self._census().unseen_jobs() if gap.step]
        if not self._is_guarded():
            what = "Without jobctl's guard, Celery keeps nothing of a task that fails."
            has_rows = self.home and self.home.dropped  # its results are not on Redis
            gaps.append(
                Gap(Unseen.PARKED_JOBS, what if has_rows else f"{what} {self._results()}", _INSTALL)
            )
        return gaps

    def describe(self, job: Job) -> dict[str, Any]:
        raw, details = job.native and job.native.message, {}
        if job.state in PARKED and (record := self.server.call("HGET", self._space.parked, job.id)):
            parking, raw = read_parked(record)
            if parking and parking.traceback:
                details["traceback"] = parking.traceback
        if raw is None:
            return details
        message = read_message(
            raw, self._space.habits.serializers, is_claimed=job.native_state == "unacked"
        )
        shown = {name: message.fields.get(name) for name in _SHOWN_FIELDS}
        shown["priority"] = message.properties.get("priority")
        shown["followed_by"] = ", ".join(step.name for step in message.steps()) or None
        details |= {
            name: valid_unicode(value) for name, value in shown.items() if value is not None
        }
        # argsrepr repeats the payload, and an application's own headers may too.
        return {**details, "private": {"headers": dict(message.headers)}}

    def examine(self) -> list[Finding]:
        space = self._space
        queues = {*space.bound_lists.values(), *map(space.queue_of, space.unbound_lists())}
        found = Finding("queues", "ok", f"Found {', '.join(sorted(queues)) or 'none'}.")
        return [*super().examine(), found, self.ledger.examine(_INSTALL)]


def _notes(job: Job, edit: Edit) -> Iterator[str]:
    if edit.takes_back and job.silent_since:
        yield "A worker that is only paused will still run what it had handed to its pool."
    elif edit.takes_back:
        yield "No guard has recorded its worker, which will still run it if it is only paused."
    if edit.to is Action.DELETE and job.state not in PARKED:
        yield "No step or callback of a discarded job will run, and its result stays PENDING."
    if edit.to is Action.QUEUE and job.native.in_chord and job.state is State.DEAD:
        yield "A dead member of a chord has already failed it, so the chord's body will not run."
    elif edit.to is Action.QUEUE and job.native.in_chord:
        yield "A chord's body runs only while its other results last (result_expires)."
