from pathlib import Path

import pytest

from jobctl.errors import UsageError
from jobctl.model import State
from jobctl.settings import load_settings
from tests.support.command import jobctl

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
