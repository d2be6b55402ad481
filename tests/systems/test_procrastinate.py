"""What is particular to Procrastinate: locks, events, heartbeats and periodic tasks."""

import json
from contextlib import closing
from pathlib import Path

import pytest
from procrastinate.exceptions import AlreadyEnqueued

from jobctl.backends.counting import tally
from jobctl.errors import StoreError
from jobctl.model import (
    DISCARD,
    PARKED,
    REPLACE,
    REQUEUE,
    Action,
    Edit,
    Payload,
    Selection,
    Skip,
    SkipReason,
    State,
)
from jobctl.systems.procrastinate.schema import STATUSES
from tests.harnesses.base import from_now
from tests.harnesses.procrastinate import HAS_WORKERS, V1, Procrastinate
from tests.support.command import jobctl
from tests.support.procrastinate_releases import RELEASE, since
from tests.support.servers import wait_for
from tests.support.stores import opened, restore

needs_heartbeats = since(3, 1, "The table of workers")


@pytest.fixture
def queue(postgres_url):
    # Not on the search path, which Procrastinate's triggers rely on.
    with closing(Procrastinate(postgres_url, "tasks")) as harness:
        yield harness


@pytest.fixture
def store(queue):
    with opened(queue.url) as opened_store:
        yield opened_store


def parked(store):
    return list(store.jobs(Selection(states=PARKED), details=True))


def requeue(store, jobs=None, reset_attempts=False):
    return store.apply(jobs or parked(store), Edit(Action.QUEUE, reset_attempts))


def fail(queue, /, **options):
    ids = queue.defer("send-email", [{"n": 10**30}], **options)
    queue.start(ids)
    queue.finish(ids, "failed")
    return str(ids[0])


def test_every_status_is_known(queue):
    labels = queue.sql.column("SELECT unnest(enum_range(NULL::procrastinate_job_status))")
    assert set(labels) == set(STATUSES)


def test_a_status_from_a_newer_release_is_named(queue):
    queue.add(State.READY, "send-email", [{}])
    queue.sql("ALTER TYPE procrastinate_job_status ADD VALUE 'paused'")
    queue.sql("UPDATE procrastinate_jobs SET status = 'paused'")
    result = jobctl("drain-status", "send-email", "--url", queue.url)
    assert result.code == 3
    assert "'paused'" in result.text


@since(3, 4, "The retry of a failed job")
def test_a_requeue_leaves_what_the_native_retry_leaves(queue, store):
    ours, theirs = (fail(queue, queue="mail", priority=5, lock="customer") for _ in range(2))
    assert requeue(store, parked(store)[:1]) == {}
    [(due,)] = queue.sql("SELECT scheduled_at FROM procrastinate_jobs WHERE id = ?", ours)
    queue.app.job_manager.retry_job_by_id(int(theirs), retry_at=due)

    def left(job_id):
        return queue.sql(
            "SELECT (to_jsonb(j) - 'id')::text, ARRAY(SELECT type::text FROM procrastinate_events"
            " WHERE job_id = j.id ORDER BY id) FROM procrastinate_jobs j WHERE id = ?",
            job_id,
        )

    assert left(ours) == left(theirs)


def test_idle_workers_are_notified_as_of_a_new_job(queue, store):
    job_id = fail(queue, queue="mail")
    channels = {"procrastinate_any_queue_v1", "procrastinate_queue_v1#mail"}
    for channel in channels:
        queue.sql(f'LISTEN "{channel}"')
    heard = []
    queue.sql.connection.add_notify_handler(heard.append)
    requeue(store)
    wait_for(lambda: queue.sql("SELECT 1") and len(heard) == 2)
    message = {"type": "job_inserted", "job_id": int(job_id)}
    assert {each.channel: json.loads(each.payload) for each in heard} == dict.fromkeys(
        channels, message
    )


def test_a_job_that_holds_its_own_locks_moves(queue, store):
    """Field case 15, first half."""
    fail(queue, lock="customer", queueing_lock="customer")
    assert store.preview(parked(store), REQUEUE).skips == requeue(store) == {}
    assert len(queue.work()) == 1


