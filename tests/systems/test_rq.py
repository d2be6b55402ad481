"""What is particular to RQ. The contract suite covers what every system shares."""

import json
import re
import subprocess
import time
import zlib
from datetime import datetime
from fractions import Fraction
from pathlib import Path

import pytest
from rq import Callback, Retry, Worker
from rq.job import Job
from rq.serializers import JSONSerializer

from jobctl.backends.counting import tally
from jobctl.model import DISCARD, REQUEUE, Selection, SkipReason, State
from tests.harnesses.base import from_now
from tests.harnesses.rq import RqHarness, lease
from tests.support.command import jobctl
from tests.support.rq_app import RELEASE, RQ, deploy, runs, since, work, worker
from tests.support.servers import wait_for
from tests.support.stores import opened, restore

EVERYTHING = Selection(states=frozenset(State))
SEND = "def send(to):\n    record(to)\n"


@pytest.fixture
def rq(redis_url, point_at):
    return point_at(RqHarness(redis_url))


def listed():
    return {job["id"]: job for job in jobctl("list", "--json").json["jobs"]}


def requeue(*arguments):
    return jobctl("requeue", "--force", "--yes", "--json", *arguments)


def test_the_quick_count_agrees_with_the_jobs(rq):
    for state in rq.states:
        rq.add(state, "a", [{}, {"_v": 3}], queue="mail")
        rq.add(state, "a", [{}], version=2)
    rq.add_corrupt(State.READY)
    rq.add_orphan()
    rq.queue().enqueue("a", on_success=Callback("b"))
    rq.client.lmove("rq:queue:mail", "rq:queue:mail:intermediate")

    def plain(counts):
        return {
            (each.wire_name, each.version, each.state, each.count, each.orphans) for each in counts
        }

    with opened(rq.url, system="rq") as store:
        for selection in (EVERYTHING, Selection(queues=frozenset({"mail"}))):
            assert plain(store.counts(selection)) == plain(
                tally(store.jobs(selection, details=True))
            )


def test_one_queue_holds_both_serializers_and_unzipped_data(rq):
    meta = {"payload_version": 2}
    rq.queue().enqueue("a", job_id="pickle", meta=meta)
    rq.queue(serializer=JSONSerializer).enqueue("a", job_id="json", meta=meta)
    unzipped = rq.queue().enqueue("a", job_id="unzipped", meta=meta)
    rq.client.hset(unzipped.key, "data", unzipped.data)
    assert [(job["wire_name"], job["version"]) for job in listed().values()] == [("a", 2)] * 3


def test_what_cannot_be_read_is_unchecked_and_keeps_its_name(rq):
    deploy(SEND)
    deep = []
    for _ in range(250):
        deep = [deep]
    rq.queue().enqueue("tasks.send", to=deep)
    rq.queue(serializer=JSONSerializer).enqueue("tasks.send", to=deep)
    rq.queue().enqueue(Fraction(1, 3).limit_denominator)
    foreign = rq.queue().enqueue("tasks.send")
    rq.client.hset(foreign.key, "data", zlib.compress(b"\x94\xa1a\xc0\x90\x80"))
    decode = jobctl("decode", "--registry", "tasks", "--json")
    assert (decode.code, decode.json["verdicts"]["unchecked"]) == (3, 4)
    assert {job["wire_name"] for job in listed().values()} == {
        "tasks.send",
        "fractions.Fraction.limit_denominator",
        None,
    }


def test_a_callback_blocks_the_drain_of_its_own_name(rq):
    host = rq.queue().enqueue("tasks.send", on_failure=Callback("tasks.alert"))
    assert listed()[f"{host.id}#failure"]["state"] == "blocked"
    assert jobctl("show", f"{host.id}#failure", "--json").json["job"]["wire_name"] == "tasks.alert"
    assert jobctl("drain-status", "tasks.alert", "--quiet-for", "0").code == 1
    rq.work()
    assert jobctl("drain-status", "tasks.alert", "--quiet-for", "0").code == 0


