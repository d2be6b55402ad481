"""Times jobctl and its baselines on real, throwaway stores. docs/performance.md has the method."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import extremes
from benchmarks.report import Report
from benchmarks.runs import HERE, Runner, WrongAnswer
from benchmarks.stores import HARNESSES, durable_server, quick_server
from benchmarks.works import READS, Bench, start_up

DEFAULT = ("start-up", *READS, "slow-link", "large-jobs")
WORKS = (*DEFAULT, "edit", "long-list", "worker", "memory", "tenfold", "guards")


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"of {', '.join(WORKS)}")
    parser.add_argument("--store", action="append", choices=HARNESSES, help="repeatable")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--rounds", type=int, default=2, help="runs to take the best of")
    options = parser.parse_args()
    if unknown := set(options.works) - set(WORKS):
        parser.error(f"no such work: {', '.join(unknown)}")
    if options.scale <= 0 or options.rounds < 1:
        parser.error("--scale and --rounds must be positive")
    options.works = set(options.works or DEFAULT)
    return options


def measure(options, runner, report):
    works = options.works
    if "start-up" in works:
        start_up(runner, report, options.rounds)
    for harness in map(HARNESSES.get, options.store or HARNESSES):
        if works & {*READS, "edit", "worker", "memory", "tenfold"}:
            with durable_server(harness.engine) as server:
                bench = Bench(
                    runner, report, server, harness, scale=options.scale, rounds=options.rounds
                )
                bench.reads(works)
                if "edit" in works and "edit" in harness.features:
                    bench.edit()
                if "memory" in works:
                    bench.memory()
                if "tenfold" in works:
                    bench.tenfold()
        far = extremes.crowded_redis if harness.engine == "redis" else extremes.paced_requeue
        hard = {"slow-link": far, "large-jobs": extremes.large_jobs}
        if harness.engine == "redis" and "edit" in harness.features:
            hard["long-list"] = extremes.long_list
        for work, measure_it in hard.items():
            if work in works:
                with quick_server(harness.engine) as server:
                    measure_it(runner, report, server, harness, options.scale)


def main():
    options, report = parse_options(), Report()
    try:
        with tempfile.TemporaryDirectory(prefix="jobctl-benchmarks-") as folder:
            measure(options, Runner(Path(folder)), report)
    except WrongAnswer as error:
        sys.exit(f"Wrong answer: {error}")
    finally:
        print(report, flush=True)
    if "guards" in options.works:
        print("### Guards\n", flush=True)
        flags = ["--scale", str(options.scale), "--rounds", str(options.rounds)]
        command = [sys.executable, "-m", "benchmarks.guards", *flags]
        sys.exit(subprocess.call(command, cwd=HERE.parent))


main()