@since(3, 4, "The event of a retry")
def test_a_move_that_fails_halfway_leaves_the_job_parked(queue, store):
    """Field case 15, second half: the row has changed by the time its event is refused."""
    fail(queue, queueing_lock="customer")
    queue.sql("ALTER TABLE procrastinate_events ADD CHECK (type <> 'retried')")
    before = queue.snapshot()
    with pytest.raises(StoreError, match="check constraint"):
        requeue(store)
    assert queue.snapshot() == before


def test_twins_are_noticed_across_batches_and_the_older_moves(queue, store):
    _, younger = (fail(queue, queueing_lock="customer") for _ in range(2))
    jobs = parked(store)
    for _ in range(2):
        assert [store.preview([job], REQUEUE).skips for job in jobs] == [
            {},
            {younger: Skip(SkipReason.CONFLICT)},
        ]
    assert requeue(store) == {younger: SkipReason.CONFLICT}


def test_a_job_that_failed_while_being_aborted_moves(queue, store):
    [job_id] = queue.add(State.RUNNING, "send-email", [{}])
    queue.app.job_manager.cancel_job_by_id(int(job_id), abort=True)
    if RELEASE < (3, 0):
        queue.finish([int(job_id)], "failed")
    else:
        queue.retry([int(job_id)], from_now())
    assert requeue(store) == {}
    assert len(queue.work()) == 1


def test_a_job_that_failed_again_with_the_same_attempts_is_not_moved(queue, store):
    job_id = fail(queue)
    plan = parked(store)
    requeue(store, plan, reset_attempts=True)
    queue.work(fail=True)
    assert parked(store)[0].attempts == plan[0].attempts
    assert requeue(store, plan) == {job_id: SkipReason.CHANGED}


@needs_heartbeats
def test_a_worker_that_leaves_spoils_neither_a_plan_nor_an_archive(queue, store):
    fail(queue), fail(queue)
    kept, discarded = parked(store)
    records = store.dump([discarded])
    assert store.apply([discarded], DISCARD) == {}
    queue.sql("SELECT procrastinate_unregister_worker_v1(?)", queue.worker_id)
    assert requeue(store, [kept]) == restore(store, records) == {}
    assert [job.id for job in parked(store)] == [discarded.id]


def test_blocked_jobs_are_those_that_a_worker_would_not_fetch(queue, store):
    def defer(**options):
        return str(queue.defer("send-email", [{}], **options)[0])

    first, _ = defer(lock="line"), defer(lock="line")
    older, urgent = defer(lock="priority"), defer(lock="priority", priority=9)
    defer(lock="later", scheduled_at=from_now(days=3)), defer(lock="later")
    fail(queue, lock="failed")
    ready = {first, urgent if RELEASE >= (3, 3) else older, defer(lock="failed"), defer()}
    queue.add(State.BLOCKED, "send-email", [{}])

    wanted = Selection(names=frozenset({"send-email"}))
    jobs = list(store.jobs(wanted, details=True))
    assert {job.id for job in jobs if job.state is State.READY} == ready
    assert sum(job.state is State.BLOCKED for job in jobs) == 4
    assert [(j.id, j.state) for j in store.jobs(wanted)] == [(j.id, j.state) for j in jobs]
    assert sorted(map(repr, store.counts(wanted, timed=True))) == sorted(map(repr, tally(jobs)))
    assert {job_id for job_id, _ in queue.work()} == ready


@needs_heartbeats
def test_a_job_is_stalled_once_its_worker_is_silent_or_gone(queue, store):
    def stalled():
        [job], [count] = (
            store.jobs(Selection(), details=True),
            store.counts(Selection(), timed=True),
        )
        assert count.stalled == job.stalled
        return job.stalled

    queue.add(State.RUNNING, "send-email", [{}])
    assert not stalled()
    queue.sql("UPDATE procrastinate_workers SET last_heartbeat = now() - interval '31 seconds'")
    assert stalled()
    queue.sql("DELETE FROM procrastinate_workers")
    assert stalled()


