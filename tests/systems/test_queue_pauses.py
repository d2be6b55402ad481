"""A pause beside each system's own, with the grants that it needs."""

import pytest
import redis

from jobctl.model import State
from tests.contract.test_queues import change, rows
from tests.harnesses.backwave import BackWave
from tests.harnesses.celery import HARNESSES as CELERY
from tests.harnesses.headgate import OnPostgres, OnRedis
from tests.harnesses.river import River
from tests.harnesses.rq import HARNESSES as RQ
from tests.support.command import jobctl
from tests.support.servers import Redis, wait_for
from tests.support.sql import documented_grants, new_role
from tests.support.workers import RECORDED


def test_river_hears_what_its_own_client_would_send(point_at, postgres_url):
    river = point_at(River(postgres_url, "jobs"))
    river.sql("INSERT INTO river_queue (name) VALUES ('theirs'), ('ours')")
    river.sql('LISTEN "jobs.river_control"')

    river.native("pause", queue="theirs")
    change("pause", "ours")
    change("resume", "ours")

    heard = river.sql.connection.notifies(timeout=60, stop_after=3)
    assert [each.payload for each in heard] == [
        '{"action":"pause","queue":"theirs"}',
        '{"action":"pause","queue":"ours"}',
        '{"action":"resume","queue":"ours"}',
    ]
    assert {name: each["paused"] for name, each in rows().items()} == {
        "theirs": True,
        "ours": False,
    }


@pytest.mark.slow
def test_a_running_river_client_heeds_a_pause(point_at, postgres_url):
    river = point_at(River(postgres_url))
    with river.worker() as runs:
        river.enqueue(RECORDED, [{}])
        wait_for(runs)
        change("pause", "default")

        def is_left_waiting():
            """The client hears of the pause a moment later, and polls every 20 ms."""
            [job_id] = river.enqueue(RECORDED, [{}])
            for _ in range(5):
                jobctl("status")
            return river.row(job_id)["state"] == "available" and job_id

        held = wait_for(is_left_waiting)
        change("resume", "default")
        wait_for(lambda: held in dict(runs()))


def test_river_without_its_table_of_queues_is_told_to_migrate(point_at, postgres_url):
    point_at(River(postgres_url, version=3))

    assert "migrations" in jobctl("pause", "default", "--yes").err


@pytest.mark.parametrize("harness", [River, OnPostgres, BackWave], ids=lambda each: each.system)
def test_a_role_is_told_the_grants_that_a_pause_needs(point_at, postgres_url, harness):
    queue = point_at(harness(postgres_url))
    queue.add(State.READY, "send-email", [{}])
    reader = ("--url", new_role(queue.sql, *documented_grants(queue.system)[0]))

    refused = jobctl("pause", "default", "--yes", *reader)
    assert (refused.code, rows()["default"]["paused"]) == (3, False)
    queue.sql(refused.text.partition("Run: ")[2])

    assert change("pause", "default", *reader)
    assert change("resume", "default", *reader)


def test_a_pause_that_a_role_cannot_see_is_unknown(point_at, postgres_url):
    river = point_at(River(postgres_url))
    river.add(State.READY, "send-email", [{}])
    jobs_only = ("--url", new_role(river.sql, "SELECT ON river_job, river_migration"))

    shown = jobctl("queues", "--json", *jobs_only).json

    assert [each["paused"] for each in shown["queues"]] == [None]
    assert "Grant SELECT on river_queue" in jobctl("resume", "default", "--yes", *jobs_only).err


@pytest.mark.parametrize("harness", [OnPostgres, OnRedis], ids=lambda each: each.engine)
def test_headgate_is_left_as_its_own_pause_leaves_it(point_at, request, harness):
    queue = point_at(harness(request.getfixturevalue(f"{harness.engine}_url")))
    queue.add(State.READY, "send-email", [{}])
    change("pause", "unused", "--force")
    ours = queue.snapshot()

    change("resume", "unused")
    assert queue.snapshot() != ours
    queue.native("pause_queue", queue="unused")

    assert queue.snapshot() == ours
    assert rows()["unused"]["paused"]


@pytest.mark.parametrize("engine", ["postgres", "sqlite"])
def test_backwave_audits_a_pause_and_keeps_the_limit(point_at, request, engine):
    queue = point_at(BackWave(request.getfixturevalue(f"{engine}_url")))
    queue.run("INSERT INTO @queue_limits (queue, max_concurrent) VALUES ('mail', 7)")

    for command in ("pause", "pause", "resume"):
        change(command, "mail")

    audit = queue.run("SELECT actor, action, target FROM @operator_audit ORDER BY sequence")
    assert audit == [("jobctl", 3, "mail"), ("jobctl", 4, "mail")]
    assert queue.run("SELECT max_concurrent FROM @queue_limits") == [(7,)]


def test_a_replica_shows_the_plan_and_refuses_the_pause(point_at):
    with Redis("--repl-diskless-sync-delay", "0") as primary:
        point_at(OnRedis(primary.url())).add(State.READY, "send-email", [{}])
        with Redis("--replicaof", "127.0.0.1", str(primary.port)) as replica:
            words = ("pause", "default", "--url", replica.url())
            assert wait_for(lambda: "primary" in jobctl(*words, "--dry-run").out)
            refused = jobctl(*words, "--yes")

    assert (refused.code, "replica" in refused.err) == (3, True)


def test_suspended_rq_workers_pause_every_queue_and_an_empty_one_is_listed(point_at, redis_url):
    from rq.suspension import suspend

    queue = point_at(RQ[0](redis_url))
    queue.add(State.READY, "send-email", [{}], queue="empty")
    queue.work()
    queue.add(State.READY, "send-email", [{}])
    with redis.Redis.from_url(redis_url) as client:
        suspend(client)

    assert {name: each["paused"] for name, each in rows().items()} == {
        "empty": True,
        "default": True,
    }
    assert "rq resume" in jobctl("status").text
    assert jobctl("check", "--json").json["metrics"]["unserved"] == 1


def test_celery_does_not_advise_the_guard_under_a_plain_count(point_at, redis_url):
    point_at(CELERY[0](redis_url)).add(State.READY, "send-email", [{}])

    assert "guards.celery" not in jobctl("status").text + jobctl("queues").text
