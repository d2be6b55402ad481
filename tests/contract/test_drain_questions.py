"""A drain recognises the name that it is asked about, and can be narrowed."""

from pathlib import Path

from jobctl.model import State
from tests.contract.shortcuts import drain, emails, needs
from tests.support.stores import opened


def test_a_name_inside_a_payload_is_not_drained(queue):
    queue.add(
        State.READY, "app.run_job", [{"job": {"path": "ops.Backup"}, "note": "ops.Restore it"}]
    )

    result = drain(queue, "ops.Backup")

    assert result.code == 3, result.text
    assert result.json["ask_instead"] == ["app.run_job", "--where", "job.path=ops.Backup"]
    assert drain(queue, *result.json["ask_instead"]).json["in_flight"] == 1
    assert drain(queue, "app.run_job", "--where", "job.path=ops.Restore").code == 0
    assert drain(queue, "ops.Backup", "--exact").code == 0
    # Neither a part of a string nor a field's name is a mention.
    assert (drain(queue, "ops.Restore").code, drain(queue, "note").code) == (0, 0)
    Path("jobctl.toml").write_text('[names."ops.Backup"]\nexact = true\n')
    assert drain(queue, "ops.Backup").code == 0


@needs("schedule")
def test_a_name_inside_a_schedule_is_not_drained(queue):
    queue.add_schedule("app.run_job", {"path": "ops.Backup"})

    result = drain(queue, "ops.Backup", "--ignore", "scheduled")

    assert result.code == 3, result.text
    assert "in the payload of a schedule named app.run_job" in result.json["doubts"][0]
    assert drain(queue, *result.json["ask_instead"], "--ignore", "scheduled").code == 1


def test_a_queue_is_not_taken_for_a_wire_name(queue):
    queue.add(State.READY, "welcome", emails(4), queue="email")
    queue.add(State.READY, "resize", [{}])

    result = drain(queue, "email")

    assert (result.code, result.json["ask_instead"]) == (3, ["--queue", "email"]), result.text
    assert drain(queue, "--queue", "email").json["in_flight"] == 4
    assert drain(queue, "welcome", "--queue", "email").code == 1
    assert drain(queue, "resize", "--queue", "email").code == 0
    assert drain(queue, "--queue", "emial").code == 3
    assert drain(queue, "--queue", "reports").code == 0


@needs(State.FINISHED)
def test_a_typo_is_found_without_counting_every_finished_job(queue, monkeypatch):
    queue.add(State.FINISHED, "send-email", emails(3))
    with opened(queue.url) as store:
        adapter = type(store)
    counts, counted = adapter.counts, []

    def recording(store, selection, **options):
        counted.append(selection)
        return counts(store, selection, **options)

    monkeypatch.setattr(adapter, "counts", recording)

    result = drain(queue, "send-emial")

    assert (result.code, "but has of send-email" in result.out) == (3, True), result.text
    assert counted
    assert not [each for each in counted if State.FINISHED in each.states and not each.names]
