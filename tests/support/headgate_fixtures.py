"""What the tests of Headgate's adapter share."""

import re

import pytest

from tests.harnesses.headgate import HARNESSES
from tests.support.redis_keys import without_receipts

# Unix milliseconds of this century, which differ between two runs.
_TIME = re.compile(r"(?<![0-9a-f])\d{13}(?![0-9a-f])")


@pytest.fixture(params=HARNESSES, ids=lambda harness: harness.engine)
def open_queue(request, monkeypatch):
    """Opens a queue in one database. jobctl is pointed at the last one that was opened."""
    url = request.getfixturevalue(f"{request.param.engine}_url")
    monkeypatch.setenv("JOBCTL_URL", url)

    def open_queue(namespace=None):
        if namespace:
            monkeypatch.setenv("JOBCTL_NAMESPACE", namespace)
        harness = request.param(url, namespace)
        request.addfinalizer(harness.close)
        return harness

    return open_queue


@pytest.fixture
def queue(open_queue):
    return open_queue()


def without_times(snapshot):
    def plain(value):
        if isinstance(value, dict):
            return sorted((repr(name), plain(each)) for name, each in value.items())
        if isinstance(value, list | set):
            return sorted(map(plain, value))
        return _TIME.sub("TIME", repr(value))

    return {key: plain(v[0] if isinstance(v, tuple) else v) for key, v in snapshot.items()}


def after(queue, change):
    """The store once `change` has run, times aside. It is then put back as it was."""
    if queue.engine == "redis":
        client = queue.client
        saved = {key: client.dump(key) for key in client.scan_iter()}
        change()
        result = without_times(without_receipts(queue.snapshot()))
        client.flushdb()
        for key, value in saved.items():
            client.restore(key, 0, value)
        return result
    saved = queue.snapshot()
    change()
    result = without_times(queue.snapshot())
    with queue.sql.transaction():
        queue.sql("SET LOCAL session_replication_role = replica")
        for table, rows in saved.items():
            if "archive" not in table:
                queue.sql(f"DELETE FROM {table}")
                queue.sql(f"INSERT INTO {table} SELECT * FROM unnest(?::text[]::{table}[])", rows)
    assert queue.snapshot() == saved
    return result
