"""`discard --cascade` on RQ, with its real producer and worker."""

import pytest

from jobctl.operations import discard
from tests.support.redis_keys import without_receipts
from tests.support.rq_app import runs, work
from tests.systems.test_rq_repairs import change, rq, states

__all__ = ["rq"]
pytestmark = pytest.mark.slow


def add_diamond(rq):
    """Return the job `a`. `b` and `c` wait for it, and `d` for both of those."""
    enqueue = rq.queue().enqueue
    a = enqueue("tasks.send", "a", job_id="a")
    middle = [enqueue("tasks.send", each, job_id=each, depends_on=a) for each in "bc"]
    enqueue("tasks.send", "d", job_id="d", depends_on=middle)
    return a


def test_the_jobs_that_wait_go_too_and_run_once_restored(rq):
    add_diamond(rq)
    before = rq.snapshot()
    [skip] = change("discard", "--state=ready")["skips"]
    assert "--cascade" in skip["next_step"]

    outcome = change("discard", "--state=ready", "--cascade")

    assert (outcome["discarded"], states()) == (4, {})
    assert change("restore", outcome["archive"])["restored"] == 4
    assert without_receipts(rq.snapshot()) == before
    work(rq.url)
    assert ["".join(each) for each in runs()] in (list("abcd"), list("acbd"))


def test_the_jobs_that_it_waits_for_stay(rq):
    add_diamond(rq)

    assert change("discard", "--state=blocked", "--id=b", "--cascade")["discarded"] == 2

    assert states() == {"a": "ready", "c": "blocked"}
    work(rq.url)
    assert states() == {}


def test_nothing_goes_if_a_job_begins_to_wait_after_the_plan(rq, monkeypatch):
    first, carry_out = add_diamond(rq), discard.Discard.carry_out

    def late(self, run):
        rq.queue().enqueue("tasks.send", "e", job_id="e", depends_on=first)
        carry_out(self, run)

    monkeypatch.setattr(discard.Discard, "carry_out", late)

    assert change("discard", "--state=ready", "--cascade")["discarded"] == 0
    assert sorted(states()) == list("abcde")
