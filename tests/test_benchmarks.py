"""The benchmarks still run, and their answers are right. Their times are not looked at."""

import subprocess
import sys

import pytest

from benchmarks.commands import Commands
from benchmarks.runs import Runner, WrongAnswer
from benchmarks.stores import HARNESSES, Stock, backlog
from tests.support.servers import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("store", "works", "tables"),
    [
        ("table-postgres", "drain-status decode edit slow-link", ["bare script", "A rate"]),
        (
            "rq",
            "start-up status tenfold slow-link large-jobs",
            ["fetch_many", "200 → 2,000", "crowded", "Large jobs"],
        ),
        ("celery", "drain-status long-list", ["pipelined loop", "long list"]),
    ],
)
def test_the_suite_runs_at_a_tiny_scale(store, works, tables):
    flags = ["--store", store, "--scale", "0.001", "--rounds", "1"]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", *works.split(), *flags],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert [each for each in tables if each in done.stdout] == tables


@pytest.mark.slow
def test_a_wrong_answer_is_not_timed(redis_server, tmp_path):
    with Stock(redis_server, HARNESSES["dramatiq"], backlog, 100) as stock:
        commands = Commands(Runner(tmp_path), stock)
        commands.bare_status()
        stock.counts["app.charge_card", 1, "ready"] += 1
        for count in (commands.status, commands.bare_status):
            with pytest.raises(WrongAnswer, match="gave"):
                count()
