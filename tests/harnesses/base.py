"""What the contract suite, the fault harness and the benchmarks need from a queue system.

Each module in this folder lists its Harness classes in `HARNESSES`, and they are found from there.
"""

from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from jobctl.model import State
from tests.contract.shortcuts import worker as imitated_worker


def from_now(**span):
    return datetime.now(UTC) + timedelta(**span)


class Harness:
    """A real, empty queue at `url`, which jobctl can already detect.

    Jobs are written by the queue's own library where it runs here. `features` names the optional
    methods that apply: "corrupt", "orphan", "unique", "deadline", "schedule", "expiry",
    "stall", "pause". With "edit" it takes every flag of `edit`, and with "cancel" a discard of
    waiting jobs.
    """

    label: str  # the id of its tests: "rq", "table-sqlite"
    system: str
    engine: str  # "postgres", "sqlite" or "redis"
    states: frozenset[State]  # those that `add` can make
    features: frozenset[str] = frozenset()
    # What a job that never reached its handler, and one that ran out of attempts, look like.
    stranded = State.QUARANTINED
    exhausted = State.DEAD
    # Whether the store still shows when a job was enqueued once `work` has finished it.
    remembers_enqueues = True
    # Whether it also keeps that job, with its payload.
    keeps_finished = True
    # Whether a dry run can tell a unique conflict. An application's own constraints are unknown.
    foresees_conflicts = True
    # Whether `edit` lacks a new name or queue, and the system alone takes back stalled jobs.
    has_few_repairs = False
    # False where one database has room for only one queue of the system.
    has_namespaces = True
    # Flags without which a drain of this system cannot be told.
    drain_flags: tuple[str, ...] = ()

    def __init__(self, url, namespace=None):
        """Create the schema or the keys, under the system's default namespace if none is given."""
        self.url = url

    @property
    def waiting(self):
        """`scheduled`, or `ready` on a system that cannot delay a job."""
        return State.SCHEDULED if State.SCHEDULED in self.states else State.READY

    def close(self):
        pass

    def add(self, state, name, payloads, *, version=1, queue="default", error=None, due_at=None):
        """Store a job for each payload (a dict), enqueued now, and return their ids as strings.

        `error` is a message, kept where the system keeps one; a quarantined job gets the system's
        own for a missing handler. A job that is due later defaults to an hour from now, and a
        running one is not stalled. A ready job with a `due_at` has waited since then.
        `blocked` may add a job named "parent" in any state.
        It must be quick for thousands.
        """
        raise NotImplementedError

    def seed(self, state, name, payload, count, *, version=1):
        """Store up to millions of jobs like one made by `add`, as fast as the store allows."""
        raise NotImplementedError

    def work(self, *, fail=False):
        """Take every ready job as a worker would, and finish it or park it as `stranded`.

        Returns (id, payload) for each, without any `_v`. It is safe beside a running jobctl, and
        from another thread, since it claims each job atomically.
        """
        raise NotImplementedError

    @contextmanager
    def worker(self):
        """Run the system's own worker, with a handler for the job named `RECORDED`.

        Yields a function that returns (id, payload) for each run of that handler so far. A system
        with no worker that runs here keeps this one, which calls `work`.
        """
        with imitated_worker(self) as taken:
            yield taken.copy

    def cycle(self, job_id):
        """Take one ready job through every state it can have and back to ready, step by step as
        a real worker does, with the same gaps between the steps."""
        raise NotImplementedError

    def snapshot(self):
        """Everything in the store, comparable with ==. Expiries are absolute."""
        raise NotImplementedError

    def verify(self):
        """Assert that each job is in exactly one place, and that indexes and counters agree."""
        raise NotImplementedError

    def add_corrupt(self, state):
        """Store a job with truncated JSON and one of the wrong type. Return both ids."""
        raise NotImplementedError

    def add_orphan(self):
        """Leave an entry among the parked jobs whose body is gone. Return its id."""
        raise NotImplementedError

    def add_unique(self, state, name, key):
        """Store a ready or `stranded` job that needs the unique `key` to be live. Return its id."""
        raise NotImplementedError

    def add_overdue(self, name):
        """Store a `stranded` job that is past its own deadline. Return its id."""
        raise NotImplementedError

    def add_stalled(self, name, payloads):
        """Store jobs that a worker took and never ran, before it went silent. Return the ids."""
        raise NotImplementedError

    def add_schedule(self, name, payload):
        """Store a recurring definition."""
        raise NotImplementedError

    def add_expiring(self, name, seconds):
        """Store a `stranded` job that the store will purge in `seconds`. Return its id."""
        raise NotImplementedError
