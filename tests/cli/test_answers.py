"""Rules of the reading commands that hold whatever the system."""

import json
import signal
import subprocess
import sys
import threading
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import pytest

from jobctl.errors import StoreDown
from jobctl.model import State
from jobctl.operations import drain, listing
from tests.contract.shortcuts import emails
from tests.harnesses.base import from_now
from tests.support.command import JOBCTL, jobctl


def test_a_table_shows_fifty_jobs_and_json_all(queue):
    queue.add(State.DEAD, "send-email", emails(1060))

    assert "... and 1,010 more" in jobctl("list").out
    assert len(jobctl("list", "--json").json["jobs"]) == 1060
    limited = jobctl("list", "--json", "--limit", "0").json
    assert (limited["total"], limited["jobs"]) == (1060, [])


def test_causes_past_the_cap_still_add_up(queue, monkeypatch):
    monkeypatch.setattr(listing, "MOST_GROUPS", 2)
    for word in ("red", "green", "blue", "pink"):
        queue.add(State.DEAD, "send-email", emails(1), error=word)

    assert [group["count"] for group in jobctl("list", "--json").json["groups"]] == [2, 1, 1]


@pytest.mark.parametrize("columns", [80, 120])
def test_output_fits_the_terminal_and_ends_with_the_next_command(columns, monkeypatch):
    jobctl("demo", "--json")
    monkeypatch.chdir("jobctl-demo")
    monkeypatch.setenv("COLUMNS", str(columns))

    for words in (
        *("status", "list", "quarantine list", "dead list", "show 5 --payload", "decode"),
        *("drain-status send-email", "requeue --dry-run", "discard --dry-run", "history", "doctor"),
    ):
        lines = jobctl(*words.split()).out.splitlines()
        assert lines[-1].startswith("Next: jobctl "), words
        assert [line for line in lines if len(line) > columns and "/" not in line] == []


def test_unchecked_jobs_alone_are_cannot_tell(queue):
    Path("jobs.manifest").write_text("send-email => Shop.SendEmail\n")
    queue.add(State.READY, "send-email", emails(1))

    assert jobctl("decode", "--registry", "jobs.manifest").code == 3
    assert jobctl("decode", "--registry", "jobs.manifest", "--allow", "Unchecked").code == 0


def test_rollback_says_what_the_previous_release_could_not_read(queue, registry):
    Path("old.manifest").write_text("resize => Shop.Resize\n")
    queue.add(State.READY, "send-email", emails(2))

    result = jobctl("decode", "--rollback", "old.manifest", "--json")

    assert (result.code, result.json["findings"]) == (1, [])
    assert result.json["rollback"]["verdicts"]["no-handler"] == 2


def test_a_window_holds_the_drain_and_says_what_decides(queue):
    Path("jobctl.toml").write_text('[window]\nbacklog = "1h"\nrollback = "7d"')
    queue.add(State.FINISHED, "send-email", emails(1))

    def answer():
        document = jobctl("drain-status", "send-email", "--quiet-for", "0", "--json").json
        days = (datetime.fromisoformat(document["remove_after"]) - from_now()) / timedelta(days=1)
        return document["drained"], document["decided_by"], round(days)

    assert answer() == (False, "window.rollback", 7)
    queue.add(State.SCHEDULED, "send-email", emails(1), due_at=from_now(days=30))
    assert answer() == (False, "last due time", 30)


def test_wait_blocks_until_the_drain_or_the_limit(queue):
    queue.add(State.READY, "send-email", emails(1))
    words = ["drain-status", "send-email", "--quiet-for", "0.3s", "--wait"]
    assert jobctl(*words, "0.5s").code == 1

    later = threading.Timer(0.5, queue.work)
    later.start()
    assert jobctl(*words, "2m").code == 0
    later.join()


def test_wait_must_itself_see_the_quiet_period(queue):
    queue.add(State.READY, "other", emails(1))
    queue.work()
    queue.sql(f"UPDATE {queue.table} SET enqueued_at = ?", from_now(days=-1).isoformat())

    assert jobctl("drain-status", "send-email").code == 0
    result = jobctl("drain-status", "send-email", "--wait", "0.3s")
    assert result.code == 1
    assert "seen idle" in result.text


def test_watch_shows_each_trend_until_ctrl_c(queue):
    queue.add(State.READY, "send-email", emails(1))
    words = [JOBCTL, "status", "--watch", "--interval", "0.05s"]
    # A shell that runs the tests in the background has them ignore SIGINT.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, preexec_fn=heed) as watch:
        next(line for line in watch.stdout if "+0" in line)
        queue.add(State.READY, "send-email", emails(2))
        line = next(line for line in watch.stdout if "+2" in line)
        watch.send_signal(signal.SIGINT)
        watch.communicate()

    assert (watch.returncode, line.split()[:2]) == (0, ["send-email", "3"])


def test_a_missing_job_is_exit_1(queue):
    assert jobctl("show", "404").code == 1


def test_a_crash_is_cannot_tell_and_quotes_nothing(queue, monkeypatch):
    def crash(*_):
        raise RuntimeError("a payload value")

    monkeypatch.setattr("jobctl.operations.drain.StoreSnapshot", crash)

    result = jobctl("drain-status", "send-email")

    assert result.code == 3
    assert "Unexpected RuntimeError" in result.err
    assert "a payload value" not in result.err


