"""The real command, on a terminal."""

import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import redis

from jobctl.cli.main import COMMANDS
from jobctl.cli.top import command_with_textual
from jobctl.model import State
from tests.django.project import Project
from tests.harnesses.rq import RqHarness
from tests.support.command import JOBCTL, jobctl
from tests.support.servers import Redis, wait_for
from tests.top.driving import descendants, is_running, terminal


def test_with_no_terminal_it_names_what_to_use_instead():
    result = jobctl("top")

    assert result.code == 2
    assert "jobctl status --watch" in result.err


def test_no_command_imports_textual_to_load():
    code = (
        "import sys; from jobctl.cli.main import CommandGroup\n"
        "for name in sys.argv[1:]: CommandGroup().load(name)\n"
        "assert 'textual' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, *COMMANDS], check=True)


def test_an_old_textual_gets_one_line_on_how_to_run_it():
    Path("textual-1.0.0.dist-info").mkdir()
    Path("textual-1.0.0.dist-info/METADATA").write_text("Name: textual\nVersion: 1.0.0\n")

    with terminal(JOBCTL, "top", PYTHONPATH=".") as screen:
        assert screen.exit_code() == 3

    [line] = screen.raw.decode().splitlines()
    assert line.endswith("uv run --no-sync --with 'textual>=8.2' python -m jobctl top")
    assert command_with_textual("./manage.py jobctl").endswith(" python ./manage.py jobctl top")


def test_settings_that_name_no_store_end_it_with_the_usual_error():
    with terminal(JOBCTL, "top") as screen:
        screen.shows("jobctl: No store is named")
        assert screen.exit_code() == 2


@pytest.mark.slow
def test_a_key_runs_the_command_with_its_question_and_no_password_shows():
    with Redis() as server:
        harness = RqHarness(server.new_database())
        harness.add(State.QUARANTINED, "send-email", [{"to": "a"}] * 2)
        with redis.Redis.from_url(harness.url) as client:
            client.execute_command("ACL SETUSER ops on >hunter22 ~* &* +@all")
        url = harness.url.replace("://", "://ops:hunter22@")
        with terminal(JOBCTL, "top", "--url", url, NO_COLOR="1") as screen:
            screen.shows("d discard")
            for answer, left in (("\x03", 2), ("y\n", 0)):
                screen.type("d")
                screen.shows("$ jobctl discard send-email --version 1 --state quarantined\r\n")
                screen.shows("Discard 2 jobs?")
                children = descendants(screen.process.pid)
                lines = [Path(f"/proc/{pid}/cmdline").read_text() for pid in children]
                assert len(lines) == 2
                assert "hunter22" not in "".join(lines)
                screen.type(answer)
                screen.shows("Press Enter")
                assert jobctl("list", "--json", "--url", url).json["total"] == left
                screen.type("\n")
                screen.shows("q quit")
            screen.shows("no unfinished job")
            screen.type("q")
            assert screen.exit_code() == 0

    assert b"hunter22" not in screen.raw
    assert not re.search(rb"\x1b\[(\d+;)*(3[0-8]|9[0-7])[;m]", screen.raw)
    assert not any(map(is_running, children))


@pytest.mark.parametrize("end", ["q", "\x03", signal.SIGTERM, signal.SIGKILL])
def test_however_it_ends_it_leaves_no_process_though_a_decoder_hangs(demo, end):
    decoder = shlex.join([sys.executable, "-c", "import time; time.sleep(600)"])
    with terminal(JOBCTL, "top", "--registry", f"exec:{decoder}", "--timeout", "10m") as screen:
        screen.shows("q quit")
        wait_for(lambda: len(descendants(screen.process.pid)) == 2)
        started = descendants(screen.process.pid)
        if isinstance(end, str):
            screen.type(end)
        else:
            screen.process.send_signal(end)
        screen.exit_code()

    wait_for(lambda: not any(map(is_running, started)))


@pytest.mark.slow
def test_under_manage_py_it_has_the_project_s_store_code_and_command(tmp_path, redis_url):
    project = Project(tmp_path, "django_rq", RQ_QUEUES={"default": {"URL": redis_url}})
    project.write("shop/tasks.py", "from shop.models import Order\ndef charge(amount): ...")
    harness = RqHarness(redis_url)
    harness.add(State.QUARANTINED, "shop.tasks.charge", [{"amount": 1}])

    with terminal(sys.executable, "manage.py", "jobctl", "top") as screen:
        screen.shows(">shop.tasks.charge  v1  ok")
        screen.type("r")
        screen.shows("manage.py jobctl requeue shop.tasks.charge --version 1")
        screen.shows("Requeue 1 job?")
        screen.type("y\n")
        screen.shows("Requeued 1 job.")
    harness.close()
