"""What is measured on each store, at which size, and against which target."""

import sys
from contextlib import contextmanager

from benchmarks import guests
from benchmarks.commands import Commands
from benchmarks.report import Target
from benchmarks.runs import BIN, expect, race, typical
from benchmarks.stores import Stock, backlog, ready, stranded

# A command's first run also compiles its bytecode, so some works get two rounds at least.
_WARM = 2
READS = ("status", "drain-status", "decode")
_REQUEUED = 100_000
_IMPORTS = Target("importing typer and rich", 1.5)
_BY_REGISTRY = Target("by a `jobctl.Registry`", 1.5)
_RQ_API = Target("`Job.fetch_many`", 5, faster=True)


def start_up(runner, report, rounds):
    def helping():
        run = runner.run(BIN / "jobctl", "--help")
        expect("requeue" in run.output, True, "--help")
        return run

    def completing():
        run = runner.run(BIN / "jobctl", _JOBCTL_COMPLETE="jobctl re")
        offered = [line.split()[0] for line in run.output.splitlines()]
        expect(sorted(offered), ["requeue", "restore", "resume"], "completion")
        return run

    def importing():
        return runner.run(sys.executable, "-c", "import typer, rich.console")

    *ours, theirs = race(5 * rounds, helping, completing, importing)
    for work, run in zip(("--help", "completion"), ours, strict=True):
        report.speed(work, "", 0, run, theirs, _IMPORTS)


class Bench:
    """One queue system on its server."""

    def __init__(self, runner, report, server, harness, *, scale, rounds):
        self.runner, self.report, self.server, self.harness = runner, report, server, harness
        self.scale, self.rounds = scale, rounds
        self.label = harness.label
        self.is_postgres = harness.engine == "postgres"
        self.backlog = 1_000_000 if self.is_postgres else 200_000

    @contextmanager
    def _seeded(self, mix, size):
        size = 100 * max(1, round(size * self.scale / 100))
        with Stock(self.server, self.harness, mix, size) as stock:
            yield Commands(self.runner, stock)

    def _reads(self, commands, works):
        """Return, by work: jobctl's way, the bare script's and the target."""
        if self.is_postgres:
            counting = Target("`GROUP BY`", 1.25)
            decoding = Target("streaming loop", 1.25, megabytes=150)
        else:
            counting = Target("pipelined loop", 1.5)
            decoding = Target("streaming loop", 2, megabytes=150)
        reads = {
            "status": (commands.status, commands.bare_status, counting),
            "drain-status": (commands.drain_status, commands.bare_drain_status, counting),
            "decode": (commands.decode, commands.bare_decode, decoding),
        }
        return {work: read for work, read in reads.items() if work in works}

    def reads(self, works):
        """The reads among `works` and the live worker, which share one backlog."""
        has_worker = "worker" in works and self.harness.system in guests.WORKERS
        if not (has_worker or set(READS) & set(works)):
            return
        with self._seeded(backlog, self.backlog) as commands:
            size = commands.stock.size
            for work, (ours, theirs, target) in self._reads(commands, works).items():
                self.report.speed(work, self.label, size, *race(self.rounds, ours, theirs), target)
            if "decode" in works:
                runs = race(self.rounds, commands.decode_by_schemas, commands.decode)
                self.report.speed("decode by schemas", self.label, size, *runs, _BY_REGISTRY)
            if "status" in works and self.harness.system == "rq":
                runs = race(self.rounds, commands.status, commands.status_through_rq)
                self.report.speed("status", self.label, size, *runs, _RQ_API)
            if has_worker:
                rates = guests.worker_rates(self.runner, commands.stock, 3 * min(1, self.scale))
                self.report.worker(self.label, size, *rates)

    def tenfold(self):
        """Each work at its usual size, and once at ten times that."""
        with self._seeded(backlog, self.backlog) as commands:
            reads = self._reads(commands, READS).items()
            usual = {work: typical(self.rounds, ours) for work, (ours, _, _) in reads}
        with self._seeded(backlog, 10 * self.backlog) as commands:
            for work, (ours, _, _) in self._reads(commands, READS).items():
                self.report.growth(work, self.label, commands.stock.size, usual[work], ours())
        with self._seeded(stranded, _REQUEUED) as commands:
            small = typical(self.rounds, commands.requeue)
        with self._seeded(stranded, 10 * _REQUEUED) as commands:
            large = commands.requeue()
        self.report.growth("requeue", self.label, commands.stock.size, small, large)

    def edit(self):
        """Measure an edit of ready jobs at two sizes."""
        with self._seeded(ready, _REQUEUED // 10) as commands:
            small = typical(self.rounds, commands.edit)
        with self._seeded(ready, _REQUEUED) as commands:
            self.report.growth("edit", self.label, commands.stock.size, small, commands.edit())

    def memory(self):
        """Each command on 3,000 and on 300,000 parked jobs."""
        with self._seeded(stranded, 3_000) as few:
            small = race(_WARM, few.list, few.status, few.decode) + race(_WARM, few.requeue)
        if self.is_postgres:
            watch, what, limit = guests.write_transactions, "write transaction", 1
        else:
            watch, what, limit = guests.redis_calls, "Redis call", 0.05
        with self._seeded(stranded, 300_000) as many, watch(self.server.url()) as pauses:
            large = [many.list(), many.status(), many.decode(), many.requeue()]
        size = many.stock.size
        self.report.memory(self.label, (few.stock.size, size), small, large)
        self.report.pause(self.label, size, what, max(pauses, default=0), limit)
