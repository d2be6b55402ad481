"""One round: park jobs, requeue or discard them under a fault, and hold jobctl to its promises."""

import json
import os
import random
import resource
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from jobctl.cli.main import app
from jobctl.operations import discard as discarding
from jobctl.records import PARKED, State
from tests.contract.shortcuts import emails, worker
from tests.faults.relay import Relay
from tests.support.command import jobctl
from tests.support.servers import Postgres, Redis, wait_for

FAULTS = ("kill", "two-at-once", "restart", "lost-reply", "full-disk")
ACTIONS = ("requeue", "discard")
JOBS = 120
_BATCH = 20
_PADDING = 8 << 20  # the journal's head start on every other file


def servers(stack, engines):
    """Servers of the harness's own, since it kills them. Redis keeps a log to come back from."""
    kinds = {"postgres": Postgres, "redis": lambda: Redis("--appendonly", "yes")}
    return {name: stack.enter_context(kinds[name]()) for name in engines if name in kinds}


def faults_of(harness):
    """A SQLite file has no server and no connection."""
    networked = ("restart", "lost-reply")
    return [fault for fault in FAULTS if harness.engine != "sqlite" or fault not in networked]


def play(harness, server, fault, action, seed):
    """Returns whether the fault struck while there was still work to do."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = server.new_database() if server else f"sqlite:///{folder}/queue.db"
        if server:
            stack.callback(server.drop_database, url)
        queue = stack.enter_context(closing(harness(url)))
        return _Round(queue, server, folder, action, random.Random(seed)).play(fault)


class _Round:
    def __init__(self, queue, server, folder, action, dice):
        self.queue, self.server, self.folder = queue, server, folder
        self.action, self.dice = action, dice
        self.journal = folder / "journal.jsonl"
        self.payloads = dict(
            zip(queue.add(queue.stranded, "send-email", emails(JOBS)), emails(JOBS), strict=True)
        )
        self.taken = []

    def play(self, fault):
        struck = getattr(self, fault.replace("-", "_"))()
        self.queue.verify()
        self.taken += self.queue.work()
        self._assert_accounted_for()
        self._finish()
        return struck

    def kill(self):
        run = self._start()
        with self._traffic():
            self._await_a_random_moment(run)
            os.kill(run, signal.SIGKILL)
            return _wait(run) == -signal.SIGKILL

    def two_at_once(self):
        # A discard races a requeue as often as its own twin.
        runs = [self._start(), self._start(self.dice.choice([self.action, "requeue"]))]
        with self._traffic():
            codes = [_wait(run) for run in runs]
        assert set(codes) <= {0, 1}, self._log()
        return 1 in codes

    def restart(self):
        run = self._start()
        self._await_a_random_moment(run)
        self.server.stop(signal.SIGKILL if isinstance(self.server, Redis) else signal.SIGQUIT)
        self.server.start()
        if isinstance(self.server, Redis):
            wait_for(self.server.has_loaded)
        code = _wait(run)
        # The harness's own connection is dead too, and its first use finds that out.
        with suppress(Exception):
            self.queue.snapshot()
        assert code in (0, 3), self._log()
        return code == 3

    def lost_reply(self):
        with Relay(self.server.port, self.dice.randrange(JOBS // _BATCH)) as relay:
            run = self._start(
                url=self.queue.url.replace(f":{self.server.port}/", f":{relay.port}/")
            )
            with self._traffic():
                code = _wait(run)
        assert (relay.cut, code) == (True, 3), self._log()
        return True

    def full_disk(self):
        self.journal.write_bytes(b" " * _PADDING + b"\n")
        run = self._start(room=_PADDING + self.dice.randrange(JOBS * 200))
        with self._traffic():
            code = _wait(run)
        assert code == 3, self._log()
        assert "Cannot write" in self._log()
        return True

    def _words(self, action, url=None):
        own = ["--force", "--tries", "9"] if action == "requeue" else []
        where = ["--url", url or self.queue.url, "--journal", str(self.journal)]
        return [action, "send-email", "--state", self.queue.stranded, "--yes", *own, *where]

    def _start(self, action=None, url=None, room=None):
        """jobctl in a forked process, which spares each round the imports, with small batches."""
        action = action or self.action
        rate = ["--rate", f"{_BATCH * 20}/s"] if action == "requeue" else []
        if run := os.fork():
            return run
        try:
            sys.stdout = sys.stderr = (self.folder / "log").open("a", buffering=1)
            discarding.BATCH = _BATCH
            if room:
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
            app([*self._words(action, url), *rate], prog_name="jobctl")
        except SystemExit as done:
            os._exit(done.code)
        finally:
            os._exit(70)

    def _await_a_random_moment(self, run):
        """Just after one of the journal's lines, so that faults land in and between batches."""
        lines = self.dice.randrange(2 * JOBS // _BATCH - 1)
        deadline = time.monotonic() + 60
        while not self.journal.exists() or self.journal.read_bytes().count(b"\n") < lines:
            if os.waitid(os.P_PID, run, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                return
            assert time.monotonic() < deadline, self._log()
            time.sleep(0.0005)
        time.sleep(self.dice.expovariate(500))

    def _traffic(self):
        stack = ExitStack()
        stack.callback(lambda: self.taken.extend(taken))
        taken = stack.enter_context(worker(self.queue))
        self.queue.add(State.READY, "bystander", [{}] * 5)
        return stack

    def _log(self):
        return (self.folder / "log").read_text()

    def _parked(self):
        jobs = jobctl("list", "send-email", "--json", "--url", self.queue.url).json["jobs"]
        assert {job["state"] for job in jobs} <= PARKED
        return [job["id"] for job in jobs]

    def _ran(self):
        return [job_id for job_id, _ in self.taken if job_id in self.payloads]

    def _assert_accounted_for(self):
        places = Counter(self._parked() + self._ran())
        assert max(places.values(), default=1) == 1, "a job is doubled"
        saved = {
            line.get("id")
            for path in self._archives()
            for line in map(_parsed, path.read_bytes().splitlines())
        }
        assert set(self.payloads) <= places.keys() | saved, "a job is lost"
        history = jobctl("history", "--json", "--journal", self.journal).json["jobs"]
        left = set(self.payloads) - set(self._parked())
        assert left <= {job["id"] for job in history}, "the journal misses a job"

    def _finish(self):
        """A rerun finishes the work. Then every job comes back, and runs once, untouched."""
        rerun = jobctl(*self._words(self.action))
        self.taken += self.queue.work()
        assert (rerun.code, self._parked()) == (0, []), rerun.text
        for path in self._archives():
            where = ["--url", self.queue.url, "--journal", self.journal]
            restored = jobctl("restore", path, "--force", *where)
            assert restored.code in (0, 1), restored.text
        assert jobctl(*self._words("requeue")).code == 0
        self.taken += self.queue.work()
        assert Counter(self._ran()) == Counter(list(self.payloads)), "a job is lost or doubled"
        assert dict(self.taken).items() >= self.payloads.items()
        self.queue.verify()

    def _archives(self):
        return sorted(self.folder.glob("discarded-*"))


def _wait(run):
    return os.waitstatus_to_exitcode(os.waitpid(run, 0)[1])


def _parsed(text):
    try:
        return json.loads(text)
    except ValueError:
        return {}
