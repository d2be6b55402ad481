"""A release that renames many tasks, and the names that only the store shows."""

import json
from contextlib import closing
from pathlib import Path

import pytest
import redis
from rq import Queue

from jobctl.compat.renames import find_renames
from tests.support.celery_app import CeleryApp
from tests.support.command import installed

# The old name, the new one, and the parameters.
TASKS = [
    ("talks.agenda.tasks.export_html", "talks.agenda.export_html", "event_id"),
    ("talks.common.mail.mail_send_task", "talks.common.send_mail", "to, subject"),
    ("talks.event.services.task_periodic_services", "talks.event.periodic_services", "slug"),
    ("talks.event.services.task_periodic_export", "talks.event.periodic_export", "slug"),
]


def release(column):
    return "".join(
        f'\n@task(name="{task[column]}")\ndef task{number}({task[2]}): ...\n'
        for number, task in enumerate(TASKS)
    )


@pytest.mark.parametrize(
    ("gone", "came", "fit", "expected"),
    [
        (["a.send"], ["b.send"], False, {"a.send": "b.send"}),
        (["a.send"], ["b.send", "c.send"], True, {}),
        (["a.tasks.send"], ["a.send", "c.send"], True, {"a.tasks.send": "a.send"}),
        (["a.send_mail"], ["a.send_sms"], True, {}),
        (["a.mail_send_task"], ["a.send_mail"], False, {}),
        (["a.send_x", "a.send_y"], ["a.send"], True, {}),
        (["a.tasks.build"], ["make"], False, {"a.tasks.build": "make"}),
    ],
)
def test_a_rename_is_named_only_where_it_is_clear(gone, came, fit, expected):
    assert find_renames(gone, came, lambda *_: fit, {"make": "a.tasks.build"}) == expected


@pytest.mark.slow
def test_renames_are_one_table_with_an_edit_for_each_that_has_jobs(redis_url, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    Path("jobctl.toml").write_text('registry = "app:app"')
    with closing(CeleryApp(redis_url, release(0))) as app:
        assert installed("manifest", "write").code == 0
        app.python("task0.delay(1); task1.delay('a', 'b'); task1.delay('c', 'd')")
        app.write(release(1))

        renames = app.ask_with_app("preflight").json["renames"]
        assert [(each["old"], each["new"]) for each in renames] == [
            task[:2] for task in sorted(TASKS)
        ]
        assert [each["jobs"] for each in renames] == [1, 2, 0, 0]
        assert app.ask_with_app("decode").json["renames"] == renames[:2]
        text = installed("preflight", "--url", redis_url).text
        assert "Keep it, as an alias" not in text
        assert text.count("Repair: jobctl edit") == 2
        assert f"edit {TASKS[1][0]} --set-name {TASKS[1][1]} --dry-run" in text

        text = installed("manifest", "write").text
        assert "add --accept 'talks.*'." in text
        assert "breaking 4 names that look renamed." in text
        assert all(f"{old} {new}" in text for old, new, _ in TASKS)
        assert text.count("drain-status") == 1
        assert installed("manifest", "write", "--accept", "talks.event.*").code == 1
        assert installed("manifest", "write", "--accept", "talks.*").code == 0


@pytest.mark.slow
def test_a_manifest_has_each_stored_name_that_the_code_resolves(redis_url, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    Path("jobctl.toml").write_text('registry = "hooks"')
    Path("hooks.py").write_text("def helper(): ...\ndef _send(url): ...\n")
    with redis.Redis.from_url(redis_url) as client:
        for name in ("hooks._send", "hooks.gone", "other.job"):
            Queue(connection=client).enqueue(name, "x")
    assert installed("manifest", "write", "--url", redis_url).code == 0
    recorded = json.loads(Path("jobs.manifest.json").read_text())["jobs"]
    assert sorted(recorded) == ["hooks._send", "hooks.helper"]
    assert installed("manifest", "check").code == 0
    Path("hooks.py").write_text("def helper(): ...\n")
    assert installed("manifest", "check", "--json").json["breaking"]
