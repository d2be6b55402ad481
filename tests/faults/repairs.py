"""Rounds for the changes to jobs that are not parked, which a worker can take or hold meanwhile."""

import json
import re
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from jobctl.model import PARKED, State
from tests.contract.shortcuts import emails
from tests.faults.rounds import JOBS, Round, parsed
from tests.support.command import jobctl
from tests.support.servers import wait_for
from tests.support.workers import RECORDED

_BUSY = (State.READY, State.RUNNING)
_EDITED = {"subject": "edited"}
_WORDS = {
    "edit": ["edit", RECORDED, "--set-arg", "subject=edited", "--force"],
    "cancel": ["discard", RECORDED, "--state", "ready,scheduled"],
    "take-back": ["requeue", RECORDED, "--stalled", "--force", "--tries", "9"],
    "drop-stalled": ["discard", RECORDED, "--stalled"],
}


class Repair(Round):
    """Its subjects are due in an hour. The producer's jobs match too, and race with the change."""

    clean_exits = (0, 1)
    is_certain_to_write = False

    def _prepare(self):
        self.earlier_runs, self.runs, self.shift = [], list, self.stack.enter_context(ExitStack())
        return self._add(self.queue.waiting, JOBS)

    def _words(self, action, url=None):
        return [*_WORDS[action], "--yes", *self._where(url)]

    def _where(self, url=None):
        return ["--url", url or self.queue.url, "--journal", str(self.journal)]

    def _run(self, *words):
        if words[0] != "discard":
            # Just after a restart, jobctl rightly doubts that it sees every Celery worker.
            words += ("--allow", "old-worker")
        result = jobctl(*words, "--yes", "--json", *self._where())
        assert result.code in (0, 1), result.text
        assert self.queue.engine == "sqlite" or "outcome-unknown" not in result.json["skipped"]
        return result.json

    def lost_reply(self):
        """A discard records the relay's port, where a real line would keep the store's address."""
        struck, at_store = super().lost_reply(), f"127.0.0.1:{self.server.port}/"
        if self._words(self.action)[0] == "discard":
            for path in filter(Path.exists, (self.journal, *self._archives())):
                path.write_text(re.sub(r"127\.0\.0\.1:\d+/", at_store, path.read_text()))
        return struck

    def _rivals(self):
        return [self.action]

    def _has_work_left(self):
        return len(self._changes(self._words(self.action)[0])) < JOBS

    def _changes(self, action):
        history = jobctl("history", "--json", "--journal", self.journal).json["jobs"]
        return {job["id"] for job in history if job["action"] == action}

    def _start_worker(self):
        self.runs = self.shift.enter_context(self.queue.worker())

    def _all_runs(self):
        return self.earlier_runs + self.runs()

    def _ran(self):
        return [job_id for job_id, _ in self._all_runs()]

    def _settle(self):
        self._run_a_new_job()
        wait_for(lambda: set(self._listed(_BUSY)) <= self._held(), what="the worker to finish")

    def _held(self):
        return set()

    def _assert_accounted_for(self):
        places = Counter(self._listed(set(State) - {State.FINISHED}) + self._ran())
        assert max(places.values()) == 1, "a job is doubled"
        assert set(self.payloads) <= places.keys() | self._saved(), "a job is lost"

    def _saved(self):
        lines = (line for path in self._archives() for line in path.read_text().splitlines())
        return {json.loads(line).get("id") for line in lines if line.endswith("}}")}

    def _to_the_end(self, *words):
        """A worker that holds jobs in its memory, and has no guard, must give them up first."""
        # One that takes a delayed job between the plan and the change leaves it for a rerun.
        for _ in range(5):
            if self.runs is not list:
                self._settle()  # a Celery job that a worker has just popped is in no key to select
            if "changed" not in (skipped := self._run(*words)["skipped"]):
                break
        if "claimed" in skipped:
            self._settle()  # a stopping Dramatiq worker may leave what it has just fetched claimed
            self.shift.close()
            self.earlier_runs, self.runs = self._all_runs(), list
            assert "claimed" not in self._run(*words)["skipped"]
            return True
        return False

    def _finish(self):
        is_stopped = self._complete()
        is_stopped |= self._to_the_end("edit", RECORDED, "--state=scheduled", "--set-due=now")
        if is_stopped:
            self._start_worker()
        due = set(self.payloads) - self._in_doubt()
        wait_for(lambda: due <= set(self._ran()), what="every job to run: one is lost")
        self._settle()
        self.queue.verify()
        assert max(Counter(self._ran()).values()) == 1, "a job is doubled"
        for job_id, payload in self._all_runs():
            assert payload in self._forms(job_id), "a payload is wrong"

    def _in_doubt(self):
        """Jobs that rightly stay in an archive, since SQLite cannot say if it committed them."""
        if self.queue.engine != "sqlite":
            return set()
        unanswered = {}
        for line in map(parsed, self.journal.read_bytes().splitlines()):
            if line.get("event") == "commit":
                unanswered[line["run"], line["batch"]] = line["changed"]
            elif line.get("event") == "outcome":
                unanswered.pop((line["run"], line["batch"]), None)
        return set().union(*unanswered.values())

    def _forms(self, job_id):
        return [self.payloads[job_id]]