def test_jobs_in_no_index_are_counted_and_named_by_doctor(rq):
    [popped] = rq.add(State.READY, "a", [{}])
    [parked] = rq.add(State.QUARANTINED, "a", [{}], queue="deleted")
    [unlisted] = rq.add(State.QUARANTINED, "a", [{}])
    rq.client.lpop("rq:queue:default")
    rq.client.srem("rq:queues", "rq:queue:deleted")
    rq.client.zrem("rq:failed:default", unlisted)
    states = {job_id: job["state"] for job_id, job in listed().items()}
    assert states == {popped: "ready", parked: "quarantined", unlisted: "failed"}
    assert "lists 0 of its 1 queued jobs" in jobctl("doctor").text
    assert requeue("--id", unlisted).json["requeued"] == 1


def test_an_id_without_a_job_is_found_in_a_long_queue(rq):
    rq.seed(State.READY, "a", {}, 2500)
    gone = [rq.client.lindex("rq:queue:default", at).decode() for at in (0, 1200, -1)]
    rq.client.delete(*map(Job.key_for, gone))
    assert {job_id for job_id, job in listed().items() if not job["wire_name"]} == set(gone)


def test_a_lapsed_lease_is_stalled(rq):
    silent, _ = rq.add(State.RUNNING, "a", [{}, {}])
    rq.client.zadd("rq:wip:default", {lease(silent): time.time() - 5})
    with opened(rq.url, system="rq") as store:
        assert [job.id for job in store.jobs(Selection(), details=True) if job.stalled] == [silent]


@since(2, 12, "memory of a cron definition")
def test_cron_definitions_are_listed_and_remembered(rq):
    from rq.cron import CronScheduler

    scheduler = CronScheduler(rq.connection)
    definition = scheduler.register(
        json.dumps, "default", kwargs={"obj": 1}, cron="0 3 * * *", name="nightly"
    )
    scheduler.register_birth()
    [schedule] = jobctl("status", "--json").json["schedules"]
    assert (schedule["wire_name"], schedule["spec"]) == ("json.dumps", "0 3 * * *")
    definition.enqueue(rq.connection)
    rq.work()
    assert jobctl("drain-status", "json.dumps", "--quiet-for", "0").code == 1
    scheduler.register_death()
    assert jobctl("drain-status", "json.dumps", "--quiet-for", "0").code == 3


def test_a_recurring_job_of_rq_scheduler_blocks_the_drain_between_its_runs(rq):
    job = rq.queue().enqueue("a", meta={"interval": 60})
    rq.client.zadd("rq:scheduler:scheduled_jobs", {job.id: time.time() + 60})
    rq.work()
    assert jobctl("drain-status", "a", "--quiet-for", "0").code == 1
    rq.client.zrem("rq:scheduler:scheduled_jobs", job.id)
    assert jobctl("drain-status", "a", "--quiet-for", "0").code == 0


def test_a_job_that_rq_itself_is_requeueing_is_left_to_it(rq):
    [job_id] = rq.add(State.QUARANTINED, "a", [{}])
    with opened(rq.url, system="rq") as store:
        jobs = list(store.jobs(Selection(), details=True))
        rq.client.zrem("rq:failed:default", job_id)
        assert store.apply(jobs, REQUEUE) == {job_id: SkipReason.CHANGED}


def test_a_move_that_would_fail_halfway_leaves_the_job_parked(rq):
    rq.add(State.QUARANTINED, "a", [{}], queue="broken")
    rq.client.set("rq:queue:broken", "not a list")
    before = rq.snapshot()
    assert requeue().json["skipped"] == {"corrupt": 1}
    assert rq.snapshot() == before


@since(3, 0, "rate limits")
def test_a_job_that_still_holds_its_unique_id_and_its_slot_moves(rq):
    from rq.rate_limit import RateLimit

    rq.queue().enqueue("a", job_id="unique", unique=True)
    rq.queue().enqueue("a", job_id="limited", rate_limit=RateLimit("api", 1))
    rq.work(fail=True)
    assert rq.client.zrange("rq:rl:api:allowed", 0, -1) == [b"limited"]
    assert requeue().json["requeued"] == 2
    assert sorted(rq.queue().job_ids) == ["limited", "unique"]


