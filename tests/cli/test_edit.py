"""The flags of `edit`, and its rules that no system changes."""

import sqlite3
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from jobctl.common.times import moment
from jobctl.errors import UsageError
from jobctl.formats import lossless_json
from jobctl.model import Call, State
from jobctl.operations.edit_payload import Revision
from jobctl.operations.restore import sole_restore
from tests.contract.shortcuts import emails
from tests.support.command import jobctl


def stored(queue):
    with sqlite3.connect(queue.url.removeprefix("sqlite:///")) as db:
        return [text for (text,) in db.execute("SELECT CAST(payload AS text) FROM jobs")]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--set-name", "b"], "Say which jobs"),
        (["--state", "ready", "--set-name", "b"], "Say which jobs"),
        (["a"], "Say what to change"),
        (["a", "--set-name", " "], "is empty"),
        (["a", "--set-queue", ""], "is empty"),
        (["a", "--set-arg", "hunter2"], "equals sign"),
        (["a", "--set-arg", "x..y=1"], "not a path"),
        (["a", "--set-arg", "x=False"], "not JSON"),
        (["a", "--set-arg", "x={'key': 'hunter2'}"], "not JSON"),
        (["a*", "--set-name", "b*", "--force"], "takes no pattern"),
        (["a", "--set-arg", "_v=2"], "only --upcast"),
        (["a", "--rename-arg", "x=y", "--rename-arg", "y=z"], "changed twice"),
        (["a", "--set-due", "2020-01-01"], "has passed"),
        (["a", "--set-due", "2h ago"], "not a time"),
        (["a", "--upcast"], "needs your code"),
        (["a", "--set-name", "b"], "needs your code's registry"),
        (["a", "--stalled", "--set-name", "b"], "requeue --stalled"),
    ],
)
def test_wrong_usage_changes_nothing(queue, words, message):
    queue.add(State.READY, "a", emails(1))
    before = queue.snapshot()

    result = jobctl("edit", *words, "--yes")

    assert (result.code, queue.snapshot()) == (2, before)
    assert message in result.text
    assert "hunter2" not in result.text


def test_numbers_keep_their_digits(queue):
    rest = '"price": 1.10, "tiny": 0.1234567890123456789012345, "big": 1e400, "nan": NaN'
    queue.add_texts(State.READY, "a", [f'{{"x": 1, {rest}}}'])

    assert jobctl("edit", "a", "--set-arg", "x=2.50", "--force", "--yes").code == 0
    assert stored(queue) == [f'{{"x": 2.50, {rest}}}']


@pytest.mark.parametrize(
    ("payload", "words"),
    [
        ('{"x": 1, "y": 2}', ["--rename-arg", "x=y"]),
        ('{"x": 1, "x": 2}', ["--set-arg", "y=1"]),
        ('{"x": [1, 2]}', ["--drop-arg", "x.0"]),
        ('{"x": 1}', ["--set-arg", "y.z=1"]),
        ('{"x": 1', ["--set-arg", "x=2"]),
        ('{"x": 1}', ["--set-arg", "0=2"]),
        ('{"x": 1}', ["--rename-arg", "x=0"]),
        ('[{"x": 1}]', ["--rename-arg", "0=payload"]),
        ('[{"x": {"y": 1}}]', ["--rename-arg", "x=0.x.z"]),
        ('[{"x": 1, "_v": 2}]', ["--set-arg", '0={"x": 2}']),
    ],
)
def test_an_edit_that_would_lose_a_value_or_guess_is_unsupported(queue, payload, words):
    queue.add_texts(State.READY, "a", [payload])

    result = jobctl("edit", "a", *words, "--force", "--yes", "--json")

    assert (result.json["skipped"], stored(queue)) == ({"unsupported": 1}, [payload])


