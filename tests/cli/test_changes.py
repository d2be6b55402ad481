"""The question, the pace and the files of requeue, discard and restore."""

import json
import shlex
import shutil
import signal
import subprocess
from datetime import datetime
from pathlib import Path

import pytest

from jobctl.backends.sql import SqlStore
from jobctl.model import State
from tests.contract.shortcuts import emails, ids, parked_ids, requeue, worker
from tests.support.command import JOBCTL, answered, jobctl
from tests.support.servers import wait_for

RELEASED = Path(__file__).with_name("released")
UNUSUAL = {"to": "é", "big": 2**80}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["requeue", "--force"], "--yes"),
        (["discard"], "--yes"),
        (["requeue", "--yes"], "--registry"),
        (["requeue", "--yes", "--force", "--state", "running"], "only a silent worker"),
        (["requeue", "--yes", "--force", "--id", "-"], "no ids"),
        (["requeue", "--yes", "--force", ""], "empty"),
        (["requeue", "--yes", "--force", "--rate", "fast"], "50/s"),
        (["requeue", "--yes", "--force", "--rate", "0/s"], "50/s"),
        (["requeue", "--yes", "--force", "--limit", "0"], "--limit"),
        (["requeue", "--yes", "--allow", "no-handler"], "lossy, unchecked"),
    ],
)
def test_wrong_usage_changes_nothing(queue, words, message):
    queue.add(State.QUARANTINED, "send-email", emails(1))

    result = jobctl(*words, stdin="\n")

    assert result.code == 2
    assert message in result.text
    assert len(parked_ids()) == 1


@pytest.mark.parametrize(("answer", "code", "left"), [("y", 0, 0), ("n", 1, 2), ("", 1, 2)])
def test_on_a_terminal_it_shows_the_plan_and_asks(queue, answer, code, left):
    queue.add(State.QUARANTINED, "send-email", emails(2))

    result = answered(answer, "requeue", "--force", "--json")

    assert result.err.index("Plan: requeue 2 jobs") < result.err.index("Requeue 2 jobs?")
    assert (result.code, len(parked_ids())) == (code, left)
    assert result.json["requeued"] == 2 - left


@pytest.mark.parametrize(
    ("early", "answer", "left"), [("y\n", "n", 2), ("y", "", 2), ("\n", "y", 0)]
)
def test_keys_typed_before_the_plan_do_not_answer_its_question(queue, early, answer, left):
    queue.add(State.QUARANTINED, "send-email", emails(2))

    answered(answer, "requeue", "--force", typed_early=early)

    assert len(parked_ids()) == left


def test_the_next_command_can_be_pasted(queue, monkeypatch):
    queue.add(State.DEAD, "it's mail", emails(3))
    queue.add(State.DEAD, "other", emails(1))
    monkeypatch.delenv("JOBCTL_URL")
    words = ["requeue", "it's mail", "--force", "--yes", "--limit", "2", "--url", queue.url]

    def follow(result):
        return jobctl(*shlex.split(result.out.splitlines()[-1].removeprefix("Next: jobctl ")))

    dry = follow(jobctl(*words))
    assert "2 jobs would be requeued" in dry.out
    assert "no terminal" in follow(dry).err


def test_ids_on_standard_input_may_have_a_bom_crlf_and_blank_lines(queue):
    made = queue.add(State.DEAD, "send-email", emails(3))

    lines = f"\ufeff{made[0]}\r\n\r\n {made[1]} \r\n"
    result = jobctl("requeue", "--id", "-", "--force", "--yes", stdin=lines)

    assert (result.code, parked_ids()) == (0, made[2:])


def test_a_limit_counts_jobs_that_move(queue, registry):
    queue.add(State.QUARANTINED, "gone", emails(2))
    queue.add(State.QUARANTINED, "send-email", emails(5))

    assert requeue(queue, "--limit", "3").json["requeued"] == 3


def test_a_version_filter_changes_no_job_of_an_unreadable_version(queue):
    queue.add_texts(State.QUARANTINED, "send-email", ['{"_v": "x"}'])

    assert len(ids("--version", "1")) == 1
    assert jobctl("discard", "--version", "1", "--yes", "--json").json["discarded"] == 0


def test_a_rate_is_never_exceeded(queue, journal):
    queue.add(State.QUARANTINED, "send-email", emails(40))

    requeue(queue, "--force", "--rate", "6000/M")

    intents = [json.loads(line) for line in journal.read_text().splitlines()][::2]
    first = datetime.fromisoformat(intents[0]["at"])
    sizes = [len(line["jobs"]) for line in intents]
    assert (sizes[0], sum(sizes)) == (5, 40)
    for number, line in enumerate(intents):
        waited = (datetime.fromisoformat(line["at"]) - first).total_seconds()
        assert waited > sum(sizes[:number]) / 100 - 0.04


