"""The workers of the tests' application."""

import asyncio
import json

from oban import current_job, job, worker


def ran(task):
    print(json.dumps({"id": str(current_job().id), "task": task}), flush=True)


@job()
def resize(width: int):
    ran({"width": width})


@job()
def fail():
    return len(4242)


@job()
async def hang():
    await asyncio.Event().wait()


@worker()
class Email:
    async def process(self, job):
        ran({"to": job.args["to"]})


@worker(cron="0 0 1 1 *")
class Yearly:
    async def process(self, job):
        pass


def helper():
    pass
