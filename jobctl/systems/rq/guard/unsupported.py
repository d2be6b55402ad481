"""What stands in for the guard on a newer major release of RQ."""

from collections.abc import Callable
from typing import Any

import rq

from jobctl.systems.rq.guard.private_names import SUPPORT


class Guard:
    """Refuses to start."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise SystemExit(SUPPORT.refusal)  # `rq worker` logs any other exception with a traceback


class Worker(Guard, rq.Worker):
    pass


SimpleWorker = Worker


class Queue(rq.Queue):
    """Enqueues as RQ does, where RQ lacks what validating, stamping and counting need."""

    def __new__(cls, *args: Any, registry: object = None, **kwargs: Any) -> Any:
        if "autocommit" in kwargs:  # django-rq gives this to its QUEUE_CLASS
            from django_rq.queues import DjangoRQ

            return DjangoRQ(*args, **kwargs)  # type: ignore[no-untyped-call]
        return super().__new__(cls)

    def __init__(self, *args: Any, registry: object = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


def register_cron(
    func: Callable[..., Any], *args: Any, registry: object = None, **options: Any
) -> Any:
    from rq import cron

    return cron.register(func, *args, **options)
