"""A brief run of the fault harness. `python -m tests.faults` is the long one."""

import random
from contextlib import ExitStack, closing
from itertools import cycle

import pytest
import redis

from jobctl.backends.sql.store import SqlStore
from tests.faults import fuzz, two_machines
from tests.faults.cycling import drain_answers
from tests.faults.repairs import repairs_of
from tests.faults.rounds import ACTIONS, faults_of, play, servers
from tests.harnesses import all_harnesses
from tests.support.command import jobctl
from tests.support.redis_keys import snapshot
from tests.support.servers import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]
each_harness = pytest.mark.parametrize("harness", all_harnesses(), ids=lambda each: each.label)


@pytest.fixture(scope="module")
def running():
    with ExitStack() as stack:
        yield servers(stack, ("postgres", "redis"))


@each_harness
def test_no_fault_loses_or_doubles_a_job(harness, running):
    server = running.get(harness.engine)
    actions = cycle(random.Random(harness.label).sample(ACTIONS, len(ACTIONS)))

    struck = [
        play(harness, server, fault, action, f"{harness.label}-{fault}")
        for fault, action in zip(faults_of(harness), actions, strict=False)
    ]

    assert any(struck)


@pytest.mark.parametrize(
    ("harness", "action"),
    [(harness, action) for harness in all_harnesses() for action in repairs_of(harness)],
    ids=lambda each: getattr(each, "label", each),
)
def test_no_fault_in_a_repair_loses_or_doubles_a_job(harness, action, running):
    seed = f"{harness.label}-{action}"
    fault = random.Random(seed).choice(faults_of(harness))

    play(harness, running.get(harness.engine), fault, action, seed, repairs_of(harness)[action])


@each_harness
def test_two_machines_undo_a_run_once_although_one_is_killed(harness, running):
    fault, action, kind = two_machines.FAULT, two_machines.ACTION, two_machines.SharedUndo

    play(harness, running.get(harness.engine), fault, action, harness.label, kind)


def test_the_harness_notices_a_restore_that_stores_nothing(monkeypatch):
    def impatient(condition, what):
        return wait_for(condition, 1 if "lost" in what else 60, what)

    [harness] = [each for each in all_harnesses() if each.label == "table-sqlite"]
    monkeypatch.setattr(SqlStore, "insert", lambda *_: None)
    monkeypatch.setattr("tests.faults.repairs.wait_for", impatient)

    with pytest.raises(AssertionError, match="lost"):
        play(harness, None, "kill", "cancel", 1, repairs_of(harness)["cancel"])


@each_harness
def test_a_job_that_keeps_moving_is_never_drained(harness, request):
    with closing(harness(request.getfixturevalue(f"{harness.engine}_url"))) as queue:
        assert drain_answers(queue, 25)[True] == 0


def test_the_harness_notices_a_missing_state_guard(monkeypatch):
    [harness] = [each for each in all_harnesses() if each.label == "table-sqlite"]
    monkeypatch.setattr(SqlStore, "_lock_unchanged", lambda _, plan: None)

    with pytest.raises(AssertionError, match="doubled"):
        for seed in range(30):
            play(harness, None, "two-at-once", "requeue", seed)


@pytest.mark.parametrize(
    ("target", "harness"), fuzz.cases(), ids=lambda each: getattr(each, "label", each.__name__)
)
def test_damaged_input_gives_an_answer_or_one_clear_error(target, harness, running):
    assert fuzz.survives(target, harness, running.get(harness.engine), 0) is None


@pytest.mark.parametrize("label", ["celery", "headgate-redis"])
def test_a_count_in_the_store_past_64_bits_stops_nothing(label, redis_url):
    [harness] = [each for each in all_harnesses() if each.label == label]
    with closing(harness(redis_url)) as queue, redis.Redis.from_url(redis_url) as client:
        queue.add(queue.stranded, "send-email", [{}])
        for key, (value, _) in snapshot(client).items():
            for field in value if isinstance(value, dict) else ():
                if value[field].isdigit():
                    client.hset(key, field, "9" * 30)

    assert jobctl("list", "--json", "--url", redis_url).json["total"] == 1
    assert jobctl("status", "--json", "--url", redis_url).code == 0
    assert jobctl("requeue", "--force", "--yes", "--url", redis_url).code in (0, 1)
