"""Opens a store as a command would, for tests that speak to an adapter."""

from contextlib import contextmanager

from jobctl.backends.address import parse_address
from jobctl.backends.store import Options
from jobctl.model import RESTORE, Job, State
from jobctl.systems import open_store


@contextmanager
def opened(url, *, system=None, namespace=None, timeout=30, ask_workers=False, **table):
    """jobctl's own Store for a URL. Other keywords are the system's settings table."""
    with open_store(
        parse_address(url),
        system=system,
        namespace=namespace,
        timeout=timeout,
        options_for=lambda name: Options(table if name == (system or "table") else {}, ask_workers),
    ) as store:
        yield store


def restore(store, records):
    """Put back the jobs that `dump` gave these records of."""
    jobs = [Job(key, None, 1, None, State.FAILED, "", record=each) for key, each in records.items()]
    return store.apply(jobs, RESTORE)
