"""Django Tasks, with a real project and `db_worker` wherever they decide the answer."""

from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from jobctl.backends.sql import Database
from jobctl.model import State
from tests.contract.shortcuts import counts, drain, ids, listed
from tests.django.project import Project, findings
from tests.harnesses.base import from_now
from tests.harnesses.django_tasks import HARNESSES, OnPostgres, OnSqlite
from tests.support import django_tasks as library
from tests.support.command import jobctl
from tests.support.django_tasks import JOBS
from tests.support.sql import Sql, documented_grants, new_role

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

BEFORE = f"""
    from django.db import transaction
    from {library.FRAMEWORK} import task
    from shop.models import Order

    @task
    def fine(amount): print("ran", amount)
    @task(takes_context=True)
    def with_context(context, amount): ...
    @task
    def removed(amount): ...
    @task
    def undecorated(amount): ...
    @task
    def renamed(amount): ...
    @task
    async def renamed_async(amount): ...
    @task
    @transaction.atomic
    def renamed_atomic(amount): ...
    @task
    def imports(amount): import nowhere
    @task
    def calls_badly(amount): fine.call(wrong=1)
    @task
    def returns_object(amount): return object()
    @task(queue_name="old", priority=-1)
    def unlisted(amount): ...
"""
AFTER = (
    BEFORE.replace("def removed", "def moved")
    .replace("@task\n    def undecorated", "def undecorated")
    .replace("renamed(amount", "renamed(cents")
    .replace("_async(amount", "_async(cents")
    .replace("_atomic(amount", "_atomic(cents")
    .replace('queue_name="old", ', "")
)
QUARANTINED = {
    **dict.fromkeys(("removed", "undecorated"), "no-handler"),
    **dict.fromkeys(("renamed", "renamed_async", "renamed_atomic", "unlisted"), "undecodable"),
}
DEAD = ("imports", "calls_badly", "returns_object")
WORKER = ("db_worker", "--batch", "--no-startup-delay", "--queue-name=*")
CONTRACTS = """
import pydantic, jobctl

registry = jobctl.Registry()

@registry.payload("shop.tasks.fine", version=2, aliases=["shop.tasks.earlier"])
class Fine(pydantic.BaseModel):
    amount: int

registry.upcaster("shop.tasks.fine", 1)(lambda old: old)
"""


@pytest.fixture(params=HARNESSES, ids=lambda each: each.engine)
def queue(request, monkeypatch):
    with closing(request.param(request.getfixturevalue(f"{request.param.engine}_url"))) as queue:
        monkeypatch.setenv("JOBCTL_URL", queue.url)
        yield queue


def project_on(queue, folder, queues=("default",), **settings):
    project = Project(
        folder,
        "django_tasks_db",
        DATABASES={"default": library.database_settings(queue.url)},
        TASKS={"default": {**library.TASKS["default"], "QUEUES": list(queues)}},
        **settings,
    )
    project.write("shop/tasks.py", BEFORE if "old" in queues else AFTER)
    return project


def short(names):
    return {name.removeprefix("shop.tasks."): value for name, value in names.items()}


@pytest.mark.slow
def test_a_deploy_is_foreseen_explained_and_repaired(queue, tmp_path):
    names = ["fine", "with_context", *QUARANTINED, *DEAD]
    project_on(queue, tmp_path, ("default", "old")).execute(f"""
        from shop import tasks
        for name in {names}:
            getattr(tasks, name).enqueue(amount=5)
    """)
    fresh = f"SELECT * FROM {JOBS} WHERE task_path = 'shop.tasks.undecorated'"
    [as_enqueued] = queue.sql(fresh)
    project = project_on(queue, tmp_path)

    foreseen = project.jobctl("decode", "--json", JOBCTL_URL="")
    assert (foreseen.json["store"]["url"], foreseen.json["checked"]) == (queue.url, len(names))
    assert short(findings(foreseen)) == QUARANTINED | {"renamed_atomic": "unchecked"}
    assert project.jobctl("manifest", "write").code == 0
    recorded = jobctl("decode", "--json", "--registry", project.folder / "jobs.manifest.json")
    assert findings(recorded) == findings(foreseen)
    assert "InvalidTask" in project.manage(*WORKER).err  # it dies of the unlisted queue

    parked = short({job["wire_name"]: (job["state"], job["reason"]) for job in listed()})
    assert parked == {
        **{name: ("quarantined", reason) for name, reason in QUARANTINED.items()},
        **dict.fromkeys(DEAD, ("dead", "exhausted")),
    }
    assert counts("--state", "quarantined").total() == len(QUARANTINED)
    for name in DEAD:
        plan = jobctl("requeue", f"shop.tasks.{name}", "--state=dead", "--force", "--dry-run")
        assert ("ran to their end" in plan.text) == (name == "returns_object")
    words = ("--state=dead", "--registry=shop.tasks", "--allow=unchecked", "--dry-run", "--json")
    unforced = project.plain_jobctl("requeue", *words).json
    assert (unforced["requeued"], unforced["skipped"]) == (len(DEAD) - 1, {"unsafe": 1})

    for words in (
        ("shop.tasks.removed", "--set-name=shop.tasks.moved"),
        ("shop.tasks.renamed*", "--rename-arg=amount=cents"),
        ("--queue=old", "--set-queue=default"),
    ):
        assert jobctl("edit", *words, "--force", "--yes").code == 0
    by_module = project.plain_jobctl("requeue", "--registry=shop.tasks", "--yes", "--json")
    assert (by_module.json["requeued"], by_module.json["skipped"]) == (5, {"no-handler": 1})
    assert project.manage(*WORKER).code == 0
    assert ids("--state", "ready,quarantined") == ids("shop.tasks.undecorated")

    assert jobctl("requeue", "--force", "--yes").code == 0
    [requeued] = queue.sql(fresh)
    [(no_workers, _)] = [
        pair for pair in zip(as_enqueued, requeued, strict=True) if pair[0] != pair[1]
    ]
    assert no_workers in ([], "[]")


