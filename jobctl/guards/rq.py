"""The guard for RQ: `Worker` for `rq worker --worker-class`, and `Queue` for producers."""

from jobctl.systems.rq.guard import Guard, Queue, SimpleWorker, Worker, register_cron

__all__ = ["Guard", "Queue", "SimpleWorker", "Worker", "register_cron"]
