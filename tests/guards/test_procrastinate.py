import asyncio
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import procrastinate
import psycopg
import pytest
from procrastinate.schema import SchemaManager
from procrastinate.testing import InMemoryConnector
from procrastinate.worker import Worker

from jobctl.config.registry_loader import combine
from jobctl.errors import StoreError, UsageError
from jobctl.formats.guard_records import MOST_NAMES, OTHER_NAMES
from jobctl.guards.procrastinate import install
from jobctl.model import Job
from jobctl.systems.procrastinate.app_registry import read
from jobctl.systems.procrastinate.guard import queries
from tests.contract.shortcuts import counts, listed
from tests.support.command import jobctl
from tests.support.procrastinate_releases import needs_guard

pytestmark = [pytest.mark.slow, needs_guard]

CLEAN_UP = '{"max_hours": 1, "remove_failed": true}'


@pytest.fixture
def db(postgres_url, monkeypatch):
    """Procrastinate in a schema that is not the first on the search path."""
    monkeypatch.setenv("JOBCTL_URL", postgres_url)
    with psycopg.connect(postgres_url, autocommit=True) as db:
        db.execute("CREATE SCHEMA shop; SET search_path = shop")
        db.execute(SchemaManager.get_schema())
        db.execute(f"ALTER DATABASE {db.info.dbname} SET search_path = public, shop")
        yield db


@pytest.fixture
def runs():
    return []


@pytest.fixture
def new_app(postgres_url, contracts, runs):
    def make(*, guarded=True, url=postgres_url, connector=None):
        connector = connector or procrastinate.PsycopgConnector(conninfo=url, min_size=1)
        app = procrastinate.App(connector=connector)
        if guarded:
            install(app, contracts)
        app.task(name="mail", aliases=["post"], retry=2)(lambda to: runs.append(to))
        app.task(name="fail")(lambda: {}["last"])
        return app

    return make


def insert(db, name, args="{}", queueing_lock=None):
    query = (
        "INSERT INTO procrastinate_jobs (queue_name, task_name, args, queueing_lock)"
        " VALUES ('default', %s, %s, %s) RETURNING id::text"
    )
    return db.execute(query, (name, args, queueing_lock)).fetchone()[0]


def work(app, **options):
    app.run_worker(wait=False, install_signal_handlers=False, listen_notify=False, **options)


def outcomes():
    return {job["id"]: (job["state"], job["reason"], job["attempts"]) for job in listed()}


def test_each_job_is_run_put_off_or_parked_with_its_cause(db, new_app, runs):
    expected = {
        insert(db, "gone"): ("quarantined", "no-handler", 0),
        insert(db, "mail", '{"to": 1, "_v": 2}'): ("quarantined", "undecodable", 0),
        insert(db, "mail", "[42]"): ("quarantined", "undecodable", 0),
        (dead := insert(db, "fail")): ("dead", "exhausted", 1),
    }
    insert(db, "post", '{"address": "old"}')
    future = insert(db, "mail", '{"to": "a", "_v": 3}')

    work(new_app())

    found = outcomes()
    assert found.pop(future) in {("scheduled", None, 0), ("ready", None, 0)}
    assert (found, runs) == (expected, ["old"])
    assert counts("--state", "dead") == {("fail", 1, "dead"): 1}
    assert "KeyError: 'last'" in jobctl("show", dead, "--json").json["job"]["error"]
    assert "Traceback" in jobctl("show", dead, "--json").out

    db.execute("UPDATE jobctl_parked SET put_off_at = put_off_at - interval '1 hour'")
    db.execute("UPDATE procrastinate_jobs SET scheduled_at = NULL")
    work(new_app())
    assert outcomes()[future] == ("quarantined", "future-version", 0)

    assert jobctl("requeue", "--force", "--yes").code == 0
    assert outcomes()[future] == ("ready", None, 0)


