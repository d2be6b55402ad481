"""A brief run of the drain histories. `python -m tests.histories` has the long one."""

import subprocess
import sys

import pytest

from tests.harnesses.oban import Oban
from tests.harnesses.river import River
from tests.histories.playing import wrong_answers
from tests.histories.record import Record
from tests.histories.systems import SETUPS
from tests.support.bullmq import node as require_node
from tests.support.headgate import app as require_headgate
from tests.support.servers import ROOT

WRONG = "after 'drained'"
# Each skips where its system's toolchain is missing.
TOOLCHAINS = {
    "headgate": require_headgate,
    "bullmq": require_node,
    "river": River.program,
    "oban": Oban.program,
}


def histories(*words):
    """In a process of its own, which no other test has left an app or a guard in."""
    command = [sys.executable, "-m", "tests.histories", *words]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("group", ["python", *TOOLCHAINS])
def test_a_name_that_was_called_drained_never_runs_again(group):
    if group in TOOLCHAINS:
        TOOLCHAINS[group]()
        labels = [label for label in SETUPS if label.startswith(group)]
    else:
        labels = [label for label in SETUPS if not label.startswith(tuple(TOOLCHAINS))]

    done = histories(*labels, "--at-a-time", "4")

    assert done.returncode == 0, done.stdout + done.stderr
    assert f"histories {len(labels)}," in done.stdout.splitlines()[-1]
    assert all(" runs 0" not in line for line in done.stdout.splitlines()), done.stdout


@pytest.mark.slow
def test_the_histories_notice_when_the_steps_inside_other_jobs_are_not_read(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # a history that fails leaves its record

    done = histories("dramatiq-guarded", "--only", "chain", "--without", "steps")

    assert (done.returncode, WRONG in done.stdout) == (1, True), done.stdout + done.stderr


@pytest.mark.parametrize(
    ("events", "is_wrong"),
    [
        (["began", "ended", 0], False),
        ([1, "began", 3, "ended", 0], False),
        ([0, "began"], True),
        (["began", 0, "ended"], True),
        ([0, 1, "began"], True),
    ],
)
def test_drained_is_wrong_if_a_run_begins_or_ends_after_it(events, is_wrong, tmp_path):
    record = Record(tmp_path / "record.jsonl")
    for event in events:
        if isinstance(event, int):
            record.add("answer", name="mail", way="url", code=event)
        else:
            record.add(event, name="mail")
        record.add("began", name="another")

    assert [WRONG in fault for _, fault in wrong_answers(record)] == [True] * is_wrong
