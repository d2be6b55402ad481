"""What a change, and `doctor`, say to do next."""

import shlex
from contextlib import closing

from jobctl.model import State
from tests.contract.shortcuts import emails
from tests.harnesses.table import HARNESSES
from tests.support.command import jobctl


def follow(result):
    return jobctl(*shlex.split(result.out.splitlines()[-1].removeprefix("Next: jobctl ")))


def test_an_edit_of_dead_jobs_leads_to_their_requeue(queue, registry):
    queue.add(State.DEAD, "old-name", emails(2), error="it is gone")
    queue.add(State.DEAD, "send-email", emails(1), queue="slow", error="another")
    changes = ("--set-name", "send-email", "--set-queue", "slow", "--error", "gone")

    done = jobctl("edit", "old-name", "--queue", "default", *changes, "--yes")

    assert "only after a requeue" in done.text
    assert "2 jobs would be requeued" in follow(done).text


def test_a_lossy_skip_leads_to_the_plan_that_allows_it(queue, registry):
    queue.add(State.QUARANTINED, "send-email", [{"to": "a", "unknown": 1}])

    assert "1 job would be requeued" in follow(jobctl("requeue", "--yes")).text


def test_a_plan_has_no_dashes_for_a_job_without_a_cause(queue):
    for state in (State.READY, State.DEAD):
        queue.add(state, "send-email", emails(1))

    plan = jobctl("discard", "--state", "ready,dead", "--dry-run").out

    assert "send-email  ready" in plan and "--------" not in plan


def test_doctor_does_not_ask_for_the_registry_that_it_has(queue, registry):
    assert "give --registry" not in jobctl("doctor").text.lower()
    assert "Give --registry" in jobctl("doctor", "--registry", "").text


def test_a_value_that_a_column_refuses_gets_its_reason(postgres_url):
    table = next(each for each in HARNESSES if each.engine == "postgres")
    with closing(table(postgres_url)) as queue:
        queue.sql("ALTER TABLE jobs ADD CONSTRAINT short_queue CHECK (length(queue) < 9)")
        queue.add(State.READY, "send-email", emails(2))
        edit = ("edit", "send-email", "--set-queue", "much-too-long", "--yes", "--url", queue.url)

        text, document = jobctl(*edit).text, jobctl(*edit, "--json").json

    assert document["skipped"] == {"unsupported": 2}
    assert "short_queue" in text and "short_queue" in document["notes"][-1]
