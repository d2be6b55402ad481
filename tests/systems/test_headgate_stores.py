"""What differs between Headgate on Postgres and on Redis."""

import hashlib
import re

import psycopg
import pytest

from jobctl.model import State
from jobctl.systems.headgate.job_format import NATIVE_STATES
from tests.contract.shortcuts import counts, drain, emails, ids, listed
from tests.harnesses.headgate import OnPostgres, OnRedis
from tests.support.command import jobctl
from tests.support.manual import acl_rules
from tests.support.redis_keys import without_receipts
from tests.support.servers import wait_for
from tests.support.sql import documented_grants, new_role

NAME = "send-email"


@pytest.fixture
def pg(postgres_url, point_at):
    return point_at(OnPostgres(postgres_url))


@pytest.fixture
def kv(redis_url, point_at):
    return point_at(OnRedis(redis_url))


def requeue(*words):
    return jobctl("requeue", "--state", "quarantined,dead", "--force", "--yes", "--json", *words)


def assert_least_privileges(queue, reader, requeuer, discarder):
    [job_id] = queue.add(State.QUARANTINED, NAME, emails(1), tags=["x"], unique_key="k")
    queue.add_crashed(NAME, [{}])
    queue.add_schedule("resize", {})
    before = queue.snapshot()

    for words in (["status"], ["list"], ["show", job_id], ["export"], ["doctor"]):
        assert jobctl(*words, "--url", reader).code == 0, words
    assert drain(queue, NAME, "--url", reader).code == 1
    assert requeue("--dry-run", "--url", reader).json["requeued"] == 2
    assert requeue("--url", reader).code == 3
    assert re.search("cannot requeue|not requeue", jobctl("doctor", "--url", reader).text)
    assert jobctl("discard", "--yes", "--archive", "saved.jsonl", "--url", discarder).code == 0
    assert jobctl("restore", "saved.jsonl", "--url", discarder).code == 0
    assert without_receipts(queue.snapshot()) == before
    assert not re.search("cannot requeue|not requeue", jobctl("doctor", "--url", requeuer).text)
    assert requeue("--url", requeuer).json["requeued"] == 2
    queue.verify()


def test_postgres_least_privileges(pg):
    read, move, discard = documented_grants("headgate")
    roles = (read, read + move, read + move + discard)

    assert_least_privileges(pg, *(new_role(pg.sql, *grants) for grants in roles))


def test_postgres_states_are_those_of_headgates_enum(pg):
    labels = pg.sql.column("SELECT unnest(enum_range(NULL::headgate_state))::text")

    assert set(labels) == set(NATIVE_STATES)


def test_postgres_wakes_workers_on_either_channel(pg):
    pg.add(State.QUARANTINED, NAME, emails(2), queue="mail")
    channels = {"headgate_wakeup", f"headgate_wakeup_{hashlib.sha256(b'public').hexdigest()[:16]}"}
    with psycopg.connect(pg.url, autocommit=True) as listener:
        for channel in channels:
            listener.execute(f"LISTEN {channel}")

        requeue()

        heard = {(n.channel, n.payload) for n in listener.notifies(timeout=30, stop_after=2)}
    assert heard == {(channel, "mail") for channel in channels}


def test_postgres_only_reads_a_newer_schema(pg):
    pg.add(State.QUARANTINED, NAME, emails(1))
    [job_id] = pg.enqueue("resize", [{}])
    pg.sql("UPDATE headgate_schema_migration SET version = 14 WHERE version = 13")
    pg.sql("ALTER TYPE headgate_state ADD VALUE 'frozen'")
    pg.edit(job_id, state="frozen")

    assert counts() == {(NAME, 1, "quarantined"): 1, ("resize", 1, "blocked"): 1}
    assert drain(pg, "resize").code == 1
    result = requeue()
    assert result.code == 3
    assert "version 14" in result.text


@pytest.mark.parametrize("version", [1, 7])
def test_postgres_works_on_an_older_schema(postgres_url, point_at, version):
    old = point_at(OnPostgres(postgres_url, version=version))
    old.sql(
        "INSERT INTO headgate_job (ulid, kind, payload, state, fingerprint, unique_key,"
        " enqueued_at_ms, scheduled_at_ms, finalized_at_ms)"
        " VALUES ('a', 'mail', '{}', 'undecodable', 'f', 'k', 1, 1, 1)"
    )

    assert [jobctl(*words).code for words in (["show", "a"], ["doctor"])] == [0, 0]
    assert requeue().json["requeued"] == 1
    assert counts() == {("mail", 1, "ready"): 1}