@pytest.mark.slow
def test_a_contract_promises_nothing_that_only_a_guard_would_do(sqlite_url, tmp_path):
    with closing(OnSqlite(sqlite_url)) as queue:
        project = project_on(queue, tmp_path)
        project.write("contracts.py", CONTRACTS)
        queue.add(State.READY, "shop.tasks.fine", [{"amount": 1}])
        queue.add(State.READY, "shop.tasks.fine", [{"amount": 1}], version=2)
        queue.add(State.READY, "shop.tasks.earlier", [{"amount": 1}])
    registries = ("--registry=shop.tasks", "--registry=contracts:registry", "--json")

    verdicts = project.jobctl("decode", *registries).json["verdicts"]
    assert project.jobctl("manifest", "write", *registries).code == 0
    recorded = project.jobctl("decode", "--json", "--registry=jobs.manifest.json").json["verdicts"]
    upcast = project.jobctl("edit", "shop.tasks.fine", "--upcast", "--yes", *registries)

    assert [verdicts[each] for each in ("ok", "undecodable", "no-handler")] == [1, 1, 1]
    # It cannot run the upcaster.
    assert [recorded[each] for each in ("unchecked", "undecodable", "no-handler")] == [1, 1, 1]
    assert (upcast.json["edited"], upcast.json["skipped"]) == (0, {"undecodable": 1})


@pytest.mark.slow
def test_times_are_right_without_use_tz(queue, tmp_path):
    project = project_on(queue, tmp_path, USE_TZ=False, TIME_ZONE="Asia/Tokyo")
    job_id = project.execute("from shop.tasks import fine; print(fine.enqueue(5).id)").strip()
    Path("jobctl.toml").write_text('[django-tasks]\ntime_zone = "Asia/Tokyo"\n')

    [job] = listed("--id", job_id)
    assert (job["state"], job["due_at"]) == ("ready", None)
    assert abs(datetime.fromisoformat(job["enqueued_at"]) - from_now()) < timedelta(minutes=5)

    Path("jobctl.toml").unlink()
    assert project.jobctl("edit", "--id", job_id, "--set-due=2h", "--yes").code == 0
    assert "ran 5" not in project.manage(*WORKER).out


def test_a_killed_workers_job_is_taken_back_only_by_name(queue):
    [job_id] = queue.add(State.RUNNING, "resize", [{}])
    take = ("requeue", "--stalled", "--force", "--yes")

    assert jobctl("status", "--json").json["stalled"] is None
    assert [each["id"] for each in jobctl("workers", "--json").json["workers"]] == ["worker"]
    assert jobctl(*take, "--json").json["requeued"] == 0
    assert "cannot shut out" in jobctl(*take, "--id", job_id).text
    assert queue.work() == [(job_id, {})]


@pytest.mark.parametrize(
    ("stored", "version", "payload"),
    [
        ('{"args": [{"_v": 3}], "kwargs": {}}', 3, {"args": [{"_v": 3}], "kwargs": {}}),
        ('{"args": [{"_v": 3}, 1], "kwargs": {}}', 1, {"args": [{"_v": 3}, 1], "kwargs": {}}),
        ('{"args": [], "kwargs": {"_v": "2"}}', None, {"_v": "2"}),
        ('{"kwargs": {}}', 1, None),
    ],
)
def test_the_payload_is_the_arguments_and_not_their_wrapper(queue, stored, version, payload):
    [job_id] = queue.add(State.READY, "resize", [{}])
    queue.sql(f"UPDATE {JOBS} SET args_kwargs = ?", stored)

    shown = jobctl("show", job_id, "--payload", "--json").json["job"]["payload"]

    assert counts() == {("resize", version, "ready"): 1}
    assert shown == payload if payload else "unreadable" in shown


def test_a_newer_schema_is_read_and_not_changed(queue):
    queue.add(State.QUARANTINED, "resize", [{}])
    queue.sql("UPDATE django_migrations SET name = '0022_more' WHERE name LIKE '0001%'")

    assert counts().total() == 1
    assert drain(queue, "other").code == 3
    assert "0022" in jobctl("requeue", "--force", "--yes").text
    assert queue.work() == []


