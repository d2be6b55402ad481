"""The Store for Celery on a Redis broker, and how jobctl detects one."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import chain
from os import fsdecode, fsencode
from typing import Any

from jobctl.backends.counting import tally
from jobctl.backends.gaps import Evidence, Gap, KeySearch, Unseen
from jobctl.backends.liveness import Fleet
from jobctl.backends.recent import Recent
from jobctl.backends.redis import RedisServer, RedisStore
from jobctl.backends.redis.guard_records import RedisGuardRecords
from jobctl.backends.redis.write_plan import WritePlan
from jobctl.backends.store import Finding, Options, Store, Traits
from jobctl.common.batches import BATCH, batched
from jobctl.common.disk_collections import IdCounter
from jobctl.common.formatting import format_duration
from jobctl.formats.guard_records import STATS_KEY
from jobctl.formats.unicode import valid_unicode
from jobctl.model import (
    PARKED,
    Action,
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
    Skip,
    SkipReason,
    State,
)
from jobctl.systems.celery import drain_gaps, redbeat_writes, writes
from jobctl.systems.celery.archive_records import dump_jobs
from jobctl.systems.celery.dead_letters import read_parked
from jobctl.systems.celery.dropped_tasks import DroppedTasks, read_dropped_tasks
from jobctl.systems.celery.edits import edited_record, payload_of
from jobctl.systems.celery.inflight_records import VISIBILITY
from jobctl.systems.celery.job_format import read_message
from jobctl.systems.celery.keys import CelerySettings, Namespace, binding_keys
from jobctl.systems.celery.other_lists import search_bodies
from jobctl.systems.celery.reader import Scan, StepHost, location_of
from jobctl.systems.celery.recent import FinishedJobs, backend_gaps, versioned_names
from jobctl.systems.celery.redbeat import read_redbeat
from jobctl.systems.celery.result_format import Result
from jobctl.systems.celery.workers import WorkerSnapshot, fleet_with_task_names

_HOW_TO_UNSCHEDULE = (
    "take it out of beat_schedule, or delete it in Django's admin or with RedBeat's entry.delete()"
)
_HOW_TO_PAUSE = "run `celery -A APP control cancel_consumer QUEUE`, or the same with `add_consumer`"
_INSTALL = (
    "Start the workers with --include jobctl.guards.celery_auto, or in Django add that module to "
    "INSTALLED_APPS and restart them."
)
_SHOWN_FIELDS = ("root_id", "parent_id", "group", "origin", "expires")
_SNAPSHOT_MAX_AGE = 2.0  # seconds for which several reads share a snapshot of the workers


def detect(server: RedisServer, namespace: str | None, options: Options) -> list[str]:
    """Return the key prefixes under which a Celery app has declared its queues."""
    settings = CelerySettings.read(options.table)
    found = sorted(map(fsdecode, binding_keys(server)))
    if (wanted := settings.global_keyprefix if namespace is None else namespace) is not None:
        # People also type the prefix without the colon that ends it.
        found = [each for each in (wanted, f"{wanted}:") if each in found][:1]
    return [each for each in found if Namespace(server, each, settings).holds_celery()]


def detect_by_content(server: RedisServer, namespace: str | None, options: Options) -> list[str]:
    """Return the wanted prefix if a list under it holds tasks.

    Clients in other languages push their tasks without declaring a queue.
    """
    settings = CelerySettings.read(options.table)
    wanted = (settings.global_keyprefix if namespace is None else namespace) or ""
    prefix_spellings = (f"{wanted}:", wanted) if wanted else ("",)
    return [each for each in prefix_spellings if Namespace(server, each, settings).unbound_lists()][
        :1
    ]


def attach(server: RedisServer, namespace: str, options: Options) -> Store:
    """Open the store under a prefix, with the guard's visibility timeout unless one is set."""
    key = fsencode(namespace) + STATS_KEY.encode()
    stated = server.call("HGET", key, VISIBILITY) or b""
    of_guard = {"visibility_timeout": f"{int(stated)}s"} if stated.isdigit() else {}
    space = Namespace(
        server, namespace, CelerySettings.read({**of_guard, **options.table}), options.app
    )
    return CeleryStore(space, namespace, asks_workers=options.ask_workers)


