"""One Procrastinate application, bare and guarded. Each scenario is a task of the same name."""

import asyncio
import functools
import logging
import random
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import procrastinate
import psycopg
import pydantic
import pytest
from procrastinate.exceptions import AlreadyEnqueued, JobAborted
from procrastinate.schema import SchemaManager

import jobctl
from jobctl.guards.procrastinate import install
from tests.differential.compare import compare
from tests.support.guard_state import fresh_guard_state  # noqa: F401
from tests.support.procrastinate_releases import needs_guard, since
from tests.support.servers import wait_for
from tests.support.workers import forked

pytestmark = [pytest.mark.slow, needs_guard]

WORKER = {"install_signal_handlers": False, "fetch_job_polling_interval": 0.05}


def new_registry(before_upcast=lambda: None):
    registry = jobctl.Registry()
    for name in ("upcast", "decodes", "refused", "newer", "slow-upcast"):

        @registry.payload(name, version=2, aliases=[f"old-{name}"])
        class Amount(pydantic.BaseModel):
            cents: int

        @registry.upcaster(name, 1)
        def _(old):
            before_upcast()
            return {"cents": old["cents"] * 100}

    for name in ("contract", "waits", "tenant-with-contract"):

        @registry.payload(name, aliases=[f"old-{name}"])
        class Plain(pydantic.BaseModel):
            n: int

    return registry


class Site:
    """A database, an app on a pool of one, and what was seen of each scenario."""

    def __init__(self, url, is_guarded, registry):
        self.url, self.is_guarded, self.registry = url, is_guarded, registry
        self.seen = defaultdict(list)
        self.db = psycopg.connect(url, autocommit=True)
        self.db.execute(SchemaManager.get_schema())
        # Without `kwargs`, older releases cannot listen beside psycopg-pool 3.3.
        self.app = self.new_app(procrastinate.PsycopgConnector(conninfo=url, min_size=1, kwargs={}))

    def new_app(self, connector):
        app = procrastinate.App(connector=connector)
        if self.is_guarded:
            install(app, self.registry)
        return app

    def task(self, name, **options):
        return self.app.task(name=name, **options)

    def store(self, name, args):
        """As a producer of an earlier release did."""
        self.db.execute(
            "INSERT INTO procrastinate_jobs (queue_name, task_name, args)"
            " VALUES ('default', %s, %s)",
            (name, psycopg.types.json.Jsonb(args)),
        )

    def connections(self):
        others = "datname = current_database() AND backend_type = 'client backend'"
        query = f"SELECT count(*) - 1 FROM pg_stat_activity WHERE {others}"
        return self.db.execute(query).fetchone()[0]

    def observed(self):
        """What ran, and then each job's row and events."""
        rows = self.db.execute(
            "SELECT task_name, args - 'timestamp', status, attempts, queue_name, priority, lock,"
            " (SELECT string_agg(type::text, ' ' ORDER BY id) FROM procrastinate_events"
            "  WHERE job_id = j.id AND type <> 'scheduled')"
            " FROM procrastinate_jobs j ORDER BY id"
        )
        for name, *row in rows:
            self.seen[name].append(tuple(row))
        return dict(self.seen)


def row(args, status, attempts, events):
    return (args, status, attempts, "default", 0, None, f"deferred started {events}")


@pytest.fixture
def both(postgres):
    @contextmanager
    def site(is_guarded, registry):
        made = Site(postgres.new_database(), is_guarded, registry)
        with made.db:
            yield made
        postgres.drop_database(made.url)

    def run(application, expected, registry=new_registry):
        observations = []
        for is_guarded in (False, True):
            with site(is_guarded, registry()) as each:
                application(each)
                observations.append(each.observed())
        compare(*observations, expected)

    return run


