"""URL: BullMQ's Python worker. It prints each job's id, and fails those that are named `gone`."""

import asyncio
import sys

from bullmq import Queue, Worker


async def process(job, token):
    print(job.id, flush=True)
    if job.name == "gone":
        raise LookupError(f"no-handler: {job.name}")


async def main(options):
    await Queue("mail", options).add("gone", {"to": "a"})
    Worker("mail", process, options)
    await asyncio.Event().wait()


asyncio.run(main({"connection": sys.argv[1]}))
