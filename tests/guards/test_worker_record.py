"""What a worker's record says of its guard's failures, and how its manifest gets there."""

import multiprocessing
import os
import socket
import threading
import time
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
import redis

from jobctl.backends.address import parse_address
from jobctl.backends.redis.guard_records import RedisGuardRecords
from jobctl.backends.redis.server import RedisServer
from jobctl.formats.worker_records import doubt_of, is_building_manifest
from jobctl.guards import manifest_builder, recording_failures
from jobctl.guards.counters import Counters
from jobctl.guards.heartbeat import Heartbeat
from jobctl.guards.manifest_builder import PendingManifest, manifest_of
from jobctl.guards.redis_heartbeat import RedisHeartbeatStore
from jobctl.guards.redis_stats import GuardStats
from tests.support.servers import wait_for


class Site:
    def __init__(self, client, server):
        self.client, self.server = client, server
        self.stats, self.reader = GuardStats(client, "q:"), RedisGuardRecords(server, b"q:")
        self.heartbeat = None

    def start(self, manifest=None):
        self.heartbeat = Heartbeat(
            RedisHeartbeatStore(self.stats.client, "q:"), "w", tuple, manifest
        )
        self.heartbeat.start()

    @property
    def worker(self):
        [worker] = self.reader.workers()
        return worker

    def doubt(self, **later):
        return doubt_of(self.worker, self.server.now() + timedelta(**later))


@pytest.fixture
def site(redis_url):
    with (
        redis.Redis.from_url(redis_url) as client,
        closing(RedisServer(parse_address(redis_url), 30)) as server,
    ):
        yield (site := Site(client, server))
        site.heartbeat.leave()


def test_a_doubt_is_published_until_each_job_is_settled(site, monkeypatch):
    monkeypatch.setattr("jobctl.guards.heartbeat._DOUBT_WAIT", 60)
    site.start()
    assert site.doubt() is None

    with recording_failures.on_failure("first", "a job"):
        raise ConnectionError
    assert site.doubt() == "The guard of the worker w failed to record a job."

    recording_failures.report("second", "another job")
    recording_failures.settle("first")
    assert recording_failures.current() == "another job"
    recording_failures.settle("second")
    wait_for(lambda: site.doubt() is None)


def test_a_count_that_fails_is_a_doubt_until_it_is_written(site):
    site.start()
    site.client.set("q:jobctl:guard", "no hash")

    site.stats.counters.enqueued("a", 1)
    wait_for(site.doubt)
    site.client.delete("q:jobctl:guard")

    wait_for(lambda: site.doubt() is None)
    assert site.client.hget("q:jobctl:guard", "enqueued:1:a") == b"1"


def test_a_count_that_hangs_is_a_doubt_too(site):
    site.start()
    unblocked = threading.Event()

    Counters(lambda _: unblocked.wait(60)).dequeued("a", 1)

    wait_for(site.doubt)
    unblocked.set()
    wait_for(lambda: site.doubt() is None)


@pytest.mark.parametrize("is_settled", [False, True])
def test_the_worker_tells_of_what_a_process_of_its_pool_left_unrecorded(site, is_settled):
    def in_child():
        recording_failures.report("job", "a job")
        if is_settled:
            recording_failures.settle("job")

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    site.start()

    assert (site.doubt() is None) == is_settled


def test_a_worker_that_exits_with_a_doubt_leaves_it_behind_for_an_hour(site):
    site.start()
    recording_failures.report("job", "a job")

    site.heartbeat.leave()

    wait_for(lambda: site.worker.state == "stopping")
    assert "a job" in site.doubt(minutes=59)
    assert "a job" not in site.doubt(minutes=61)


def test_a_worker_whose_heartbeats_are_not_written_is_in_doubt(site):
    site.start()

    assert "missed its last heartbeats" in site.doubt(seconds=20)


def test_a_worker_starts_before_its_manifest_is_ready_and_publishes_it_later(site, contracts):
    def read_app():
        wait_for(Path("go").exists)

    site.start(manifest_of(read_app, [contracts]))
    assert (site.worker.release, is_building_manifest(site.worker)) == (None, True)
    Path("go").touch()

    wait_for(lambda: site.worker.release)
    [text] = site.reader.manifests([site.worker.release]).values()
    assert "handlers.mail" in text
    assert not is_building_manifest(site.worker)


def test_a_worker_that_exits_ends_the_process_that_builds_its_manifest(site):
    manifest = PendingManifest(lambda: time.sleep(50))
    child = manifest._child
    site.start(manifest)

    site.heartbeat.leave()

    wait_for(lambda: not recording_failures._is_running(child))


def grow_for_ever(_):
    held = []
    while len(held) < 500:
        held.append(os.urandom(1 << 20))
    return type("Manifest", (), {"text": lambda _: "{}"})()


@pytest.mark.parametrize(
    ("name", "limit", "describe"),
    [
        ("LARGEST_TEXT", 100, None),
        ("MOST_MEMORY", 20 << 20, grow_for_ever),
        ("LONGEST_BUILD", 1, lambda _: time.sleep(600)),
    ],
)
def test_a_manifest_past_a_limit_is_left_out(site, contracts, monkeypatch, name, limit, describe):
    monkeypatch.setattr(manifest_builder, name, limit)
    if describe:
        monkeypatch.setattr(manifest_builder.manifest, "describe", describe)
    manifest = manifest_of(lambda: None, [contracts])

    site.start(manifest)

    wait_for(lambda: not is_building_manifest(site.worker))
    assert (manifest.text, site.worker.release, site.doubt()) == (None, None, None)


def test_the_process_that_builds_a_manifest_cannot_use_the_workers_sockets():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        manifest = PendingManifest(lambda: str(os.write(theirs.fileno(), b"child")))
        wait_for(manifest.poll)
        theirs.send(b"worker")

        assert (manifest.text, ours.recv(100)) == ("5", b"worker")