def test_only_the_app_settles_whether_a_name_that_has_recurred_still_will(queue):
    defer = f"procrastinate_defer_periodic_job{'_v2' if RELEASE >= (3, 2) else V1}"
    queue.sql(f"SELECT {defer}('q', NULL, NULL, 'report', 0, '', 60, '{{}}')")
    queue.work()
    code = (
        "import procrastinate\n"
        "app = procrastinate.App(connector=procrastinate.PsycopgConnector())\n"
        "{}\n@app.task(name='report')\ndef report(timestamp): ...\n"
    )
    Path("with_cron.py").write_text(code.format("@app.periodic(cron='0 * * * *')"))
    Path("without_cron.py").write_text(code.format(""))
    drain = ("drain-status", "report", "--quiet-for", "0", "--url", queue.url)
    assert jobctl(*drain).code == 3
    assert jobctl(*drain, "--registry", "with_cron:app").code == 1
    assert jobctl(*drain, "--registry", "without_cron:app").code == 0


def test_a_periodic_task_that_has_not_fired_is_never_drained(queue):
    result = jobctl("drain-status", "monthly", "--quiet-for=0", "--url", queue.url)

    assert (result.code, "Give the app as --registry" in result.text) == (3, True)


def test_deleted_jobs_hide_the_quiet_period_and_a_refused_defer_does_not(queue):
    drain = ("drain-status", "report", "--ignore=schedules", "--url", queue.url)
    queue.defer("other", [{}], queueing_lock="one")
    for _ in range(3):
        with pytest.raises(AlreadyEnqueued):
            queue.defer("other", [{}], queueing_lock="one")
    assert jobctl(*drain).code == 0

    [job_id] = queue.add(State.RUNNING, "report", [{}])
    queue.sql(f"SELECT procrastinate_finish_job{V1}({job_id}, 'succeeded', true)")
    result = jobctl(*drain)
    assert (result.code, "--delete-jobs" in result.text) == (3, True)
    assert jobctl(*drain, "--quiet-for=0").code == 0

    # A later job that has stayed shows how long ago that was.
    queue.defer("other", [{}])
    queue.sql("UPDATE procrastinate_events SET at = at - interval '10 minutes'")
    assert (jobctl(*drain).code, jobctl(*drain, "--quiet-for=1h").code) == (0, 3)


def test_workers_without_a_guard_are_listed_where_the_release_lists_them(queue, store):
    fleet = store.fleet()

    listed = [(each.id, each.state, each.queues) for each in fleet.workers]
    assert listed == ([(str(queue.worker_id), "live", None)] if HAS_WORKERS else [])
    assert (bool(fleet.gap), fleet.is_known) == (not HAS_WORKERS, False)


def test_locks_are_shown_only_with_the_payload(queue):
    show = ("show", fail(queue, lock="marker@example.com"), "--url", queue.url)
    assert "marker" not in jobctl(*show).text
    assert "marker@example.com" in jobctl(*show, "--payload").text


def change(queue, *words):
    return jobctl(*words, "--url", queue.url, "--yes", "--json").json


def test_a_job_that_is_made_due_or_moved_wakes_workers(queue):
    queue.add(State.SCHEDULED, "send-email", [{}])
    heard = []
    queue.sql.connection.add_notify_handler(heard.append)
    for name in ("default", "mail"):
        queue.sql(f'LISTEN "procrastinate_queue{V1}#{name}"')

    for flag in ("--set-due=2d", "--set-due=now", "--set-queue=mail"):
        assert change(queue, "edit", "send-email", flag)["edited"] == 1

    wait_for(lambda: queue.sql("SELECT 1") and len(heard) >= 2)
    assert [each.channel.partition("#")[2] for each in heard] == ["default", "mail"]


@pytest.mark.parametrize("kind", ["lock", "queueing_lock"])
def test_an_edit_does_not_leave_a_lock_on_an_old_value(queue, kind):
    queue.defer("charge", [{"customer": 42, "cents": 4}], **{kind: "charge/customer42"})

    def edited(flag):
        done = change(queue, "edit", "--queue=default", flag, "--force")
        assert done["edited"] or done["skipped"] == {"unsupported": 1}
        return done["edited"]

    assert (edited("--set-arg=customer=43"), edited("--set-name=bill")) == (0, 0)
    assert (edited("--set-arg=cents=5"), edited("--rename-arg=customer=who")) == (1, 1)
    assert queue.sql.column(f"SELECT {kind} FROM procrastinate_jobs") == ["charge/customer42"]


