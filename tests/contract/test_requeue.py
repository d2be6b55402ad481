import json
import stat
import subprocess
from collections import Counter
from datetime import datetime

from jobctl.model import DISCARD, IN_FLIGHT, REQUEUE, Selection, State
from tests.contract.shortcuts import counts, emails, ids, listed, needs, parked_ids, requeue, worker
from tests.support.command import JOBCTL, jobctl
from tests.support.stores import opened


def test_each_job_moves_once_with_its_payload_untouched(queue, registry):
    payloads = [{"to": f"é{n}", "big": 2**70 + n, "nested": [{"x": 1.5}]} for n in range(3)]
    payloads = [{**payload, "subject": ""} for payload in payloads]
    made = queue.add(queue.stranded, "send-email", payloads, version=2, queue="mail")

    dry = requeue(queue, "--dry-run")
    first = requeue(queue)
    second = requeue(queue)

    assert (dry.code, dry.json["dry_run"], dry.json["requeued"]) == (0, True, 3)
    assert (first.code, first.json["selected"], first.json["requeued"]) == (0, 3, 3)
    assert (first.json["skipped"], first.json["bounced"]) == ({}, 0)
    assert (second.code, second.json["requeued"]) == (0, 0)
    assert counts("--queue", "mail") == {("send-email", 2, "ready"): 3}
    queue.verify()
    assert dict(queue.work()) == dict(zip(made, payloads, strict=True))
    assert queue.work() == []


def test_only_jobs_that_will_decode_move(queue, registry):
    good = queue.add(queue.stranded, "send-email", emails(2))
    lossy = queue.add(queue.stranded, "send-email", [{"to": "a", "title": "b"}])
    bad = queue.add(queue.stranded, "resize", [{"w": 1}]) + queue.add(queue.stranded, "gone", [{}])

    result = requeue(queue)

    assert result.code == 1
    assert result.json["skipped"] == {"lossy": 1, "undecodable": 1, "no-handler": 1}
    assert ids("--state", "ready") == sorted(good)
    assert requeue(queue, "--allow", "lossy").json["requeued"] == 1
    assert parked_ids() == sorted(bad)
    assert requeue(queue, "--force").code == 0
    assert ids("--state", "ready") == sorted(good + lossy + bad)


def test_a_job_in_flight_is_never_taken(queue):
    made = [queue.add(state, "send-email", emails(1))[0] for state in queue.states & IN_FLIGHT]
    before = queue.snapshot()

    for command in (["requeue", "--force"], ["discard"]):
        result = jobctl(*command, "--id", "-", "--yes", "--json", stdin="\n".join(made))
        assert (result.code, result.json["skipped"]) == (1, {"not-parked": len(made)})

    assert queue.snapshot() == before


def test_a_move_is_refused_once_the_job_is_not_as_the_plan_saw_it(queue):
    """The job is requeued by someone else, then parked again, then finished."""
    [job_id] = queue.add(queue.stranded, "send-email", emails(1))
    with opened(queue.url) as store:
        planned = list(store.jobs(Selection(ids=frozenset({job_id})), details=True))

        def assert_refused():
            before = queue.snapshot()
            assert job_id in store.apply(planned, REQUEUE)
            assert job_id in store.apply(planned, DISCARD)
            assert queue.snapshot() == before

        assert requeue(queue, "--force").json["requeued"] == 1
        assert_refused()
        queue.work(fail=True)
        assert_refused()
        assert requeue(queue, "--force").json["requeued"] == 1
        queue.work()
        assert_refused()


def test_a_name_parked_only_in_another_state_is_pointed_out(queue):
    queue.add(queue.exhausted, "send-email", emails(2), error="boom")

    result = jobctl("requeue", "send-email", "--force", "--yes")

    assert result.code == 1
    assert f"--state {queue.exhausted}" in result.text
    assert len(parked_ids()) == 2
    assert jobctl("requeue", "--force", "--yes").code == 0


def test_the_run_ends_while_a_worker_fails_each_job_again(queue):
    """Field case 1."""
    queue.add(queue.stranded, "send-email", emails(500))

    with worker(queue, fail=True) as taken:
        result = requeue(queue, "--force", "--rate", "500/s")

    assert len(taken) == len(dict(taken)) == result.json["requeued"] > 0
    assert len(parked_ids()) == 500
    queue.verify()


def test_two_runs_at_once_move_each_job_once(queue):
    """Field case 4."""
    made = queue.add(queue.stranded, "send-email", emails(1500))
    words = [JOBCTL, "requeue", "--state", queue.stranded, "--force", "--yes", "--json"]

    runs = [
        subprocess.Popen([*words, "--rate", "2000/s"], stdout=subprocess.PIPE) for _ in range(2)
    ]
    moved = [json.loads(run.communicate()[0])["requeued"] for run in runs]

    assert sum(moved) == 1500
    queue.verify()
    assert sorted(job_id for job_id, _ in queue.work()) == sorted(made)


@needs("unique")
def test_a_unique_key_conflict_skips_that_job_alone(queue):
    """Field case 5."""
    live = queue.add_unique(State.READY, "send-email", "held")
    blocked = queue.add_unique(queue.stranded, "send-email", "held")
    twins = [queue.add_unique(queue.stranded, "send-email", "twin") for _ in range(2)]
    others = queue.add(queue.stranded, "send-email", emails(3))

    for words in (["--dry-run"], []) if queue.foresees_conflicts else ([],):
        result = requeue(queue, "--force", *words)
        assert (result.code, result.json["requeued"]) == (1, 4), words
        assert result.json["skipped"] == {"unique-conflict": 2}

    [left_twin] = set(parked_ids()) - {blocked}
    assert left_twin in twins
    assert ids() == sorted([live, blocked, *twins, *others])
    queue.verify()


