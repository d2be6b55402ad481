"""The guarded worker. A refused job has not failed: no retry is spent, and no dependent runs."""

from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import rq
from rq.exceptions import DeserializationError
from rq.job import Job
from rq.worker import BaseWorker, SpawnWorker

from jobctl.guards import recording_failures
from jobctl.guards.admission import log
from jobctl.guards.counters import flush_all
from jobctl.guards.heartbeat import Heartbeat
from jobctl.guards.manifest_builder import PendingManifest
from jobctl.guards.redis_stats import GuardStats
from jobctl.guards.startup_checks import require_private_names
from jobctl.systems.rq import release_differences
from jobctl.systems.rq.guard.counting import Dequeue, JobReport, nameless_dequeue
from jobctl.systems.rq.guard.dead_letters import set_aside
from jobctl.systems.rq.guard.delivery import Delivery, Refused, current
from jobctl.systems.rq.guard.heartbeat import heartbeat_of, publish_horse_doubt, start_manifest
from jobctl.systems.rq.guard.jobs import loaded_function, signature_of
from jobctl.systems.rq.guard.private_names import WORKER_NAMES
from jobctl.systems.rq.guard.process_state import KEY_PREFIX, configured_gate, stats_for

_report: ContextVar[JobReport | None] = ContextVar("jobctl_rq_report", default=None)


class Guard(BaseWorker):
    """Adds the guard to an RQ worker. Put it first among the bases of your own worker class."""

    _jobctl_manifest: PendingManifest | None = None
    _jobctl_heartbeat: Heartbeat | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require_private_names(WORKER_NAMES)
        super().__init__(*args, **kwargs)
        # Before django-rq closes the database connections that an import may have opened.
        self._jobctl_gate = configured_gate()
        self._jobctl_running_ids: set[str] = set()
        self._jobctl_horse_stats: GuardStats | None = None
        self._jobctl_gate.check_registries()

    def work(self, *args: Any, **kwargs: Any) -> bool:
        if isinstance(self, SpawnWorker):
            release_differences.require_installed(
                release_differences.OLDEST_FOR_SPAWNED_GUARD, "A guarded SpawnWorker"
            )
        self._jobctl_gate.build_validators()
        self._jobctl_manifest = start_manifest()
        # A job that is put off comes back only through a scheduler.
        return super().work(*args, **{**kwargs, "with_scheduler": True})

    def register_birth(self) -> None:
        super().register_birth()  # type: ignore[no-untyped-call]
        try:
            stats_for(self.connection).announce()
            running_ids = self._jobctl_running_ids.copy
            self._jobctl_heartbeat = heartbeat_of(self, self._jobctl_manifest, running_ids)
            self._jobctl_heartbeat.start()
        except Exception as error:
            log.error("This worker keeps no record, and counts as unguarded: %r", error)

    def register_death(self) -> None:
        try:
            super().register_death()  # type: ignore[no-untyped-call]
        finally:
            if self._jobctl_heartbeat:
                self._jobctl_heartbeat.leave()

    def teardown(self) -> None:
        # RQ can take a minute to exit after it signs off, and is often killed meanwhile.
        flush_all()
        if self._jobctl_heartbeat:
            self._jobctl_heartbeat.stopping()
        super().teardown()  # type: ignore[no-untyped-call]

    def execute_job(self, job: Job, *args: Any, **kwargs: Any) -> None:
        report = JobReport()
        token = _report.set(report)
        self._jobctl_running_ids.add(job.id)
        try:
            super().execute_job(job, *args, **kwargs)
        finally:
            self._jobctl_running_ids.discard(job.id)
            _report.reset(token)
            report.close()
            _count_reported(self, report)
        if isinstance(self, rq.SimpleWorker):
            _count_if_unseen(self, job, report)

    def monitor_work_horse(self, job: Job, *args: Any, **kwargs: Any) -> None:
        super().monitor_work_horse(job, *args, **kwargs)  # type: ignore[misc]
        report = _report.get()
        if not report or isinstance(self, SpawnWorker):  # whose work horse shares no memory
            return
        # Before the worker says that it is idle, from when a drain relies on the count.
        _count_if_unseen(self, job, report)
        if dequeue := _count_reported(self, report):
            _prepare_for_next_horse(self, dequeue)

    def perform_job(self, job: Job, *args: Any, **kwargs: Any) -> bool:
        stats, report = partial(_stats_of, self), _report.get()
        if report:
            report.mark_seen()
        count = report.put if report and report.has_worker else partial(_count, self)
        try:
            with Delivery(job, self._jobctl_gate, stats, count):
                return super().perform_job(job, *args, **kwargs)
        finally:
            if self.is_horse:
                _end_horse(self, report)

    def prepare_job_execution(self, job: Job, *args: Any, **kwargs: Any) -> None:
        if not (delivery := current.get()):  # a subclass has replaced `perform_job`
            super().prepare_job_execution(job, *args, **kwargs)
            return
        try:
            super().prepare_job_execution(job, *args, **kwargs)
            delivery.count()
        except DeserializationError as error:  # this is where RQ first unpacks a job
            delivery.refuse_unreadable(error)

    def handle_exception(self, job: Job, *exc_info: Any) -> None:
        if not _refusal_of(job):
            super().handle_exception(job, *exc_info)

    def handle_job_failure(self, job: Job, *args: Any, **kwargs: Any) -> None:
        if not (refused := _refusal_of(job)):
            super().handle_job_failure(job, *args, **kwargs)
            return
        try:
            set_aside(self, job, kwargs.get("execution") or self.execution, refused)
        except Exception as error:
            log.error("Job %s could not be set aside, and is left to RQ: %r", job.id, error)