def everyday_tasks(site):
    seen = site.seen

    def with_user(function):
        @functools.wraps(function)
        def wrapper(**kwargs):
            return function(user=f"user {kwargs.pop('user_id')}", **kwargs)

        return wrapper

    class Elsewhere(procrastinate.BaseRetryStrategy):
        def get_retry_decision(self, *, exception, job):
            seen["strategy"].append((repr(exception), job.attempts, job.task_kwargs))
            return None if job.attempts else procrastinate.RetryDecision(queue="slow", priority=3)

    @site.task("sync")
    def _(n, tags=()):
        seen["sync"].append((n, tags))

    @site.task("async")
    async def _(**kwargs):
        seen["async"].append(kwargs)

    @site.task("contract", pass_context=True, aliases=["native-alias"])
    def _(context, n):
        job = context.job
        seen[job.task_name].append((n, job.task_kwargs, job.attempts, context.task.name))

    @site.task("decorated")
    @with_user
    def _(user, n):
        seen["decorated"].append((user, n))

    @site.task("flaky", retry=2, pass_context=True)
    def _(context, items):
        items.append(context.job.attempts)
        seen["flaky"].append(items)
        if context.job.attempts < 2:
            raise ConnectionError

    @site.task("doomed", retry=procrastinate.RetryStrategy(max_attempts=1))
    async def _():
        seen["doomed"].append("ran")
        raise ValueError("\0 \ud800")

    @site.task("own-type-error", retry=1)
    @with_user
    def _(user):
        seen["own-type-error"].append(user)
        (lambda: None)(user=user)

    @site.task("strategy", retry=Elsewhere())
    def _(n):
        raise KeyError(n)

    @site.task("gives-up", retry=3)
    def _():
        raise JobAborted

    @site.task("locked", lock="one")
    async def _(n):
        seen["locked"].append(("began", n))
        await asyncio.sleep(0)
        seen["locked"].append(("ended", n))

    @site.task("once", queueing_lock="one")
    def _():
        seen["once"].append("ran")

    @site.task("parent")
    def _():
        site.app.tasks["sync"].defer(n="from a task")


def defer_everyday_tasks(site):
    tasks = site.app.tasks
    with site.app.open():
        tasks["sync"].batch_defer({"n": 1}, {"n": 2, "tags": [None]})
        tasks["async"].configure(priority=9, queue="fast").defer(anything={"nested": 1})
        tasks["contract"].defer(n=1)
        site.store("native-alias", {"n": 2})
        tasks["decorated"].defer(user_id=7, n=1)
        tasks["own-type-error"].defer(user_id=7)
        tasks["flaky"].defer(items=[])
        tasks["strategy"].defer(n=1)
        tasks["locked"].batch_defer({"n": 1}, {"n": 2})
        for name in ("doomed", "gives-up", "once", "parent"):
            tasks[name].defer()
        with pytest.raises(AlreadyEnqueued):
            tasks["once"].defer()


@pytest.mark.parametrize("delete_jobs", ["never", "successful", "always"])
def test_everyday_tasks_run_retry_and_expire_as_they_do_bare(both, delete_jobs):
    def application(site):
        everyday_tasks(site)
        defer_everyday_tasks(site)
        site.app.run_worker(wait=False, delete_jobs=delete_jobs, **WORKER)
        site.app.run_worker(wait=False, delete_jobs=delete_jobs, **WORKER)
        assert len(site.seen["flaky"]) == len(site.seen["sync"]) == 3

    both(application, {})


def test_without_a_registry_a_version_keyword_is_the_applications_own(both):
    def application(site):
        everyday_tasks(site)
        with site.app.open():
            site.app.tasks["async"].batch_defer({"_v": 3}, {"_v": "draft"}, {"_v": 1})
        site.app.run_worker(wait=False, **WORKER)
        assert site.seen["async"] == [{"_v": 3}, {"_v": "draft"}, {"_v": 1}]

    both(application, {}, registry=lambda: None)


