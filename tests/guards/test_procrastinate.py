import asyncio
import threading
import uuid

import procrastinate
import psycopg
import pytest
from procrastinate.schema import SchemaManager
from procrastinate.testing import InMemoryConnector
from procrastinate.worker import Worker

from jobctl.errors import StoreError, UsageError
from jobctl.guards.procrastinate import install
from jobctl.sources import combine
from jobctl.systems.procrastinate.app import read
from tests.contract.shortcuts import counts, listed
from tests.support.command import jobctl
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow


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


def work(app):
    app.run_worker(wait=False, install_signal_handlers=False, listen_notify=False)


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


def test_the_set_up_gives_way_to_an_open_transaction(db, new_app, postgres_url, caplog):
    worker = threading.Thread(target=work, args=(new_app(),))
    with psycopg.connect(postgres_url) as slow:
        job_id = insert(slow, "gone")
        worker.start()
        wait_for(lambda: "wait for a transaction" in caplog.text or not worker.is_alive())
    worker.join()

    assert outcomes() == {job_id: ("quarantined", "no-handler", 0)}


def test_a_periodic_task_is_seen_with_the_version_that_it_writes(db, new_app):
    app = new_app()
    for name in ("mail", "fail"):
        app.periodic(cron="0 0 * * *", task_kwargs={"to": "a"})(app.tasks[name])

    assert {each.wire_name: each.version for each in read(app).schedules} == {"mail": 2, "fail": 1}
    db.execute("INSERT INTO procrastinate_periodic_defers (task_name) VALUES ('mail')")
    assert [each["version"] for each in jobctl("status", "--json").json["schedules"]] == [None]


def test_a_guarded_app_brings_its_registry(new_app, contracts):
    for sources in ([new_app()], [new_app(), contracts]):
        [ruling] = combine(sources).rule([("1", "mail", 2, "ready", '{"to": "a", "_v": 2}')])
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
    monkeypatch.delattr(Worker, "_persist_job_status")
    with pytest.raises(UsageError, match="lacks _persist_job_status"):
        new_app()
