"""The schema of each release, as Procrastinate's own migrations make it, with its own fetch."""

import re
from importlib import metadata, resources

import procrastinate.testing
import psycopg
import pytest

from jobctl.errors import UsageError
from jobctl.guards.procrastinate import install
from jobctl.model import PARKED, REQUEUE, Selection, SkipReason
from jobctl.systems.procrastinate.app_registry import read
from tests.contract.shortcuts import listed
from tests.support.command import jobctl
from tests.support.procrastinate_releases import RELEASE
from tests.support.servers import wait_for
from tests.support.sql import Sql
from tests.support.stores import opened

# Those at which the schema changed in a way that matters.
RELEASES = [(2, 15), (3, 0), (3, 2), (3, 3)]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda each: "{}.{}".format(*each))


class Queue:
    def __init__(self, url, release, skip=lambda name: False):
        if release > RELEASE:
            pytest.skip(f"Procrastinate {RELEASE} lacks the migrations of {release}")
        self.url, self.release, self.sql = url, release, Sql(url)
        folder = resources.files("procrastinate") / "sql/migrations"
        for file in sorted(folder.iterdir(), key=lambda each: each.name):
            if file.name.endswith(".sql") and file.name[:5] <= "{:02}.{:02}".format(*release):
                self.sql("" if skip(file.name) else file.read_text())

    def defer(self, lock=None, priority=0):
        return self.sql.column(
            "INSERT INTO procrastinate_jobs (queue_name, task_name, lock, priority)"
            " VALUES ('mail', 'send', ?, ?) RETURNING id::text",
            *(lock, priority),
        )[0]

    def fetch(self):
        call = {(2, 15): "job(NULL)", (3, 0): "job_v1(NULL)"}.get(
            self.release, "job_v2(NULL, NULL)"
        )
        return self.sql.column(f"SELECT id::text FROM procrastinate_fetch_{call}")[0]

    def set(self, job_id, status):
        self.sql(f"UPDATE procrastinate_jobs SET status = '{status}' WHERE id = {job_id}")

    def failed(self, lock=None):
        job_id = self.defer(lock)
        assert self.fetch() == job_id
        self.set(job_id, "failed")
        return job_id


@pytest.fixture
def queue(postgres_url, release, monkeypatch):
    monkeypatch.setenv("JOBCTL_URL", postgres_url)
    made = Queue(postgres_url, release)
    with made.sql:
        yield made


def requeue(*words):
    return jobctl("requeue", "--state", "failed", "--force", "--yes", "--json", *words).json


@each_release
def test_ready_jobs_are_those_that_this_release_would_fetch(queue):
    queue.defer("line"), queue.defer("line", priority=9)
    queue.defer("held", priority=10)
    held = queue.fetch()
    queue.defer("held")
    if queue.release < (3, 0):
        queue.set(held, "aborting")

    states = {job["id"]: job["state"] for job in listed()}
    counts = {each["state"]: each["count"] for each in jobctl("status", "--json").json["counts"]}

    assert counts == {"ready": 1, "blocked": 2, "running": 1}
    assert [job_id for job_id in states if states[job_id] == "ready"] == [*iter(queue.fetch, None)]


@each_release
def test_a_requeue_leaves_no_job_that_a_worker_cannot_fetch(queue):
    overtaken, free = queue.failed("customer"), queue.failed("other")
    newer = queue.defer("customer")
    assert queue.fetch() == newer
    skipped = {} if queue.release >= (3, 3) else {"unique-conflict": 1}

    assert requeue("--dry-run")["skipped"] == requeue()["skipped"] == skipped
    assert [*iter(queue.fetch, None)] == [free]

    queue.set(newer, "succeeded")
    assert requeue()["requeued"] == len(skipped)
    assert queue.fetch() == overtaken


@pytest.mark.parametrize("release", [(2, 15)])
def test_a_lock_that_is_taken_after_the_plan_stops_the_requeue(queue):
    job_id, newer = queue.failed("customer"), queue.defer("customer")
    with opened(queue.url) as store:
        jobs, edit = list(store.jobs(Selection(states=PARKED), details=True)), REQUEUE
        assert store.preview(jobs, edit).skips == {}
        assert queue.fetch() == newer
        assert store.apply(jobs, edit) == {job_id: SkipReason.CONFLICT}


