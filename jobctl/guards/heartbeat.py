"""A guarded worker's record of itself, which a thread keeps fresh however busy the worker is."""

import hashlib
import os
import socket
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol

import orjson

from jobctl.formats.guard_records import storable
from jobctl.formats.worker_records import (
    BEAT,
    BUILDING,
    DOUBT,
    FORMAT,
    HAS_COPIES,
    LIBRARY,
    SILENCE,
)
from jobctl.guards import recording_failures, time_limit
from jobctl.guards.admission import log
from jobctl.guards.manifest_builder import PendingManifest, manifest_of
from jobctl.guards.signal_safe_locks import Wakeup
from jobctl.model import WorkerState

__all__ = ["Heartbeat", "HeartbeatStore", "PendingManifest", "manifest_of"]

_SWEEP_EVERY = 3600.0  # seconds
_EXIT_WAIT = 2.0  # seconds that a worker's exit waits for the store
_DOUBT_WAIT = 1.0  # seconds that a job waits for a new doubt to be published
_RETRY = 1.0  # seconds after a record that was not written
_POLL = 0.02  # seconds between two checks of a manifest that is being built


class HeartbeatStore(Protocol):
    """Where a system keeps the records. Each method may raise."""

    def post(self, worker_id: str, record: bytes, release: str | None) -> bool:
        """Store the record, with the store's own time. True if it has that release's manifest."""

    def publish(self, release: str, text: str) -> None:
        """Store a release's manifest."""

    def withdraw(self, worker_id: str) -> None:
        """Remove a worker's record."""

    def sweep(self) -> None:
        """Remove what workers left that have been silent for a day, unless they hold a job."""


