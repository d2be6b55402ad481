"""Several services in one settings file, and --all-profiles."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from jobctl.config.settings import find_settings_file, load_settings
from jobctl.model import State
from tests.harnesses.table import HARNESSES
from tests.support.command import installed, jobctl
from tests.support.servers import free_port, program

[SqliteTable] = [each for each in HARNESSES if each.engine == "sqlite"]
SECRET = "marker-hunter2"
TASKS = """
import jobctl, pydantic
registry = jobctl.Registry()

@registry.payload("{name}-job")
class Payload(pydantic.BaseModel):
    {name}: int
"""


def add_profile(name, **values):
    with open("jobctl.toml", "a") as file:
        file.write(f"[profiles.{json.dumps(name)}]\n")
        file.writelines(f"{key} = {json.dumps(value)}\n" for key, value in values.items())


@pytest.fixture
def service(tmp_path):
    """Adds a profile with a queue of one ready job, and a module `tasks` that takes only that."""
    with ExitStack() as queues:

        def add(name, code="", **values):
            queue = queues.enter_context(closing(SqliteTable(f"sqlite:///{tmp_path}/{name}.db")))
            queue.add(State.READY, f"{name}-job", [{name: 1}])
            Path(name).mkdir()
            Path(name, "tasks.py").write_text(code + TASKS.format(name=name))
            add_profile(name, url=queue.url, folder=name, registry="tasks:registry", **values)
            return queue

        yield add


def add_down_profile(name):
    add_profile(name, url=f"redis://:{SECRET}@127.0.0.1:{free_port()}")


def statuses(result):
    return {name: each["status"] for name, each in result.json["profiles"].items()}


def test_with_no_top_level_url_the_error_lists_the_profiles():
    add_profile("web", url="redis://web")
    add_profile("back office")

    result = jobctl("status")

    assert list(find_settings_file({}).profiles) == ["web", "back office"]
    assert result.code == 2
    assert "--profile web --profile 'back office' --all-profiles" in result.text
    assert "back office names no store" in jobctl("status", "--profile", "back office").text


def test_each_profile_has_its_own_manifest(service):
    service("web")
    service("mail", manifest="mail.json")

    for name, file in (("web", "web/jobs.manifest.json"), ("mail", "mail.json")):
        assert installed("manifest", "write", "--profile", name).code == 0
        assert list(json.loads(Path(file).read_text())["jobs"]) == [f"{name}-job"]
        step = installed("preflight", "--profile", name, "--json").json["steps"][0]
        assert (step["checked"], step["exit"]) == (str(Path(file).absolute()), 0)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("${STORE}/2", "redis://h/2"),
        ("redis://:pa$STORE$$x${@h", "redis://:pa$STORE$$x${@h"),
        ("redis://:${DOLLARS}@h", "redis://:a${STORE}\\1@h"),
    ],
)
def test_only_a_name_in_braces_is_a_variable(monkeypatch, written, expected):
    monkeypatch.setenv("STORE", "redis://h\r\n")
    monkeypatch.setenv("DOLLARS", "a${STORE}\\1")
    add_profile("web", url=written)

    assert load_settings({"profile": "web"}).url == expected


def test_an_unset_variable_stops_only_a_command_that_needs_the_store(registry):
    Path("jobctl.toml").write_text('url = "redis://:${NO_SUCH_VARIABLE}@h"')

    result = jobctl("status")

    assert (result.code, result.out) == (2, "")
    assert "needs the environment variable NO_SUCH_VARIABLE" in result.err
    assert jobctl("manifest", "write").code == 0


@pytest.mark.parametrize("url", ["redis://:${DB_PASSWORD}@{at}", "sqlite:///${DB_PASSWORD}"])
def test_a_variables_password_is_not_printed(monkeypatch, url):
    monkeypatch.setenv("DB_PASSWORD", SECRET)
    add_profile("web", url=url.replace("{at}", f"127.0.0.1:{free_port()}"))

    result = jobctl("status", "--all-profiles")

    assert result.code == 3
    assert SECRET not in result.text


def test_each_profile_is_checked_with_its_own_code_and_store(service, monkeypatch):
    web = service("web", code="print('loaded')\n")
    service("mail")
    monkeypatch.setenv("JOBCTL_URL", web.url)
    monkeypatch.setenv("JOBCTL_REGISTRY", "elsewhere")

    result = jobctl("check", "--all-profiles", "--json")

    assert (result.code, result.json["status"]) == (0, "OK")
    for name, document in result.json["profiles"].items():
        assert document["store"]["url"].endswith(f"{name}.db")
        assert document["checked"] == 1
    assert "[web] loaded" in result.err
    assert "does not use JOBCTL_URL, JOBCTL_REGISTRY" in result.err
    quiet = jobctl("check", "--all-profiles", "--quiet")
    assert (quiet.code, quiet.text) == (0, "")


def test_status_shows_each_profile_beside_one_that_is_down(service):
    add_down_profile("down")
    service("web")

    result = jobctl("status", "--all-profiles", "--json")
    text = jobctl("status", "--all-profiles", "web-*")

    profiles = result.json["profiles"]
    alone = installed("status", "--profile", "web", "--json").json
    assert result.code == text.code == 3
    assert "Cannot reach" in profiles["down"]["error"]
    assert profiles["web"] | {"as_of": None} == alone | {"as_of": None}
    assert "1 job in flight" in text.out
    assert "1 profile not read: down" in text.err


def test_a_critical_profile_outranks_the_rest_and_each_is_in_the_metrics(service):
    service("web")
    service("exits", code="import os; os._exit(0)\n")
    add_down_profile('eu "west"|1')

    result = jobctl("check", "--all-profiles", "--prometheus", "jobs.prom")

    status, performance = result.out.splitlines()[0].split(" | ")
    assert result.code == 2
    assert status.startswith("JOBCTL CRITICAL - 3 profiles (1 CRITICAL, 1 UNKNOWN, 1 OK). eu ")
    assert "web.ready=1;;;0" in performance.split()
    assert result.out.count("|") == 1
    assert "[exits] UNKNOWN - Its process ended with code 0" in result.out
    metrics = Path("jobs.prom").read_text()
    subprocess.run([program("promtool"), "check", "metrics"], input=metrics, text=True, check=True)
    values = {
        (sample.name, sample.labels["profile"]): sample.value
        for family in text_string_to_metric_families(metrics)
        for sample in family.samples
    }
    for name, success, level in (("web", 1, 0), ("exits", 0, 3), ('eu "west"|1', 0, 2)):
        assert values["jobctl_check_success", name] == success
        assert values["jobctl_check_status", name] == level
    assert SECRET not in result.text + metrics


def test_an_unknown_profile_outranks_a_warning(service):
    service("web")
    add_profile("unset", url="${NO_SUCH_VARIABLE}")

    result = jobctl("check", "--all-profiles", "--warn", "ready=0", "--json")

    assert (result.code, statuses(result)) == (3, {"web": "WARNING", "unset": "UNKNOWN"})


def test_a_store_or_a_registry_that_hangs_hides_no_other(service):
    service("web")
    service("hangs", code="import threading; threading.Event().wait()\n", timeout="2s")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        add_profile("silent", url=f"redis://127.0.0.1:{silent.getsockname()[1]}", timeout="2s")

        result = jobctl("check", "--all-profiles", "--json")

    assert statuses(result) == {"web": "OK", "hangs": "CRITICAL", "silent": "CRITICAL"}


def test_a_process_has_no_setting_on_its_command_line(service):
    service("web", code="import sys; print(sys.orig_argv)\n")

    result = jobctl("status", "--all-profiles", "--where", f"card={SECRET}", "--json")

    assert sys.executable in result.err
    assert SECRET not in result.err
    assert "web.db" not in result.err


@pytest.mark.slow
def test_each_profile_has_its_own_django_settings(service, monkeypatch):
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "of_the_shell")
    shows_settings = "from django.conf import settings; print(settings.SERVICE)\n"
    for name in ("web", "mail"):
        service(name, code=shows_settings, django_settings="settings")
        Path(name, "settings.py").write_text(f"SERVICE = 'settings of {name}'")
    service("plain")

    result = jobctl("check", "--all-profiles")

    assert result.code == 0, result.text
    assert result.err.splitlines() == ["[web] settings of web", "[mail] settings of mail"]
    assert os.environ["DJANGO_SETTINGS_MODULE"] == "of_the_shell"


def test_profiles_that_read_one_store_are_named(queue):
    Path("jobctl.toml").write_text(f'url = "{queue.url}"\n[profiles.a]\n[profiles.b]')

    assert "profiles a, b read the same store" in jobctl("status", "--all-profiles").text


@pytest.mark.parametrize("flag", ["--url", "--profile", "--registry", "--password-file"])
def test_a_flag_for_one_profile_is_refused(flag):
    add_profile("web", url="redis://web")

    result = jobctl("check", "--all-profiles", flag, "web")

    assert result.code == 3
    assert result.out.startswith(f"JOBCTL UNKNOWN - {flag} is for one profile.")


def test_no_profile_is_not_ok(queue):
    assert jobctl("check", "--all-profiles").code == 3
    assert jobctl("status", "--all-profiles").code == 2


def test_a_command_inside_a_sentence_keeps_the_typed_profile(service):
    service("billing")
    service("mail")

    assert "`jobctl --profile mail list` shows" in jobctl("show", "999", "--profile", "mail").text
    assert "mail-job" in jobctl("--profile", "mail", "list").out
