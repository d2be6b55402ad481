"""River and Oban, whose workers are the programs of their harnesses."""

import json
import os
from contextlib import closing

import psycopg

from tests.harnesses import oban, river
from tests.histories.systems.base import STEP, System
from tests.support.attempts import Native


class _Program(System):
    engine = "postgres"
    has_guard = False
    registry = None
    drain_flags = ("--ignore=schedules",)  # the application has none
    forgets_silent_workers = True
    harness: type
    holder: str

    def prepare(self):
        with closing(self.harness(self.url)):
            pass

    def build(self, handlers, scheduled):
        return Native(self.harness.program(), self.url, "public")

    def work(self):
        handlers = {
            name: {"steps": round(each.seconds / STEP), "failures": each.failures}
            for name, each in self.history.handlers.items()
        }
        os.dup2(os.open(self.record.path, os.O_WRONLY | os.O_APPEND), 1)
        command = [*self.harness.program(), "history", self.url, json.dumps(handlers)]
        os.execv(command[0], command)

    def give_up_on(self, worker_id):
        """With the outcome of its rescuer, which runs too seldom for a history."""
        with psycopg.connect(self.url) as db:
            db.execute(
                f"UPDATE {self.harness.table} SET state = 'available'"
                f" WHERE state = '{self.harness.running}' AND {self.holder} = %s",
                [worker_id],
            )

    def enqueue(self, name, **options):
        return self.app("insert", name=name, payloads=[{}], **options)[0]

    retry = enqueue

    def delay(self, name, seconds):
        return self.enqueue(name, delay=seconds)

    def cancel(self, job_id):
        self.app("cancel", id=job_id)


class River(_Program):
    name, harness, holder = "river", river.River, "attempted_by[cardinality(attempted_by)]"


class Oban(_Program):
    name, harness, holder = "oban", oban.Oban, "attempted_by[1]"
