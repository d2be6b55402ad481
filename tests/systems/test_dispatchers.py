"""Applications that send every job through one task, with real producers and workers."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import redis
from rq import Queue

from jobctl.model import State
from tests.harnesses.procrastinate import Procrastinate
from tests.support import rq_app
from tests.support.celery_app import CeleryApp
from tests.support.command import installed, jobctl
from tests.support.servers import wait_for

OPS = """
import json

class Job:
    def log(self, *what):
        with open("runs.log", "a") as log:
            print(json.dumps({"key": "-".join(map(str, what))}), file=log)

class Report(Job):
    def run(self, site):
        self.log("report", site)
"""
BACKUP = """
class {name}(Job):
    def run(self, {argument}):
        self.log("backup", {argument})
"""
DISPATCHER = """
import pkgutil

{decorator}
def run_job(class_path, *args, **kwargs):
    pkgutil.resolve_name(class_path)().run(*args, **kwargs)
"""
UNSEEN = ("--ignore", "unseen,schedules", "--quiet-for", "0")


def deploy(name="Backup", argument="device", more=""):
    Path("ops.py").write_text(OPS + BACKUP.format(name=name, argument=argument) + more)


def ran():
    return sorted(json.loads(line)["key"] for line in Path("runs.log").read_text().splitlines())


def rows(items, *keys):
    return sorted((tuple(item[key] for key in keys) for item in items), key=str)


class Application:
    """Its jobs are one `ops.Report` and two `ops.Backup`, each sent through the dispatcher."""

    def __init__(self, url, dispatcher, path, *registries):
        self.url, self.dispatcher, self.path, self.registries = url, dispatcher, path, registries
        deploy()
        Path("runs.log").touch()
        self.configure()

    def configure(self, more="", *, dispatch=True):
        table = f'[names."{self.dispatcher}"]\ndispatch = "{self.path}"\n' if dispatch else ""
        head = f'url = "{self.url}"\nregistry = {list(self.registries)}\n'
        Path("jobctl.toml").write_text(head + table + more)

    def fill(self):
        self.send("ops.Report", site="ams")
        self.send("ops.Backup", device="a")
        self.send("ops.Backup", device="b")
        return self

    def read(self, *words, code=0):
        result = jobctl(*words, "--registry", "", "--json")
        assert result.code == code, result.text
        return result.json

    def judge(self, *words, code=0):
        """In a process of its own, since the code changes between commands."""
        result = installed(*words, "--json")
        assert result.code == code, result.text
        return result.json

    def names(self, *filters):
        return rows(self.read("list", *filters)["jobs"], "wire_name", "via")


class OnCelery(Application):
    def __init__(self, url):
        self.app = CeleryApp(url, DISPATCHER.format(decorator='@task(name="run_job")'))
        super().__init__(url, "run_job", "0", "app:app", "ops")

    def send(self, name, **arguments):
        from celery import Celery

        with Celery(broker=self.url, set_as_current=False) as producer:
            producer.send_task("run_job", [name], arguments)

    def work(self, *keys):
        self.app.start()
        self.app.await_runs(*keys)

    def close(self):
        self.app.close()


class OnRq(Application):
    def __init__(self, url):
        Path("core.py").write_text(DISPATCHER.format(decorator=""))
        self.client = redis.Redis.from_url(url)
        super().__init__(url, "core.run_job", "class_path", "core", "ops")

    def send(self, name, **arguments):
        Queue(connection=self.client).enqueue("core.run_job", class_path=name, **arguments)

    def work(self, *keys):
        rq_app.work(self.url)

    def close(self):
        self.client.close()


class OnProcrastinate(Application):
    def __init__(self, url):
        self.queue = Procrastinate(url)
        connector = f"procrastinate.PsycopgConnector(conninfo={url!r}, kwargs={{}})"
        head = f"import procrastinate\napp = procrastinate.App(connector={connector})\n"
        Path("app.py").write_text(head + DISPATCHER.format(decorator='@app.task(name="run_job")'))
        super().__init__(url, "run_job", "class_path", "app:app", "ops")

    def send(self, name, **arguments):
        self.queue.add(State.READY, "run_job", [{"class_path": name, **arguments}])

    def work(self, *keys):
        command = [sys.executable, "-m", "procrastinate", "--app=app.app", "worker", "--one-shot"]
        subprocess.run(command, capture_output=True, check=True)

    def close(self):
        self.queue.close()


@pytest.fixture
def make(request, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def make(kind):
        url = request.getfixturevalue("postgres_url" if kind is OnProcrastinate else "redis_url")
        return closing(kind(url))

    return make


@pytest.fixture(params=[OnCelery, OnRq, OnProcrastinate])
def app(request, make):
    with make(request.param) as application:
        yield application.fill()


@pytest.fixture
def rq(make):
    with make(OnRq) as application:
        yield application.fill()


def test_counts_filters_and_drains_use_the_inner_name_and_the_stored_one(app):
    via = app.dispatcher
    backups, everything = [("ops.Backup", via)] * 2, [("ops.Backup", 2), ("ops.Report", 1)]
    for filters in ((), (via,), ("ops.*",), (f"{via[:-1]}*",)):
        assert rows(app.read("status", *filters)["counts"], "wire_name", "count") == everything
        assert app.names(*filters) == [*backups, ("ops.Report", via)]
    counts = app.read("status", via, "--where", "device=a")["counts"]
    assert rows(counts, "wire_name", "count") == [("ops.Backup", 1)]
    assert app.names("ops.Backup") == backups
    assert app.names("--where", "site=ams") == [("ops.Report", via)]
    assert app.read("drain-status", "ops.Backup", *UNSEEN, code=1)["in_flight"] == 2
    assert app.read("drain-status", via, *UNSEEN, code=1)["in_flight"] == 3
    assert app.read("drain-status", "ops.Unrelated", *UNSEEN)["drained"]
    assert app.read("drain-status", "ops.Bakup", *UNSEEN, code=3)["drained"] is None


@pytest.mark.slow
def test_a_deploy_is_judged_by_the_inner_names_and_an_edit_repairs_it(app):
    assert app.judge("decode")["verdicts"]["ok"] == 3
    deploy(argument="host")
    findings = app.judge("decode", code=1)["findings"]
    assert rows(findings, "wire_name", "verdict", "count") == [("ops.Backup", "undecodable", 2)]

    deploy("NightlyBackup")
    decoded = app.judge("decode", code=1)
    assert rows(decoded["findings"], "wire_name", "verdict") == [("ops.Backup", "no-handler")]
    [rename] = decoded["renames"]
    assert rename["edit"][2:4] == ["--set-arg", f"{app.path}=ops.NightlyBackup"]
    assert app.judge(*rename["edit"][:-1], "--yes", "--allow", "old-worker")["edited"] == 2
    app.work("backup-a", "backup-b", "report-ams")
    assert ran() == ["backup-a", "backup-b", "report-ams"]


@pytest.mark.parametrize("setting_stays", [True, False])
def test_a_discard_is_restored_once_with_or_without_the_setting(app, setting_stays):
    before = app.names()
    archive = app.read("discard", "ops.Backup", "--state", "ready", "--yes")["archive"]
    assert app.names() == [("ops.Report", app.dispatcher)]
    pristine = Path("copy.jsonl")
    pristine.write_bytes(Path(archive).read_bytes())

    app.configure(dispatch=setting_stays)
    restore = ("ops.Backup", "--yes", "--allow", "old-worker")
    assert app.read("restore", archive, *restore)["restored"] == 2
    app.configure(dispatch=not setting_stays)
    assert jobctl("restore", pristine, *restore, "--json").json["restored"] == 0
    app.configure()
    assert app.names() == before


def test_an_edit_is_undone_without_the_setting(rq):
    edit = ("edit", "ops.Backup", "--set-arg", "class_path=ops.Other", "--force", "--yes")
    archive = rq.read(*edit)["archive"]
    assert rq.names("ops.Other") == [("ops.Other", "core.run_job")] * 2
    rq.configure(dispatch=False)
    assert rq.read("restore", archive, "--yes")["restored"] == 2
    rq.configure()
    archive = rq.read(*edit)["archive"]
    assert rq.read("restore", archive, "--yes")["restored"] == 2
    assert rq.names("ops.Backup") == [("ops.Backup", "core.run_job")] * 2


def test_an_edit_to_a_name_with_no_handler_is_refused(rq):
    edit = ("edit", "ops.Backup", "--set-arg", "class_path=ops.Other", "--yes", "--json")
    assert installed(*edit).json["edited"] == 0


def test_the_dispatcher_must_still_have_a_handler(rq):
    Path("core.py").write_text("def other(): ...")
    decoded = rq.judge("decode", code=1)
    findings = decoded["findings"]
    assert decoded["renames"] == []
    assert {each["verdict"] for each in findings} == {"no-handler"}
    assert all("its dispatcher core.run_job" in each["detail"] for each in findings)


def test_a_job_that_shows_no_inner_name_is_unchecked_and_holds_up_every_drain(rq):
    Queue(connection=rq.client).enqueue("core.run_job", "ops.Old")
    findings = rq.judge("decode", code=3)["findings"]
    assert rows(findings, "wire_name", "verdict") == [("core.run_job", "unchecked")]
    assert rq.read("drain-status", "ops.Old", *UNSEEN, code=1)["in_flight"] == 1


def test_a_name_that_is_also_sent_directly_is_not_taken_with_the_dispatcher(rq):
    Queue(connection=rq.client).enqueue("ops.Backup")
    assert len(rq.names("ops.Backup")) == 3
    assert rq.read("discard", "core.run_job", "--state", "ready", "--yes")["discarded"] == 3
    assert rq.names() == [("ops.Backup", None)]


def test_a_drain_that_looks_for_the_inner_name_in_the_payload_is_no_yes(rq):
    rq.configure('[names."core.run_job"]\ndispatch = "0"', dispatch=False)
    rq.client.flushdb()
    Queue(connection=rq.client).enqueue("core.run_job", "ops.Backup", "a")
    drain = rq.read("drain-status", "core.run_job", "--where", "0=ops.Backup", *UNSEEN, code=3)
    assert "Ask about that name instead" in drain["doubts"][0]


def test_a_moved_inner_name_is_repaired_in_the_payload(rq):
    rq.send("ops.old.Report", site="ams")
    assert "--set-arg class_path=ops.Report" in installed("decode").text


def test_a_pattern_can_name_the_dispatcher(rq):
    rq.configure('[names."core.run_*"]\ndispatch = "class_path"', dispatch=False)
    assert rq.names("ops.Report") == [("ops.Report", "core.run_job")]
    assert rq.read("drain-status", "ops.Backup", *UNSEEN, code=1)["in_flight"] == 2


@pytest.mark.slow
def test_failed_jobs_are_requeued_once_their_class_is_back(rq):
    deploy("Other")
    rq.work()
    requeue = ("requeue", "ops.Backup", "--state", "failed,dead", "--yes", "--json")
    assert installed(*requeue).json["requeued"] == 0
    rq.configure('[names."ops.*"]\nallow = ["no-handler"]')
    assert installed(*requeue).json["requeued"] == 0
    deploy()
    assert installed(*requeue).json["requeued"] == 2
    rq.work()
    assert ran() == ["backup-a", "backup-b", "report-ams"]
    changed = rq.read("history", "ops.Backup")["jobs"]
    assert rows(changed, "wire_name", "via") == [("ops.Backup", "core.run_job")] * 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", [OnRq, OnProcrastinate])
def test_preflight_judges_the_finished_jobs_of_an_empty_queue(make, kind):
    with make(kind) as app:
        app.fill().work()
        app.judge("manifest", "write")
        assert app.judge("preflight")["safe"]
        Path("jobs.manifest.json").unlink()
        deploy(argument="host")
        steps = {step["step"]: step for step in app.judge("preflight", code=1)["steps"]}
        assert [each["wire_name"] for each in steps["recent"]["findings"]] == ["ops.Backup"]


@pytest.mark.slow
def test_preflight_cannot_tell_by_a_manifest_that_lacks_the_inner_names(make):
    with make(OnCelery) as app:
        app.send("ops.Report", site="ams")
        app.registries = ("app:app",)
        app.configure()
        app.judge("manifest", "write")
        deploy(name="Archive")
        steps = {step["step"]: step for step in app.judge("preflight", code=3)["steps"]}
        assert "names that the dispatcher calls" in json.dumps(steps["drain"]["findings"])

        deploy()
        app.registries = ("app:app", "ops")
        app.configure()
        app.judge("manifest", "write")
        assert app.judge("preflight")["safe"]
        deploy(name="Archive")
        app.judge("preflight", code=1)


@pytest.mark.slow
def test_a_schedule_in_code_counts_under_both_names(make):
    with make(OnCelery) as app:
        app.send("ops.Report", site="ams")
        entry = {"task": "run_job", "schedule": 60, "args": ["ops.Gone"]}
        with Path("app.py").open("a") as source:
            print(f"app.conf.beat_schedule = {{'nightly': {entry}}}", file=source)
        findings = app.judge("decode", code=1)["findings"]
        assert rows(findings, "wire_name", "verdict") == [("ops.Gone", "no-handler")]
        for name in ("ops.Gone", "run_job"):
            drain = app.judge("drain-status", name, "--ignore", "unseen", code=1)
            assert [each["id"] for each in drain["schedules"]] == ["nightly"]


@pytest.mark.slow
def test_a_verdict_is_allowed_only_for_the_names_that_say_so(rq):
    Queue(connection=rq.client).enqueue("vendor.sync")
    Queue(connection=rq.client).enqueue("other.sync")
    rq.configure('[names."vendor.*"]\nallow = ["unchecked"]')
    assert rows(rq.judge("decode", code=3)["findings"], "wire_name") == [("other.sync",)]
    assert rq.judge("decode", "vendor.sync")["findings"] == []
    steps = {step["step"]: step for step in rq.judge("preflight", code=3)["steps"]}
    assert rows(steps["decode"]["findings"], "wire_name") == [("other.sync",)]
    rq.work()
    requeue = installed("requeue", "--yes", "--json").json
    assert (requeue["requeued"], requeue["skipped"]) == (1, {"unchecked": 1})
    edit = ("edit", "vendor.sync", "--set-arg", "full=true", "--yes")
    assert rq.judge(*edit)["edited"] == 1


@pytest.mark.slow
def test_a_guards_count_of_the_dispatcher_counts_against_each_inner_name(make):
    with make(OnCelery) as app:
        with Path("app.py").open("a") as source:
            print("from jobctl.guards.celery import install\ninstall(app)", file=source)
        app.app.python("run_job.delay('ops.Report', site='ams')")
        app.work("report-ams")
        drain = ("drain-status", "ops.Backup", "--ignore", "schedules")
        assert "run_job was enqueued lately" in installed(*drain).text
        assert installed(*drain).code == 3
        wait_for(lambda: installed(*drain, "--quiet-for", "0").code == 0, what="the drain")

        # The worker publishes only the dispatcher, and that is all that it needs.
        app.app.python("run_job.apply_async(['ops.Backup'], {'device': 'a'}, countdown=3600)")
        assert (
            app.judge("decode", *(f"--registry={each}" for each in ("app:app", "ops", "@workers")))[
                "checked"
            ]
            == 1
        )
        findings = app.judge("decode", "--registry", "@workers", code=3)["findings"]
        assert rows(findings, "wire_name", "verdict") == [("ops.Backup", "unchecked")]


def test_a_change_says_how_many_payloads_where_could_not_read(rq):
    job = Queue(connection=rq.client).enqueue("core.run_job", class_path="ops.Backup")
    rq.client.hset(job.key, "data", b"damaged")
    result = jobctl(
        "discard", "--where", "device=z", "--state", "ready", "--dry-run", "--registry", ""
    )
    assert "could not read the payload of 1 job" in result.text
