"""A discard or a restore that was cut off is known exactly, and an archive is restored once."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from jobctl.backends.redis import RedisServer, writes
from jobctl.backends.sql.database import Database
from jobctl.model import State
from jobctl.operations.jsonl_writer import DurableLines
from tests.contract.shortcuts import emails, ids, needs, requeue
from tests.support.command import jobctl
from tests.support.manual import acl_rules

CANCEL = ("discard", "--state=ready", "--yes", "--archive", "saved.jsonl")
ELSEWHERE = ("--journal", "other-machine.jsonl")


class Killed(BaseException):
    """jobctl does not catch this, and so writes nothing more."""


def cut_off(*words, commits=True):
    """Run jobctl to its first write: two jobs on Redis, and one transaction on SQL."""
    script, writing = RedisServer.script, Database.writing

    def last_script(server, source, *arguments):
        reply = script(server, source, *arguments)
        if "HALFWAY" in source:
            raise Killed
        return reply

    @contextmanager
    def last_transaction(db, schema):
        with writing(db, schema):
            yield
            if not commits:
                raise Killed
        raise Killed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(writes, "_CALL_JOBS", 2)
        patch.setattr(RedisServer, "script", last_script)
        patch.setattr(Database, "writing", last_transaction)
        jobctl(*words)


def restore(*words):
    return jobctl("restore", *words, "--yes", "--json").json


def run_all(queue):
    return sorted(job_id for job_id, _ in queue.work())


def receipts(queue):
    return queue.client.keys("*jobctl:receipt:*")


@needs("cancel", "server")
@pytest.mark.parametrize("flags", [(), ("--force",)])
def test_restore_puts_back_exactly_what_a_cut_off_discard_deleted(queue, flags):
    made = queue.add(State.READY, "send-email", emails(5))
    cut_off(*CANCEL)
    stayed = run_all(queue)
    assert len(stayed) == (3 if queue.engine == "redis" else 0)

    result = restore("saved.jsonl", *flags)

    assert (result["restored"], result["skipped"]) == (5 - len(stayed), {})
    assert sorted(stayed + run_all(queue)) == sorted(made)
    queue.verify()


@needs("cancel", "postgres")
def test_a_discard_that_was_not_committed_is_not_restored(queue):
    made = queue.add(State.READY, "send-email", emails(2))
    cut_off(*CANCEL, commits=False)
    assert run_all(queue) == sorted(made)

    result = restore("saved.jsonl", "--force")

    assert (result["selected"], run_all(queue)) == (0, [])
    assert "did not delete 2 jobs" in result["notes"][0]


@needs("cancel")
def test_a_discard_that_was_cut_off_once_it_had_saved_its_jobs_is_not_restored(queue):
    made = queue.add(State.READY, "send-email", emails(2))
    append = DurableLines.append

    def last_append(file, lines, **options):
        append(file, lines, **options)
        if file.path.name == "saved.jsonl":
            raise Killed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(DurableLines, "append", last_append)
        jobctl(*CANCEL)
    assert run_all(queue) == sorted(made)

    assert (restore("saved.jsonl", "--force")["selected"], run_all(queue)) == (0, [])


@needs("cancel", "server")
def test_a_cut_off_restore_is_finished_by_the_same_command(queue):
    made = queue.add(State.READY, "send-email", emails(5))
    jobctl(*CANCEL)
    cut_off("restore", "saved.jsonl", "--yes", commits=False)
    first = run_all(queue)
    cut_off("restore", "saved.jsonl", "--yes")
    first += run_all(queue)

    result = restore("saved.jsonl")

    assert result["skipped"] == {"already-restored": len(first)}
    assert sorted(first + run_all(queue)) == sorted(made)


@needs("cancel", "redis")
@pytest.mark.parametrize("is_released", [False, True], ids=["new", "without-a-receipt"])
def test_an_archive_is_restored_once_whichever_machine_does_it(queue, is_released):
    made = queue.add(State.READY, "send-email", emails(70))
    jobctl(*CANCEL)
    if is_released:
        lines = map(json.loads, Path("saved.jsonl").read_text().splitlines())
        bare = ({k: v for k, v in each.items() if k not in ("receipt", "slot")} for each in lines)
        Path("saved.jsonl").write_text("\n".join(map(json.dumps, bare)))
    shutil.copy("saved.jsonl", "copy.jsonl")
    assert restore("copy.jsonl", "--force", *ELSEWHERE)["restored"] == 70
    assert run_all(queue) == sorted(made)

    for flags in ((), ("--force",)):
        assert restore("saved.jsonl", *flags)["skipped"] == {"already-restored": 70}
    assert ids() == []


@needs("redis")
def test_a_restore_elsewhere_after_the_plan_is_noticed(queue, monkeypatch):
    queue.add(queue.stranded, "send-email", emails(2))
    jobctl("discard", "--state", queue.stranded, "--yes", "--archive", "saved.jsonl")
    shutil.copy("saved.jsonl", "copy.jsonl")

    def agree_late(*_):
        monkeypatch.setattr("jobctl.cli.change_dialog.Terminal.agrees_to", lambda *_: True)
        assert restore("copy.jsonl", *ELSEWHERE)["restored"] == 2
        requeue(queue, "--force", *ELSEWHERE)
        return len(queue.work()) == 2

    monkeypatch.setattr("jobctl.cli.change_dialog.Terminal.agrees_to", agree_late)

    assert (restore("saved.jsonl")["skipped"], ids()) == ({"already-restored": 2}, [])


@needs("cancel", "redis")
def test_a_receipt_is_small_expires_and_is_no_job(queue):
    queue.add(State.READY, "send-email", emails(200))
    assert jobctl(*CANCEL, "--dry-run").code == 0
    assert receipts(queue) == []

    jobctl(*CANCEL)

    [key] = receipts(queue)
    assert 29 * 86400 < queue.client.ttl(key) <= 30 * 86400
    assert queue.client.hlen(key) < 10
    assert jobctl("status", "--json").json["counts"] == []
    queue.verify()
    queue.client.hset(key, "format", 2)
    assert "Upgrade jobctl" in jobctl("restore", "saved.jsonl", "--yes").err


@needs("cancel", "redis")
def test_a_receipt_that_is_evicted_midway_proves_nothing(queue, monkeypatch):
    made = queue.add(State.READY, "send-email", emails(5))
    script = RedisServer.script

    def evicting(server, source, *arguments):
        if "HALFWAY" in source:
            queue.client.delete(*receipts(queue))
        return script(server, source, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(RedisServer, "script", evicting)
        cut_off(*CANCEL)
    assert receipts(queue) == []

    result = restore("saved.jsonl")

    assert result["skipped"] == {"outcome-unknown": 5}
    assert all(job_id in result["notes"][0] for job_id in made)


@needs("cancel", "redis")
def test_a_receipt_that_was_made_again_does_not_settle_an_earlier_restore(queue):
    made = queue.add(State.READY, "send-email", emails(5))
    jobctl(*CANCEL)
    cut_off("restore", "saved.jsonl", "--yes")
    waiting = sorted(set(made) - set(run_all(queue)))
    queue.client.delete(*receipts(queue))
    assert restore("saved.jsonl", "--force", "--id", waiting[0])["restored"] == 1

    assert restore("saved.jsonl")["skipped"] == {"already-restored": 1, "outcome-unknown": 4}


@needs("cancel", "redis")
def test_a_job_that_the_store_does_not_remember_deleting_is_in_doubt(queue):
    queue.add(State.READY, "send-email", emails(2))
    jobctl(*CANCEL)
    queue.client.hdel(*receipts(queue), "0")

    assert restore("saved.jsonl")["skipped"] == {"outcome-unknown": 2}
    assert restore("saved.jsonl", "--force")["restored"] == 2


@needs("redis")
def test_a_full_redis_can_still_be_emptied(queue):
    made = queue.add(State.READY, "send-email", emails(2))
    made += queue.add(queue.stranded, "send-email", emails(1))
    queue.client.config_set("maxmemory", 1)
    try:
        result = jobctl("discard", "--state", f"ready,{queue.stranded}", "--yes", "--json")
    finally:
        queue.client.config_set("maxmemory", 0)

    assert (result.json["discarded"], receipts(queue)) == (3, [])
    assert "receipt" in result.err
    assert (restore(result.json["archive"])["restored"], ids()) == (3, sorted(made))


@pytest.fixture
def user(queue):
    """Gives the flags to connect as a user with these ACL rules."""

    def flags(*rules):
        queue.client.execute_command("ACL", "SETUSER", "ops", "reset", "on", ">pw", *rules)
        return "--url", queue.url.replace("//", "//ops:pw@")

    yield flags
    queue.client.acl_deluser("ops")


@needs("cancel", "redis")
def test_the_acl_rules_of_the_manual_allow_a_receipt(queue, user):
    lines = acl_rules(queue.system)
    rules = " ".join(line for purpose, line in lines.items() if "guarded worker" not in purpose)
    limited = user(*rules.split())
    made = queue.add(State.READY, "send-email", emails(5))
    cut_off(*CANCEL, *limited)

    assert (restore("saved.jsonl", *limited, *ELSEWHERE)["restored"], ids()) == (2, sorted(made))


@needs("redis")
def test_a_user_who_is_denied_the_receipt_can_still_discard_and_restore(queue, user):
    made = queue.add(queue.stranded, "send-email", emails(2))
    # Every key but those that end in 24 hexadecimal digits after a colon.
    others = ["~" + "?" * length for length in range(1, 25)]
    others += ["~*[^:]" + "?" * 24, *("~*[^0-9a-f]" + "?" * after for after in range(24))]
    limited = user("+@all", "&*", *others)

    result = jobctl("discard", "--state", queue.stranded, "--yes", "--json", *limited)

    assert (result.json["discarded"], receipts(queue)) == (2, [])
    assert (restore(result.json["archive"], *limited)["restored"], ids()) == (2, sorted(made))


@needs("redis")
def test_jobctl_removes_old_receipts_for_a_user_who_is_denied_expire(queue, user):
    queue.add(queue.stranded, "send-email", emails(3))
    discard = ("discard", "--state", queue.stranded, "--yes", "--limit=1")
    limited = user("+@all", "-expire", "&*", "~*")
    jobctl(*discard, *limited)
    [deadlines] = [key for key in receipts(queue) if key.endswith(b"deadlines")]
    [old] = queue.client.hkeys(deadlines)
    jobctl(*discard, *limited)
    assert queue.client.hget(old, "0") == b"D"
    queue.client.hset(deadlines, old, 1)

    jobctl(*discard, *limited)

    assert not queue.client.exists(old)
    assert len(queue.client.hkeys(deadlines)) == 2


def test_restore_takes_the_filters(queue):
    mails = queue.add(queue.stranded, "mail.send", emails(3))
    others = queue.add(queue.stranded, "resize", [{"width": 1}])
    jobctl("discard", "--state", queue.stranded, "--yes", "--archive", "saved.jsonl")

    for flags in (["nothing"], ["--state=ready"], ["--queue=x"], ["--version=2"], ["--until=1d"]):
        result = jobctl("restore", "saved.jsonl", *flags)
        assert (result.code, ids()) == (1, []), result.text
    assert restore("saved.jsonl", "--id", mails[0], "--id=x")["skipped"] == {"not-found": 1}
    restore("saved.jsonl", "--where", "to=user1@example.com")
    assert ids() == sorted(mails[:2])
    assert restore("saved.jsonl", "mail.*")["restored"] == 1
    assert restore("saved.jsonl")["restored"] == 1
    assert ids() == sorted(mails + others)


@needs("edit")
def test_the_undo_of_an_edit_plans_and_asks_with_verdicts(queue, registry):
    queue.add(State.READY, "send-email", [{"to": "a", "title": "b"}])
    edit = jobctl(
        "edit", "send-email", "--rename-arg=title=subject", "--version=1", "--yes", "--json"
    )
    archive, edited = edit.json["archive"], queue.snapshot()

    assert restore(archive)["skipped"] == {"lossy": 1}
    unasked = jobctl("restore", archive, "--allow=lossy")
    plan = jobctl("restore", archive, "--allow=lossy", "--dry-run")

    assert (unasked.code, "no terminal" in unasked.err) == (2, True)
    assert "put back the payload" in plan.text
    assert "ok now, lossy afterwards: 1 job" in plan.text
    assert queue.snapshot() == edited
    assert restore(archive, "--allow=lossy")["restored"] == 1
    assert [payload for _, payload in queue.work()] == [{"to": "a", "title": "b"}]