def test_a_second_run_finds_nothing_to_do(queue):
    queue.add(State.READY, "a", [{"x": 1, "old": 2, "gone": 3}])
    words = ("edit", "a", "--set-arg=x=007", "--rename-arg=old=new", "--drop-arg=gone")

    runs = [jobctl(*words, "--force", "--yes", "--json") for _ in range(2)]

    assert [(run.code, run.json["edited"]) for run in runs] == [(0, 1), (0, 0)]
    assert lossless_json.loads(stored(queue)[0]) == {"x": "007", "new": 2}


def test_an_undo_leaves_a_job_that_was_edited_again(queue):
    queue.add(State.READY, "a", [{"x": 1}, {"x": 1, "again": True}])
    first = jobctl("edit", "a", "--set-arg=x=2", "--force", "--yes", "--json").json
    jobctl("edit", "--where=again=true", "--set-arg=x=3", "--force", "--yes")

    undone = jobctl("restore", first["archive"], "--yes", "--json").json

    assert (undone["restored"], undone["skipped"]) == (1, {"changed": 1})
    assert [lossless_json.loads(text)["x"] for text in stored(queue)] == [1, 3]


def test_two_restores_of_waiting_jobs_do_not_run_at_once(queue, journal):
    queue.add(State.READY, "a", emails(1))
    archive = jobctl("discard", "--state=ready", "--yes", "--json").json["archive"]

    with sole_restore(Path(archive), journal):
        refused = jobctl("restore", archive, "--yes")

    assert (refused.code, stored(queue)) == (3, [])
    assert jobctl("restore", archive, "--yes").code == 0


@pytest.mark.parametrize(
    ("text", "hours"),
    [("NOW", 0), ("2h", 2), ("in 2 hours", 2), ("+1d", 24), ("tomorrow 09:00Z", 21)],
)
def test_a_due_time_lies_ahead(text, hours):
    thursday = datetime(2026, 12, 31, 12, tzinfo=UTC)

    assert moment(text, "--set-due", thursday, ahead=True) == thursday + timedelta(hours=hours)
    assert moment("monday 12:00Z", "--set-due", thursday, ahead=True).day == 4
    with pytest.raises(UsageError, match="in a week"):
        moment("thursday 13:00Z", "--set-due", thursday, ahead=True)


def test_a_name_that_finds_nothing_points_to_what_it_may_mean(queue):
    queue.add(State.READY, "billing.send_receipt", emails(1))

    assert "Did you mean billing.send_receipt?" in jobctl("list", "send_receipt").text
    mistyped = jobctl("edit", "send_receipt", "--set-queue=slow", "--yes")
    assert (mistyped.code, "billing.send_receipt" in mistyped.text) == (1, True)


def test_dropping_the_last_keyword_does_not_send_the_next_change_into_an_argument():
    revision = Revision(drops=[("old",)], sets=[(("new",), 2)])

    payload = revision.apply_to(Call([{"a": 1}], {"old": 1}), "a", 1, None)

    assert payload.call == Call([{"a": 1}], {"new": 2})


@pytest.mark.parametrize("state", ["dead", "quarantined"])
def test_no_offered_command_holds_a_new_value(queue, state):
    queue.add(State.DEAD, "a", emails(1))

    result = jobctl("edit", "a", "--state", state, "--set-arg=x=hunter2", "--force", "--dry-run")

    assert ("dead" in result.text, "hunter2" in result.text) == (True, False)


def test_the_json_of_an_undo_has_its_changes_and_verdicts(queue):
    Path("undo_contracts.py").write_text(
        "import jobctl, pydantic\n"
        "registry = jobctl.Registry()\n"
        "registry.payload('new')(pydantic.create_model('New', x=(int, ...)))\n"
    )
    queue.add(State.QUARANTINED, "old", [{"x": 1}])
    flags = ("--registry=undo_contracts:registry", "--yes", "--json")
    archive = jobctl("edit", "old", "--set-name=new", *flags).json["archive"]

    undone = jobctl("restore", archive, *flags).json

    assert undone["changes"] == ["put back the wire name"]
    assert undone["verdicts"] == [{"before": "ok", "after": "no-handler", "count": 1}]
