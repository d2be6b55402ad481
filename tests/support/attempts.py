"""What the harnesses of River and Oban share. Each has a program, built on the real library,
that answers requests and runs a worker. Jobs are inserted by it, and moved here in SQL."""

import json
import os
import subprocess
import threading
from contextlib import contextmanager
from datetime import timedelta
from functools import cache

from jobctl.model import State
from tests.harnesses.base import from_now
from tests.support.sql import SqlHarness, stamped, unstamped
from tests.support.workers import run_log


@cache
def _server(command, _pid):
    """One for all the tests of a process. It ends with its standard input."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([*command, "serve"], text=True, **pipes), threading.Lock()


class Native:
    """The library's own calls on one store: `native("retry", id=...)`."""

    def __init__(self, command, url, schema):
        self.command, self.url, self.schema = command, url, schema

    def __call__(self, op, **request):
        process, turn = _server(self.command, os.getpid())

        def ask(op):
            line = json.dumps(
                {"op": op, "url": self.url, "schema": self.schema, **request}, allow_nan=False
            )
            print(line, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        with turn:
            if "error" in (answer := ask(op)):
                ask("close")  # the server may have been restarted
                answer = ask(op)
        assert "ok" in answer, answer
        return answer["ok"]


class AttemptsHarness(SqlHarness):
    engine = "postgres"
    states = frozenset(State) - {State.FAILED}
    drain_flags = ("--ignore=unseen",)  # periodic jobs are in code

    table: str
    retention: timedelta
    # Its words for two states, and two columns.
    running: str
    blocked: str
    completed_at: str
    discarded_at: str
    now = "now()"
    taken_by: str  # SQL for `attempted_by`
    no_handler: str  # SQL for the error

    @staticmethod
    def program():
        raise NotImplementedError

    def __init__(self, url, namespace=None, **migration):
        self.command, self.schema = self.program(), namespace or "public"
        self.native = Native(self.command, url, self.schema)
        super().__init__(url, self.schema)
        self.sql("SET TIME ZONE 'UTC'")
        self.migrate(**migration)

    def migrate(self, **migration):
        self.native("migrate", **migration)

    def close(self):
        self.native("close")
        super().close()

    def enqueue(self, name, payloads, **options):
        ids = self.native("insert", name=name, payloads=payloads, **options) if payloads else []
        return [str(each) for each in ids]

    def update(self, ids, changes, *parameters):
        statement = f"UPDATE {self.table} SET {changes} WHERE id = ANY(?::bigint[])"
        self.sql(statement, *parameters, ids)

    def add(self, state, name, payloads, *, version=1, queue="default", error=None, due_at=None):
        payloads = [stamped(payload, version) for payload in payloads]
        # Put off for now, so that no worker takes a job on its way to another state.
        is_later = state is not State.READY or bool(due_at)
        ids = self.enqueue(name, payloads, queue=queue, delay=3600 * is_later)
        with self.sql.transaction():
            if state is State.READY and due_at:
                self.update(ids, "state = 'available'")
            elif state is State.BLOCKED:
                self.update(ids, f"state = '{self.blocked}'")
            elif state not in (State.READY, State.SCHEDULED):
                self.update(ids, f"{self.taking}, scheduled_at = {self.now}")
                self.end(ids, state, error)
            if due_at:
                self.update(ids, "scheduled_at = ?", due_at)
        return ids

    @property
    def taking(self):
        return (
            f"state = '{self.running}', attempt = attempt + 1,"
            f" attempted_at = {self.now}, attempted_by = {self.taken_by}"
        )

    def end(self, ids, state, error=None):
        """End an attempt as a worker does."""
        text, values = ("?::text", [error or "boom"])
        if state is State.QUARANTINED:
            text, values = self.no_handler, []
        entry = f"jsonb_build_object('at', now(), 'attempt', attempt, 'error', {text})"
        failed = f"errors = errors || {entry}"
        if state is State.FINISHED:
            self.update(ids, f"state = 'completed', {self.completed_at} = {self.now}")
        elif state is State.RETRYING:
            changes = f"state = 'retryable', {failed}, scheduled_at = {self.now} + interval '1h'"
            self.update(ids, changes, *values)
        elif state is not State.RUNNING:
            changes = f"state = 'discarded', {failed}, {self.discarded_at} = {self.now}"
            self.update(ids, f"{changes}, max_attempts = attempt", *values)

    def seed(self, state, name, payload, count, *, version=1):
        [first] = self.add(state, name, [payload], version=version)
        columns = ", ".join(self.row(first).keys() - {"id"})
        self.sql(
            f"INSERT INTO {self.table} ({columns}) SELECT {columns}"
            f" FROM {self.table}, {self.numbers(count - 1)} WHERE id = {first}"
        )
        self.sql(f"ANALYZE {self.table}")

    def row(self, job_id):
        return self.sql.column(f"SELECT to_jsonb(j) FROM {self.table} j WHERE id = {job_id}")[0]

    def work(self, *, fail=False):
        taken = self.sql(
            f"UPDATE {self.table} SET {self.taking} WHERE id IN (SELECT id FROM {self.table}"
            f" WHERE state = 'available' AND scheduled_at <= {self.now} FOR UPDATE SKIP LOCKED)"
            " RETURNING id::text, args"
        )
        self.end([job_id for job_id, _ in taken], self.stranded if fail else State.FINISHED)
        return [(job_id, unstamped(args)) for job_id, args in taken]

    @contextmanager
    def worker(self, *flags):
        with run_log() as (log, runs):
            words = [*self.command, "work", self.url, self.schema, *flags]
            with subprocess.Popen(words, stdout=log) as self.process:
                try:
                    yield runs
                finally:
                    self.process.terminate()

    def cycle(self, job_id):
        for state in (State.RETRYING, self.stranded):
            self.update([job_id], f"{self.taking}, errors = DEFAULT")
            self.end([job_id], state)
        afresh = f"attempt = 0, max_attempts = 9, {self.discarded_at} = NULL"
        self.update([job_id], f"state = 'available', scheduled_at = {self.now}, {afresh}")

    def verify(self):
        """A waiting job has an attempt left, and only a discarded one has the time of that."""
        assert not self.sql(
            f"""SELECT id FROM {self.table} WHERE CASE
                WHEN state IN ('available', 'scheduled', 'retryable')
                THEN attempt >= max_attempts OR {self.discarded_at} IS NOT NULL
                WHEN state = 'discarded' THEN {self.discarded_at} IS NULL END"""
        )

    def add_expiring(self, name, seconds):
        [job_id] = self.add(self.stranded, name, [{}])
        ended = from_now(seconds=seconds) - self.retention
        self.update([job_id], f"{self.discarded_at} = ?", ended)
        return job_id