def test_a_record_goes_with_its_job_and_explains_one_parking(db, new_app):
    job_id = insert(db, "gone")
    work(new_app())
    before = listed()

    assert jobctl("discard", "--yes", "--archive", "saved.jsonl", "--id", job_id).code == 0
    assert db.execute("SELECT count(*) FROM jobctl_parked").fetchone() == (0,)
    assert jobctl("restore", "saved.jsonl").code == 0
    assert listed() == before

    assert jobctl("requeue", "--force", "--yes", "--reset-attempts").code == 0
    work(new_app(guarded=False))
    assert outcomes() == {job_id: ("failed", None, 1)}


def test_the_tables_of_the_released_guard_are_read_and_added_to(db, new_app):
    gone, dead, put_off = (insert(db, name) for name in ("gone", "fail", "fail"))
    db.execute(f"UPDATE procrastinate_jobs SET status = 'failed' WHERE id <> {put_off}")
    db.execute(f"UPDATE procrastinate_jobs SET scheduled_at = '2999-01-01' WHERE id = {put_off}")
    db.execute((Path(__file__).parent / "released/procrastinate-1.sql").read_text())
    new = insert(db, "gone")

    work(new_app())

    assert {job_id: found[:2] for job_id, found in outcomes().items()} == {
        **dict.fromkeys((gone, new), ("quarantined", "no-handler")),
        dead: ("dead", "exhausted"),
        put_off: ("scheduled", None),
    }
    assert "shop/tasks.py" in jobctl("show", dead, "--json").json["job"]["traceback"]
    traffic = jobctl("status", "--json").json["traffic"]
    assert [each["dequeued"] for each in traffic if each["wire_name"] == "gone"] == [2]


def test_a_future_version_whose_twin_waits_is_parked(db, new_app):
    job_id = insert(db, "mail", '{"_v": 3}')
    twin = insert(db, "mail", '{"_v": 3}', "lock")
    db.execute(f"UPDATE procrastinate_jobs SET scheduled_at = 'tomorrow' WHERE id = {twin}")
    # The twin is deferred while the first is being looked at.
    db.execute(
        "CREATE FUNCTION lock() RETURNS trigger LANGUAGE plpgsql AS"
        " $$ BEGIN NEW.queueing_lock = 'lock'; RETURN NEW; END $$;"
        " CREATE TRIGGER lock BEFORE UPDATE ON procrastinate_jobs"
        " FOR EACH ROW EXECUTE FUNCTION lock()"
    )

    work(new_app())

    assert outcomes()[job_id] == ("quarantined", "future-version", 0)


def test_short_lived_producers_stamp_and_count(db, new_app):
    async def defer(app):
        async with app.open_async():
            await app.tasks["mail"].batch_defer_async({"to": "a"}, {"to": "b"})
            await app.tasks["mail"].defer_async(address="a", _v=1)
            await app.tasks["mail"].defer_async(to="c")

    asyncio.run(defer(new_app()))
    with new_app().open() as app:
        for _ in range(3):
            app.tasks["mail"].defer(to="d")

    stamps = db.execute("SELECT args->'_v' FROM procrastinate_jobs ORDER BY id").fetchall()
    assert [stamp for (stamp,) in stamps] == [2, 2, None, 2, 2, 2, 2]
    traffic = jobctl("status", "--json").json["traffic"]
    assert {each["version"]: each["enqueued"] for each in traffic} == {1: 1, 2: 6}