def test_reset_attempts_is_refused(rq):
    rq.add(State.QUARANTINED, "a", [{}])
    before = rq.snapshot()
    assert requeue("--reset-attempts").code == 2
    assert rq.snapshot() == before


def test_discard_matches_rq_and_restore_undoes_it(rq):
    calls = [rq.queue().prepare_data("a", kwargs={"b": b"\xff"})]
    if RELEASE >= (2, 0):
        from rq.group import Group

        [parent] = Group.create(rq.connection).enqueue_many(rq.queue(), calls)
    else:
        [parent] = rq.queue().enqueue_many(calls)
    rq.queue().enqueue("child", depends_on=parent)
    rq.work(fail=True)
    before = rq.snapshot()
    with opened(rq.url, system="rq") as store:
        jobs = list(store.jobs(Selection(ids=frozenset({parent.id})), details=True))
        records = json.loads(json.dumps(store.dump(jobs)))
        assert store.apply(jobs, DISCARD) == {}
        discarded = rq.snapshot()
        assert restore(store, {parent.id: {"keys": {"job": 1}}}) == {parent.id: SkipReason.CORRUPT}
        assert restore(store, records) == {}
    assert rq.snapshot() == before
    Job.fetch(parent.id, rq.connection).delete()
    rq.client.delete(f"rq:results:{parent.id}")  # which RQ before 3.0 leaves behind
    assert rq.snapshot() == discarded


def without_times(snapshot):
    def timeless(key, value):
        if isinstance(value, dict):
            return {**value, b"enqueued_at": re.sub(rb"\d", b"0", value.get(b"enqueued_at", b""))}
        return [member for member, _ in value] if key.startswith(b"rq:rl:") else value

    return {key: timeless(key, value) for key, (value, _) in snapshot.items()}


@pytest.mark.slow
def test_requeue_leaves_what_rq_leaves_but_for_the_expiry(rq):
    queue, limit = rq.queue(), {}
    if RELEASE >= (3, 0):
        from rq.rate_limit import RateLimit

        limit = {"rate_limit": RateLimit("api", 1)}
    first = queue.enqueue("tasks.send", to=1, job_id="first", failure_ttl=600)
    queue.enqueue("tasks.send", to=2, job_id="child", depends_on=first)
    queue.enqueue("tasks.send", to=3, job_id="ttl", ttl=900, meta={"payload_version": 2})
    queue.enqueue("tasks.send", to=4, job_id="retried", retry=Retry(max=1))
    queue.enqueue("tasks.send", to=5, job_id="admitted", **limit)
    queue.enqueue("tasks.send", to=6, job_id="waiting", **limit)
    work(rq.url)
    ids = ["first", "ttl", "retried", "admitted", "waiting"]
    saved = {key: (rq.client.dump(key), at) for key, (_, at) in rq.snapshot().items()}
    subprocess.run([RQ, "requeue", "--url", rq.url, "--queue", "default", *ids], check=True)
    native = rq.snapshot()
    rq.client.flushall()
    for key, (value, at) in saved.items():
        rq.client.restore(key, max(at, 0), value, absttl=True)

    for job_id in ids:
        assert requeue("--id", job_id).json["requeued"] == 1
    ours = rq.snapshot()
    assert without_times(ours) == without_times(native)
    for key in (b"rq:job:first", b"rq:job:first:dependents", b"rq:results:first"):
        assert native[key][1] > 0
        assert ours[key][1] == -1
    assert 0 < rq.client.ttl("rq:job:ttl") <= 900
    deploy(SEND)
    work(rq.url)
    assert runs() == list("123456")


