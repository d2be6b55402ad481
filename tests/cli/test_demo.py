import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from jobctl.cli.main import CommandGroup
from jobctl.model import UNFINISHED, Verdict
from tests.support.command import jobctl
from tests.support.manual import blocks
from tests.support.servers import ROOT


def test_the_demo_covers_each_state_and_verdict(monkeypatch):
    jobctl("demo", "--json")
    monkeypatch.chdir("jobctl-demo")

    jobs = jobctl("list", "--json").json["jobs"]
    result = jobctl("requeue", "send-email", "--yes", "--json").json

    assert {job["state"] for job in jobs} == UNFINISHED
    assert {job["verdict"] for job in jobs} == set(Verdict)
    assert (result["requeued"], result["skipped"]) == (4, {"undecodable": 2})
    jobctl("demo", ".", "--json")
    assert jobctl("quarantine", "list", "--json").json["total"] == 6


def test_the_demo_ends_by_offering_top():
    assert jobctl("demo").out.splitlines()[-1].endswith(" jobctl top")


def test_the_next_step_is_about_a_failure_before_a_doubt(monkeypatch):
    jobctl("demo", "--json")
    monkeypatch.chdir("jobctl-demo")

    last = [jobctl(command).out.splitlines()[-1] for command in ("decode", "preflight")]

    assert last == [
        "Next: jobctl edit resize-image --rename-arg size=width --dry-run",
        "Next: jobctl decode email:welcome --version 3",
    ]


@pytest.mark.parametrize("name", ["jobctl.toml", "queue.db", "demo_jobs.py"])
def test_the_demo_overwrites_nothing_that_it_did_not_make(name):
    Path(name).write_text("mine")

    assert jobctl("demo", ".").code == 2
    assert {path.name: path.read_text() for path in Path().iterdir()} == {name: "mine"}


def test_the_demo_leaves_an_empty_export_alone():
    Path("stranded.jsonl").touch()

    assert jobctl("demo", ".", "--json").code == 0
    assert Path("stranded.jsonl").exists()


def test_the_runbook_takes_the_demo_from_stranded_to_recovered(monkeypatch):
    monkeypatch.delenv("JOBCTL_JOURNAL")
    jobctl("demo", "--json")
    monkeypatch.chdir("jobctl-demo")
    script = "".join(block.code for block in blocks("runbook.md"))
    steps = re.findall(r"^jobctl (.*?) +# exit (\d)", script, re.M)

    assert len(steps) == len(re.findall("^jobctl ", script, re.M)) > 5
    for _ in range(4):  # one more than a job's tries in a day
        for words, code in steps:
            result = jobctl(*shlex.split(words))
            assert result.code == int(code), (words, result.text)
        assert jobctl("quarantine", "list", "--json").json["total"] == 0
        jobctl("demo", ".", "--json")


@pytest.mark.parametrize("name", ["demo-journal.jsonl", "stranded.jsonl"])
def test_a_reset_keeps_what_was_written_about_another_store(name):
    jobctl("demo", "other", "--json")
    jobctl("demo", ".", "--json")
    own = jobctl("export", "send-email").out
    other = jobctl("export", "send-email", "--url", "sqlite:///other/queue.db").out

    for text in (other, own + other, "mine", "[]"):
        Path(name).write_text(text)
        assert jobctl("demo", ".", "--json").code == 0
        assert Path(name).read_text() == text


def test_every_command_in_the_examples_and_docs_parses():
    paths = [ROOT / "README.md", *ROOT.glob("examples/**/*"), *ROOT.glob("docs/**/*.md")]
    text = "\n".join(path.read_text() for path in paths if path.is_file())
    text = re.sub(r"\[(jobctl, .*)\]", lambda found: found[1].replace(",", ""), text)
    checked = 0

    for line in re.findall(r"jobctl ([a-z-]+ [^\n`|)]*--[^\n`|)]*)", text):
        command, words = CommandGroup(), line.split("#")[0].split()
        while isinstance(command, CommandGroup) and words[0] in command.table:
            command = command.load(words.pop(0))
        if not isinstance(command, CommandGroup):
            known = {"--help", *(name for each in command.params for name in each.opts)}
            assert set(re.findall(r"(?<!\S)--[a-z-]+", " ".join(words))) <= known, line
            checked += 1

    assert checked > 30


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_runs_the_demo(source, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", ROOT], check=True)
        [package] = tmp_path.glob("*.whl")
    else:
        package = f"git+{ROOT.as_uri()}"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "fresh"], check=True)
    subprocess.run([*pip, "--python", "fresh", "install", "--no-compile", package], check=True)
    # The demo must keep to its own store, whatever the environment names.
    environment = {**os.environ, "JOBCTL_URL": "sqlite:///production.db"}

    tour = subprocess.check_output(["fresh/bin/jobctl", "demo"], env=environment, text=True)

    assert "Dry run: 4 jobs would be requeued." in tour
    assert "unset JOBCTL_JOURNAL JOBCTL_URL" in tour
    assert list(tmp_path.glob("fresh/lib/*/site-packages/jobctl/py.typed"))
    drivers = "import jobctl.backends.redis, jobctl.backends.sql"
    subprocess.run(["fresh/bin/python", "-c", drivers], check=True)
    # Its mere presence would change Django's driver.
    assert subprocess.run(["fresh/bin/python", "-c", "import psycopg"]).returncode == 1


def test_check_and_a_rollback_say_what_they_count(monkeypatch):
    jobctl("demo", "--json")
    monkeypatch.chdir("jobctl-demo")

    lines = jobctl("check").out.splitlines()
    report = jobctl("decode", "email:welcome", "--rollback", "demo_jobs:registry", "--json").json

    assert lines[2].startswith("CRITICAL: 3 jobs in flight or scheduled will not decode (")
    assert "1 job in flight or scheduled cannot be judged by the registry." in lines
    [finding] = report["rollback"]["findings"]
    assert finding["detail"] == "version 3 is too new: the registry reads up to version 2"