class Worker(Guard, rq.Worker):
    """RQ's forking worker, with the guard."""


class SimpleWorker(Guard, rq.SimpleWorker):
    """RQ's SimpleWorker, with the guard."""


def _stats_of(worker: Guard) -> GuardStats:
    """Return the GuardStats that this worker, or its work horse, writes to."""
    if not worker.is_horse:
        return stats_for(worker.connection)
    # A work horse lives for one job, which is not worth a second connection.
    if not worker._jobctl_horse_stats:
        worker._jobctl_horse_stats = GuardStats(worker.connection, KEY_PREFIX, may_borrow=True)
    return worker._jobctl_horse_stats


def _count(worker: Guard, dequeue: Dequeue) -> None:
    _stats_of(worker).counters.dequeued(*dequeue)


def _count_reported(worker: Guard, report: JobReport) -> Dequeue | None:
    """Count the job that the report holds, if it holds one, and return what was counted."""
    return report.hand_to(partial(_count, worker))


def _count_if_unseen(worker: Guard, job: Job, report: JobReport) -> None:
    """Count a dequeue with no name if a job bypassed the guard, so that every drain waits.

    That happens where a subclass has replaced `perform_job`.
    """
    if not report.was_seen:
        _count(worker, nameless_dequeue(job))


def _end_horse(worker: Guard, report: JobReport | None) -> None:
    """Write what this work horse has counted, and what it would have left to a worker that died."""
    has_worker = report and report.has_worker
    if report and not has_worker:
        _count_reported(worker, report)
    flush_all()
    if not has_worker and recording_failures.current():
        publish_horse_doubt(worker)


def _prepare_for_next_horse(worker: Guard, dequeue: Dequeue) -> None:
    """Read the handler's signature here, so that later work horses inherit it. Imports nothing."""
    if handler := loaded_function(dequeue.name):
        with suppress(Exception):  # the work horse meets it again
            signature = signature_of(worker.job_class, handler)
            worker._jobctl_gate.prepare(dequeue.name, dequeue.version, signature)


def _refusal_of(job: Job) -> Refused | None:
    """Return the guard's refusal of this job in the current delivery, if it refused it."""
    delivery = current.get()
    return delivery.refused if delivery and delivery.job is job else None