@pytest.mark.parametrize(
    ("module", "heavy"),
    [("jobctl", ["typer"]), ("jobctl.cli.main", ["pydantic"]), ("jobctl.cli.status", ["pydantic"])],
)
def test_drivers_load_on_first_use(module, heavy):
    def loaded_by(name):
        script = f"import json, sys, {name}; print(json.dumps(list(sys.modules)))"
        return set(json.loads(subprocess.check_output([sys.executable, "-c", script])))

    # Older releases of typer load rich themselves.
    unavoidable = set() if "typer" in heavy else loaded_by("typer") & {"rich"}

    assert not {*heavy, "rich", "sqlalchemy", "psycopg", "redis"} & loaded_by(module) - unavoidable


def test_a_count_runs_without_pydantic(queue):
    script = "import sys,jobctl.cli.main as m; m.main(['status']); print('pydantic' in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", script]).endswith(b"\nFalse\n")


def test_a_mistyped_name_passes_no_gate(queue, registry):
    queue.add(State.QUARANTINED, "send-email", emails(1))

    for words, code in ((["decode"], 3), (["check"], 3), (["requeue", "--yes"], 1)):
        result = jobctl(*words, "send_email")
        assert result.code == code
        assert "Did you mean send-email?" in result.text
    assert "nothing to check" in jobctl("decode", "resize").out


@pytest.mark.parametrize(
    ("typed", "stored", "code"),
    [
        *((typed, "low-mail", 3) for typed in ("Low_Mail", "low-mial", "low-*", "low-mail,high")),
        ("celry", "celery", 3),
        # An empty queue beside its siblings.
        *((typed, "mail-eu", 0) for typed in ("mail", "mail-us", "mail-eu-2")),
        ("tenant-1234", "tenant-1243", 0),
        ("exports", "reports", 0),
    ],
)
def test_an_empty_queue_is_told_from_a_slip(queue, registry, typed, stored, code):
    queue.add(State.READY, "send-email", emails(1), queue=stored)

    assert jobctl("decode", "--queue", typed).code == code


@pytest.mark.parametrize("flag", ["--id", "--cause"])
def test_decode_vouches_for_no_job_that_it_has_not_found(queue, registry, flag):
    queue.add(State.QUARANTINED, "send-email", emails(1))

    result = jobctl("decode", flag, "404404")

    assert result.code == 3
    assert f"Cannot tell. No job matches {flag}." in result.out


def test_a_doubt_is_never_printed_under_a_green_answer(queue, registry):
    queue.add(State.READY, "send-email", emails(1))

    result = jobctl("decode", "send-email", "send-emial")

    assert (result.code, "Cannot tell" in result.out, "Safe" in result.out) == (3, True, False)


def test_a_reason_in_prose_is_masked(queue):
    queue.add(State.DEAD, "send-email", emails(1))
    queue.sql("ALTER TABLE jobs ADD reason text DEFAULT 'no mailbox alice@example.com'")

    [job] = jobctl("list", "--json").json["jobs"]

    assert (job["reason"], job["error"]) == (None, "no mailbox <address>")


def test_wait_outlasts_a_store_that_is_down_for_a_moment(queue, monkeypatch):
    queue.add(State.READY, "other", emails(1))
    queue.work()
    look, failures = drain.StoreSnapshot, [StoreDown("restarting")]

    def flaky(*arguments):
        if failures:
            raise failures.pop()
        return look(*arguments)

    monkeypatch.setattr(drain, "StoreSnapshot", flaky)

    assert jobctl("drain-status", "gone", "--quiet-for", "0.1s", "--wait", "1m").code == 0


@pytest.mark.parametrize("redirection", [">&-", ">/dev/full"])
def test_check_keeps_its_code_where_it_cannot_print(queue, redirection):
    queue.add(State.QUARANTINED, "send-email", emails(1))

    done = subprocess.run(f"{JOBCTL} check {redirection}", shell=True, capture_output=True)

    assert (done.returncode, done.stderr) == (2, b"")


@pytest.mark.parametrize("typed", ["billing.", "billing.%", "billing.charge,mail.send"])
def test_what_stands_for_several_names_is_not_called_drained(queue, typed):
    queue.add(State.READY, "billing.charge", emails(1))

    result = jobctl("drain-status", typed, "--json")

    assert (result.code, result.json["lookalikes"]) == (3, ["billing.charge"])


def test_a_drain_says_what_a_setting_has_left_out(queue, monkeypatch):
    queue.add(State.DEAD, "send-email", emails(1))
    monkeypatch.setenv("JOBCTL_IGNORE", "Dead, failed")

    result = jobctl("drain-status", "send-email", "--quiet-for=0")

    assert (result.code, "leaves out: dead, failed." in result.text) == (0, True)


def test_a_pattern_whose_jobs_have_all_finished_is_no_slip(queue):
    queue.add(State.FINISHED, "billing.charge", emails(1))

    assert (jobctl("check", "billing.*").code, jobctl("check", "billing.chrage").code) == (0, 3)


def test_a_store_that_shows_no_stalls_does_not_pass_for_one_that_has_none(queue):
    queue.add(State.RUNNING, "send-email", emails(1))

    assert "does not show every stalled job" in jobctl("list", "--stalled").text


@pytest.mark.parametrize(("typed", "code"), [("On", 0), ("off", 0), ("0", 0), ("maybe", 2)])
def test_a_switch_in_the_environment_takes_the_usual_words(queue, monkeypatch, typed, code):
    monkeypatch.setenv("JOBCTL_ASK_WORKERS", typed)

    assert jobctl("status").code == code


def test_a_window_with_no_start_cannot_be_told_to_have_closed(queue):
    Path("jobctl.toml").write_text('[window]\nrollback = "7d"')
    words = ("drain-status", "send-email", "--quiet-for", "0")

    assert (jobctl(*words).code, jobctl(*words, "--ignore", "unseen").code) == (3, 0)
