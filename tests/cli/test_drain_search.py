"""The rules of a drain's search and filters that hold whatever the system."""

import sys
from pathlib import Path

import pytest

from jobctl.model import State
from tests.cli.test_wording import offered
from tests.contract.shortcuts import drain, emails
from tests.harnesses.base import from_now
from tests.support.command import jobctl


@pytest.fixture
def history(queue):
    """A job that finished yesterday, which shows that the table keeps its rows."""
    queue.add(State.FINISHED, "other", [{}])
    queue.sql(f"UPDATE {queue.table} SET enqueued_at = ?", from_now(days=-1).isoformat())


@pytest.fixture
def removed(queue):
    """Code that has lost `app.backup`, and the manifest of the code that had it."""
    Path("app.py").write_text("def run(path): ...\ndef backup(): ...\n")
    assert jobctl("manifest", "write", "--registry", "app").code == 0
    Path("app.py").write_text("def run(path): ...\n")
    del sys.modules["app"]
    queue.add(State.FINISHED, "app.run", [{"path": "other"}])


@pytest.mark.parametrize("command", ["preflight", "manifest write --accept app.backup"])
def test_a_removed_name_inside_a_payload_passes_no_gate(queue, removed, command):
    words = (*command.split(), "--registry", "app", "--quiet-for", "0")
    queue.add(State.READY, "app.run", [{"path": "app.backup"}])

    result = jobctl(*words)

    text = " ".join(result.text.split())
    assert result.code != 0
    assert "`jobctl drain-status app.run --where path=app.backup`" in text
    assert 'set exact = true under [names."app.backup"]' in text
    Path("jobctl.toml").write_text('[names."app.backup"]\nexact = true\n')
    assert "drain-status app.run" not in " ".join(jobctl(*words).text.split())


def test_a_gate_suspects_neither_a_typo_nor_a_queue(queue, removed):
    queue.add(State.READY, "app.backups", [{}], queue="app.backup")
    words = ("--registry", "app", "--quiet-for", "0", "--accept", "app.backup")

    assert jobctl("manifest", "write", *words).code == 0


def test_a_class_is_not_drained_over_its_method(queue):
    queue.add(State.READY, "jobs.Sync.handle", [{}])

    result = drain(queue, "jobs.Sync")

    assert (result.code, result.json["ask_instead"]) == (3, ["jobs.Sync.handle"])


def test_a_queue_counts_a_dispatchers_jobs_once(queue):
    Path("jobctl.toml").write_text('[names."run"]\ndispatch = "path"\n')
    queue.add(State.READY, "run", [{"path": "ops.Backup", "full": True}, {}], queue="ops")

    assert drain(queue, "--queue", "ops").json["in_flight"] == 2
    assert drain(queue, "ops.Backup", "--queue", "ops", "--where", "full=true").code == 1


def test_the_ignore_setting_may_name_a_step_of_preflight(queue, monkeypatch):
    monkeypatch.setenv("JOBCTL_IGNORE", "recent")

    assert (drain(queue, "gone").code, drain(queue, "gone", "--ignore", "recent").code) == (0, 2)


def test_a_known_name_may_also_be_a_queues(queue, registry):
    queue.add(State.READY, "other", [{}], queue="resize")
    queue.add(State.READY, "other", [{}], queue="app.backup")
    assert (drain(queue, "resize").code, drain(queue, "app.backup").code) == (0, 3)

    Path("app.py").write_text("def backup(): ...\n")
    jobctl("manifest", "write", "--registry", "app")
    assert drain(queue, "app.backup").code == 0


def test_a_dispatcher_whose_workers_keep_up_still_shows_the_name(queue, history):
    queue.add(State.FINISHED, "run", [{"path": "ops.Backup"}])

    result = jobctl("drain-status", "ops.Backup")

    assert result.code == 3
    assert "quiet period" in " ".join(jobctl(*offered(result)).text.split())
    assert jobctl(*offered(result)).code == 1
    assert jobctl("drain-status", "run", "--where", "path=ops.Restore").code == 0
    assert drain(queue, "ops.Backup").code == 0


@pytest.mark.parametrize(
    ("payload", "where"),
    [
        ({"steps": [1, "tâche/é"]}, ["--where", "steps.1=tâche/é"]),
        ({"body": '{"task": "t\\u00e2che\\/é"}'}, []),
        ({"ann@example.com": "tâche/é"}, []),
    ],
)
def test_a_name_is_found_at_any_depth_and_no_value_is_printed(queue, payload, where):
    queue.add(State.DEAD, "run", [payload])

    result = drain(queue, "tâche/é")

    assert result.json["ask_instead"] == ["run", *where]
    assert "example.com" not in result.text
    assert drain(queue, "tâche/é", "--ignore", "dead").code == 0


def test_where_doubts_the_payloads_that_it_cannot_read(queue):
    queue.add_corrupt(State.READY)
    words = ("corrupt", "--where", "to=nobody")

    result = drain(queue, *words)

    assert result.code == 3
    assert "--where could not read 1 payload," in result.json["doubts"][0]
    assert drain(queue, *words, "--ignore", "unreadable").code == 0


def test_a_mistyped_path_or_a_name_given_as_a_queue_is_not_drained(queue):
    queue.add(State.READY, "send-email", emails(1))

    for words in (["send-email", "--where", "too=user0@example.com"], ["--queue", "send-email"]):
        assert (drain(queue, *words).code, drain(queue, *words, "--exact").code) == (3, 0)


def test_a_queue_is_not_quiet_after_any_enqueue_in_it(queue, history):
    queue.add(State.FINISHED, "send-email", emails(1), queue="mail")

    assert jobctl("drain-status", "--queue", "mail").code == 1
    assert jobctl("drain-status", "--queue", "reports").code == 0


@pytest.mark.parametrize("words", [[], ["--where", "a=1"], ["--queue", ""], ["x", "--where", "a"]])
def test_a_drain_needs_a_name_or_a_queue(queue, words):
    assert jobctl("drain-status", *words).code == 2


def test_a_key_that_may_be_a_value_is_not_printed_as_a_path(queue, history):
    queue.add(State.READY, "app.run", [{"sk_9f8a7b6c5d": {"path": "app.backup"}}])

    result = drain(queue, "app.backup")

    assert result.code == 3
    assert "app.run" in result.text and "sk_9f8a7b6c5d" not in result.text
