import os
import pwd
import subprocess
import sys
from pathlib import Path

import pytest

from jobctl.config.settings import load_settings
from jobctl.errors import UsageError
from jobctl.model import State
from tests.contract.conftest import REGISTRY
from tests.support.command import jobctl
from tests.support.servers import ROOT

FILE = """
url = "sqlite:///data/queue.db"
system = "Table"
registry = "app:registry"
journal = "journal.jsonl"

[check.warn]
dead = 1

[profiles.staging]
url = "redis://staging"
check.warn.ready = 2
"""


def test_flag_beats_environment_beats_file(monkeypatch):
    Path("jobctl.toml").write_text(FILE)
    assert load_settings({}).url == "sqlite:///data/queue.db"
    monkeypatch.setenv("JOBCTL_URL", "redis://environment")
    assert load_settings({}).url == "redis://environment"
    assert load_settings({"url": "redis://flag"}).url == "redis://flag"


def test_paths_are_relative_to_a_file_in_a_parent_folder(tmp_path, monkeypatch):
    Path("jobctl.toml").write_text(FILE)
    Path("below").mkdir()
    Path("below/pyproject.toml").write_text("[tool.other]\n")
    monkeypatch.chdir("below")
    monkeypatch.delenv("JOBCTL_JOURNAL")

    settings = load_settings({})

    assert settings.journal == tmp_path / "journal.jsonl"
    assert settings.url_folder == settings.registry_folder == tmp_path
    assert load_settings({"journal": "mine"}).journal == tmp_path / "below/mine"


def test_a_profile_lies_over_the_rest():
    Path("jobctl.toml").write_text(FILE)

    settings = load_settings({"profile": "staging"})

    assert (settings.url, settings.system) == ("redis://staging", "table")
    assert settings.tables["check"] == {"warn": {"dead": 1, "ready": 2}}
    with pytest.raises(UsageError, match="has: staging"):
        load_settings({"profile": "prod"})


def test_pyproject_with_a_bom_and_crlf_reads_like_a_clean_one():
    Path("pyproject.toml").write_bytes(b'\xef\xbb\xbf\r\n[tool.jobctl]\r\nurl = "redis://h"\r\n')

    assert load_settings({}).url == "redis://h"


def test_the_environment_can_name_several_registries(monkeypatch):
    monkeypatch.setenv("JOBCTL_REGISTRY", "app:app, app:registry,exec:decode --a 1,2")

    assert load_settings({}).registry == ("app:app", "app:registry", "exec:decode --a 1,2")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'URL = "x"', "Did you mean 'url'"),
        (b'[profiles.a]\nregistery = "x"', "Did you mean 'registry'"),
        (b"url = 5", "must be text"),
        (b'check = "x"', "must be a table"),
        (b"url = ", "not valid TOML"),
        (b'timeout = "soon"', "not a duration"),
        (b'system = "sidekiq"', "not one of"),
        ('url = "x"'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_gets_one_clear_error(content, message):
    Path("jobctl.toml").write_bytes(content)

    result = jobctl("status")

    assert (result.code, result.out) == (2, "")
    assert message in result.err
    assert len(result.err.splitlines()) == 1


def test_settings_go_before_or_after_the_command(queue, monkeypatch):
    queue.add(State.DEAD, "send-email", [{}])
    monkeypatch.delenv("JOBCTL_URL")

    for words in (
        ["--url", queue.url, "--json", "dead", "list"],
        ["dead", f"--url={queue.url}", "list", "--json"],
        ["--url", "redis://overridden", "dead", "list", "--json", "--url", queue.url],
    ):
        assert jobctl(*words).json["total"] == 1


@pytest.mark.parametrize("flag", ["--url", "--profile", "--config", "--registry"])
def test_an_unset_shell_variable_does_not_fall_back_to_other_settings(queue, registry, flag):
    assert jobctl("decode", flag, "").code == 2


def test_several_queues_are_listed_and_not_guessed_among(queue):
    type(queue)(queue.url, "shop").close()

    result = jobctl("status")

    assert result.code == 2
    assert "--system table --namespace shop" in result.err
    assert jobctl("status", "--namespace", "shop").code == 0


def test_a_typed_profile_never_loses_to_the_environment_in_silence(monkeypatch):
    Path("jobctl.toml").write_text(FILE)
    monkeypatch.setenv("JOBCTL_URL", "redis://development")

    with pytest.raises(UsageError, match="different stores"):
        load_settings({"profile": "staging"})


def test_the_files_password_goes_only_to_the_files_server():
    Path("secret").write_text("hunter2\r\n")
    Path("jobctl.toml").write_text('url = "redis://production"\npassword_file = "secret"')

    assert load_settings({}).password == "hunter2"
    assert load_settings({"url": "redis://staging"}).password is None


def test_a_user_with_no_home_is_asked_for_a_journal(queue, monkeypatch):
    queue.add(State.DEAD, "send-email", [{}])
    for name in ("HOME", "XDG_STATE_HOME", "JOBCTL_JOURNAL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: {}[uid])
    requeue = ("requeue", "--state", "dead", "--force", "--yes")

    for words in (requeue, ["history"]):
        result = jobctl(*words)
        assert result.code == 2
        assert "--journal" in result.err
    assert "Write the path in full" in jobctl(*requeue, "--journal", "~/journal").err
    assert jobctl("check").code == 0
    assert "--journal" in jobctl("doctor").text
    assert jobctl(*requeue, "--journal", "journal").code == 0


def test_the_example_crontab_loads_its_settings_and_is_silent_when_all_is_well(queue, tmp_path):
    queue.add(State.DEAD, "send-email", [{"to": "a@example.com"}])
    Path("app.py").write_text(REGISTRY)
    Path("jobctl.env").write_text(
        f"JOBCTL_URL={queue.url}\nJOBCTL_REGISTRY=app:registry\nJOBCTL_JOURNAL=journal\n"
    )
    text = (ROOT / "examples/crontab").read_text()
    for folder in ("/srv/shop", "/etc/shop", "/var/lib/node_exporter/textfile"):
        text = text.replace(folder, str(tmp_path))
    commands = [line.split(maxsplit=5)[5] for line in text.splitlines() if " * * " in line]
    bare = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"}

    for command in commands:
        done = subprocess.run(["sh", "-c", command], env=bare, cwd="/", capture_output=True)
        assert (done.returncode, done.stdout + done.stderr) == (0, b"")
    assert len(commands) == 2
    assert "jobctl_check_success" in Path("shop.prom").read_text()
