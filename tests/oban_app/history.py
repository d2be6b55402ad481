"""A worker of a drain history, which writes its lines as tests/histories/record.py does."""

import asyncio
import json
import os

from oban import worker


def tell(what, **facts):
    os.write(1, json.dumps({"what": what, **facts, "by": os.getpid()}).encode() + b"\n")


def register(name, steps, failures):
    class Handler:
        async def process(self, job):
            tell("began", name=name)
            for _ in range(steps):
                await asyncio.sleep(0.05)
            tell("ended", name=name)
            if job.attempt <= failures:
                raise RuntimeError("not yet")

        def backoff(self, job):
            return 1

    Handler.__module__, _, Handler.__qualname__ = name.rpartition(".")
    worker()(Handler)
