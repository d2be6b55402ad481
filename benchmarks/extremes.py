"""Stores that are hard to work on: far away and crowded, very long, or full of very large jobs."""

import json
import os
from contextlib import closing
from datetime import datetime

import redis

from benchmarks import guests
from benchmarks.commands import REGISTRY, Commands
from benchmarks.runs import expect
from benchmarks.stores import DRAINED_NAME, PAYLOAD, Kind, Stock, stranded
from jobctl.model import State
from tests.support.redis_keys import add_other_keys
from tests.support.slow_link import SlowLink

LATENCY = 0.025  # seconds each way
RATE = 50  # jobs a second
_QUEUES, _OTHER_KEYS, _PACED_JOBS = 2000, 1_000_000, 500
_LARGE_JOBS, _LARGE_BYTES = 50, 15_000_000
_LONG_LIST = 200_000


def crowded_redis(runner, report, server, harness, scale):
    queues, keys = max(2, round(_QUEUES * scale)), round(_OTHER_KEYS * scale)
    url = server.new_database()
    with closing(harness(url)) as queue, redis.Redis.from_url(url) as client:
        for number in range(queues):
            queue.add(State.READY, "app.charge_card", [PAYLOAD], queue=f"tenant-{number}")
        add_other_keys(client, keys)

    def check(url):
        run = runner.jobctl(url, "check", "--timeout", "10m", *REGISTRY, code=(0, 1))
        expect(run.answer["metrics"]["ready"], queues, "check")
        return run

    def drain_status(url):
        # The dearest answer is yes, which takes every pass.
        words = ("drain-status", DRAINED_NAME, "--quiet-for", "0", *harness.drain_flags)
        run = runner.jobctl(url, *words)
        expect(run.answer["drained"], True, "drain-status")
        return run

    check(url)  # compiles the bytecode
    for work, command in (("check", check), ("drain-status", drain_status)):
        with guests.redis_calls(url) as calls, SlowLink(url, LATENCY) as link:
            run = command(link.url)
        slowest = max(calls, default=0)
        report.slow_link(work, harness.label, (queues, keys), link.round_trips, run, slowest)


def paced_requeue(runner, report, server, harness, scale):
    size = 100 * max(1, round(_PACED_JOBS * scale / 100))
    with Stock(server, harness, stranded, size) as stock, SlowLink(stock.url, LATENCY) as link:
        words = ("requeue", "--state", harness.stranded, "--yes", "--rate", f"{RATE}/s", *REGISTRY)
        expect(runner.jobctl(link.url, *words).answer["requeued"], size, "requeue")
    lines = map(json.loads, runner.journal.read_text().splitlines())
    batches = [line for line in lines if line["event"] == "intent"]
    first, last = (datetime.fromisoformat(batches[at]["at"]) for at in (0, -1))
    reached = (size - len(batches[-1]["jobs"])) / (last - first).total_seconds()
    report.rate(harness.label, size, RATE, reached)


def long_list(runner, report, server, harness, scale):
    """A tenth of a queue, in its middle, is changed at a tenth of the size and at the whole."""
    shares = {"app.charge_card": 45, DRAINED_NAME: 10, "app.build_report": 45}
    kinds = [Kind(name, 1, State.READY, percent) for name, percent in shares.items()]
    size = 1000 * max(1, round(_LONG_LIST * scale / 1000))
    changes = {
        "discarded": ("discard", "--state=ready"),
        "edited": ("edit", "--set-arg=order=1", *REGISTRY),
    }
    for done, (work, *words) in changes.items():
        runs = []
        for length in (size // 10, size):
            with (
                Stock(server, harness, lambda _: kinds, length) as stock,
                guests.redis_calls(stock.url) as calls,
            ):
                runs.append(runner.jobctl(stock.url, work, DRAINED_NAME, *words, "--yes"))
            expect(runs[-1].answer[done], length // 10, work)
            os.unlink(runs[-1].answer["archive"])
        report.long_list(work, harness.label, size, *runs, max(calls, default=0))


def large_jobs(runner, report, server, harness, scale):
    def mix(harness):
        return [Kind(DRAINED_NAME, 1, state, 50) for state in (harness.stranded, State.READY)]

    # Random digits, since Postgres and RQ would compress a repeated one to nothing.
    payload = PAYLOAD | {"subject": os.urandom(round(_LARGE_BYTES * scale / 2)).hex()}
    with Stock(server, harness, mix, _LARGE_JOBS, payload) as stock:
        commands, url, exported = Commands(runner, stock), stock.url, runner.folder / "export.jsonl"
        runs = {
            "status": commands.status(),
            "list": runner.jobctl(url, "list"),
            "decode": commands.decode(),
            "drain-status": commands.drain_status(),
            "check": runner.jobctl(url, "check", "--timeout", "10m", *REGISTRY, code=(0, 1, 2)),
            "export": runner.jobctl(url, "export", "-o", exported),
            "requeue --dry-run": runner.jobctl(
                url, "requeue", "--state", harness.stranded, "--dry-run", *REGISTRY
            ),
        }
        ids = [job["id"] for job in runs["list"].answer["jobs"]]
        runs["show"] = runner.jobctl(url, "show", ids[-1], *REGISTRY)
    expect(len(set(ids)), _LARGE_JOBS, "list")
    expect(runs["check"].answer["metrics"]["ready"], _LARGE_JOBS // 2, "check")
    expect(runs["requeue --dry-run"].answer["requeued"], _LARGE_JOBS // 2, "the dry run")
    expect(exported.stat().st_size > _LARGE_JOBS * len(payload["subject"]), True, "a whole export")
    exported.unlink()
    report.large_jobs(harness.label, _LARGE_JOBS, len(payload["subject"]), runs)
