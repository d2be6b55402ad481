import json
from collections import Counter
from datetime import datetime, timedelta

import pytest

from jobctl.model import UNFINISHED, State
from tests.contract.shortcuts import counts, drain, emails, ids, listed, needs, worker
from tests.harnesses import all_harnesses
from tests.harnesses.base import from_now
from tests.support.command import jobctl


def fill(queue):
    """Two jobs in each state that the system has."""
    return {
        state: queue.add(state, "send-email", emails(2))
        for state in State
        if state in queue.states & UNFINISHED
    }


def test_status_and_list_agree_on_every_state(queue):
    made = fill(queue)
    queue.add(State.READY, "resize", [{"width": 1}] * 3, version=2)

    expected = {("send-email", 1, state): 2 for state in made} | {("resize", 2, "ready"): 3}
    assert counts() == expected
    jobs = [job for job in listed() if job["wire_name"] != "parent"]
    assert Counter((job["wire_name"], job["version"], job["state"]) for job in jobs) == expected
    for state, made_ids in made.items():
        assert ids("send-email", "--state", state) == sorted(made_ids)
        assert counts("send-email", "--state", state) == {("send-email", 1, state): 2}


def test_documents_have_the_public_keys_and_times_with_an_offset(queue):
    [job_id] = queue.add(queue.exhausted, "send-email", emails(1), error="boom")

    document = jobctl("list", "--json").json

    assert document["store"]["system"] == queue.system
    assert datetime.fromisoformat(document["as_of"]).tzinfo
    [job] = document["jobs"]
    assert job["id"] == job_id
    assert job.keys() >= {
        *("wire_name", "version", "queue", "state", "native_state", "attempts", "reason"),
        *("error", "cause", "enqueued_at", "due_at", "failed_at", "expires_at"),
    }
    assert abs(datetime.fromisoformat(job["failed_at"]) - from_now()) < timedelta(minutes=5)


def test_finished_jobs_are_not_shown(queue):
    queue.add(State.READY, "send-email", emails(2))
    queue.work()

    assert counts() == {}
    assert listed() == []


def test_each_filter_selects_the_same_jobs_in_every_command(queue, registry):
    plain = queue.add(State.READY, "send-email", emails(2))
    second = queue.add(State.READY, "send-email", emails(3, 2), version=2)
    slow = queue.add(State.READY, "resize", [{"width": 1}], queue="slow")
    parked = queue.add(queue.stranded, "resize", [{"width": 2}])
    [cause] = [job["cause"] for job in listed("--id", parked[0])]

    for filters, expected in [
        (["send-email"], plain + second),
        (["Send-Email"], []),
        (["send-email", "resize"], plain + second + slow + parked),
        (["--version", "2"], second),
        (["--queue", "slow"], slow),
        (["--state", "READY", "resize"], slow),
        (["--id", plain[0], "--id", parked[0], "--id", "no such id"], [plain[0], *parked]),
        (["--cause", cause], parked),
        (["--state", queue.stranded, "--since", "1h"], parked),
        (["--state", queue.stranded, "--until", "1h"], []),
    ]:
        assert ids(*filters) == sorted(expected), filters
        assert counts(*filters).total() == len(expected), filters
        assert jobctl("decode", "--json", *filters).json["checked"] == len(expected), filters
        assert len(jobctl("export", *filters).out.splitlines()) == len(expected), filters


def test_quarantine_and_dead_lists_are_apart_and_never_silent(queue):
    stranded = queue.add(queue.stranded, "send-email", emails(2))
    exhausted = queue.add(queue.exhausted, "resize", [{"width": 1}], error="boom")
    by_state = {State.QUARANTINED: [], State.DEAD: [], State.FAILED: []}
    by_state[queue.stranded] += stranded
    by_state[queue.exhausted] += exhausted

    for command, state in (("quarantine", State.QUARANTINED), ("dead", State.DEAD)):
        document = jobctl(command, "list", "--json").json
        assert sorted(job["id"] for job in document["jobs"]) == sorted(by_state[state])
        assert document["total"] == len(by_state[state])
        assert document["unexplained"]["total"] == len(by_state[State.FAILED])
        assert bool(document["unexplained"]["remedy"]) == bool(by_state[State.FAILED])


