"""The guard's queue as django-rq's QUEUE_CLASS, with that package's commit modes."""

from functools import cache
from typing import Any

from django_rq.queues import DjangoRQ
from rq.job import Job

from jobctl.systems.rq.guard.sending import Queue


class _ValidatingAtOnce(DjangoRQ):
    """django-rq may make the job only after the commit.

    A refusal then is too late to roll back, and keeps the request's later jobs from being stored.
    """

    def enqueue_call(
        self, func: Any, args: Any = None, kwargs: Any = None, *more: Any, **options: Any
    ) -> Any:
        assert isinstance(self, Queue)
        # Without a description, RQ would call the __repr__ of each argument to make one.
        name = Job.create(func, connection=self.connection, description="-").func_name
        if self._gate.contract(str(name)):
            self.create_job(func, args, kwargs, meta=options.get("meta"), description="-")
        return super().enqueue_call(func, args, kwargs, *more, **options)  # type: ignore[no-untyped-call]


class DjangoQueue(Queue, _ValidatingAtOnce):
    """It has a name so that a SpawnWorker can pass it to its work horse."""


@cache
def with_commit_modes(kind: type[Queue]) -> Any:
    if issubclass(kind, _ValidatingAtOnce):
        return kind
    if kind is Queue:
        return DjangoQueue
    return type(kind.__name__, (kind, _ValidatingAtOnce), {"__module__": kind.__module__})
