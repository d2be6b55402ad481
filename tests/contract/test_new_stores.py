"""A store whose worker is running, and to which no job was ever sent."""

import pytest
import redis

from tests.contract.shortcuts import drain, needs
from tests.support.command import jobctl
from tests.support.servers import wait_for


@pytest.mark.slow
@needs("redis")  # on SQL, the tables are there from the migrations on
def test_a_worker_alone_shows_which_system_it_is(queue, registry):
    with redis.Redis.from_url(queue.url) as client:
        client.flushdb()

    with queue.worker():
        wait_for(lambda: jobctl("status").code == 0, what="the queue to be found")

        status = jobctl("status", "--json").json
        assert (status["store"]["system"], status["counts"]) == (queue.system, [])
        assert jobctl("status", "--namespace", status["store"]["namespace"]).code == 0
        assert jobctl("check").code == 0
        assert drain(queue, "send-email", "--ignore", "unseen,schedules").code == 0