def test_a_long_run_stops_once_most_jobs_come_back(queue):
    queue.add(State.QUARANTINED, "send-email", emails(2000))

    with worker(queue, fail=True):
        result = requeue(queue, "--force", "--rate", "100/s")

    assert result.code == 1
    assert "old worker" in result.json["stopped"]
    assert result.json["skipped"]["stopped"] + result.json["requeued"] == 2000


def test_ctrl_c_stops_between_batches_and_says_what_moved(queue):
    queue.add(State.QUARANTINED, "send-email", emails(2000))
    words = [JOBCTL, "requeue", "--force", "--yes", "--json", "--rate", "20/s"]
    run = subprocess.Popen(words, stdout=subprocess.PIPE)
    wait_for(lambda: ids("--state", "ready"))

    run.send_signal(signal.SIGINT)

    report = json.loads(run.communicate()[0])
    assert (run.returncode, report["stopped"]) == (1, "Interrupted.")
    assert report["requeued"] == len(ids("--state", "ready")) == 2000 - report["skipped"]["stopped"]


def test_a_journal_cut_short_by_a_crash_is_still_read_and_written(queue, journal):
    first, second = queue.add(State.QUARANTINED, "send-email", emails(2))
    requeue(queue, "--force", "--id", first)
    journal.write_bytes(journal.read_bytes()[:-20])

    requeue(queue, "--force", "--id", second)

    changes = jobctl("history", "--json").json["jobs"]
    assert {job["id"]: job["outcome"] for job in changes} == {first: "unknown", second: "requeued"}


def test_a_job_that_discard_saved_but_left_is_never_restored(queue, monkeypatch):
    """It is requeued between being saved and being deleted, runs, and is purged."""
    first, second = queue.add(State.QUARANTINED, "send-email", emails(2))
    delete = SqlStore.apply

    def too_late(store, jobs, edit):
        queue.sql(f"DELETE FROM jobs WHERE id = {first}")
        return delete(store, jobs, edit)

    monkeypatch.setattr(SqlStore, "apply", too_late)
    assert jobctl("discard", "--yes", "--archive", "saved.jsonl").code == 1

    assert jobctl("restore", "saved.jsonl", "--force").code == 0
    assert ids() == [second]


def test_a_discard_that_was_cut_off_in_a_sqlite_commit_is_restored_only_by_force(queue, journal):
    made = queue.add(State.QUARANTINED, "send-email", emails(2))
    jobctl("discard", "--yes", "--archive", "saved.jsonl")
    *saved, _ = Path("saved.jsonl").read_text().splitlines(keepends=True)
    Path("saved.jsonl").write_text("".join(saved))
    assert jobctl("restore", "saved.jsonl", "--dry-run", "--json").json["restored"] == 2
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:-1]))

    doubtful = jobctl("restore", "saved.jsonl", "--json").json
    assert doubtful["skipped"] == {"outcome-unknown": 2}
    assert f"In doubt: {', '.join(made)}." in doubtful["notes"][0]
    assert (jobctl("restore", "saved.jsonl", "--force").code, ids()) == (0, made)


def test_a_job_is_restored_after_its_id_has_served_another(queue):
    [job_id] = queue.add(State.QUARANTINED, "send-email", emails(1))
    jobctl("discard", "--yes", "--archive", "saved.jsonl")
    queue.sql("DELETE FROM sqlite_sequence")
    assert queue.add(State.QUARANTINED, "send-email", emails(1, 1)) == [job_id]
    requeue(queue, "--force")
    queue.sql("DELETE FROM jobs")

    assert (jobctl("restore", "saved.jsonl").code, ids()) == (0, [job_id])


def test_a_short_run_stays_to_see_its_jobs_come_back(queue, monkeypatch):
    monkeypatch.setattr("jobctl.operations.requeue.SHORTEST_WATCH", 60)
    queue.add(State.QUARANTINED, "send-email", emails(3))

    with worker(queue, fail=True):
        result = requeue(queue, "--force")

    assert (result.code, result.json["bounced"], result.json["waiting"]) == (1, 3, 0)


def test_an_archive_survives_a_bom_crlf_a_doubling_and_a_damaged_line(queue):
    made = queue.add(State.QUARANTINED, "send-email", emails(2))
    jobctl("discard", "--yes", "--archive", "saved.jsonl")
    lines = Path("saved.jsonl").read_bytes().replace(b"\n", b"\r\n\r\n")
    Path("saved.jsonl").write_bytes(b"\xef\xbb\xbf" + lines * 2 + lines[:50])

    result = jobctl("restore", "saved.jsonl", "--json")

    assert (result.code, result.json["skipped"], ids()) == (1, {"corrupt": 1}, made)