class Heartbeat:
    """Writes a worker's record every few seconds. No method raises, so no failure reaches a job."""

    def __init__(
        self,
        store: HeartbeatStore,
        worker_id: str,
        queues: Callable[[], Iterable[str]],
        manifest: PendingManifest | None,
        native: Callable[[], dict[str, Any]] = dict,
        held_jobs: Callable[[], Iterable[Hashable]] | None = None,
        library: tuple[str, str] | None = None,
    ) -> None:
        """`queues` and `native` are asked at each beat. `native` is for the system's own store.

        `held_jobs` gives the jobs that the worker has, where the store may lose sight of them.
        `library` is the name and version of the queue library.
        """
        self._held_jobs, self._posted_at, self._back_at = held_jobs, time.time(), 0.0
        self._copies: set[Hashable] = set()
        self.worker_id = storable(worker_id)
        self._store, self._queues, self._native = store, queues, native
        self._library = library
        self._posted_doubt: str | None = None
        self._manifest = manifest
        self._release: str | None = None
        self._is_posted = False
        self._state, self._pid, self._started_at = WorkerState.LIVE, os.getpid(), time.time()
        self._wake, self._has_left, self._is_failing = Wakeup(), False, False
        self._first_post = Wakeup()
        self._thread = threading.Thread(target=self._run, name="jobctl-heartbeat", daemon=True)

    def start(self) -> None:
        """Start the thread, and wait a limited time for the first record. Call it before jobs."""
        self._attempt(self._thread.start)
        if self._thread.ident is None:  # the process can start no more threads
            time_limit.run_with_time_limit(
                lambda: self._attempt(self._post), time_limit.LONGEST_WAIT
            )
        else:
            self._first_post.wait(time_limit.LONGEST_WAIT)
        recording_failures.publishers.add(self._publish_doubt)

    def _publish_doubt(self, wait: bool) -> None:
        """Have the record written now. With `wait`, give that a moment to happen."""
        self._wake.set()
        if wait and self._is_posted and threading.current_thread() is not self._thread:
            deadline = time.monotonic() + _DOUBT_WAIT
            while (
                not self._posted_doubt
                and recording_failures.current()
                and time.monotonic() < deadline
            ):
                time.sleep(0.005)

    def stopping(self) -> None:
        """Publish that the worker takes no more jobs, and is finishing those that it has."""
        self._state = WorkerState.STOPPING
        self._wake.set()

    def leave(self) -> None:
        """End the heartbeat at a clean exit. In a forked child it does nothing."""
        recording_failures.publishers.discard(self._publish_doubt)
        if os.getpid() == self._pid and self._thread.is_alive():
            self._has_left = True
            self._wake.set()
            self._thread.join(_EXIT_WAIT)

    def leave_doubt(self) -> None:
        """Write a record only if a recording failure is open, for a process with no heartbeat."""
        if recording_failures.current():
            time_limit.run_with_time_limit(lambda: self._attempt(self._write_exit), _EXIT_WAIT)

    def _run(self) -> None:
        self._attempt(self._post)
        self._first_post.set()
        swept_at = -_SWEEP_EVERY
        while True:
            self._wait_for_next_beat()
            if self._has_left:
                return self._attempt(self._write_exit)
            self._attempt(self._beat)
            if time.monotonic() - swept_at >= _SWEEP_EVERY:
                swept_at = time.monotonic()
                self._attempt(self._store.sweep)

    def _wait_for_next_beat(self) -> None:
        """Sleep until the next beat is due, the thread is woken or the manifest is ready."""
        deadline = time.monotonic() + (BEAT if self._is_posted else _RETRY)
        manifest = self._manifest
        if manifest and manifest.is_building:
            while time.monotonic() < deadline and not (manifest.poll() or self._wake.wait(_POLL)):
                pass
        else:
            self._wake.wait(deadline - time.monotonic())

    def _beat(self) -> None:
        try:
            self._publish_manifest()
        finally:
            self._post()

    def _publish_manifest(self) -> None:
        """Publish the manifest once it is built, and before the record names it."""
        if not self._release and self._manifest and (text := self._manifest.text):
            self._release = hashlib.sha256(text.encode()).hexdigest()[:8]
            self._store.publish(self._release, text)

    def _write_exit(self) -> None:
        """Remove the record, or leave it in place if it has a recording failure to show."""
        if self._manifest:
            self._manifest.cancel()
        if recording_failures.current():
            self._state = WorkerState.STOPPING
            self._post()
        else:
            self._store.withdraw(self.worker_id)

    def _is_silent(self) -> bool:
        return time.time() - self._posted_at > SILENCE.total_seconds()

    def _has_copies(self) -> bool:
        """Return whether the worker may hold jobs that were given to another during its silence.

        That lasts from the silence until a beat after the jobs that it then had have ended.
        """
        if not self._held_jobs:
            return False
        if self._is_silent():
            self._back_at = time.time()
        # For a second beat too, by when it has read what the store sent before the silence.
        if time.time() - self._back_at < 1.5 * BEAT:
            self._copies.update(self._held_jobs())
            return True
        had_some = bool(self._copies)
        self._copies.intersection_update(self._held_jobs() if had_some else ())
        return had_some

    def _post(self) -> None:
        """Write the record, and the manifest again if the store has lost it."""
        began, doubt = time.time(), recording_failures.current()
        shared = {
            HAS_COPIES: self._has_copies(),
            DOUBT: doubt,
            LIBRARY: self._library,
            BUILDING: self._manifest and self._manifest.is_building,
        }
        record = {
            "format": FORMAT,
            "host": storable(socket.gethostname()),
            "pid": self._pid,
            "queues": sorted(map(storable, self._queues())),
            "state": self._state,
            "started_at": int(self._started_at * 1000),
            "release": self._release,
            "native": self._native() | {key: value for key, value in shared.items() if value},
        }
        try:
            is_published = self._store.post(self.worker_id, orjson.dumps(record), self._release)
        except Exception:
            self._is_posted = False
            raise
        self._posted_at, self._posted_doubt, self._is_posted = began, doubt, True
        if self._is_silent():  # it was paused while it wrote this record, which is now out of date
            self._wake.set()
        if self._release and self._manifest and self._manifest.text and not is_published:
            self._store.publish(self._release, self._manifest.text)

    def _attempt(self, step: Callable[[], None]) -> None:
        """Run `step`, and log only the first of a series of failures."""
        try:
            step()
        except Exception as error:
            if not self._is_failing:
                log.warning("This worker's record was not written: %s.", type(error).__name__)
            self._is_failing = True
        else:
            self._is_failing = False
