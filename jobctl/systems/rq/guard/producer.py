"""The producer's side: a new job is validated and stamped when made, and counted once stored."""

import weakref
from collections.abc import Callable
from datetime import datetime as Datetime
from functools import cache, partial
from typing import Any, Self

import rq
from rq.job import UNEVALUATED, Job
from rq.timeouts import BaseTimeoutException

from jobctl.formats.payload import VERSION_HEADER
from jobctl.guards.admission import Gate, log
from jobctl.model import Call
from jobctl.registry.registry import Registry
from jobctl.registry.signatures import Signature
from jobctl.systems.rq import release_differences
from jobctl.systems.rq.guard import delivery
from jobctl.systems.rq.guard.jobs import (
    call_of,
    contract_name_of,
    signature_of,
    stamp_of,
    version_of_job,
    wire_name_of,
)
from jobctl.systems.rq.guard.process_state import configured_gate, stats_for

# On a job that is stamped and not yet counted. A retry passes through the same methods without it.
_IS_NEW = "_jobctl_is_new"


class Queue(rq.Queue):
    """Validates, stamps and counts each new job. `registry` outranks JOBCTL_REGISTRY."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # django-rq gives this to its QUEUE_CLASS, which then has to wait for the commit.
        if "autocommit" in kwargs:
            cls = _with_commit_modes(cls)  # type: ignore[arg-type]
        return super().__new__(cls)

    def __init__(self, *args: Any, registry: Registry | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._own_gate = None if registry is None else Gate(registry)

    @property
    def _gate(self) -> Gate:
        return self._own_gate or configured_gate()

    def create_job(self, func: Any, *args: Any, **kwargs: Any) -> Job:
        job = super().create_job(func, *args, **kwargs)
        self._stamp(job, func)
        return job

    def enqueue_job(self, job: Job, pipeline: Any = None, *args: Any, **kwargs: Any) -> Job:
        self._stamp_if_made_by_hand(job)
        job = super().enqueue_job(job, pipeline, *args, **kwargs)
        self._count([job], pipeline)
        return job

    def schedule_job(
        self, job: Job, datetime: Datetime, pipeline: Any = None, *args: Any, **kwargs: Any
    ) -> Job:
        self._stamp_if_made_by_hand(job)
        job = super().schedule_job(job, datetime, pipeline, *args, **kwargs)
        self._count([job], pipeline)
        return job

    def enqueue_many(
        self, job_datas: Any, pipeline: Any = None, *args: Any, **kwargs: Any
    ) -> list[Job]:
        jobs = super().enqueue_many(job_datas, pipeline, *args, **kwargs)
        self._count(jobs, pipeline)
        return jobs

    def _stamp_if_made_by_hand(self, job: Job) -> None:
        """Stamp a job from `Job.create` that has never been stored, since this code made it."""
        if job._data is UNEVALUATED and job.enqueued_at is None and _IS_NEW not in vars(job):
            self._stamp(job, None)

    def _stamp(self, job: Job, handler: object) -> None:
        """Validate a new job, put its version in its meta, and mark it as not yet counted."""
        given = stamp_of(job)
        if self._gate.has_registry and given is not None and given == _stamp_of_running_job():
            # A handler or callback passes its own meta on, and that version is not this job's.
            job.meta = {key: value for key, value in job.meta.items() if key != VERSION_HEADER}
        if self._gate.has_registry and self._gate.contract(
            name := contract_name_of(job, self._gate)
        ):
            signature = signature_of(type(job), handler)
            version = self._gate.stamp(name, call_of(job), signature, stamp_of(job))
            job.meta = {**job.meta, VERSION_HEADER: version}
        vars(job)[_IS_NEW] = True

    def _count(self, jobs: list[Job], pipeline: Any) -> None:
        """Count the new jobs now, or when the caller's pipeline is executed."""
        for job in jobs:
            if vars(job).pop(_IS_NEW, False) and self.is_async:
                count = partial(_count_enqueue, self.connection, job)
                if pipeline is None or not hasattr(pipeline, "command_stack"):
                    count()
                else:
                    _ExecuteAndCount.of(pipeline).counts.append(count)


@cache
def _with_commit_modes(kind: type[Queue]) -> Any:
    """Return a subclass of this queue class that also has django-rq's commit modes."""
    from jobctl.systems.rq.guard.django_rq import EarlyValidation

    if issubclass(kind, EarlyValidation):
        return kind
    name = "DjangoQueue" if kind is Queue else kind.__name__
    return type(name, (kind, EarlyValidation), {"__module__": kind.__module__})


def __getattr__(name: str) -> Any:
    """Make `DjangoQueue` importable, since a SpawnWorker passes it to its work horse by name."""
    if name == "DjangoQueue":
        return _with_commit_modes(Queue)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _count_enqueue(connection: Any, job: Job) -> None:
    """Count a job that has been stored. If that cannot begin, its worker's count tells of it."""
    try:
        counters = stats_for(connection).counters
        name, version = wire_name_of(job), version_of_job(job)
    except BaseTimeoutException:  # of a job that enqueues
        raise
    except Exception as error:
        log.warning("The enqueue of job %s was not counted: %r", job.id, error)
        return
    counters.enqueued(name, version)


def _stamp_of_running_job() -> object:
    """Return the version stamp of the job that this code runs in, if it runs in one."""
    delivered = delivery.current.get()
    running = rq.get_current_job() or (
        delivered.job if delivered and delivered.is_admitted else None
    )
    return stamp_of(running) if running else None


class _ExecuteAndCount:
    """Replaces the `execute` of a caller's pipeline, to count its jobs once they are stored."""

    def __init__(self, pipeline: Any) -> None:
        # Weakly, since a pipeline that is dropped must give its connection back at once.
        self._pipeline, self._commands = weakref.ref(pipeline), pipeline.command_stack
        self.counts: list[Callable[[], None]] = []

    @classmethod
    def of(cls, pipeline: Any) -> "_ExecuteAndCount":
        """Return the replacement for this pipeline's current commands, installing it if need be."""
        found = pipeline.execute
        if not (isinstance(found, cls) and found._commands is pipeline.command_stack):
            found = pipeline.execute = cls(pipeline)
        return found

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        pipeline: Any = self._pipeline()
        # A pipeline starts a new list whenever it is executed or reset.
        counts = self.counts if pipeline.command_stack is self._commands else []
        replies = type(pipeline).execute(pipeline, *args, **kwargs)
        for count in counts:
            count()
        return replies


def register_cron(
    func: Callable[..., Any],
    queue_name: str,
    args: tuple[Any, ...] | None = None,
    kwargs: dict[str, Any] | None = None,
    *,
    meta: dict[str, Any] | None = None,
    registry: Registry | None = None,
    **options: Any,
) -> Any:
    """Validate and stamp a job, then pass it to `rq.cron.register`.

    `rq cron` always enqueues with RQ's own Queue, which does neither.
    """
    release_differences.require_installed(release_differences.OLDEST_WITH_CRON, "register_cron")
    from rq import cron

    gate = configured_gate() if registry is None else Gate(registry)
    name, call = f"{func.__module__}.{func.__qualname__}", Call(args or (), kwargs or {})
    if version := gate.stamp(name, call, Signature.of(func), (meta or {}).get(VERSION_HEADER)):
        meta = {**(meta or {}), VERSION_HEADER: version}
    return cron.register(func, queue_name, args, kwargs, meta=meta, **options)