@pytest.mark.parametrize("release", [(2, 15)])
def test_a_newer_job_cannot_take_the_lock_during_the_requeue(queue, monkeypatch):
    job_id, _ = queue.failed("customer"), queue.defer("customer")
    fetched = []
    with opened(queue.url) as store:
        write = store.requeue

        def write_and_fetch(plan):
            write(plan)
            fetched.append(queue.fetch())

        monkeypatch.setattr(store, "requeue", write_and_fetch)
        jobs = list(store.jobs(Selection(states=PARKED), details=True))
        assert store.apply(jobs, REQUEUE) == {}
    assert (fetched, queue.fetch(), queue.fetch()) == ([None], job_id, None)


@each_release
def test_a_requeue_wakes_the_workers_that_a_new_job_would(queue):
    suffix = "_v1" if queue.release >= (3, 0) else ""
    channels = [f"procrastinate_any_queue{suffix}", f"procrastinate_queue{suffix}#mail"]
    heard = []
    with psycopg.connect(queue.url, autocommit=True) as listener:
        listener.add_notify_handler(lambda each: heard.append(each.channel))
        for channel in channels:
            listener.execute(f'LISTEN "{channel}"')
        for wake in (queue.failed, requeue):
            wake()
            wait_for(lambda: listener.execute("SELECT") and sorted(heard) == channels)
            heard.clear()


@each_release
def test_stalls_are_unknown_without_heartbeats(queue, tmp_path):
    is_known, series = queue.release >= (3, 1), tmp_path / "jobs.prom"
    assert jobctl("check", "--json").json["metrics"].get("stalled") == (0 if is_known else None)
    queue.defer()
    queue.fetch()

    [job], line = listed(), jobctl("check", "--prometheus", str(series)).text

    assert job["stalled"] is (True if is_known else None)
    assert re.findall(r" stalled=(\d+)", line) == ["1"] * is_known
    assert ("jobctl_stalled_jobs{" in series.read_text()) is is_known
    assert jobctl("check", "--crit", "stalled=0").code == (2 if is_known else 3)


def test_stalls_are_unknown_while_workers_without_heartbeats_can_still_fetch(postgres_url):
    half_migrated = Queue(postgres_url, (3, 1), skip=lambda name: name.startswith("03.01.00_50"))
    with half_migrated.sql, opened(postgres_url) as store:
        assert not store.traits.sees_stalls


@pytest.mark.parametrize("release", [(0, 19), (2, 13)], ids=str)
def test_an_older_schema_is_refused_in_one_sentence(queue):
    result = jobctl("drain-status", "send")

    assert result.code == 3
    assert " ".join(result.text.split()).endswith(
        "jobctl works with Procrastinate 2.15 and later, "
        "and the schema 'public' is that of an older release."
    )


@pytest.mark.parametrize(
    ("use", "oldest", "pretended"), [(install, (3, 2), "3.1.0"), (read, (2, 15), "2.14.1")]
)
def test_an_older_library_is_refused_in_one_sentence(use, oldest, pretended, monkeypatch):
    app = procrastinate.App(connector=procrastinate.testing.InMemoryConnector())
    if oldest <= RELEASE:
        monkeypatch.setattr(metadata, "version", lambda _: pretended)
    with pytest.raises(UsageError) as refusal:
        use(app)
    assert str(refusal.value).endswith(
        "works with Procrastinate {}.{} and later, ".format(*oldest)
        + f"and this is Procrastinate {metadata.version('procrastinate')}."
    )


@each_release
def test_a_restore_keeps_the_request_to_abort_a_job(queue):
    aborted, other = queue.defer(), queue.defer()
    assert [*iter(queue.fetch, None)] == [aborted, other]
    request = "status = 'aborting'" if queue.release < (3, 0) else "abort_requested = true"
    queue.sql(f"UPDATE procrastinate_jobs SET {request} WHERE id = {aborted}")
    words = ("--stalled", "--id", aborted, "--id", other, "--force", "--yes", "--json")
    archive = jobctl("discard", *words).json["archive"]

    assert "asked to abort" in " ".join(jobctl("restore", archive, "--dry-run").text.split())
    assert jobctl("restore", archive, "--yes", "--json").json["restored"] == 2

    assert queue.sql.column(f"SELECT id::text FROM procrastinate_jobs WHERE {request}") == [aborted]
    assert [*iter(queue.fetch, None)] == [other]
