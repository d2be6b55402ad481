"""From a deploy that strands jobs to "all recovered": the installed command, and real workers."""

import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest

from jobctl.model import State
from tests.harnesses.base import from_now
from tests.harnesses.procrastinate import RETRIED, Procrastinate
from tests.support.command import installed, jobctl
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow

APP = """
import procrastinate

app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo={url!r}, kwargs={{}}))

def ran(what):
    with open("runs.log", "a") as log:
        print(what, file=log)

@app.task(name="charge", retry=2)
def charge(order):
    ran(f"charge {{order}}")
    raise RuntimeError("declined")
"""
SEND_EMAIL = """
@app.task(name="send-email")
def send_email({argument}, _v=1):
    ran({argument})
"""


@pytest.fixture
def queue(postgres_url, point_at):
    Path("removed.py").write_text(APP.format(url=postgres_url))
    for module, argument in (("restored", "to"), ("renamed", "address")):
        code = APP.format(url=postgres_url) + SEND_EMAIL.format(argument=argument)
        Path(f"{module}.py").write_text(code)
    return point_at(Procrastinate(postgres_url))


def run_worker(module):
    """Until no job is due. Returns what the handlers have run so far."""
    command = [sys.executable, "-m", "procrastinate", f"--app={module}.app", "worker", "--one-shot"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return sorted(Path("runs.log").read_text().splitlines())


def ask(words, code):
    result = installed(*words.split(), "--json")
    assert result.code == code, result.text
    return result.json


def rows(items, *keys):
    return sorted(tuple(item[key] for key in keys) for item in items)


def test_stranded_jobs_are_found_requeued_and_drained(queue):
    in_a_month = from_now(days=30)
    queue.add(State.READY, "send-email", [{"to": f"old{n}"} for n in range(3)])
    queue.add(State.READY, "send-email", [{"to": f"new{n}"} for n in range(2)], version=2)
    late = queue.add(State.SCHEDULED, "send-email", [{"to": "late"}], due_at=in_a_month)
    queue.add(State.READY, "charge", [{"order": 7}])

    assert rows(ask("status", 0)["counts"], "wire_name", "version", "state", "count") == [
        ("charge", 1, "ready", 1),
        ("send-email", 1, "ready", 3),
        ("send-email", 1, "scheduled", 1),
        ("send-email", 2, "ready", 2),
    ]
    drain = ask("drain-status send-email", 1)
    assert (drain["in_flight"], datetime.fromisoformat(drain["last_due_at"])) == (6, in_a_month)

    before = queue.snapshot()
    for module, verdict in (("removed", "no-handler"), ("renamed", "undecodable")):
        findings = ask(f"decode --registry {module}:app", 1)["findings"]
        assert rows(findings, "wire_name", "version", "verdict", "count") == [
            ("send-email", 1, verdict, 4),
            ("send-email", 2, verdict, 2),
        ]
    assert all("address" in each["detail"] for each in findings)
    assert queue.snapshot() == before

    charges = ["charge 7"] * 3
    assert run_worker("removed") == charges
    for command in ("quarantine list", "dead list"):
        listing = ask(command, 0)
        assert listing["total"] == 0
        groups = listing["unexplained"]["groups"]
        assert rows(groups, "wire_name", "count") == [("charge", 1), ("send-email", 5)]

    before = queue.snapshot()
    requeue = "requeue send-email --state failed --yes --registry"
    refused = ask(f"{requeue} removed:app", 1)
    assert (refused["requeued"], refused["skipped"]) == (0, {"no-handler": 5})
    assert ask(f"{requeue} restored:app --dry-run", 0)["requeued"] == 5
    assert queue.snapshot() == before
    assert ask(f"{requeue} restored:app", 0)["requeued"] == 5
    assert run_worker("restored") == [*charges, "new0", "new1", "old0", "old1", "old2"]
    assert ask(f"{requeue} restored:app", 0)["requeued"] == 0

    queue.sql("UPDATE procrastinate_jobs SET scheduled_at = now() WHERE id = ?", *late)
    assert run_worker("restored").count("late") == 1
    drain = ask("drain-status send-email", 1)
    assert (drain["drained"], drain["in_flight"], drain["parked"]) == (False, 0, 0)
    words = ("drain-status", "send-email", "--quiet-for=2s", "--registry=restored:app")
    wait_for(lambda: installed(*words).code == 0)
    queue.verify()


def test_an_exhausted_job_gets_the_documented_runs_and_keeps_its_history(queue):
    """Field case 17."""
    [job_id] = queue.add(State.READY, "charge", [{"order": 7}])
    requeue = ("requeue", "--id", job_id, "--registry", "removed:app", "--yes")
    assert len(run_worker("removed")) == 3

    assert "one more run" in jobctl(*requeue).text
    assert len(run_worker("removed")) == 3 + 1

    assert jobctl(*requeue, "--reset-attempts").code == 0
    assert len(run_worker("removed")) == 3 + 1 + 3

    job = jobctl("show", job_id, "--json").json["job"]
    events = [each["event"] for each in job["history"]]
    assert (job["state"], job["runs"]) == ("failed", 7)
    assert (events[0], events.count("failed"), events.count("retried")) == (
        "deferred",
        3,
        2 * len(RETRIED),
    )
