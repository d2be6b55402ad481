"""How jobctl treats a store, and the workers that share it."""

import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import psycopg
import redis

from benchmarks.commands import REGISTRY
from benchmarks.runs import BIN, expect
from tests.support.servers import wait_for

WORKERS = {
    "rq": [BIN / "rq", "worker", "--quiet", "--worker-class", "rq.SimpleWorker"],
    "procrastinate": [sys.executable, "-c", "from procrastinate_app import app; app.run_worker()"],
}
_OLDEST_WRITE = """
    SELECT coalesce(max(date_part('epoch', clock_timestamp() - xact_start)), 0)
    FROM pg_stat_activity WHERE backend_xid IS NOT NULL AND application_name = 'jobctl'"""


@contextmanager
def redis_calls(url):
    """Afterwards, the list holds the seconds of each slow call that jobctl made."""
    seconds = []
    with redis.Redis.from_url(url) as client:
        client.config_set("slowlog-log-slower-than", 500, "slowlog-max-len", 100_000)
        client.slowlog_reset()
        yield seconds
        # The script that checks a requeue reads whole indexes at once.
        calls = (call for call in client.slowlog_get(-1) if call["client_name"] != b"baseline")
        seconds += [call["duration"] / 1e6 for call in calls]


@contextmanager
def write_transactions(url):
    """The list gets the age of jobctl's open write transaction, every 10 ms."""
    seconds, over = [], threading.Event()

    def sample():
        with psycopg.connect(url, autocommit=True) as connection:
            while not over.wait(0.01):
                seconds.extend(connection.execute(_OLDEST_WRITE).fetchone())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield seconds
    finally:
        over.set()
        sampler.join()


def worker_rates(runner, stock, window):
    """A real worker's jobs per second: alone, and while each command runs over and over."""
    tally = runner.folder / "tally"
    tally.write_bytes(b"")

    def rate(beside):
        began, before = time.monotonic(), tally.stat().st_size
        while time.monotonic() < began + window:
            beside()
        return (tally.stat().st_size - before) / (time.monotonic() - began)

    env = runner.env | {"STORE_URL": stock.url, "RQ_REDIS_URL": stock.url}
    command = WORKERS[stock.system]
    with subprocess.Popen(command, env=env, cwd=runner.folder, stdout=subprocess.DEVNULL) as worker:
        try:
            wait_for(lambda: tally.stat().st_size, what="the worker's first job")
            rates = [
                rate(lambda: time.sleep(window)),
                rate(lambda: runner.jobctl(stock.url, "status")),
                rate(lambda: runner.jobctl(stock.url, "decode", *REGISTRY)),
            ]
            expect(worker.poll(), None, "the worker's exit code")
        finally:
            worker.kill()
    return rates