def test_what_differs_is_what_the_manual_lists(both):
    def application(site):
        everyday_tasks(site)

        @site.task("upcast", retry=1)
        def _(cents):
            site.seen["cents"].append(cents)
            if site.seen["cents"] == [cents]:
                raise ConnectionError

        @site.task("decodes")
        def _(**payload):
            site.seen["decodes"].append(site.registry.decode("decodes", payload).cents)

        for name in ("refused", "newer"):
            site.task(name)(lambda cents: None)
        with site.app.open():
            with suppress(jobctl.Undecodable):
                site.app.tasks["refused"].defer(cents="many")
            site.seen["refused"].append("tried")
            site.app.tasks["newer"].configure(schedule_in={"days": 1}).defer(cents=1)
        site.store("old-upcast", {"cents": 5})
        site.store("old-contract", {"n": 1})
        site.store("decodes", {"cents": 5})
        site.store("gone", {})
        site.store("flaky", {"things": []})
        site.store("decorated", {"user_id": 7, "number": 1})
        site.seen["cents"], site.seen["contract"] = [], []
        for _ in range(3):
            site.app.run_worker(wait=False, **WORKER)
        site.seen["cents"].append("end"), site.seen["contract"].append("end")

    retried = "deferred_for_retry started succeeded"
    both(
        application,
        {
            "cents": ("upcast", [500, 500, "end"]),
            "old-upcast": ("alias", [row({"cents": 5}, "succeeded", 2, retried)]),
            "contract": ("alias", [(1, {"n": 1}, 0, "contract"), "end"]),
            "old-contract": ("alias", [row({"n": 1}, "succeeded", 1, "succeeded")]),
            "refused": ("refused-enqueue", ["tried"]),
            "newer": (
                "stamp",
                [({"cents": 1, "_v": 2}, "todo", 0, "default", 0, None, "deferred")],
            ),
            "gone": ("quarantine", [row({}, "failed", 0, "failed")]),
            "flaky": ("quarantine", [row({"things": []}, "failed", 0, "failed")]),
            "decorated": ("quarantine", [row({"user_id": 7, "number": 1}, "failed", 0, "failed")]),
        },
    )


@since(3, 9, "Middleware")
def test_middleware_may_add_and_remove_arguments(both):
    def application(site):
        async def takes_the_tenant(call_next, context, worker):
            site.seen[context.job.task_name].append(context.job.task_kwargs.pop("tenant"))
            return await call_next()

        def adds_a_session(call_next, context, worker):
            context.job.task_kwargs["session"] = "open"
            return call_next()

        def passing_error(call_next, context, worker):
            if not context.job.attempts:
                raise TypeError("the middleware's own")
            return call_next()

        def handler(name):
            return lambda n, session: site.seen[name].append((n, session))

        for name, more in (("tenant", [passing_error]), ("tenant-with-contract", [])):
            site.task(name, retry=1, task_middleware=[adds_a_session, *more])(handler(name))
        site.task("misfit")(lambda n: None)
        with site.app.open():
            for name in ("tenant", "tenant-with-contract"):
                site.app.tasks[name].defer(n=1, tenant="acme")
            site.app.tasks["misfit"].defer(m=1, tenant="acme")
        for _ in range(2):
            site.app.run_worker(wait=False, worker_middleware=[takes_the_tenant], **WORKER)
        assert site.seen["tenant"][-1] == site.seen["tenant-with-contract"][-1] == (1, "open")

    misfit = ["acme", row({"m": 1, "tenant": "acme"}, "failed", 0, "failed")]
    both(application, {"misfit": ("quarantine", misfit)})


def test_aborts_a_shutdown_and_periodic_tasks(both):
    upcasting, may_go_on = threading.Event(), threading.Event()

    def before_upcast():
        upcasting.set()
        assert may_go_on.wait(60)

    async def until(condition):
        await asyncio.to_thread(wait_for, condition)

    async def serve(site):
        app, began, ticks = site.app, set(), []

        async def wait(context, **_):
            began.add(context.job.id)
            await asyncio.Event().wait()

        site.task("waits", pass_context=True, retry=1)(wait)
        site.task("slow-upcast", pass_context=True)(wait)

        @app.periodic(cron="0 0 1 1 *", task_kwargs={"n": 1})
        @site.task("periodic")
        async def _(timestamp, n):
            ticks.append((timestamp, n))

        app.periodic_defaults["max_delay"] = float("inf")
        site.store("slow-upcast", {"cents": 5})
        async with app.open_async():
            ids = await app.tasks["waits"].batch_defer_async({"n": 1}, {"n": 2})
            worker = app._worker(concurrency=4, shutdown_graceful_timeout=0, **WORKER)
            running = asyncio.create_task(worker.run())
            await until(lambda: began >= {*ids} and ticks and (1 in began or upcasting.is_set()))
            site.seen["connections"].append(
                await asyncio.to_thread(wait_for, all_connections(site))
            )
            for job_id in (1, ids[0]):
                await app.job_manager.cancel_job_by_id_async(job_id, abort=True)
            # Under the guard, the first is aborted while its upcaster is at work.
            await until(lambda: 1 in worker._job_ids_to_abort or not site.is_guarded)
            if site.is_guarded:
                may_go_on.set()
            await until(lambda: len(worker._running_jobs) == 1)
            worker.stop()
            await running
        site.seen["periodic"] += ticks

    def all_connections(site):
        """The pool's one and the listener, and under the guard one for the worker's record."""
        return lambda: site.connections() == 2 + site.is_guarded

    both(lambda site: asyncio.run(serve(site)), {}, lambda: new_registry(before_upcast))