def test_an_archive_of_another_store_or_a_newer_format_is_refused(queue):
    queue.add(State.QUARANTINED, "send-email", emails(1))
    jobctl("discard", "--yes", "--archive", "saved.jsonl")
    text = Path("saved.jsonl").read_text()
    Path("moved.jsonl").write_text(text.replace("queue.db", "other.db"))
    Path("newer.jsonl").write_text(text.replace('"format":1', '"format":3'))

    assert "--force" in jobctl("restore", "moved.jsonl").err
    assert "upgrade jobctl" in jobctl("restore", "newer.jsonl").err
    assert ids() == []
    assert jobctl("restore", "moved.jsonl", "--force").code == 0


@pytest.fixture(params=["7dc7aab", "541da58"])
def samples(request):
    """A copy of the files that a commit wrote, in the working folder."""
    for path in (RELEASED / request.param).iterdir():
        shutil.copyfile(path, path.name)


def test_a_released_journal_opens_whole(samples):
    lines = [json.loads(line) for line in Path("changes.jsonl").read_text().splitlines()]
    intended = [job["id"] for line in lines for job in line.get("jobs", ())]

    history = jobctl("history", "--json", "--journal", "changes.jsonl")

    assert (history.code, history.err) == (0, "")
    assert [job["id"] for job in history.json["jobs"]] == intended
    outcomes = [job["outcome"] for job in history.json["jobs"]]
    assert outcomes[:5] == ["requeued", "discarded", "discarded", "discarded", "restored"]


def test_a_released_archive_opens_whole(queue, samples):
    assert jobctl("restore", "discarded.jsonl", "--force", "--json").json["restored"] == 2
    again = jobctl("restore", "restored.jsonl", "--force", "--json").json

    assert (again["skipped"], ids()) == ({"already-restored": 1}, ["2", "3"])
    assert jobctl("show", "3", "--payload", "--json").json["job"]["payload"] == UNUSUAL


def test_a_released_export_has_what_an_export_has_today(queue, samples):
    jobctl("restore", "discarded.jsonl", "--force")
    then = [json.loads(line) for line in Path("export.jsonl").read_text().splitlines()]

    now = [json.loads(line) for line in jobctl("export").out.splitlines()]

    assert "is an export" in jobctl("restore", "export.jsonl").err
    assert len(then) == len(now) == 2
    for old, new in zip(then, now, strict=True):
        kept = old.keys() - {"at", "store"}
        assert {key: new[key] for key in kept} == {key: old[key] for key in kept}


def test_released_archives_of_waiting_and_edited_jobs_open_whole(queue):
    """The job was edited, and then discarded."""
    for name in ("cancelled.jsonl", "edited.jsonl"):
        shutil.copyfile(RELEASED / "541da58" / name, name)
        result = jobctl("restore", name, "--force", "--yes", "--json")
        assert (result.code, result.json["restored"]) == (0, 1), result.text

    job = jobctl("show", "5", "--payload", "--json").json["job"]
    assert (job["wire_name"], job["state"], job["payload"]) == ("old-name", "ready", UNUSUAL)


def test_files_of_format_1_open_whole(queue):
    Path("saved.jsonl").write_bytes((RELEASED / "archive-1.jsonl").read_bytes())

    history = jobctl("history", "--json", "--journal", RELEASED / "journal-1.jsonl").json
    restored = jobctl("restore", "saved.jsonl", "--force")

    assert [job["outcome"] for job in history["jobs"]] == ["requeued", "discarded"]
    assert restored.code == 0
    assert jobctl("show", "2", "--payload", "--json").json["job"]["payload"] == emails(1, 1)[0]


@pytest.mark.parametrize(
    "damage",
    [{"jobs": 1.5}, {"jobs": [{}]}, {"at": 5}, {"batch": []}, {"store": {}}, {"event": []}],
)
def test_a_damaged_journal_line_is_passed_over(journal, damage):
    first, *rest = (RELEASED / "journal-1.jsonl").read_text().splitlines()
    journal.write_text("\n".join([json.dumps(json.loads(first) | damage), *rest]))

    assert [run["action"] for run in jobctl("history", "--json").json["runs"]] == ["discard"]


@pytest.mark.parametrize("damage", [{"reason": {}}, {"cause": 1.5}, {"state": "x"}, {"at": "x"}])
def test_a_damaged_archive_line_is_reported(queue, damage):
    text = (RELEASED / "archive-1.jsonl").read_text()
    Path("saved.jsonl").write_text(text + json.dumps(json.loads(text.split("\n")[0]) | damage))

    result = jobctl("restore", "saved.jsonl", "--force")

    assert (result.code, ids()) == (1, ["2"])
    assert "line 3" in result.out
