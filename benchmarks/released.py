"""The released jobctl, in an environment of its own."""

import subprocess

from benchmarks.runs import HERE, SCRIPTS, Runner, expect
from tests.support.environments import Environment

COMMIT = "7dc7aab"
SYSTEMS = ("backwave", "celery", "dramatiq", "headgate", "procrastinate", "rq", "table")


def install(folder):
    """A runner of that jobctl. It needs a clone that has the commit."""
    source = folder / "source"
    source.mkdir(parents=True)
    archive = subprocess.check_output(["git", "archive", COMMIT], cwd=HERE.parent)
    subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
    environment = Environment(folder / "environment", source)
    runner = Runner(folder, environment.bin / "jobctl")
    runner.env["PYTHONPATH"] = str(SCRIPTS)  # without the checkout, which would be imported instead
    imported = runner.run(environment.python, "-c", "import jobctl; print(jobctl.__file__)").output
    expect(imported.startswith(str(folder)), True, f"whether {imported.strip()} is the release")
    return runner