def test_a_worker_class_of_the_applications_own_is_kept(both):
    def application(site):
        from procrastinate.worker import Worker

        class Traced(Worker):
            async def _process_job(self, context):
                site.seen["traced"].append(context.job.task_name)
                await super()._process_job(context)

        class App(procrastinate.App):
            def _worker(self, **options):
                return Traced(self, **options)

        site.app = App(connector=site.app.connector)
        if site.is_guarded:
            install(site.app)
        everyday_tasks(site)
        site.store("sync", {"n": 1})
        site.app.run_worker(wait=False, **WORKER)
        assert site.seen["traced"] == ["sync"]

    both(application, {})


def psycopg_pool_of_one(url):
    return procrastinate.SyncPsycopgConnector(conninfo=url, min_size=1, timeout=5)


def psycopg2_pool_of_one(url):
    pytest.importorskip("psycopg2")
    from procrastinate.contrib.psycopg2 import Psycopg2Connector

    return Psycopg2Connector(dsn=url, maxconn=1)


def sqlalchemy_pool_of_one(url):
    pytest.importorskip("psycopg2")
    from procrastinate.contrib.sqlalchemy import SQLAlchemyPsycopg2Connector

    url = url.replace("postgresql:", "postgresql+psycopg2:")
    return SQLAlchemyPsycopg2Connector(dsn=url, pool_size=1, max_overflow=0)


@pytest.mark.parametrize(
    "connector", [psycopg_pool_of_one, psycopg2_pool_of_one, sqlalchemy_pool_of_one]
)
def test_a_busy_producer_keeps_its_pool_of_one(both, connector):
    def application(site):
        counted = "SELECT coalesce(sum(enqueued), 0) FROM jobctl_traffic"
        with site.new_app(connector(site.url)).open() as app:
            deferrer, sent = app.configure_task("busy"), 0
            # For as long as it takes the guard to write some counts beside the defers.
            while sent < 3 or (site.is_guarded and site.db.execute(counted).fetchone()[0] < 2):
                deferrer.defer()
                sent += 1
            site.seen["pool"].append(wait_for(lambda: site.connections() == 1))
        if site.is_guarded:
            wait_for(lambda: site.db.execute(counted).fetchone() == (sent,))
        site.db.execute("DELETE FROM procrastinate_jobs WHERE id > 3")
        site.seen["closed"].append(wait_for(lambda: site.connections() == 0))

    both(application, {})


@since(3, 8, "A defer on the caller's connection")
def test_a_defer_follows_the_callers_transaction(both):
    def application(site):
        with site.new_app(psycopg_pool_of_one(site.url)).open() as app:
            for name, keep in (("rolled-back", False), ("committed", True)):
                with (
                    app.connector.pool.connection() as held,
                    held.transaction(force_rollback=not keep),
                ):
                    app.configure_task(name, connection=held).defer()
                    own = "SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid()"
                    own += " AND relation::regclass::text LIKE 'jobctl%'"
                    site.seen[name].append(held.execute(own).fetchone())

    both(application, {})


JOBS = 40


def note(what, number):
    with open(what, "a") as file:
        print(number, file=file)


def noted(what):
    return [int(line) for line in Path(what).read_text().split("\n")[:-1]]


def add_timed_jobs(site, chance, *, has_endless_job):
    """Store jobs that note their start and their return. A third of them then fail."""

    @site.task("timed", retry=1)
    async def _(number, seconds):
        note("began", number)
        await asyncio.sleep(seconds)
        note("returned", number)

    @site.task("timed-failure")
    async def _(number, seconds):
        note("began", number)
        await asyncio.sleep(seconds)
        raise KeyError

    for what in ("began", "returned"):
        Path(what).write_text("")
    site.store("timed", {"number": 0, "seconds": 3600 if has_endless_job else 0})
    for number in range(1, JOBS):
        name = "timed" if number % 3 else "timed-failure"
        site.store(name, {"number": number, "seconds": chance.uniform(0, 0.1)})