def test_version_1_is_stored_without_a_stamp_and_numbers_keep_their_digits(queue, store):
    queue.add(State.READY, "charge", [{}], version=2)
    queue.sql("""UPDATE procrastinate_jobs SET args = args || '{"rate": 0.10000000000000000010}'""")

    [job] = store.jobs(Selection(), details=True)
    [record] = store.dump([job]).values()
    job.record = store.revised(job, record, REPLACE, Payload(store.payload_of(record), 1))
    assert store.apply([job], REPLACE) == {}

    stored = queue.sql.column("SELECT args::text FROM procrastinate_jobs")
    assert stored == ['{"rate": 0.10000000000000000010}']


def test_a_periodic_job_is_not_made_twice_by_a_repair(queue):
    def tick(name):
        defer = f"procrastinate_defer_periodic_job{'_v2' if RELEASE >= (3, 2) else V1}"
        return queue.sql.column(f"SELECT {defer}('q', NULL, NULL, '{name}', 0, '', 60, '{{}}')")[0]

    tick("old"), tick("new")

    renamed = change(queue, "edit", "old", "--set-name=new", "--force")
    assert renamed["skipped"] == {"unique-conflict": 1}
    assert change(queue, "discard", "old", "--state=ready")["discarded"] == 1
    assert tick("old") is None


def test_a_cancelled_job_comes_back_as_it_was_unless_a_twin_waits(queue):
    queue.defer("report", [{}], queueing_lock="one", priority=3, scheduled_at=from_now(days=1))
    rows = "SELECT j::text, e::text FROM procrastinate_jobs j, procrastinate_events e ORDER BY 2"
    before = queue.sql(rows)
    archive = change(queue, "discard", "report", "--state=scheduled")["archive"]
    [twin] = queue.defer("report", [{}], queueing_lock="one")

    for flags in (["--dry-run"], []):
        assert change(queue, "restore", archive, *flags)["skipped"] == {"unique-conflict": 1}
    queue.sql(f"DELETE FROM procrastinate_jobs WHERE id = {twin}")
    assert change(queue, "restore", archive)["restored"] == 1
    assert queue.sql(rows) == before


def test_a_cancelled_job_does_not_come_back_where_it_would_stop_workers(queue):
    [older], [newer] = (queue.defer("report", [{}], lock="one") for _ in range(2))
    archive = change(queue, "discard", "--state=ready", "--id", older)["archive"]
    queue.start([newer])

    assert change(queue, "restore", archive)["restored"] == (RELEASE >= (3, 3))


@needs_heartbeats
def test_a_stalled_job_is_left_if_aborted_twinned_or_its_worker_is_back(queue, store):
    [aborted] = queue.add_stalled("report", [{}])
    queue.app.job_manager.cancel_job_by_id(int(aborted), abort=True)
    queue.add_stalled("report", [{}], queueing_lock="one")
    queue.defer("report", [{}], queueing_lock="one")
    words = ("requeue", "--stalled", "--force")
    assert change(queue, *words)["skipped"] == {"protected": 1, "unique-conflict": 1}

    [job_id] = queue.add_stalled("mail", [{}])
    assert "nothing stops it" in jobctl(*words, "mail", "--dry-run", "--url", queue.url).text
    plan = list(store.jobs(Selection(ids=frozenset([job_id])), details=True))
    queue.sql("UPDATE procrastinate_workers SET last_heartbeat = now()")
    assert store.apply(plan, Edit(Action.QUEUE, takes_back=True)) == {job_id: SkipReason.CLAIMED}


def test_a_running_job_is_taken_on_the_users_word_where_there_are_no_heartbeats(queue):
    [job_id] = queue.add(State.RUNNING, "report", [{}])

    done = change(queue, "requeue", "--stalled", "--id", job_id, "--force")

    assert done["requeued"] == len(queue.work()) == (not HAS_WORKERS)
