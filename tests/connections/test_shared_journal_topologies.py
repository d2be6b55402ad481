"""The shared journal on a Redis Cluster, and read from a replica."""

import pytest
import redis

from tests.connections.test_redis import cluster, strand  # noqa: F401
from tests.support.command import jobctl
from tests.support.machines import Machine
from tests.support.servers import Redis, wait_for

pytestmark = pytest.mark.slow


def test_it_is_in_the_slot_of_its_queue(cluster):  # noqa: F811
    owner, other = cluster if redis.crc.key_slot(b"{rq}") < 8192 else reversed(cluster)
    strand(owner.url(), "{rq}")
    url = ("--url", other.url())
    assert jobctl("journal", "init", *url).code == 0

    run = Machine("ana").change("discard", "tasks.send", *url)["run"]

    assert Machine("ben").change("restore", run, *url)["restored"] == 3


def test_a_replica_shows_it_and_refuses_to_change_it():
    with Redis("--repl-diskless-sync-delay", "0") as primary:
        strand(primary.url())
        jobctl("journal", "init", "--url", primary.url())
        run = Machine("ana").change("discard", "tasks.send", "--url", primary.url())["run"]
        with Redis("--replicaof", "127.0.0.1", str(primary.port)) as replica:
            ben, url = Machine("ben"), ("--url", replica.url())

            wait_for(lambda: [each["run"] for each in ben.runs(*url)] == [run])

            assert ben("restore", run, "--dry-run", "--json", *url).json["restored"] == 3
            assert ben("journal", "drop", "--yes", *url).code == 3