@needs(State.QUARANTINED)
def test_a_job_stays_quarantined_once_its_handler_is_back(queue, registry):
    queue.add(State.QUARANTINED, "send-email", emails(1))

    [job] = jobctl("quarantine", "list", "--json").json["jobs"]

    assert (job["state"], job["verdict"]) == ("quarantined", "ok")


def test_decode_gives_each_verdict(queue, registry):
    queue.add(State.READY, "send-email", emails(3))
    queue.add(State.READY, "send-email", [{"to": "a", "title": "b"}], version=2)
    broken = queue.add(queue.waiting, "resize", [{"w": 1}, {"w": 2}])
    queue.add(State.READY, "send-email", emails(1), version=3)
    queue.add(State.READY, "removed", [{}])

    result = jobctl("decode", "--json")

    assert result.code == 1
    assert result.json["checked"] == 8
    assert +Counter(result.json["verdicts"]) == {
        "ok": 3,
        "lossy": 1,
        "undecodable": 2,
        "future-version": 1,
        "no-handler": 1,
    }
    [finding] = [each for each in result.json["findings"] if each["verdict"] == "undecodable"]
    assert (finding["wire_name"], finding["version"], finding["count"]) == ("resize", 1, 2)
    assert "width" in finding["detail"]
    assert sorted(finding["sample_ids"]) == sorted(broken)


def test_an_old_failure_blocks_a_deploy_only_when_asked_about(queue, registry):
    queue.add(queue.stranded, "removed", [{}])

    result = jobctl("decode", "--json")

    assert (result.code, result.json["verdicts"]["no-handler"]) == (0, 1)
    assert jobctl("decode", "--state", queue.stranded).code == 1
    assert jobctl("decode", "--state", queue.stranded, "--allow", "no-handler").code == 0


@needs("schedule")
def test_schedules_are_shown_and_decoded(queue, registry):
    queue.add_schedule("resize", {"w": 1})

    assert [each["wire_name"] for each in jobctl("status", "--json").json["schedules"]] == [
        "resize"
    ]
    result = jobctl("decode", "--json")
    assert (result.code, result.json["findings"][0]["verdict"]) == (1, "undecodable")


def test_payload_values_are_shown_only_when_asked_for(queue, registry, journal):
    payload = {"to": 7, "subject": "marker-value", "big": 2**80}
    [job_id] = queue.add(queue.exhausted, "send-email", [payload], error="no marker-value here")
    queue.add(State.READY, "send-email", [payload])

    for words in (
        *(["status"], ["list"], ["dead", "list"], ["decode"], ["check"], ["doctor"]),
        ["requeue", "--id", job_id, "--dry-run"],
        ["requeue", "--id", job_id, "--dry-run", "--force"],
        ["discard", "--id", job_id, "--dry-run"],
    ):
        for style in ([], ["--json"]):
            assert "marker-value" not in jobctl(*words, *style).text, words
    shown = jobctl("show", job_id, "--json").json["job"]
    assert '"subject"' not in json.dumps(shown)
    assert "subject=" not in json.dumps(shown)
    assert jobctl("show", job_id, "--payload", "--json").json["job"]["payload"] == payload
    assert "marker-value" in jobctl("show", job_id, "--payload").out
    assert jobctl("requeue", "--id", job_id, "--force", "--yes").code == 0
    assert "marker-value" not in jobctl("history", "--json").text


def test_text_from_the_store_stays_text(queue, tmp_path):
    name = "a\x1b[2J[bold]'; DROP TABLE jobs; --%s :x \"\\ é\x9b"
    [job_id] = queue.add(queue.exhausted, name, [{}], error="\x1b]0;title\x07[red]")

    assert ids(name) == [job_id]
    assert drain(queue, name).json["parked"] == 1
    for words in (["status"], ["list"], ["show", job_id], ["check", "--warn", "in-flight=0"]):
        for style in ([], ["--json"]):
            assert not {"\x1b", "\x07", "\x9b"} & set(jobctl(*words, *style).text), words
    assert "\\x1b[2J[bold]" in jobctl("status").out


