"""Forked processes, and the record of what a worker in another process has run."""

import json
import multiprocessing
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

# The job that each harness's `worker` has a handler for. RQ needs a name that it can import.
RECORDED = "runs.record"

forking = multiprocessing.get_context("fork")


@contextmanager
def forked(function, *arguments):
    """A process that is spared the imports. Leaving the block kills it."""
    process = forking.Process(target=function, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


@contextmanager
def run_log():
    """Yields a file for lines as tests/headgate_app prints them, and a function that reads it."""
    with tempfile.NamedTemporaryFile("a", buffering=1) as log:

        def runs():
            whole_lines = Path(log.name).read_text().split("\n")[:-1]
            return [(run["id"], run["task"]) for run in map(json.loads, whole_lines)]

        yield log, runs


@contextmanager
def forked_worker(serve):
    """A `Harness.worker` from `serve(record)`, whose handler calls `record(id, payload)`."""
    with run_log() as (log, runs), forked(serve, partial(_record, log)):
        yield runs


def _record(log, job_id, payload):
    log.write(json.dumps({"id": str(job_id), "task": payload}) + "\n")