class CeleryStore(RedisStore):
    """One Celery application's jobs and workers."""

    redis_guard_records: RedisGuardRecords

    def __init__(self, space: Namespace, namespace: str, *, asks_workers: bool) -> None:
        self._space, self._asks_workers, server = space, asks_workers, space.server
        self._known_results: DroppedTasks | None = None
        self._known_workers: WorkerSnapshot | None = None
        self._taken_out: Counter[bytes] = Counter()  # by list: entries removed so far
        self._known_ids: IdCounter | None = None
        self._are_heartbeats_confirmed = False
        self.redis_guard_records = RedisGuardRecords(server, space.prefix)
        traits = Traits(
            system="celery",
            namespace=namespace,
            runs_after_requeue="one run, plus any retries that it had left",
            can_reset_attempts=True,
            redelivers_after=space.settings.visibility_timeout,
            drops_unrouted=True,
            repairs=frozenset(Repair),
            how_to_pause=_HOW_TO_PAUSE,
            can_unschedule=True,
            how_to_unschedule=_HOW_TO_UNSCHEDULE,
            drain_passes=3,
            internal_names=("celery.",),
            refuses_writes=server.refuses_writes(namespace, runs_on_cluster=False),
        )
        super().__init__(server, traits, space.parked, writes.REQUEUE_COMMANDS)

    def renew(self) -> None:
        super().renew()
        old = self._space
        self._space = Namespace(self.server, self.traits.namespace, old.settings, old.app_config)
        self._known_results = self._known_workers = self._known_ids = None
        self._are_heartbeats_confirmed = False

    def _workers(self, max_age: float = _SNAPSHOT_MAX_AGE) -> WorkerSnapshot:
        """Return a snapshot of the workers that is less than `max_age` seconds old."""
        if not self._known_workers or time.monotonic() - self._known_workers.taken_at >= max_age:
            self._known_workers = WorkerSnapshot(
                self._space, self.redis_guard_records, asks_workers=self._asks_workers
            )
        return self._known_workers

    def jobs(self, selection: Selection, *, details: bool = False) -> Iterator[Job]:
        unfinished: Iterator[Job] = iter(())
        if selection.states - {State.FINISHED}:
            unfinished = Scan(self._space, self._workers(0), selection, details=details).jobs()
        if State.FINISHED not in selection.states:
            return unfinished
        return chain(unfinished, self._finished().jobs(selection))

    def _finished(self) -> FinishedJobs:
        versioned = versioned_names(self.redis_guard_records, self._workers().guarded.values())
        return FinishedJobs(self._space, self.app_store, versioned)

    def recent(self, since: datetime) -> Recent:
        is_counted = self._is_guarded() and not self._may_have_unguarded()
        return self._finished().recent(since, is_counted=is_counted)

    def unknown_keys(self) -> Iterable[bytes]:
        return sorted(self._space.other_message_lists())

    def search_unknown_keys(self, names: frozenset[str]) -> KeySearch:
        stored, bodies = super().search_unknown_keys(names), search_bodies(self._space, names)
        return KeySearch({**bodies.hits, **stored.hits}, stored.is_whole and bodies.is_whole)

    def search(self, names: frozenset[str]) -> Evidence:
        workers = self._workers(0)
        scan = Scan(self._space, workers, Selection(names=names), details=True)
        counts = tally(scan.jobs())
        if not any(each.wire_name for each in counts):
            counts += tally(scan.missed())
        if scan.all_workers_accounted_for:
            worker_gaps = workers.unseen_jobs()
        else:
            worker_gaps = [drain_gaps.WORKER_DID_NOT_ANSWER]
        # Once is enough, since the passes that follow see what a worker has recorded meanwhile.
        is_any_name_unfound = not names <= {each.wire_name for each in counts}
        if is_any_name_unfound and not (
            self._are_heartbeats_confirmed or any(gap.step for gap in worker_gaps)
        ):
            late = workers.confirm_heartbeats()
            worker_gaps += late
            self._are_heartbeats_confirmed = not late
        is_live = self.app_store or scan.saw_job or workers.has_recent_worker()
        gaps = [] if is_live else [drain_gaps.NO_LIVE_QUEUE]
        gaps += worker_gaps + workers.guard_failures()
        gaps += [*drain_gaps.message_gaps(scan), drain_gaps.BEAT_IN_CODE]
        if workers.has_unguarded or not self.redis_guard_records.last_worker():
            gaps.append(drain_gaps.ENQUEUES_NOT_COUNTED)
        return Evidence(counts, gaps)

    def fleet(self) -> Fleet:
        return self._workers().fleet

    def queues(self) -> list[Queue]:
        return [Queue(name) for name in set(self._space.bound_lists.values())]

    def ask_workers(self) -> Fleet:
        return fleet_with_task_names(self._space, self.redis_guard_records)

    def plan_writes(self, jobs: Sequence[Job], edit: Edit, *, is_preview: bool) -> WritePlan:
        plan = self._plan_jobs([j for j in jobs if not j.is_schedule], edit, is_preview=is_preview)
        for schedule in (job for job in jobs if job.is_schedule):
            plan.add(schedule, lambda each: redbeat_writes.plan(each, edit.to))
        return plan

    def _plan_jobs(self, jobs: Sequence[Job], edit: Edit, *, is_preview: bool) -> WritePlan:
        # A dry run would learn nothing from reading a parked job's record a second time.
        planned = [job for job in jobs if job.state not in PARKED] if is_preview else jobs
        if edit.to is Action.RESTORE:
            return self._plan_restores(planned, is_preview=is_preview)
        plan = writes.plan_changes(
            self._space, self._workers(), planned, edit, is_preview=is_preview
        )
        if is_preview:
            taken = [job for job in jobs if job.id not in plan.skips]
            plan.notes = sorted({note for job in taken for note in writes.notes_for(job, edit)})
            if unsafe := self._unsafe_due_time(edit):
                plan.skips |= dict.fromkeys(plan.writes, unsafe)
        for job_id, write in plan.writes.items():
            if write.entry:
                # Its position is from the scan, and earlier batches have shortened its list since.
                position = (write.position or 0) - self._taken_out[write.entry[0]]
                plan.writes[job_id] = write._replace(position=position)
        return plan

    def _plan_restores(self, jobs: Sequence[Job], *, is_preview: bool) -> WritePlan:
        """Plan a restore. Only the dry run scans the whole store for jobs that are there."""
        plan = writes.plan_restores(self._space, jobs)
        if is_preview and jobs:
            present = self._stored_ids().counts([job.id for job in jobs])
            plan.skips |= dict.fromkeys(present, Skip(SkipReason.PRESENT))
        return plan

    def write_jobs(self, jobs: Sequence[Job], edit: Edit) -> Mapping[str, SkipReason]:
        """Make the change, and count the entries that each list has lost by it."""
        skips = super().write_jobs(jobs, edit)
        for job in jobs:
            if job.id not in skips and (key := writes.list_left_by(self._space, job, edit)):
                self._taken_out[key] += 1
        return skips

    def dump(self, jobs: Sequence[Job]) -> Mapping[str, Record]:
        records = dump_jobs(self._space, [job for job in jobs if not job.is_schedule])
        return records | redbeat_writes.dump(self.server, [job for job in jobs if job.is_schedule])

    def payload_of(self, record: Record) -> Call:
        return payload_of(self._space, record)

    def revised(self, job: Job, record: Record, edit: Edit, payload: Payload | None) -> Record:
        return edited_record(self._space, record, edit, payload)

    def _unsafe_due_time(self, edit: Edit) -> Skip | None:
        """Return a skip if the job would be due so late that unguarded workers run it twice."""
        timeout = self._space.settings.visibility_timeout
        if not edit.due or edit.due <= self.now() + timeout:
            return None
        if self._is_guarded() and not self._may_have_unguarded():
            return None
        return Skip(
            SkipReason.UNSAFE,
            f"it would be due beyond the visibility timeout of {format_duration(timeout)}, "
            "so Celery would deliver it again meanwhile, and workers without the guard would "
            "run each copy",
        )

    def _stored_ids(self) -> IdCounter:
        """Return the ids of all jobs in the store, which are scanned once."""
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
                failure = read_parked(record)[0]
                states[job_id] = failure.state if failure else State.FAILED
        return states

    def schedules(self) -> list[Schedule]:
        server = self._space.server_for("redbeat_redis_url")
        # A write and its receipt are one atomic step, which cannot span two servers.
        return read_redbeat(server, is_removable=server is self.server)

    def dropped(self, since: datetime) -> Losses:
        results = self._results()
        found = [*self.redis_guard_records.dropped(since), *results.dropped(since)]
        if found or not results.shortfall:
            return Losses(found)
        return Losses(() if self._is_guarded() and not self._may_have_unguarded() else None)

    def _may_have_unguarded(self) -> bool:
        workers = self._workers()
        return workers.has_unguarded or bool(workers.fleet.gap)

    def _results(self) -> DroppedTasks:
        self._known_results = self._known_results or read_dropped_tasks(self._space)
        return self._known_results

    def _is_guarded(self) -> bool:
        """Return whether a guard has ever been at work here."""
        return bool(
            self.redis_guard_records.last_worker() or self.server.call("EXISTS", self._space.parked)
        )

    def store_gaps(self) -> list[Gap]:
        gaps = super().store_gaps() + [gap for gap in self._workers().unseen_jobs() if gap.step]
        gaps += drain_gaps.scheduler_gaps(self._space) + backend_gaps(self._space)
        if not self._is_guarded():
            what = "Without jobctl's guard, Celery keeps nothing of a task that fails."
            has_rows = self.app_store and self.app_store.dropped  # its results are not on Redis
            gaps.append(
                Gap(Unseen.PARKED_JOBS, what if has_rows else f"{what} {self._results()}", _INSTALL)
            )
        return gaps

    def describe(self, job: Job) -> dict[str, Any]:
        if isinstance(job.native, Result):
            stored = {"worker": job.native.worker, "traceback": job.native.traceback}
            return {name: value for name, value in stored.items() if value}
        if isinstance(job.native, StepHost):
            return {"parents": [job.native._asdict()]}
        raw = location_of(job).message
        details: dict[str, Any] = {}
        if job.state in PARKED and (record := self.server.call("HGET", self._space.parked, job.id)):
            failure, raw = read_parked(record)
            if failure and failure.traceback:
                details["traceback"] = failure.traceback
        if raw is None:
            return details
        message = read_message(
            raw, self._space.app_config.serializers, is_claimed=job.native_state == "unacked"
        )
        shown = {name: message.fields.get(name) for name in _SHOWN_FIELDS}
        shown["priority"] = message.properties.get("priority")
        shown["followed_by"] = ", ".join(step.name for step in message.steps()) or None
        details |= {
            name: valid_unicode(value) for name, value in shown.items() if value is not None
        }
        steps = [step.named(job.id, number) for number, step in enumerate(message.steps(), 1)]
        if steps:
            details["children"] = [
                {"id": each.id, "wire_name": each.name, "state": State.BLOCKED} for each in steps
            ]
        # argsrepr repeats the payload, and an application's own headers may too.
        return {**details, "private": {"headers": dict(message.headers)}}

    def examine(self) -> list[Finding]:
        space = self._space
        queues = {*space.bound_lists.values(), *map(space.queue_of, space.unbound_lists())}
        found = Finding("queues", "ok", f"Found {', '.join(sorted(queues)) or 'none'}.")
        return [*super().examine(), found, self.redis_guard_records.examine(_INSTALL)]