@needs("corrupt")
def test_corrupt_jobs_get_rows_of_their_own(queue, registry):
    """Field case 3."""
    queue.add(queue.stranded, "send-email", emails(100))
    corrupt = queue.add_corrupt(queue.stranded)

    jobs = {job["id"]: job for job in listed()}
    assert len(jobs) == counts().total() == 102
    assert counts() == Counter((j["wire_name"], j["version"], j["state"]) for j in jobs.values())
    assert jobctl("decode", "--json").json["checked"] == 102
    for job_id in corrupt:
        assert jobs[job_id]["verdict"] != "ok"
        assert jobctl("show", job_id, "--payload").code == 0
    result = jobctl("requeue", "--state", "quarantined,dead,failed", "--yes", "--json")
    assert (result.code, result.json["requeued"], result.json["selected"]) == (1, 100, 102)
    assert len(queue.work()) == 100


@needs("orphan")
def test_an_index_entry_without_a_job_is_named_and_never_requeued(queue):
    """Field case 6."""
    queue.add(queue.stranded, "send-email", emails(2))
    orphan = queue.add_orphan()

    assert orphan in ids()
    assert counts().total() == len(ids()) == 3
    result = jobctl("requeue", "--state", "quarantined,dead,failed", "--force", "--yes", "--json")
    assert (result.code, result.json["skipped"]) == (1, {"missing-body": 1})
    assert len(queue.work()) == 2
    assert drain(queue, "send-email").json["drained"] is True
    assert jobctl("discard", "--id", orphan, "--yes").code == 0
    assert ids() == []


def test_reading_never_writes(queue, registry, journal):
    """Field case 7."""
    made = fill(queue)
    if State.SCHEDULED in queue.states:
        queue.add(State.SCHEDULED, "send-email", emails(1), due_at=from_now(days=-2))
    if "schedule" in queue.features:
        queue.add_schedule("send-email", emails(1)[0])
    job_id = made[queue.stranded][0]
    before = queue.snapshot()

    for words in (
        *(["status"], ["list"], ["quarantine", "list"], ["dead", "list"], ["show", job_id]),
        *(["decode"], ["drain-status", "send-email"], ["drain-status", "other"], ["export"]),
        *(["check"], ["doctor"], ["history"]),
        ["requeue", "--state", queue.stranded, "--dry-run"],
        ["discard", "--state", queue.stranded, "--dry-run"],
    ):
        for style in ([], ["--json"]):
            result = jobctl(*words, *style)
            assert result.out, (words, result.err)
            assert "jobctl:" not in result.err, (words, result.err)
            assert "Unexpected" not in result.text, (words, result.text)

    assert queue.snapshot() == before
    assert not journal.exists()


def test_a_wrong_place_is_no_queue_and_never_drained(queue):
    """Field case 8."""
    queue.add(State.READY, "send-email", emails(1))
    places = [["--namespace", "elsewhere"]]
    if queue.engine != "sqlite":
        other = "9" if queue.engine == "redis" else "postgres"
        places.append(["--url", f"{queue.url.rpartition('/')[0]}/{other}"])

    for place in places:
        for system in ([], ["--system", queue.system]):
            for words in (["status"], ["drain-status", "send-email"], ["check"]):
                result = jobctl(*words, *place, *system)
                assert result.code == 3, (words, place, system)
                assert "No queue found" in result.text


@pytest.mark.parametrize(
    "harness",
    [each for each in all_harnesses() if each.has_namespaces],
    ids=lambda harness: harness.label,
)
def test_a_url_alone_finds_a_queue_under_any_namespace(harness, request):
    queue = harness(request.getfixturevalue(f"{harness.engine}_url"), "shop")
    request.addfinalizer(queue.close)
    queue.add(queue.stranded, "send-email", emails(2))

    found = jobctl("status", "--json", "--url", queue.url).json
    moved = jobctl("requeue", "--url", queue.url, "--state", queue.stranded, "--force", "--yes")

    assert (found["store"]["system"], found["store"]["namespace"]) == (queue.system, "shop")
    assert moved.code == 0, moved.text
    assert len(queue.work()) == 2


def test_no_job_is_listed_twice_while_more_keep_failing(queue):
    """Field case 21."""
    parked = queue.add(queue.stranded, "send-email", emails(2100))

    with worker(queue, fail=True):
        queue.add(State.READY, "send-email", emails(300, 2100))
        seen = ids("--state", queue.stranded)

    assert len(seen) == len(set(seen))
    assert set(parked) <= set(seen)
