"""The guard for RQ: `rq worker --worker-class jobctl.guards.rq.Worker`, and `Queue` for producers.

Both take the `jobctl.Registry` from JOBCTL_REGISTRY.
"""

from jobctl.releases import RQ
from jobctl.systems.rq.releases import require_installed

# First, since what follows imports names that older releases lack.
require_installed(RQ.oldest_for_guard, "jobctl's guard")

from jobctl.systems.rq.guard.sending import Queue, register_cron  # noqa: E402
from jobctl.systems.rq.guard.worker import Guard, SimpleWorker, Worker  # noqa: E402

__all__ = ["Guard", "Queue", "SimpleWorker", "Worker", "register_cron"]