@pytest.mark.slow
def test_a_job_about_to_be_purged_outlives_its_purge_time_and_runs(rq):
    job = rq.queue().enqueue("tasks.send", to="kept")
    work(rq.url)
    with opened(rq.url, system="rq") as store:
        rq.client.expire(job.key, 3)
        [parked] = store.jobs(Selection(), details=True)
        assert store.apply([parked], REQUEUE) == {}
    wait_for(lambda: from_now(seconds=-1) > parked.expires_at, what="the purge time")
    deploy(SEND)
    work(rq.url)
    assert runs() == ["kept"]


@pytest.mark.slow
def test_retries_under_a_real_worker(rq):
    deploy(SEND + "def fail(to):\n    record(to)\n    raise OSError('down')\n")
    queue = rq.queue()
    queue.enqueue("tasks.fail", to="x", job_id="exhausted", retry=Retry(max=2))
    queue.enqueue("tasks.fail", to="y", job_id="retrying", retry=Retry(max=1, interval=3600))
    work(rq.url)
    jobs = listed()
    states = {job_id: job["state"] for job_id, job in jobs.items()}
    assert states == {"exhausted": "dead", "retrying": "retrying"}
    assert datetime.fromisoformat(jobs["retrying"]["due_at"]) > from_now(minutes=50)

    assert requeue("--state", "dead").json["requeued"] == 1
    work(rq.url)
    assert runs().count("x") == 3 + 1
    assert listed()["exhausted"]["state"] == "dead"
    with opened(rq.url, system="rq") as store:
        [job] = store.jobs(Selection(ids=frozenset({"exhausted"})), details=True)
        assert [entry["error"] for entry in store.describe(job)["history"]] == ["OSError: down"] * 2


@pytest.mark.slow
@since(2, 3, "repeats")
def test_a_job_between_its_repeats_is_scheduled(rq):
    from rq import Repeat

    deploy(SEND)
    rq.queue().enqueue("tasks.send", to="z", repeat=Repeat(times=2, interval=3600))
    work(rq.url)
    assert runs() == ["z"]
    [(job_id, job)] = listed().items()
    assert job["state"] == "scheduled"

    rq.client.hset(Job.key_for(job_id), "status", "finished")  # as RQ 2.3 leaves it
    assert listed() == {job_id: job}
    assert jobctl("drain-status", "tasks.send", "--quiet-for", "0").code == 1
    rq.client.delete("rq:scheduled:default")
    assert listed() == {}


@pytest.mark.slow
def test_a_crash_is_not_taken_for_the_error_of_an_earlier_run(rq):
    """Before 2.2, RQ records an abandoned job in its hash, and leaves its results as they were."""
    job = rq.queue().enqueue("tasks.send", to="once")
    work(rq.url)
    stranded_at = listed()[job.id]["failed_at"]
    deploy(
        "import os\n"
        + SEND
        + "    os.kill(os.getppid(), 9)\n    os.kill(os.getpid(), 9)\n"  # the worker and its horse
    )
    assert requeue().json["requeued"] == 1
    with pytest.raises(AssertionError):
        work(rq.url)
    rq.client.zadd("rq:wip:default", dict.fromkeys(rq.client.zrange("rq:wip:default", 0, -1), 1))
    rq.queue().started_job_registry.cleanup()

    shown = jobctl("show", job.id, "--json").json["job"]
    assert (shown["state"], shown["reason"]) == ("dead", "crashed")
    assert shown["failed_at"] >= stranded_at
    assert "Invalid attribute" not in shown.get("traceback", "")
    assert requeue().json["requeued"] == 0
    assert runs() == ["once"]

    # RQ parks the job first, and writes down why only when it has seen to all the others.
    rq.client.hdel(job.key, "exc_info")
    assert listed()[job.id]["state"] != "quarantined"

    # An enqueue under the same id leaves that note in the hash.
    rq.client.hset(job.key, "exc_info", zlib.compress(shown["error"].encode()))
    rq.queue().enqueue("tasks.absent", job_id=job.id)
    work(rq.url)
    assert listed()[job.id]["reason"] == "no-handler"


