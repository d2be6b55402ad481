"""Drives tests/bullmq_app, which is built on BullMQ's own Node package."""

import json
import os
import shutil
import subprocess
import threading
import uuid
from functools import cache

from tests.support.servers import ROOT, skip_outside_ci

TOOLS = ROOT / ".tools" / "bullmq"


def node():
    path = shutil.which("node", path=f"{os.environ['PATH']}{os.pathsep}{ROOT}/.tools/node/bin")
    if not (is_there := path and (TOOLS / "installed").exists()):
        skip_outside_ci("Node and BullMQ are not installed")
    assert is_there, "Node and BullMQ are not installed: run scripts/setup"
    return path


def environment():
    return os.environ | {"NODE_PATH": str(TOOLS / "node_modules")}


@cache
def _program(_pid):
    """One for each Python process, since it is slow to start. It ends when its input does."""
    process = subprocess.Popen(
        [node(), ROOT / "tests" / "bullmq_app" / "app.js"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=ROOT,
        env=environment(),
        text=True,
    )
    return process, threading.Lock()


class Native:
    """`native("add", queue=...)` calls that method of a `Site` in app.js."""

    def __init__(self, url, prefix, release):
        self.site = {"id": uuid.uuid4().hex, "url": url, "prefix": prefix, "release": release}

    def __call__(self, op, **request):
        process, turn = _program(os.getpid())
        with turn:
            print(json.dumps({"site": self.site, "op": op, **request}), file=process.stdin)
            process.stdin.flush()
            answer = json.loads(process.stdout.readline())
        assert "ok" in answer, answer["error"]
        return answer["ok"]
