"""Times jobctl and its baselines on real, throwaway stores. docs/performance.md has the method."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.report import Report
from benchmarks.runs import HERE, Runner, WrongAnswer
from benchmarks.stores import HARNESSES, durable_server
from benchmarks.works import READS, Bench, start_up

WORKS = ("start-up", *READS, "worker", "requeue", "memory", "tenfold", "guards")


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"of {', '.join(WORKS)}")
    parser.add_argument("--store", action="append", choices=HARNESSES, help="repeatable")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of jobs")
    parser.add_argument("--rounds", type=int, default=3, help="runs to take the best of")
    options = parser.parse_args()
    if unknown := set(options.works) - set(WORKS):
        parser.error(f"no such work: {', '.join(unknown)}")
    if options.scale <= 0 or options.rounds < 1:
        parser.error("--scale and --rounds must be positive")
    options.works = set(options.works or WORKS[:-2])
    return options


def measure(options, runner, report):
    works = options.works
    if "start-up" in works:
        start_up(runner, report, options.rounds)
    for label in (options.store or HARNESSES) if works - {"start-up", "guards"} else ():
        harness = HARNESSES[label]
        with durable_server(harness.engine) as server:
            bench = Bench(
                runner, report, server, harness, scale=options.scale, rounds=options.rounds
            )
            bench.reads(works)
            if "requeue" in works:
                bench.requeue()
            if "memory" in works:
                bench.memory()
            if "tenfold" in works:
                bench.tenfold()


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
