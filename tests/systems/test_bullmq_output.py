"""`show` and `list` with BullMQ's ids, which include the queue and can be long."""

import pytest

from jobctl.model import State
from tests.harnesses.bullmq import BullMQ
from tests.support.command import jobctl

LONG_ID = "invoice-3f2b8c1e-aaaa-4bbb-8ccc-123456789abc-2027-01-01-retry"


@pytest.fixture
def queue(point_at, redis_url):
    return point_at(BullMQ(redis_url))


def test_show_finds_a_finished_job_and_its_log_by_the_id_that_bullmq_gave_it(queue):
    [job_id] = queue.add(State.FINISHED, "send-email", [{}], queue="mail")
    queue.on_job(job_id, "log", "sent \x1b[2J")

    lines = jobctl("show", "1").out.splitlines()

    assert ["id", "mail:1"] in map(str.split, lines)
    assert ["native_state", "completed"] in map(str.split, lines)
    assert lines[lines.index("log") + 1] == r"  sent \x1b[2J"

    queue.add(State.READY, "send-sms", [{}], queue="sms")
    assert "Give one of: mail:1, sms:1" in jobctl("show", "1").text
    assert "may have finished and been deleted" in jobctl("show", "2").text


@pytest.mark.parametrize("width", [80, 120])
def test_a_long_id_stays_whole_and_pushes_no_column_out(queue, monkeypatch, width):
    queue.add(State.DEAD, "send-email", [{}], jobId=LONG_ID)
    queue.add(State.DEAD, "send-email", [{}], version=2)
    monkeypatch.setenv("COLUMNS", str(width))

    out = jobctl("list").out

    table = out[out.index("\nID ") : out.index("\nNext")].strip().splitlines()
    assert table[0].split() == ["ID", "WIRE", "NAME", "VERSION", "STATE", "QUEUE", "CAUSE", "WHEN"]
    assert f"default:{LONG_ID}" in " ".join(table).split()
    assert max(map(len, table)) <= width


def test_a_next_step_keeps_a_name_that_starts_with_a_dash_from_being_an_option(queue):
    queue.add(State.DEAD, "-y", [{}], queue="-q")
    queue.add(State.DEAD, "mail", [{}], queue="-q")

    def step(*words):
        return jobctl(*words).out.splitlines()[-1].partition(": jobctl ")[2].split()

    discard = step("discard", "--state=dead", "--dry-run", "--", "-y")
    assert jobctl(discard[0], "--yes", "--json", *discard[1:]).json["discarded"] == 1
    assert step("pause", "--yes", "--", "-q") == ["resume", "--", "-q"]
