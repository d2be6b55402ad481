"""The Python port of Oban, for tests/harnesses/oban.py. It needs Python 3.12.

serve              answers a line of JSON for each request on standard input
work URL SCHEMA    is a worker until SIGTERM, and prints each job that it has run
history URL JSON   is a worker of a drain history, with these handlers
"""

import asyncio
import json
import os
import signal
import sys

import history
from oban import Job, Oban
from oban.schema import install
from psycopg_pool import AsyncConnectionPool


async def connect(url, size=1):
    pool = AsyncConnectionPool(url, min_size=size, open=False)
    await pool.open(wait=True)
    return pool


async def answer(pool, schema, op, **request):
    oban = Oban(pool=pool, prefix=schema)
    if op == "migrate":
        async with pool.connection() as connection:
            # Its migration looks for its own type in the current schema.
            await connection.execute(f"SET search_path = {schema}")
        return await install(pool, schema)
    if op == "retry":
        return await oban.retry_job(request["id"])
    if op == "cancel":
        return await oban.cancel_job(request["id"])
    name, payloads = request.pop("name"), request.pop("payloads")
    later = {"schedule_in": delay} if (delay := request.pop("delay", 0)) else {}
    jobs = await oban.enqueue_many([Job(name, args=each, **later, **request) for each in payloads])
    return [job.id for job in jobs]


async def serve():
    pools = {}
    for line in sys.stdin:
        request = json.loads(line)
        url = request.pop("url")
        try:
            if request["op"] == "close":
                result = await pools.pop(url).close() if url in pools else None
            else:
                pools[url] = pools.get(url) or await connect(url)
                result = await answer(pools[url], **request)
            print(json.dumps({"ok": result}), flush=True)
        except Exception as error:
            print(json.dumps({"error": repr(error)}), flush=True)


async def work(url, schema, node=None):
    stopped = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
    queues = {"default": 20, "resting": {"limit": 1, "paused": True}}
    settings = {"queues": queues, "stager": {"interval": 0.05}, "lifeline": {"interval": 0.3}}
    async with await connect(url, 2) as pool, Oban(pool=pool, prefix=schema, node=node, **settings):
        if node:
            history.tell("up", id=node)
        await stopped.wait()


async def play_history(url, handlers):
    for name, behaviour in json.loads(handlers).items():
        history.register(name, **behaviour)
    await work(url, "public", str(os.getpid()))


asyncio.run({"serve": serve, "work": work, "history": play_history}[sys.argv[1]](*sys.argv[2:]))