def observe_the_shutdown(site, *, is_orderly):
    """Replace the rows, which depend on the moment, by what must hold at any moment."""
    query = "DELETE FROM procrastinate_jobs RETURNING (args->'number')::int, status::text"
    status = dict(site.db.execute(query).fetchall())
    began, returned = noted("began"), set(noted("returned"))
    site.seen["lost"].append(JOBS - len(status))
    site.seen["run twice"].append(len(began) - len(set(began)))
    site.seen["offered again"].append({n for n in returned if status[n] in ("todo", "failed")})
    if is_orderly:
        site.seen["left running"].append({n for n in status if status[n] == "doing"})
        site.seen["workers"] += site.db.execute("SELECT count(*) FROM procrastinate_workers")
    site.seen["connections"].append(wait_for(lambda: site.connections() == 0))


@contextmanager
def guard_tables_locked(site):
    with psycopg.connect(site.url) as holder:
        if site.is_guarded:
            holder.execute("LOCK jobctl_guard, jobctl_traffic, jobctl_workers")
        yield


@pytest.mark.parametrize("kind", ["warm", "aborting", "cold"])
@pytest.mark.parametrize(("seed", "is_locked"), [(1, False), (2, True)])
def test_a_guarded_worker_stops_at_a_signal_as_a_bare_one_does(both, kind, seed, is_locked):
    """One signal waits for the jobs, or aborts them after a timeout. A second ends the process."""

    def serve(app):
        logging.basicConfig(filename="log", filemode="w", level=logging.INFO, force=True)
        app.run_worker(concurrency=4, shutdown_graceful_timeout=0 if kind == "aborting" else None)

    def application(site):
        chance = random.Random(seed)
        add_timed_jobs(site, chance, has_endless_job=kind != "warm")
        begun = chance.randint(1, JOBS // 2)
        with forked(serve, site.app) as worker, ExitStack() as stack:
            wait_for(lambda: len(noted("began")) >= begun)
            if is_locked:
                stack.enter_context(guard_tables_locked(site))
            time.sleep(chance.uniform(0, 0.1))
            worker.terminate()
            if kind == "cold":
                wait_for(lambda: "Stop requested" in Path("log").read_text())
                time.sleep(chance.uniform(0, 0.1))
                worker.terminate()
            worker.join(60)
            site.seen["exit code"].append(worker.exitcode)
        observe_the_shutdown(site, is_orderly=kind != "cold")

    both(application, {})


@pytest.mark.parametrize("seed", range(4))
def test_a_cancelled_worker_leaves_what_a_bare_one_does(both, seed):
    async def serve(site, chance):
        async with site.app.open_async():
            before = asyncio.all_tasks()
            running = asyncio.create_task(site.app.run_worker_async(concurrency=4, **WORKER))
            begun = chance.randint(1, JOBS // 2)
            await asyncio.to_thread(wait_for, lambda: len(noted("began")) >= begun)
            await asyncio.sleep(chance.uniform(0, 0.05))
            running.cancel()
            with pytest.raises(asyncio.CancelledError):
                await running
            async with site.app.connector.pool.connection():
                pass  # its only connection is free
            left = [repr(task) for task in asyncio.all_tasks() - before]
            site.seen["tasks left"].append([each for each in left if "jobctl" in each])

    def application(site):
        chance = random.Random(seed)
        add_timed_jobs(site, chance, has_endless_job=False)
        asyncio.run(serve(site, chance))
        observe_the_shutdown(site, is_orderly=True)

    both(application, {})


@since(3, 10, "Keeping a stop that comes during the start")
def test_a_stop_during_the_start_is_not_forgotten(both):
    async def serve(site):
        async with site.app.open_async():
            worker = site.app._worker(**WORKER)
            running = asyncio.create_task(worker.run())
            await asyncio.sleep(0)
            worker.stop()
            done, _ = await asyncio.wait([running], timeout=30)
            site.seen["stopped"].append(bool(done))

    both(lambda site: asyncio.run(serve(site)), {})