@pytest.fixture
def user(kv):
    """Makes a user with the first lines of the manual's rules, and returns its URL."""
    rules, names = list(acl_rules("headgate").values()), []

    def user(count, *more):
        names.append(name := f"headgate{len(names)}")
        words = [*" ".join(rules[:count]).split(), *more]
        kv.client.execute_command("ACL", "SETUSER", name, "on", ">s3cret", *words)
        return kv.url.replace("//", f"//{name}:s3cret@")

    yield user
    kv.client.acl_deluser(*names)


def test_redis_least_privileges(kv, user):
    assert_least_privileges(kv, user(1), user(2), user(2))


def test_redis_names_a_denied_write_before_anything_changes(kv, user):
    kv.add_crashed(NAME, emails(1), unique_key="k")
    before = kv.snapshot()

    for command in ("set", "hset", "hdel", "hincrby", "sadd", "srem", "zadd", "zrem", "del"):
        result = requeue("--url", user(2, f"-{command}"))
        assert (result.code, f"+{command}" in result.text) == (3, True), result.text
    assert kv.snapshot() == before


def test_redis_wakes_workers(kv, user):
    kv.add(State.QUARANTINED, NAME, emails(2), queue="mail")
    with kv.client.pubsub() as listener:
        listener.subscribe("headgate:wake")
        assert wait_for(listener.get_message)["type"] == "subscribe"

        requeue("--url", user(3))

        assert wait_for(listener.get_message)["data"] == b"mail"


def test_redis_finds_the_parked_jobs_of_a_deleted_queue(kv):
    made = kv.add(State.QUARANTINED, NAME, emails(2), queue="old:mail")
    for name in ("old:mail", "default"):
        kv.native("delete_queue", queue=name)
    assert not kv.client.exists("headgate:queues")

    for place in ([], ["--namespace", "headgate"], ["--namespace", "headgate:"]):
        assert ids(*place) == sorted(made)
    assert drain(kv, NAME).json["parked"] == 2
    assert "No live worker reads the queue 'old:mail'" in requeue("--dry-run").text
    assert requeue().json["requeued"] == 2
    assert counts() == {(NAME, 1, "ready"): 2}
    assert len(kv.work()) == 2


def test_redis_finds_a_store_that_has_only_schedules(kv):
    kv.add_schedule(NAME, {})
    kv.native("delete_queue", queue="default")

    assert drain(kv, NAME).json["drained"] is False


def test_redis_gives_a_damaged_hash_a_row_and_moves_the_rest(kv):
    bare, garbled, plain = kv.add(State.QUARANTINED, NAME, emails(3))
    kv.client.hdel(kv.key("job", bare), "payload")
    kv.edit(garbled, errors="[{", attempt="x", enqueued_at_ms="", retention_ms=b"\xff", tags="1")
    kv.client.set(kv.key("job", "text"), "no hash")

    assert {job["id"] for job in listed()} == {bare, garbled, plain, "text"}
    assert counts() == {(NAME, 1, "quarantined"): 3, (None, None, "blocked"): 1}
    assert [jobctl("show", job_id).code for job_id in (bare, garbled, "text")] == [0, 0, 0]
    assert drain(kv, "other").json["drained"] is None
    result = requeue()
    assert (result.json["requeued"], result.json["skipped"]) == (2, {"corrupt": 1})


def test_redis_leaves_a_job_parked_if_its_move_would_fail_halfway(kv):
    """Field case 15."""
    [holder] = kv.add(State.QUARANTINED, NAME, emails(1))
    kv.edit(holder, unique_key="own")
    kv.client.set("headgate:unique:own", holder)
    stuck = kv.add(State.QUARANTINED, NAME, emails(1, 1), queue="broken")
    kv.client.set("headgate:avail:broken:", "no index")
    stuck += kv.add(State.QUARANTINED, NAME, emails(1, 2), queue="miscounted")
    kv.client.hset("headgate:enqueue:miscounted", "entered", "01")

    result = requeue()

    assert (result.json["requeued"], result.json["skipped"]) == (1, {"corrupt": 2})
    assert ids("--state", "quarantined") == sorted(stuck)


def test_redis_releases_a_fingerprint_that_lists_a_lost_job(kv):
    lost, kept = kv.add_crashed(NAME, [{}, {}])
    kv.client.delete(kv.key("job", lost))

    result = requeue()

    assert (result.json["requeued"], result.json["skipped"]) == (1, {"missing-body": 1})
    assert [job_id for job_id, _ in kv.work()] == [kept]


def test_redis_releases_a_fingerprint_once_the_index_of_its_queue_is_mended(kv):
    crashed = kv.add_crashed(NAME, [{}, {}], queue="broken")
    kv.client.set("headgate:avail:broken:", "no index")
    before = kv.snapshot()

    assert requeue().json["skipped"] == {"corrupt": 2}
    assert kv.snapshot() == before
    kv.client.delete("headgate:avail:broken:")
    assert requeue().json["requeued"] == 2
    assert sorted(job_id for job_id, _ in kv.work()) == sorted(crashed)
