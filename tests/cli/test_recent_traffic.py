"""The rules on recent traffic and recent failures that do not depend on the system."""

from pathlib import Path

import pytest

from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.liveness import Fleet
from jobctl.backends.recent import SAMPLE_SIZE
from jobctl.backends.sql.store import SqlStore
from jobctl.model import UNFINISHED, State, Worker, WorkerState
from jobctl.operations.unserved_queues import queue_coverage
from tests.contract.shortcuts import emails
from tests.contract.test_recent import code, preflight
from tests.harnesses.base import from_now
from tests.support.command import jobctl


def add_finished(queue, name, **ago):
    [job_id] = queue.add(State.FINISHED, name, emails(1))
    at = from_now(**{unit: -number for unit, number in ago.items()}).isoformat()
    queue.sql(f"UPDATE jobs SET enqueued_at = ? WHERE id = {job_id}", at)


def test_an_older_finished_job_is_a_note_unless_the_quiet_period_reaches_it(queue):
    add_finished(queue, "gone", hours=2)
    add_finished(queue, "long-gone", days=8)

    exit_code, steps = preflight(*code())

    assert (exit_code, [each["wire_name"] for each in steps["recent"]["notes"]]) == (0, ["gone"])
    assert preflight(*code(), "--quiet-for", "3h")[1]["recent"]["exit"] == 1


def test_the_gates_read_only_a_sample_of_the_finished_jobs(queue, monkeypatch):
    queue.seed(State.FINISHED, "send-email", {"to": "a"}, 3 * SAMPLE_SIZE)
    asked, counts = set(), SqlStore.counts

    def spy(store, selection, **options):
        asked.update(selection.states)
        return counts(store, selection, **options)

    monkeypatch.setattr(SqlStore, "counts", spy)

    exit_code, steps = preflight(*code())

    assert (exit_code, jobctl("check", *code()).code) == (0, 0)
    assert steps["recent"]["checked"].startswith(f"{SAMPLE_SIZE} finished jobs")
    assert asked == UNFINISHED


def test_a_verdict_on_a_finished_job_can_be_allowed(queue):
    add_finished(queue, "send-email", seconds=1)

    assert preflight(*code(field="recipient"), "--allow", "undecodable")[0] == 0


def test_the_setting_leaves_out_the_step(queue):
    add_finished(queue, "send-email", seconds=1)
    Path("jobctl.toml").write_text('ignore = ["Recent", "unseen"]')

    assert jobctl("preflight", *code(field="recipient")).code == 0
    assert jobctl("decode", *code()).code == 0
    assert jobctl("drain-status", "send-email", "--quiet-for", "0").code == 0


def test_a_job_that_died_over_a_day_ago_is_not_stranded(queue):
    old, _ = queue.add(State.DEAD, "gone", emails(2))
    queue.sql(f"UPDATE jobs SET failed_at = ? WHERE id = {old}", from_now(hours=-25).isoformat())

    result = jobctl("check", "--json", *code(), "--prometheus", "jobs.prom")

    assert (result.code, result.json["metrics"]["stranded"], result.json["checked"]) == (2, 1, 2)
    assert 'jobctl_stranded_jobs{check="jobs",wire_name="gone"} 1' in Path("jobs.prom").read_text()


@pytest.mark.parametrize(
    ("unseen", "words", "exit_code"),
    [
        (Unseen.STORED_SCHEDULES, "preflight", 3),
        (Unseen.STORED_SCHEDULES, "preflight --ignore recent", 3),
        (Unseen.STORED_SCHEDULES, "preflight --ignore schedules", 0),
        (Unseen.STORED_SCHEDULES, "preflight --ignore unseen", 0),
        (Unseen.STORED_SCHEDULES, "decode", 3),
        (Unseen.STORED_SCHEDULES, "decode --ignore schedules", 0),
        (Unseen.STORED_SCHEDULES, "decode --state dead", 0),
        (Unseen.STORED_RESULTS, "preflight", 3),
        (Unseen.STORED_RESULTS, "preflight --ignore schedules", 3),
        (Unseen.STORED_RESULTS, "preflight --ignore recent", 0),
        (Unseen.STORED_RESULTS, "preflight --ignore unseen", 0),
        (Unseen.STORED_RESULTS, "decode", 0),
        (Unseen.STORED_RESULTS, "check", 3),
        (Unseen.STORED_RESULTS, "check --crit dropped=off", 0),
        (Unseen.GUARD_RECORDS, "preflight", 3),
        (Unseen.LATEST_WRITES, "decode --ignore unseen", 3),
    ],
)
def test_a_gap_reaches_each_answer_that_depends_on_it(queue, monkeypatch, unseen, words, exit_code):
    assert jobctl("manifest", "write", *code()).code == 0
    gap = Gap(unseen, "Something is hidden.", "Look at it.")
    monkeypatch.setattr(SqlStore, "store_gaps", lambda _: [gap])

    result = jobctl(*words.split(), *code())

    assert result.code == exit_code
    assert not exit_code or "Something is hidden." in result.out


def test_a_worker_in_an_unknown_state_neither_serves_its_queue_nor_leaves_it_unserved():
    fleet = Fleet([Worker("a", queues=("mail",), state=WorkerState.UNKNOWN)])

    coverage = queue_coverage(fleet, ["mail", "other"])
    assert (coverage.unserved, coverage.in_doubt) == (["other"], ["mail"])
    assert not fleet.is_known