@needs(State.DEAD)
def test_failures_group_by_cause_and_a_cause_moves_alone(queue):
    """Field case 11."""
    messages = (
        "order {} was not found",
        "no route to 10.0.{}.7:5432",
        "mailbox user{}@example.com is full",
    )
    made = [[], [], []]
    for number in range(500):
        error = messages[number % 3].format(number // 3)
        made[number % 3] += queue.add(State.DEAD, "send-email", [{"n": number}], error=error)

    groups = jobctl("dead", "list", "--json").json["groups"]

    assert sorted(group["count"] for group in groups) == [166, 167, 167]
    [cause] = [group["cause"] for group in groups if "mailbox" in group["error"]]
    assert jobctl("requeue", "--state", "dead", "--cause", cause, "--force", "--yes").code == 0
    assert ids("--state", "ready") == sorted(made[2])


@needs("expiry")
def test_a_requeued_job_does_not_keep_its_parked_expiry(queue):
    """Field case 14."""
    job_id = queue.add_expiring("send-email", 50)
    [job] = listed()
    left = datetime.fromisoformat(job["expires_at"]) - datetime.now().astimezone()
    assert 0 < left.total_seconds() < 55

    assert requeue(queue, "--force").json["requeued"] == 1

    assert [job["expires_at"] for job in listed()] == [None]
    assert [taken for taken, _ in queue.work()] == [job_id]


@needs("deadline")
def test_a_job_past_its_deadline_is_skipped(queue):
    """Field case 16."""
    overdue = queue.add_overdue("send-email")
    queue.add(queue.stranded, "send-email", emails(1))

    for words in (["--dry-run"], []):
        result = requeue(queue, "--force", *words)
        assert (result.code, result.json["requeued"]) == (1, 1)
        assert result.json["skipped"] == {"expired": 1}
    assert parked_ids() == [overdue]


def test_the_journal_keeps_what_the_store_forgets(queue, journal):
    [job_id] = queue.add(queue.stranded, "send-email", emails(1))
    [before] = listed()

    requeue(queue, "--force")

    assert stat.S_IMODE(journal.stat().st_mode) == 0o600
    [change] = jobctl("history", "--json", "--id", job_id).json["jobs"]
    assert (change["outcome"], change["cause"]) == ("requeued", before["cause"])
    assert (change["error"], change["state"]) == (before["error"], before["state"])
    assert "@" in change["who"]


def test_nothing_moves_when_the_journal_cannot_be_written(queue, tmp_path):
    queue.add(queue.stranded, "send-email", emails(1))
    (tmp_path / "a-file").touch()
    before = queue.snapshot()

    result = requeue(queue, "--force", "--journal", tmp_path / "a-file" / "journal")

    assert result.code == 3
    assert "a-file" in result.err
    assert queue.snapshot() == before


def test_a_job_that_keeps_coming_back_gets_three_tries_a_day(queue):
    queue.add(queue.stranded, "send-email", emails(1))
    results = []

    for _ in range(5):
        results.append(requeue(queue, "--force"))
        queue.work(fail=True)

    assert [result.json["requeued"] for result in results] == [1, 1, 1, 0, 0]
    assert (results[-1].code, results[-1].json["skipped"]) == (1, {"keeps-failing": 1})
    assert requeue(queue, "--force", "--tries", "4").json["requeued"] == 1


def test_a_canary_that_comes_back_stops_the_rest(queue):
    queue.add(queue.stranded, "send-email", emails(20))

    with worker(queue, fail=True) as taken:
        result = requeue(queue, "--force", "--canary", "3")

    assert (result.code, result.json["requeued"], len(taken)) == (1, 3, 3)
    assert result.json["skipped"] == {"stopped": 17}
    assert result.json["bounced"] >= 1


def test_a_canary_that_succeeds_lets_the_rest_go(queue):
    made = queue.add(queue.stranded, "send-email", emails(20))

    with worker(queue) as taken:
        result = requeue(queue, "--force", "--canary", "3")

    assert (result.code, result.json["requeued"]) == (0, 20)
    assert Counter(job_id for job_id, _ in taken) == Counter(made)


def test_a_canary_that_no_worker_takes_stops_the_rest(queue):
    queue.add(queue.stranded, "send-email", emails(5))

    result = requeue(queue, "--force", "--canary", "2", "--canary-wait", "0")

    assert (result.code, result.json["requeued"], len(parked_ids())) == (1, 2, 3)


def test_attempts_are_reset_or_nothing_is_written(queue):
    queue.add(queue.exhausted, "send-email", emails(1), error="boom")
    before = queue.snapshot()

    result = jobctl("requeue", "--state", queue.exhausted, "--reset-attempts", "--force", "--yes")

    if result.code == 2:
        assert "does not allow --reset-attempts" in result.text
        assert queue.snapshot() == before
    else:
        assert result.code == 0
        assert [(job["state"], job["attempts"] or 0) for job in listed()] == [("ready", 0)]
        assert [payload for _, payload in queue.work()] == emails(1)
