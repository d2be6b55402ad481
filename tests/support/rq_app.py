"""A real RQ application in the working folder, and its workers."""

import os
import subprocess
import sys
from pathlib import Path

RQ = str(Path(sys.executable).with_name("rq"))

PRELUDE = """
def record(*what):
    with open("runs.log", "a") as log:
        print(*what, file=log)
"""


def deploy(source, module="tasks"):
    Path(f"{module}.py").write_text(PRELUDE + source)


def worker(url, *arguments, **environment):
    return subprocess.Popen(
        [RQ, "worker", "--burst", "--quiet", "--url", url, *arguments],
        # A rewrite within the same second must not be hidden by cached bytecode.
        env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **environment},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def work(url, *arguments, **environment):
    assert worker(url, *arguments, **environment).wait() == 0


def runs():
    log = Path("runs.log")
    return sorted(log.read_text().splitlines()) if log.exists() else []
