"""Real Dramatiq workers, as threads of the test's own process."""

from contextlib import contextmanager

from dramatiq import Worker


@contextmanager
def working(broker):
    middleware = list(broker.middleware)
    worker = Worker(broker, worker_threads=2, worker_timeout=20)
    worker.start()
    try:
        yield worker
    finally:
        worker.stop()
        broker.middleware = middleware


def quick_retries(count):
    return {"max_retries": count, "min_backoff": 1, "max_backoff": 2}
