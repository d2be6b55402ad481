"""What a guard costs a worker on no-op jobs, beside the bare worker.

    python -m benchmarks.guards [SYSTEM ...] [--rounds 5] [--scale 1]

Bare and guarded runs alternate on one server, and each figure is the median of its runs. Both run
the same application, which has a registry with a contract for the job. Needs Linux.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tests.support.servers import Postgres, Redis, wait_for

BIN = Path(sys.executable).parent
WARM_UP = 50

COMMON = """
import json, os, pathlib, time
import pydantic
import jobctl

URL, GUARDED = os.environ["BENCH_URL"], os.environ["BENCH_GUARDED"] == "1"
registry = jobctl.Registry()


@registry.payload("app.noop", version=2)
class Noop(pydantic.BaseModel):
    to: str
    order: int


def noop(to, order):
    pass


def mark():
    "Notes the time, and the processor time of all the worker's processes."
    now, ticks = time.monotonic(), 0
    for stat in pathlib.Path("/proc").glob("[0-9]*/stat"):
        try:
            fields = stat.read_text().rpartition(")")[2].split()
        except OSError:
            continue
        ticks += sum(map(int, fields[11:15])) if int(fields[3]) == os.getsid(0) else 0
    with open("marks", "a") as marks:
        print(json.dumps([now, ticks / os.sysconf("SC_CLK_TCK")]), file=marks)


def fill(*stretches):
    for count in stretches:
        for order in range(count):
            send("app.noop", to="user@example.com", order=order)
        send("app.mark")
"""


class System(NamedTuple):
    server: type
    jobs: int
    # The rest of the module `app`: both handlers, the guard if GUARDED, and `send(name, **kwargs)`.
    glue: str
    command: str
    guard_flags: str = ""


_RQ = """
import redis, rq
from jobctl.guards.rq import Queue

queue = (Queue if GUARDED else rq.Queue)(connection=redis.Redis.from_url(URL))


def send(name, **kwargs):
    queue.enqueue(name, kwargs=kwargs)
"""

SYSTEMS = {
    "celery": System(
        Redis,
        4000,
        """
import celery

app = celery.Celery(broker=URL)
if GUARDED:
    from jobctl.guards.celery import install
    install(app, registry)
for handler in (noop, mark):
    app.task(name=f"app.{handler.__name__}")(handler)


def send(name, **kwargs):
    app.tasks[name].delay(**kwargs)
""",
        "celery --app app worker --concurrency 1 --without-mingle --without-gossip",
    ),
    "dramatiq": System(
        Redis,
        8000,
        """
import dramatiq
from dramatiq.brokers.redis import RedisBroker

broker = RedisBroker(url=URL)
dramatiq.set_broker(broker)
if GUARDED:
    from jobctl.guards.dramatiq import install
    install(broker, registry)
for handler in (noop, mark):
    dramatiq.actor(handler, actor_name=f"app.{handler.__name__}")


def send(name, **kwargs):
    broker.get_actor(name).send(**kwargs)
""",
        "dramatiq app --processes 1",
    ),
    "procrastinate": System(
        Postgres,
        1500,
        """
import procrastinate

app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=URL))
if GUARDED:
    from jobctl.guards.procrastinate import install
    install(app, registry)
for handler in (noop, mark):
    app.task(name=f"app.{handler.__name__}")(handler)


def send(name, opened=[], **kwargs):
    if not opened:
        opened.append(app.open().schema_manager.apply_schema())
    app.tasks[name].defer(**kwargs)
""",
        "procrastinate --app app.app worker",
    ),
    # With --config, the bare worker too imports the application once, and not for every job.
    "rq": System(
        Redis,
        400,
        _RQ,
        "rq worker --quiet --config app --with-scheduler --url {url}",
        "--worker-class jobctl.guards.rq.Worker",
    ),
    "rq-simple": System(
        Redis,
        1500,
        _RQ,
        "rq worker --quiet --config app --with-scheduler --url {url} -w rq.SimpleWorker",
        "--worker-class jobctl.guards.rq.SimpleWorker",
    ),
}


def run_once(system, server, jobs, *, guarded):
    """Jobs per second, and the worker's processor seconds per job."""
    url = server.new_database()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "app.py").write_text(COMMON + system.glue)
        (marks := folder / "marks").touch()
        settings = {"BENCH_URL": url, "BENCH_GUARDED": str(int(guarded)), "PYTHONPATH": "."}
        place = {
            "cwd": folder,
            "env": {**os.environ, **settings, "JOBCTL_REGISTRY": "app:registry"},
        }
        fill = f"import app; app.fill({WARM_UP}, {jobs})"
        subprocess.run([sys.executable, "-c", fill], check=True, **place)
        program, *words = f"{system.command} {system.guard_flags * guarded}".format(url=url).split()
        with open(folder / "log", "w") as log:
            worker = subprocess.Popen(
                [BIN / program, *words], stdout=log, stderr=log, start_new_session=True, **place
            )
        try:
            wait_for(lambda: worker.poll() is not None or marks.read_text().count("\n") == 2, 600)
            if worker.poll() is not None:
                sys.exit(f"The worker ended early:\n{(folder / 'log').read_text()}")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()
        (began, used_before), (ended, used) = map(json.loads, marks.read_text().splitlines())
    server.drop_database(url)
    return jobs / (ended - began), (used - used_before) / jobs


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("systems", nargs="*", help=", ".join(SYSTEMS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of jobs")
    options = parser.parse_args()
    if unknown := set(options.systems) - set(SYSTEMS):
        parser.error(f"no such system: {', '.join(unknown)}")
    print("| System | Bare, jobs/s | Guarded | Cost | Bare, CPU µs/job | Guarded | Cost |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in options.systems or SYSTEMS:
        system, runs = SYSTEMS[name], {False: [], True: []}
        jobs = int(system.jobs * options.scale)
        with system.server() as server:
            for number in range(options.rounds):
                for guarded in (True, False) if number % 2 else (False, True):
                    runs[guarded].append(run_once(system, server, jobs, guarded=guarded))
        (bare, bare_cpu), (rate, cpu) = (
            map(median, zip(*each, strict=True)) for each in runs.values()
        )
        print(
            f"| {name} | {bare:,.0f} | {rate:,.0f} | {1 - rate / bare:.1%} "
            f"| {bare_cpu * 1e6:,.0f} | {cpu * 1e6:,.0f} | {cpu / bare_cpu - 1:.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