@pytest.mark.slow
def test_a_running_job_is_one_job_whatever_its_id(rq):
    """RQ 1.16 allows colons in an id. Since 2.0 a colon starts a run's own id."""
    job_id = "sync:user:42" if RELEASE < (2, 0) else "sync-user-42"
    deploy("import os, time\ndef hold():\n    while os.path.exists('hold'): time.sleep(0.05)\n")
    Path("hold").touch()
    job = rq.queue().enqueue("tasks.hold", job_id=job_id)
    with worker(rq.url), opened(rq.url, system="rq") as store:
        try:
            wait_for(lambda: job.get_status() == "started", what="the job to start")
            assert {i: job["state"] for i, job in listed().items()} == {job_id: "running"}
            [member] = rq.client.zrange("rq:wip:default", 0, -1)
            rq.client.zadd("rq:wip:default", {member: 1})
            assert [(job.id, job.stalled) for job in store.jobs(Selection(), details=True)] == [
                (job_id, True)
            ]
            rq.client.delete(job.key)
            assert {i: job["wire_name"] for i, job in listed().items()} == {job_id: None}
        finally:
            Path("hold").unlink()


@pytest.mark.skipif(not (2, 0) <= RELEASE < (2, 8), reason="only RQ 2.0 to 2.7 fail such a job")
def test_a_job_that_expired_while_it_waited_for_its_parent_is_dead(rq):
    child = rq.queue().enqueue("child", depends_on=rq.queue().enqueue("parent"), ttl=600)
    rq.queue().deferred_job_registry.cleanup(time.time() + 700)
    job = listed()[child.id]
    assert (job["state"], job["reason"]) == ("dead", "expired")


def test_a_worker_of_an_older_release_is_refused_in_one_sentence(rq):
    Worker([rq.queue()], name="old", connection=rq.connection).register_birth()
    assert jobctl("status").code == 0
    rq.client.hset("rq:worker:old", "version", "1.15.1")
    for command in (["status"], ["drain-status", "a"], ["requeue", "--yes", "--force"]):
        refused = jobctl(*command)
        assert refused.code == 2
        assert re.search(r"RQ 1\.16 and later, .* 1\.15\.1\.$", refused.text)


def test_a_queued_id_whose_job_is_gone_can_be_shown(rq):
    rq.client.rpush("rq:queue:default", "gone")

    shown = jobctl("show", "gone", "--json").json["job"]

    assert (shown["state"], shown["wire_name"]) == ("ready", None)


def test_an_id_without_a_job_is_found_beside_a_job_that_no_index_lists(rq):
    rq.add(State.READY, "a", [{}])
    rq.add(State.SCHEDULED, "a", [{}])
    rq.client.delete("rq:queue:default", "rq:scheduled:default")
    rq.client.rpush("rq:queue:default", "was-queued")
    rq.client.zadd("rq:scheduled:default", {"was-scheduled": 1})
    count_nameless = {job_id for job_id, job in listed().items() if not job["wire_name"]}
    assert count_nameless == {"was-queued", "was-scheduled"}


def test_a_drain_sees_a_job_that_replaced_another_after_the_walk(rq):
    rq.client.mset({f"cache:{n}": "" for n in range(30_000)})
    Worker([rq.queue()], name="busy", connection=rq.connection).register_birth()
    first = rq.queue().enqueue("a")
    with opened(rq.url, system="rq") as store:
        assert [job.id for job in store.jobs(Selection())] == [first.id]
        rq.add(State.SCHEDULED, "a", [{}])
        first.delete()
        counts, _ = store.search(frozenset({"a"}))
    assert [(each.state, each.count) for each in counts] == [(State.SCHEDULED, 1)]


def test_a_job_weighs_what_it_takes_once_unzipped(rq):
    rq.queue().enqueue("a", text="x" * 1_000_000, description="-")
    with opened(rq.url, system="rq") as store:
        [job] = store.jobs(Selection())
    assert 1_000_000 < job.size < 1_001_000