def test_grants_carry_over_and_a_role_that_cannot_create_is_told(db, new_app, postgres_url):
    role = f"role_{uuid.uuid4().hex[:8]}"
    db.execute(f"CREATE ROLE {role} LOGIN; GRANT USAGE ON SCHEMA shop TO {role}")
    db.execute(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA shop TO {role}")
    db.execute(f"GRANT USAGE ON ALL SEQUENCES IN SCHEMA shop TO {role}")
    url = postgres_url.replace("postgres@", f"{role}@")

    with new_app(url=url).open() as app:
        job_id = app.configure_task("gone").defer()
    with pytest.raises(StoreError, match="may create tables"):
        work(new_app(url=url))
    with new_app().open() as app:
        app.tasks["fail"].defer()
    work(new_app(url=url))

    [job] = listed("--url", url, "--state", "quarantined")
    assert job["id"] == str(job_id)


def test_doctor_prints_the_grants_that_the_guards_tables_need(db, new_app, postgres_url):
    work(new_app())
    role = f"role_{uuid.uuid4().hex[:8]}"
    db.execute(f"CREATE ROLE {role} LOGIN; GRANT USAGE ON SCHEMA shop TO {role}")

    result = jobctl("doctor", "--url", postgres_url.replace("postgres@", f"{role}@"))

    assert 'GRANT SELECT ON "shop"."jobctl_guard"' in " ".join(result.out.split())


def test_the_set_up_waits_for_no_open_transaction(db, new_app, postgres_url):
    job_id = insert(db, "gone")
    with psycopg.connect(postgres_url) as slow:
        insert(slow, "fail")
        work(new_app())
        assert outcomes() == {job_id: ("quarantined", "no-handler", 0)}


def recorded(db):
    return {job_id for (job_id,) in db.execute("SELECT job_id::text FROM jobctl_parked")}


def test_the_applications_clean_up_takes_the_dead_and_leaves_the_quarantined(db, new_app):
    quarantined, _, failed_since = insert(db, "gone"), insert(db, "fail"), insert(db, "gone")
    work(new_app())
    assert jobctl("requeue", "--id", failed_since, "--force", "--yes").code == 0
    work(new_app(guarded=False))
    db.execute("UPDATE procrastinate_events SET at = at - interval '2 hours'")
    recent = insert(db, "fail")
    insert(db, "procrastinate.builtin_tasks.remove_old_jobs", CLEAN_UP)

    work(new_app())

    assert outcomes().keys() == recorded(db) == {quarantined, recent}


def test_deleting_every_job_spares_only_the_quarantined(db, new_app):
    job_id, _ = insert(db, "gone"), insert(db, "fail")

    work(new_app(), delete_jobs="always")

    assert outcomes().keys() == recorded(db) == {job_id}


def test_a_worker_removes_the_records_of_jobs_that_finished_or_went(db, new_app):
    kept, deleted, finished = (insert(db, "gone") for _ in range(3))
    work(new_app())
    db.execute(f"DELETE FROM procrastinate_jobs WHERE id = {deleted}")
    db.execute(f"UPDATE procrastinate_jobs SET status = 'succeeded' WHERE id = {finished}")

    work(new_app())

    assert recorded(db) == {kept}


def test_past_its_limit_a_dead_job_is_only_failed(db, new_app, monkeypatch):
    monkeypatch.setattr(queries, "MOST_DEAD_RECORDS", 2)
    ids = [insert(db, name) for name in ("gone", "fail", "fail", "fail", "gone")]

    work(new_app())

    states = [outcomes()[job_id][0] for job_id in ids]
    assert states == ["quarantined", "dead", "dead", "failed", "quarantined"]


def test_past_its_limit_a_new_name_is_counted_among_the_others(db, new_app):
    insert(db, "fail")
    work(new_app())
    db.execute(
        "INSERT INTO jobctl_traffic SELECT n, 1, 0, 0 FROM generate_series(2, %s::int) n",
        [MOST_NAMES],
    )
    for name in ("fail", "new", "newer", "newest"):
        insert(db, name)

    work(new_app())

    counted = db.execute("SELECT wire_name, dequeued FROM jobctl_traffic WHERE dequeued > 0")
    assert dict(counted.fetchall()) == {"fail": 2, OTHER_NAMES: 3}


def test_a_job_fails_as_it_would_bare_when_the_guards_writes_fail(db, new_app, runs):
    work(new_app())
    for table in ("jobctl_parked", "jobctl_traffic"):
        db.execute(f"ALTER TABLE {table} ADD CONSTRAINT broken CHECK (false)")
    with new_app().open() as app:
        app.tasks["mail"].defer(to="a")
        job_id = app.tasks["fail"].defer()

    work(new_app())

    assert (outcomes(), runs) == ({str(job_id): ("failed", None, 1)}, ["a"])


def test_counts_do_not_follow_an_app_to_another_connector(db, new_app):
    with new_app().open() as app:
        with app.replace_connector(InMemoryConnector()):
            for _ in range(3):
                app.tasks["mail"].defer(to="a")
        app.tasks["fail"].defer()

    assert db.execute("SELECT wire_name, enqueued FROM jobctl_traffic").fetchall() == [("fail", 1)]


def test_a_verdict_and_a_worker_agree_on_an_alias_of_the_registry(db, new_app, runs, monkeypatch):
    monkeypatch.setitem(
        sys.modules, "shop", SimpleNamespace(app=new_app(), bare=new_app(guarded=False))
    )
    insert(db, "handlers.mail", '{"address": "old"}')

    verdicts = [listed("--registry", f"shop:{name}")[0]["verdict"] for name in ("app", "bare")]
    work(new_app())

    assert (verdicts, runs) == (["ok", "no-handler"], ["old"])


def test_an_async_job_under_an_alias_of_the_registry_can_be_aborted(db, new_app):
    app = new_app()
    del app.tasks["mail"], app.tasks["post"]

    @app.task(name="mail", pass_context=True)
    async def _(context, to):
        await app.job_manager.cancel_job_by_id_async(context.job.id, abort=True)
        await asyncio.sleep(60)

    insert(db, "handlers.mail", '{"address": "old"}')
    work(app, abort_job_polling_interval=0.05)

    assert db.execute("SELECT status FROM procrastinate_jobs").fetchall() == [("aborted",)]


def test_a_periodic_task_is_seen_with_the_version_that_it_writes(db, new_app):
    app = new_app()
    for name in ("mail", "fail"):
        app.periodic(cron="0 0 * * *", task_kwargs={"to": "a"})(app.tasks[name])

    assert {each.wire_name: each.version for each in read(app).schedules} == {"mail": 2, "fail": 1}
    db.execute("INSERT INTO procrastinate_periodic_defers (task_name) VALUES ('mail')")
    assert [each["version"] for each in jobctl("status", "--json").json["schedules"]] == [None]


def test_a_guarded_app_brings_its_registry(new_app, contracts):
    for sources in ([new_app()], [new_app(), contracts]):
        [ruling] = combine(sources).check([Job.bare("mail", 2, '{"to": "a", "_v": 2}')])
        assert ruling.verdict == "ok"


def test_a_newer_format_is_refused(db, new_app):
    work(new_app())
    db.execute("INSERT INTO jobctl_guard VALUES (2)")

    result = jobctl("status")

    assert (result.code, "Upgrade jobctl" in result.text) == (3, True)


def test_an_applications_own_tests_need_no_database(new_app, runs):
    app = new_app(connector=InMemoryConnector())
    app.tasks["mail"].defer(to="a")
    app.configure_task("gone").defer()

    work(app)

    assert runs == ["a"]
    assert [job["status"] for job in app.connector.jobs.values()] == ["succeeded", "failed"]


def test_install_is_loud_about_what_it_cannot_guard(new_app, monkeypatch):
    with pytest.raises(UsageError, match="already installed"):
        install(new_app())
    with pytest.raises(UsageError, match="PROCRASTINATE_ON_APP_READY"):
        install(procrastinate.Blueprint())
    monkeypatch.delattr(Worker, "_persist_job_status")
    with pytest.raises(UsageError, match="lacks _persist_job_status"):
        new_app()
