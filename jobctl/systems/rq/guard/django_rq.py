"""What the guard's queue needs in order to be django-rq's QUEUE_CLASS."""

from typing import Any

from django_rq.queues import DjangoRQ
from rq.job import Job

from jobctl.guards.admission import Gate
from jobctl.systems.rq.guard.jobs import contract_name_of


class EarlyValidation(DjangoRQ):
    """Validates a job when it is enqueued, though django-rq may make it only after the commit.

    A refusal then is too late to roll back, and keeps the request's later jobs from being stored.
    """

    _gate: Gate  # from the guard's Queue, with which this class is combined

    def enqueue_call(
        self, func: Any, args: Any = None, kwargs: Any = None, *more: Any, **options: Any
    ) -> Any:
        # Without a description, RQ would call the __repr__ of each argument to make one.
        job = Job.create(
            func, connection=self.connection, description="-", serializer=self.serializer
        )
        if self._gate.has_registry and self._gate.contract(contract_name_of(job, self._gate)):
            self.create_job(func, args, kwargs, meta=options.get("meta"), description="-")
        return super().enqueue_call(func, args, kwargs, *more, **options)  # type: ignore[no-untyped-call]