def test_the_schema_of_an_older_release_has_its_own_words(sqlite_url):
    library.in_a_fork(library.migration_statements, sqlite_url, None, "0014")
    with Sql(sqlite_url) as sql:
        sql(
            f"INSERT INTO {JOBS} (id, status, args_kwargs, priority, task_path, queue_name,"
            " backend_name, enqueued_at, exception_class_path, traceback) VALUES (?, 'FAILED', ?,"
            " 0, 'resize', 'default', 'default', datetime(), '', '')",
            *("a" * 32, '{"args": [], "kwargs": {}}'),
        )
        assert jobctl("requeue", "--state=dead", "--force", "--yes", "--url", sqlite_url).code == 0
        assert sql.column(f"SELECT status FROM {JOBS}") == ["NEW"]
    assert counts("--url", sqlite_url) == {("resize", 1, "ready"): 1}


def test_retention_is_assumed_until_it_is_set(queue):
    queue.add(State.DEAD, "resize", [{}])
    assert jobctl("list", "--json").json["expiry_assumed"] is True

    Path("jobctl.toml").write_text('[django-tasks]\nretention = "0"\n')

    assert [job["expires_at"] for job in listed()] == [None]


def test_the_documented_privileges_are_enough(postgres_url):
    read, change, discard = documented_grants("django-tasks")
    with closing(OnPostgres(postgres_url)) as queue:
        queue.add(State.QUARANTINED, "resize", [{}] * 2)
        for grants, words in (
            (read, ["list"]),
            (read + change, ["requeue", "--force", "--yes", "--limit=1"]),
            (read + change + discard, ["discard", "--yes", "--archive=saved"]),
            (read + change + discard, ["restore", "saved", "--force"]),
        ):
            result = jobctl(*words, "--url", new_role(queue.sql, *grants))
            assert result.code == 0, result.text


@pytest.mark.slow
def test_a_task_in_another_module_is_recorded_and_drained_by_its_old_path(sqlite_url, tmp_path):
    with closing(OnSqlite(sqlite_url)) as queue:
        project = project_on(queue, tmp_path, ROOT_URLCONF="config.urls")
        queue.add(State.READY, "shop.old.receipt", [{}])
    project.write("config/urls.py", "import shop.billing\nurlpatterns = []")
    project.write("shop/billing.py", "from django_tasks import task\n@task\ndef receipt(): ...")
    project.write("shop/old.py", "from shop.billing import receipt")

    assert project.jobctl("manifest", "write").code == 0
    drain = project.jobctl("drain-status", "shop.billing.receipt", "--quiet-for=0", "--json")

    assert '"shop.billing.receipt"' in (project.folder / "jobs.manifest.json").read_text()
    assert (drain.code, drain.json["names"]) == (1, ["shop.billing.receipt", "shop.old.receipt"])


@pytest.mark.slow
def test_a_queue_that_the_settings_lack_is_no_place_for_a_job(sqlite_url, tmp_path):
    with closing(OnSqlite(sqlite_url)) as queue:
        project_on(queue, tmp_path, ("default", "mail")).jobctl("manifest", "write")
        project = project_on(queue, tmp_path)
        queue.add(State.READY, "shop.tasks.fine", [{"amount": 1}])

    moved = project.jobctl("edit", "shop.tasks.fine", "--set-queue=mail", "--yes", "--json")

    assert moved.json["skipped"] == {"undecodable": 1}
    assert project.jobctl("manifest", "check", "--json").json["breaking"]
    assert project.jobctl("manifest", "write", "--accept", "mail").code == 0


def test_with_the_index_that_doctor_prints_a_check_reads_no_finished_job(postgres_url, monkeypatch):
    def index_fixes():
        findings = jobctl("doctor", "--json").json["findings"]
        return [each["fix"] for each in findings if "unfinished" in each["text"]]

    def explaining(db, sql, **parameters):
        if JOBS in sql and "j.status NOT IN" in sql:
            plans.append(str(rows(db, f"EXPLAIN {sql}", **parameters)))
        return rows(db, sql, **parameters)

    monkeypatch.setenv("JOBCTL_URL", postgres_url)
    with closing(OnPostgres(postgres_url)) as queue, Sql(postgres_url) as sql:
        queue.seed(State.FINISHED, "mail", {}, 5000)
        for state in (State.READY, State.RUNNING, State.DEAD):
            queue.add(state, "mail", [{}])
        assert index_fixes() == []
        make_large = f"UPDATE pg_class SET reltuples = 2e6 WHERE relname = '{JOBS}'"
        sql(make_large)
        [fix] = index_fixes()
        sql(fix)
        sql(make_large)
        assert index_fixes() == []
        sql("ANALYZE")

    rows, plans = Database.rows, []
    monkeypatch.setattr(Database, "rows", explaining)
    jobctl("check")

    assert plans
    assert not [plan for plan in plans if "Seq Scan" in plan or "_pkey" in plan]