class Edit(Repair):
    def _complete(self):
        return self._to_the_end(*_WORDS["edit"])

    def _forms(self, job_id):
        original = self.payloads[job_id]
        return [original | _EDITED, *[original] * (job_id not in self.subjects)]


class Cancel(Repair):
    def _complete(self):
        is_stopped = self._to_the_end(*_WORDS["cancel"])
        assert not self._listed([State.SCHEDULED]), "the rerun has left work"
        for path in self._archives():
            self._run("restore", path)
        return is_stopped


class Undo(Repair):
    """The fault strikes the restore of an edit."""

    first = "edit"

    def _prepare(self):
        subjects = super()._prepare()
        self.archive = self._run(*_WORDS[self.first])["archive"]
        return subjects

    def _words(self, action, url=None):
        return ["restore", self.archive, "--yes", *["--force"] * bool(url), *self._where(url)]

    def _complete(self):
        return self._to_the_end("restore", self.archive)


class Uncancel(Undo):
    """Half of the jobs are ready, and so may run and be gone before a second restore."""

    first = "cancel"

    def _prepare(self):
        return self._add(State.READY, JOBS // 2) + super()._prepare()


class TakeBack(Repair):
    def _prepare(self):
        self.earlier_runs, self.runs, self.shift = [], list, self.stack.enter_context(ExitStack())
        payloads = emails(JOBS)
        ids = self.queue.add_stalled(RECORDED, payloads)
        self.payloads.update(zip(ids, payloads, strict=True))
        return ids

    def _held(self):
        stalled = jobctl("list", "--stalled", "--json", "--url", self.queue.url).json["jobs"]
        return {job["id"] for job in stalled}

    def _complete(self):
        self._run(*_WORDS[self.action])
        assert not self._held(), "the rerun has left work"
        for path in self._archives():
            self._run("restore", path)
        # The system's own recovery may have parked some first.
        self._run("requeue", "--state", ",".join(PARKED), "--force")
        return False


_KINDS = {
    "edit": (Edit, {"edit"}),
    "undo": (Undo, {"edit"}),
    "cancel": (Cancel, {"edit", "cancel"}),
    "uncancel": (Uncancel, {"edit", "cancel"}),
    "take-back": (TakeBack, {"edit", "stall"}),
    "drop-stalled": (TakeBack, {"edit", "stall"}),
}


def repairs_of(harness):
    """The Round for each change that the harness's system allows."""
    return {action: kind for action, (kind, needs) in _KINDS.items() if needs <= harness.features}
