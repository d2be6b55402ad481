"""A round in which two machines undo one run at once, and one of them is killed."""

import os
import signal
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from jobctl.model import State
from tests.faults.repairs import Repair
from tests.faults.rounds import JOBS, parsed, wait
from tests.support.command import jobctl
from tests.support.servers import wait_for
from tests.support.workers import RECORDED

FAULT, ACTION = "kill-one-of-two", "shared-undo"


class SharedUndo(Repair):
    """A third machine has discarded the jobs. The two know of them only by the shared journal."""

    def _prepare(self):
        self.earlier_runs, self.runs, self.shift = [], list, self.stack.enter_context(ExitStack())
        # A ready job may run and be gone before the other machine comes to it.
        self.state = State.READY if "cancel" in self.queue.features else self.queue.stranded
        subjects = self._add(self.state, JOBS)
        assert jobctl("journal", "init", "--url", self.queue.url).code == 0
        self.run = self._run("discard", RECORDED, "--state", self.state)["run"]
        self.homes = [self.folder / "first", self.folder / "second"]
        return subjects

    def _words(self, action, url=None):
        return ["restore", self.run, "--yes", "--url", self.queue.url]

    def _at(self, home):
        """A context in which jobctl finds its journal under that home folder."""
        own = {k: v for k, v in os.environ.items() if not k.startswith(("JOBCTL_", "XDG_"))}
        return patch.dict(os.environ, own | {"HOME": str(home)}, clear=True)

    def kill_one_of_two(self):
        runs = []
        for home in self.homes:
            with self._at(home):
                runs.append(self._fork())
        with self._at(self.homes[0]):
            self.journal = Path(jobctl("history", "--json").json["journal"])
        self.lines_before = 0
        with self._traffic():
            self._await_a_random_moment(runs[0])
            runs[0].kill()
            killed, survivor = map(wait, runs)
        assert killed in (0, 1, -signal.SIGKILL) and survivor in (0, 1), self._log()
        return killed == -signal.SIGKILL

    def _assert_accounted_for(self):
        """The survivor has brought back every job that the other had not."""
        self._settle()
        places = Counter(self._listed(set(State) - {State.FINISHED}) + self._ran())
        assert places == Counter(list(self.payloads)), "a job is lost or doubled"
        restored = Counter(
            job_id
            for home in self.homes
            for path in home.rglob("journal.jsonl")
            for line in map(parsed, path.read_bytes().splitlines())
            if line.get("event") == "outcome"
            for job_id in line["changed"]
        )
        assert max(restored.values(), default=1) == 1, "both machines restored a job"

    def _finish(self):
        """The same command, on either machine, finds nothing left and nothing in doubt."""
        for home in self.homes:
            with self._at(home):
                again = jobctl(*self._words(ACTION), "--json")
            assert again.json["skipped"] == {"already-restored": JOBS}, again.text
        self._run("requeue", "--state", self.queue.stranded, "--force")
        wait_for(lambda: set(self.payloads) <= set(self._ran()), what="every job: one is lost")
        self._settle()
        assert Counter(self._ran()) == Counter(list(self.payloads)), "a job is doubled"
        assert dict(self.runs()) == self.payloads, "a payload has changed"
