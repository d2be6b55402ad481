"""Jobs that a BullMQ processor failed with an error of its own, and that `removeOnFail` deleted."""

import pytest

from jobctl.model import State
from tests.support.command import jobctl
from tests.systems.test_bullmq_recent import decoder, metric, queue  # noqa: F401

pytestmark = pytest.mark.slow


def test_they_are_dropped_if_the_registry_lacks_their_name(queue):  # noqa: F811
    for name in ("removed", "send-email"):
        queue.add(State.DEAD, name, [{"to": "a"}, {"to": "b"}], removeOnFail=True)
    queue.add(State.DEAD, "removed", [{}])

    assert (metric("dropped"), metric("stranded")) == (2, 1)
    assert jobctl("check", "removed", decoder()).code == 2
    assert jobctl("check", "send-email", decoder()).code == 0
