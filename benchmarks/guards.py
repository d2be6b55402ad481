"""What a guard costs a worker on no-op jobs, beside the bare worker.

    python -m benchmarks.guards [SYSTEM ...] [--rounds 5] [--scale 1]

The target is in round trips for each job, which a user pays for on a real network. For the speed,
bare and guarded runs alternate on one server, and each figure is the median of its runs. Both run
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
from urllib.parse import urlsplit

from tests.support.round_trips import round_trips_per_job
from tests.support.servers import Postgres, Redis, wait_for

BIN = Path(sys.executable).parent
WARM_UP = 50
COUNTED_JOBS = 200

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
    most_extra_round_trips: int = 1


_RQ = """
import redis, rq
from jobctl.guards.rq import Queue

queue = (Queue if GUARDED else rq.Queue)(connection=redis.Redis.from_url(URL))


def send(name, **kwargs):
    queue.enqueue(name, kwargs=kwargs)
"""

_CELERY = """
import celery

app = celery.Celery(broker=URL)
if GUARDED:
    from jobctl.guards.celery import install
    install(app, registry)
for handler in (noop, mark):
    app.task(name=f"app.{handler.__name__}", acks_late=ACKS_LATE)(handler)


def send(name, **kwargs):
    app.tasks[name].delay(**kwargs)
"""
_CELERY_WORKER = "celery --app app worker --concurrency 1 --without-mingle --without-gossip"

SYSTEMS = {
    "celery": System(Redis, 4000, "ACKS_LATE = False" + _CELERY, _CELERY_WORKER),
    "celery-acks-late": System(Redis, 4000, "ACKS_LATE = True" + _CELERY, _CELERY_WORKER),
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
        most_extra_round_trips=2,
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


def run_once(system, server, jobs, *, guarded, relay_url=None):
    """Return jobs per second, and the worker's processor seconds per job.

    With `relay_url`, the worker reaches the server through that relay.
    """
    url = worker_url = server.new_database()
    if relay_url:
        worker_url = url.replace(f":{urlsplit(url).port}/", f":{urlsplit(relay_url).port}/")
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
        place["env"]["BENCH_URL"] = worker_url
        flags = system.guard_flags if guarded else ""
        program, *words = f"{system.command} {flags}".format(url=worker_url).split()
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


def count_round_trips(system, server, *, guarded):
    """Return the worker's round trips for each job."""

    def work(relay_url, jobs):
        run_once(system, server, jobs, guarded=guarded, relay_url=relay_url)

    return round_trips_per_job(server.new_database(), work, COUNTED_JOBS)


def report_round_trips(names):
    print("| System | Bare, round trips/job | Guarded | More | Target | Result |")
    print("|---|--:|--:|--:|--:|---|")
    for name in names:
        system = SYSTEMS[name]
        with system.server() as server:
            bare = count_round_trips(system, server, guarded=False)
            guarded = count_round_trips(system, server, guarded=True)
        # Rounded, because heartbeats and buffered counts go by the clock and not by the job.
        more, most = round(guarded - bare), system.most_extra_round_trips
        result = "met" if more <= most else "**missed**"
        print(f"| {name} | {bare:.1f} | {guarded:.1f} | {more} | ≤ {most} | {result} |", flush=True)


def report_speed(names, rounds, scale):
    print("| System | Bare, jobs/s | Guarded | Cost | Bare, CPU µs/job | Guarded | Cost |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in names:
        system, runs = SYSTEMS[name], {False: [], True: []}
        jobs = int(system.jobs * scale)
        with system.server() as server:
            for number in range(rounds):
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


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("systems", nargs="*", help=", ".join(SYSTEMS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of jobs")
    options = parser.parse_args()
    if unknown := set(options.systems) - set(SYSTEMS):
        parser.error(f"no such system: {', '.join(unknown)}")
    names = options.systems or list(SYSTEMS)
    report_round_trips(names)
    print()
    report_speed(names, options.rounds, options.scale)


if __name__ == "__main__":
    main()
