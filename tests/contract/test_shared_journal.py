"""After `journal init`, everyone sees every run, and anyone can undo one, once."""

from contextlib import closing

import pytest

from jobctl.cli.change_dialog import Terminal
from jobctl.model import State
from tests.contract.shortcuts import drain, emails, ids, listed, needs
from tests.contract.test_receipts import Killed, run_all, user  # noqa: F401
from tests.support.command import jobctl
from tests.support.machines import Machine
from tests.support.manual import acl_rules


@pytest.fixture
def ana():
    return Machine("ana")


@pytest.fixture
def ben():
    return Machine("ben")


@pytest.fixture
def shared(queue):
    assert jobctl("journal", "init", "--json").json["created"]


def discard(queue, machine, *words):
    return machine.change("discard", "--state", queue.stranded, *words)


def test_a_run_is_seen_and_undone_once_from_another_machine(queue, ana, ben):
    made = queue.add(queue.stranded, "send-email", emails(3))
    before = queue.snapshot()
    assert jobctl("journal", "init").code == 0
    assert jobctl("journal", "drop", "--yes").code == 0
    assert queue.snapshot() == before
    jobctl("journal", "init")

    run = discard(queue, ana, "--note", "a bad import")["run"]

    history = ben("history", "--json").json
    [seen] = history["runs"]
    assert (seen["run"], seen["note"], seen["outcomes"]) == (run, "a bad import", {"discarded": 3})
    assert (seen["local"], seen["archive_shared"]) == (False, True)
    assert sorted(job["id"] for job in history["jobs"]) == sorted(made)
    assert ben("restore", run).code == 2, "it asks, although the jobs are parked"
    assert (ben.change("restore", run)["restored"], ids()) == (3, sorted(made))
    queue.verify()
    discard(queue, ben)
    for typed in (run, seen["archive"]):
        assert ana.change("restore", typed, "--force")["skipped"] == {"already-restored": 3}
    assert ana.runs()[0]["undone_by"] == [ben.runs()[1]["run"]]


def test_the_journal_is_no_job_and_no_unknown_key(queue, ana):
    queue.add(queue.stranded, "other", emails(1))
    jobctl("journal", "init")
    queue.add(queue.stranded, "send-email", emails(1))
    discard(queue, ana, "send-email", "--note", "send-email is retired")

    findings = jobctl("doctor", "--json").json["findings"]

    assert [job["wire_name"] for job in listed()] == ["other"]
    assert drain(queue, "send-email", "--ignore", "unseen").code == 0
    assert "unknown keys" not in {each["topic"] for each in findings}
    assert any("has 1 run" in each["text"] for each in findings)


@needs("edit")
def test_an_edit_names_its_fields_and_is_undone_once(queue, shared, ana, ben):
    queue.add(queue.stranded, "send-email", emails(2))
    edit = ("edit", "send-email", "--set-arg", "to=private-value", "--force")
    run = ana.change(*edit)["run"]

    history = ben("history", "--json")

    assert history.json["runs"][0]["changes"] == ["set to to a new string"]
    assert "private-value" not in history.out
    assert ben.change("restore", run)["restored"] == 2
    assert ids("--where", "to=private-value") == []
    ben.change(*edit)
    assert ana.change("restore", run)["skipped"] == {"already-restored": 2}


def test_tries_count_everyones_requeues_once_each(queue, shared, ana, ben):
    queue.add(queue.stranded, "send-email", emails(1))
    requeue = ("requeue", "--state", queue.stranded, "--force", "--tries", 2)
    for _ in range(2):
        assert ana.change(*requeue)["requeued"] == 1
        queue.work(fail=True)

    assert ben.change(*requeue)["skipped"] == {"keeps-failing": 1}


@needs("cancel")
def test_a_restore_elsewhere_after_the_plan_is_noticed(queue, shared, ana, ben, monkeypatch):
    queue.add(State.READY, "send-email", emails(2))
    run = ana.change("discard", "--state=ready")["run"]

    def agree_late(*_):
        monkeypatch.setattr(Terminal, "agrees_to", lambda *_: True)
        assert ben.change("restore", run)["restored"] == 2
        # The jobs leave the store again, as they do where a finished job is deleted.
        return ben.change("discard", "--state=ready")["discarded"] == 2

    monkeypatch.setattr(Terminal, "agrees_to", agree_late)

    assert (ana.change("restore", run)["skipped"], ids()) == ({"already-restored": 2}, [])


@needs("cancel")
@pytest.mark.parametrize("has_committed", [False, True])
def test_a_killed_restore_is_finished_at_once_by_anyone(queue, shared, ana, ben, has_committed):
    made = queue.add(State.READY, "send-email", emails(3))
    run = ana.change("discard", "--state=ready")["run"]

    def killed(*_):
        raise Killed

    step = "Journal.write_outcome" if has_committed else "Journal.before_commit"
    if queue.engine == "redis" and not has_committed:
        step = "Journal.write_intent"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(f"jobctl.operations.journal.{step}", killed)
        ben("restore", run, "--yes")
    ran = run_all(queue)
    assert len(ran) == (3 if has_committed else 0)

    results = [machine.change("restore", run) for machine in (ben, ana)]

    assert [set(each["skipped"]) - {"already-restored"} for each in results] == [set(), set()]
    assert sorted(ran + run_all(queue)) == sorted(made)


def test_two_queues_in_one_database_keep_their_journals_apart(queue, ana, ben):
    if not queue.has_namespaces:
        pytest.skip("one database has room for one such queue")
    own = jobctl("status", "--json").json["store"]["namespace"]
    with closing(type(queue)(queue.url, "second")) as second:
        for each in (queue, second):
            each.add(queue.stranded, "send-email", emails(1))
        first_flags, second_flags = ("--namespace", own), ("--namespace", "second")
        assert jobctl("journal", "init", *first_flags).code == 0
        assert not discard(queue, ana, *second_flags)["shared"]
        jobctl("journal", "init", *second_flags)
        run = discard(queue, ana, *first_flags)["run"]

        assert ben.runs(*second_flags) == []
        assert ben("restore", run, "--yes", *second_flags).code == 1
        jobctl("journal", "drop", "--yes", *second_flags)
        assert ben.change("restore", run, *first_flags)["restored"] == 1


@needs("redis")
def test_the_acl_rules_of_the_manual_are_enough(queue, shared, ana, ben, user):  # noqa: F811
    lines = acl_rules(queue.system)
    rules = " ".join(line for purpose, line in lines.items() if "guarded worker" not in purpose)
    made = queue.add(queue.stranded, "send-email", emails(2))
    run = discard(queue, ana, *user(*rules.split()))["run"]

    reader = user(*lines["Read"].split())
    assert [each["run"] for each in ben.runs(*reader)] == [run]
    assert ben("restore", run, "--dry-run", "--json", *reader).json["restored"] == 2
    writer = user(*rules.split())
    assert (ben.change("restore", run, *writer)["restored"], ids()) == (2, sorted(made))
    assert jobctl("journal", "drop", "--yes", *writer).code == 0
    assert queue.client.keys("*jobctl:journal*") == []
