from datetime import datetime, timedelta

from jobctl.model import UNFINISHED, State
from tests.contract.shortcuts import counts, drain, emails, needs
from tests.harnesses.base import from_now
from tests.support.command import jobctl


def test_a_job_in_any_state_blocks_the_drain(queue):
    for state in queue.states & UNFINISHED:
        name = f"only-{state}"
        queue.add(state, name, emails(1))

        result = drain(queue, name)

        assert (result.code, result.json["drained"]) == (1, False), state
        assert result.json["in_flight"] + result.json["parked"] == 1
        assert drain(queue, name, "--ignore", state).json["drained"] is True, state


def test_drained_once_the_jobs_are_done(queue):
    queue.add(State.READY, "send-email", emails(2))
    queue.work()
    queue.add(State.READY, "resize", [{}])

    result = drain(queue, "send-email")

    assert (result.code, result.json["drained"]) == (0, True), result.text
    assert result.json["cannot_see"]


def test_a_version_drains_by_itself(queue):
    queue.add(State.READY, "send-email", emails(1), version=2)

    assert drain(queue, "send-email", "--version", "1").code == 0
    assert drain(queue, "send-email", "--version", "2").code == 1


def test_a_queue_that_nothing_mentions_blocks_the_drain(queue):
    """Field case 9."""
    queue.add(State.READY, "send-email", emails(1), queue="forgotten")

    assert counts() == {("send-email", 1, "ready"): 1}
    assert drain(queue, "send-email").code == 1


@needs(State.RETRYING)
def test_one_retry_under_an_old_name_blocks_the_drain(queue, registry, tmp_path):
    """Field case 10."""
    due = from_now(days=21)
    queue.add(State.RETRYING, "mail", emails(1), due_at=due)

    for name in ("mail", "send-email"):
        result = drain(queue, name)
        assert result.code == 1
        assert abs(datetime.fromisoformat(result.json["last_due_at"]) - due) < timedelta(seconds=2)
    assert jobctl("decode").code == 0
    source = (tmp_path / "contracts_of_app.py").read_text().replace(', aliases=["mail"]', "")
    (tmp_path / "without_alias.py").write_text(source)
    result = jobctl("decode", "--json", "--registry", "without_alias:registry")
    assert (result.code, result.json["verdicts"]["no-handler"]) == (1, 1)


def test_an_alias_counts_alone(queue, registry):
    queue.add(State.READY, "send-email", emails(1))

    assert drain(queue, "mail").code == 0


def test_a_lookalike_with_jobs_is_cannot_tell(queue):
    queue.add(State.READY, "send-email", emails(1))

    result = drain(queue, "send-emial")

    assert (result.code, result.json["drained"]) == (3, None)
    assert "send-email" in result.json["lookalikes"]
    assert drain(queue, "send-emial", "--exact").code == 0
    assert drain(queue, "send-email-v2").code == 0


@needs("schedule")
def test_a_schedule_blocks_the_drain(queue):
    queue.add_schedule("send-email", emails(1)[0])

    assert drain(queue, "send-email").code == 1
    assert drain(queue, "send-email", "--version", "1").code == 1
    assert drain(queue, "send_email").code == 3
    # A system may store the next run ahead of time.
    assert drain(queue, "send-email", "--ignore", "scheduled").code == 1
    assert drain(queue, "send-email", "--ignore", "schedules", "--ignore", "scheduled").code == 0


@needs("corrupt")
def test_a_job_that_cannot_be_read_is_never_taken_for_drained(queue):
    queue.add_corrupt(State.READY)
    names = {name or "send-email" for name, version, _ in counts() if version is None}

    assert names
    for name in names:
        assert drain(queue, name, "--version", "7").json["drained"] is not True


def test_a_recent_enqueue_is_not_quiet(queue):
    queue.add(State.READY, "send-email", emails(1))
    queue.work()
    seen = drain(queue, "send-email").json["last_enqueued_at"]

    result = jobctl("drain-status", "send-email", *queue.drain_flags)

    assert bool(seen) == queue.remembers_enqueues
    assert result.code == (1 if queue.remembers_enqueues else 0)
