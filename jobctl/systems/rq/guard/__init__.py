"""The guard for RQ: `rq worker --worker-class jobctl.guards.rq.Worker`, and `Queue` for producers.

Both take the `jobctl.Registry` from JOBCTL_REGISTRY.
"""

from typing import TYPE_CHECKING

from jobctl.systems.rq.guard.private_names import SUPPORT

if TYPE_CHECKING or SUPPORT.has_private_names:
    from jobctl.systems.rq.guard.producer import Queue, register_cron
else:
    from jobctl.systems.rq.guard.unsupported import Queue, register_cron

if TYPE_CHECKING or not SUPPORT.refusal:
    from jobctl.systems.rq.guard.worker import Guard, SimpleWorker, Worker
else:
    from jobctl.systems.rq.guard.unsupported import Guard, SimpleWorker, Worker

__all__ = ["Guard", "Queue", "SimpleWorker", "Worker", "register_cron"]
