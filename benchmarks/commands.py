"""Each piece of work as jobctl does it and as its baseline does, with the answer checked."""

import json
from collections import Counter
from pathlib import Path

from benchmarks.baselines.payloads import CURRENT, Notice
from benchmarks.runs import expect
from benchmarks.stores import DRAINED_NAME
from jobctl.model import PARKED, State

REGISTRY = ("--registry", "contracts:registry")


class Commands:
    def __init__(self, runner, stock):
        self.runner, self.stock = runner, stock
        self._drained = {key: n for key, n in stock.counts.items() if key[0] == DRAINED_NAME}

    def status(self):
        run = self.runner.jobctl(self.stock.url, "status")
        expect(_counts(run), self.stock.counts, "status")
        return run

    def drain_status(self):
        run = self.runner.jobctl(self.stock.url, "drain-status", DRAINED_NAME, code=1)
        expect((run.answer["drained"], _counts(run)), (False, self._drained), "drain-status")
        return run

    def decode(self, registry=REGISTRY):
        run = self.runner.jobctl(self.stock.url, "decode", *registry)
        found = {verdict: count for verdict, count in run.answer["verdicts"].items() if count}
        expect(found, {"ok": self.stock.size}, "decode")
        return run

    def decode_by_schemas(self):
        folder = self.runner.folder / "schemas"
        folder.mkdir(exist_ok=True)
        current = json.dumps(Notice.model_json_schema())
        for name, version in CURRENT.items():
            (folder / f"{name}.v{version}.json").write_text(current)
        (folder / "app.send_email.json").write_text(current.replace('"email"', '"address"'))
        return self.decode(("--registry", folder))

    def list(self):
        run = self.runner.jobctl(self.stock.url, "list")
        expect(len({job["id"] for job in run.answer["jobs"]}), self.stock.size, "list")
        return run._replace(output="")

    def requeue(self):
        ready = {(*key[:2], State.READY): count for key, count in self.stock.counts.items()}
        with self.stock.disposable() as url:
            words = ("requeue", "--state", self.stock.harness.stranded, "--yes", *REGISTRY)
            run = self.runner.jobctl(url, *words)
            expect(run.answer["requeued"], self.stock.size, "requeue")
            self._counted(self._counter, url, ready)
        return run

    def edit(self):
        names = sorted({name for name, _, _ in self.stock.counts})
        # A job that will be upcast is edited only if its version is named.
        versions = sorted({f"--version={version}" for _, version, _ in self.stock.counts})
        words = ("edit", *names, *versions, "--set-arg=order=1", "--yes", *REGISTRY)
        with self.stock.disposable() as url:
            run = self.runner.jobctl(url, *words)
        expect(run.answer["edited"], self.stock.size, "edit")
        Path(run.answer["archive"]).unlink()
        return run

    def bare_status(self):
        return self._counted(self._counter, self.stock.url, self.stock.counts)

    def status_through_rq(self):
        return self._counted("count_rq", self.stock.url, self.stock.counts)

    def bare_drain_status(self):
        if not self.stock.is_postgres:
            return self.bare_status()  # Redis has no index by name, so every job is read
        return self._counted("count_sql", self.stock.url, self._drained, DRAINED_NAME)

    def bare_decode(self):
        script = "decode_sql" if self.stock.is_postgres else "decode_redis"
        run = self.runner.script(script, self.stock.system, self.stock.url)
        expect(run.answer, {"ok": self.stock.size}, script)
        return run

    @property
    def _counter(self):
        return "count_sql" if self.stock.is_postgres else "count_redis"

    def _counted(self, script, url, wanted, *more):
        run = self.runner.script(script, self.stock.system, url, *more)
        found = {tuple(row[:3]): row[3] for row in run.answer}
        expect(found, wanted if self.stock.is_postgres else _roughly(wanted), script)
        return run


def _counts(run):
    rows = run.answer["counts"]
    return {(each["wire_name"], each["version"], each["state"]): each["count"] for each in rows}


def _roughly(counts):
    """The scripts for Redis do not find out why a job is parked, or why it waits."""
    rough = Counter()
    for (name, version, state), count in counts.items():
        word = "parked" if state in PARKED else "ready" if state is State.READY else "waiting"
        rough[name, version, word] += count
    return rough
