"""One round: park jobs, requeue or discard them under a fault, and hold jobctl to its promises."""

import json
import os
import random
import resource
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from jobctl.cli.main import main
from jobctl.common import batches
from jobctl.model import IN_FLIGHT, PARKED, State
from tests.contract.shortcuts import emails, ids
from tests.faults.relay import Relay
from tests.support.command import jobctl
from tests.support.servers import Postgres, Redis, wait_for
from tests.support.workers import RECORDED, forked, forking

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


def play(harness, server, fault, action, seed, kind=None):
    """Returns whether the fault struck while there was still work to do."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = server.new_database() if server else f"sqlite:///{folder}/queue.db"
        if server:
            stack.callback(server.drop_database, url)
        queue = stack.enter_context(closing(harness(url)))
        dice = random.Random(seed)
        return (kind or Round)(queue, server, folder, action, dice, stack).play(fault)


class Round:
    clean_exits = (0,)
    is_certain_to_write = True  # every batch, so that a fault that waits for one strikes

    def __init__(self, queue, server, folder, action, dice, stack):
        self.queue, self.server, self.folder = queue, server, folder
        self.action, self.dice, self.stack = action, dice, stack
        self.journal = folder / "journal.jsonl"
        self.is_paced = dice.random() < 0.5
        self.go = forking.Event()
        self.payloads = {}  # of every job, by id
        self.subjects = set(self._prepare())
        self.lines_before = self.journal.exists() and self.journal.read_bytes().count(b"\n")

    def _prepare(self):
        return self._add(self.queue.stranded, JOBS)

    def _has_work_left(self):
        return bool(self._parked())

    def _rivals(self):
        """A discard races a requeue as often as its own twin."""
        return [self.action, "requeue"]

    def play(self, fault):
        struck = getattr(self, fault.replace("-", "_"))()
        self._settle()
        self._assert_accounted_for()
        self._finish()
        return struck

    def kill(self):
        run = self._fork()
        with self._traffic():
            self._await_a_random_moment(run)
            run.kill()
            code = wait(run)
        assert code in (*self.clean_exits, -signal.SIGKILL), self._log()
        return self._has_work_left()

    def two_at_once(self):
        runs = [self._fork(), self._fork(self.dice.choice(self._rivals()))]
        with self._traffic():
            codes = [wait(run) for run in runs]
        assert set(codes) <= {0, 1} or "Another restore is running" in self._log(), self._log()
        return any(codes)

    def restart(self):
        """With no worker, since one that is cut off may rightly run a job again."""
        run = self._fork()
        self.go.set()
        self._await_a_random_moment(run)
        self.server.stop(signal.SIGKILL if isinstance(self.server, Redis) else signal.SIGQUIT)
        self.server.start()
        if isinstance(self.server, Redis):
            wait_for(self.server.has_loaded)
        assert wait(run) in (*self.clean_exits, 3), self._log()
        # The harness's own connection is dead too, and its first use finds that out.
        with suppress(Exception):
            self.queue.snapshot()
        self.queue.verify()
        self._start_worker()
        return self._has_work_left()

    def lost_reply(self):
        with Relay(self.server.port, self.dice.randrange(JOBS // _BATCH)) as relay:
            run = self._fork(url=self.queue.url.replace(f":{self.server.port}/", f":{relay.port}/"))
            with self._traffic():
                code = wait(run)
        assert relay.cut or not self.is_certain_to_write, self._log()
        assert code in ((3,) if relay.cut else self.clean_exits), self._log()
        # The relay stood for the network, and is no other address of the store.
        for path in self.folder.glob("*.jsonl"):
            ports = (b":%d/" % each.port for each in (relay, self.server))
            path.write_bytes(path.read_bytes().replace(*ports))
        return relay.cut

    def full_disk(self):
        with self.journal.open("ab") as file:
            file.write(b" " * _PADDING + b"\n")
        run = self._fork(room=self.journal.stat().st_size + self.dice.randrange(JOBS * 200))
        with self._traffic():
            code = wait(run)
        struck = "Cannot write" in self._log()
        assert struck or not self.is_certain_to_write, self._log()
        assert code in ((3,) if struck else self.clean_exits), self._log()
        return struck

    def _words(self, action, url=None):
        own = ["--force", "--tries", "9"] if action == "requeue" else []
        where = ["--url", url or self.queue.url, "--journal", str(self.journal)]
        return [action, RECORDED, "--state", self.queue.stranded, "--yes", *own, *where]

    def _fork(self, action=None, url=None, room=None):
        """jobctl with small batches. It is forked before a worker has threads, and awaits `go`."""
        action = action or self.action
        words = self._words(action, url)

        def run():
            try:
                sys.stdout = sys.stderr = (self.folder / "log").open("a", buffering=1)
                batches.BATCH = _BATCH
                if words[0] in ("requeue", "edit") and self.is_paced:
                    words.extend(["--rate", f"{_BATCH * 20}/s"])
                if room:
                    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
                self.go.wait()
                sys.exit(main(words))
            except SystemExit as done:
                os._exit(done.code)
            finally:
                os._exit(70)

        return self.stack.enter_context(forked(run))

    def _await_a_random_moment(self, run):
        """Just after one of the journal's lines, so that faults land in and between batches."""
        lines = self.lines_before + self.dice.randrange(2 * JOBS // _BATCH - 1)
        delay = self.dice.expovariate(500)
        deadline = time.monotonic() + 60
        while not self.journal.exists() or self.journal.read_bytes().count(b"\n") < lines:
            if not run.is_alive():
                return
            assert time.monotonic() < deadline, self._log()
            time.sleep(0.0005)
        time.sleep(delay)

    def _add(self, state, count):
        payloads = emails(count, start=len(self.payloads))
        ids = self.queue.add(state, RECORDED, payloads)
        self.payloads.update(zip(ids, payloads, strict=True))
        return ids

    def _start_worker(self):
        """It stays until the end of the round."""
        self.runs = self.stack.enter_context(self.queue.worker())

    @contextmanager
    def _traffic(self):
        """Lets jobctl go, beside a worker that is known to be up, and a producer."""
        self._start_worker()
        self._run_a_new_job()
        stop = threading.Event()

        def produce():
            while not stop.wait(0.02):
                self._add(State.READY, 1)

        with ThreadPoolExecutor() as threads:
            producer = threads.submit(produce)
            self.go.set()
            try:
                yield
            finally:
                stop.set()
        producer.result()

    def _run_a_new_job(self):
        [job_id] = self._add(State.READY, 1)
        wait_for(lambda: job_id in self._ran(), what="the worker to run a new job")

    def _settle(self):
        """Until the worker is idle. It takes a new job last, so jobctl is not the only witness."""
        self._run_a_new_job()
        wait_for(lambda: not self._listed(IN_FLIGHT), what="the worker to finish")
        self.queue.verify()

    def _log(self):
        return (self.folder / "log").read_text()

    def _listed(self, states):
        return ids("--state", ",".join(states), "--url", self.queue.url)

    def _parked(self):
        return self._listed(PARKED)

    def _ran(self):
        return [job_id for job_id, _ in self.runs()]

    def _assert_accounted_for(self):
        parked = self._parked()
        places = Counter(parked + self._ran())
        assert max(places.values()) == 1, "a job is doubled"
        saved = {
            line.get("id")
            for path in self._archives()
            for line in map(parsed, path.read_bytes().splitlines())
        }
        assert set(self.payloads) <= places.keys() | saved, "a job is lost"
        history = jobctl("history", "--json", "--journal", self.journal).json["jobs"]
        left = self.subjects - set(parked)
        assert left <= {job["id"] for job in history}, "the journal misses a job"

    def _finish(self):
        """A rerun finishes the work. Then every job comes back, and runs once, untouched."""
        rerun = jobctl(*self._words(self.action))
        assert (rerun.code, self._parked()) == (0, []), rerun.text
        for path in self._archives():
            where = ["--url", self.queue.url, "--journal", self.journal]
            # Only SQLite cannot say what a cut-off discard deleted.
            force = ["--force"] if self.queue.engine == "sqlite" else []
            restored = jobctl("restore", path, *force, *where)
            assert restored.code in (0, 1), restored.text
        assert jobctl(*self._words("requeue")).code == 0
        self._settle()
        assert Counter(self._ran()) == Counter(list(self.payloads)), "a job is lost or doubled"
        assert dict(self.runs()) == self.payloads, "a payload has changed"

    def _archives(self):
        return sorted(self.folder.glob("discarded-*"))


def wait(run):
    run.join()
    return run.exitcode


def parsed(text):
    try:
        return json.loads(text)
    except ValueError:
        return {}
