"""`show` says when a finished job ended, and does not say that it failed."""

import pytest

from jobctl.model import State
from tests.support.command import jobctl


def test_a_finished_job_has_the_time_that_it_ended(queue):
    if queue.system not in ("river", "oban", "headgate", "django-tasks"):
        pytest.skip("its adapter gives no finished_at")
    [job_id] = queue.add(State.FINISHED, "send-email", [{}])

    job = jobctl("show", job_id, "--json").json["job"]

    assert (job["finished_at"][:2], job["failed_at"]) == ("20", None)
