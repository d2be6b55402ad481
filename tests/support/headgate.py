"""Drives the program in tests/headgate_app, which is built on Headgate's own crates."""

import json
import shlex
import subprocess
import threading
from contextlib import contextmanager

from tests.support.servers import ROOT, skip_outside_ci


def app():
    path = ROOT / ".tools" / "headgate" / "debug" / "headgate-app"
    if not path.exists():
        skip_outside_ci("the Headgate program is not built")
    assert path.exists(), "the Headgate program is not built: run scripts/build-headgate-app"
    return str(path)


def decoder(*flags):
    """A --registry that decodes as a worker with these flags does."""
    return f"exec:{shlex.join([app(), 'decode', *flags])}"


class Native:
    """Headgate's store code: `native("retry", id=...)`. src/requests.rs lists the requests."""

    def __init__(self, url, namespace):
        self.place = [url, namespace]
        self.turn = threading.Lock()
        self.process = self.start("serve")

    def start(self, command, *flags, stdout=subprocess.PIPE):
        pipes = {"stdin": subprocess.PIPE, "stdout": stdout}
        return subprocess.Popen([app(), command, *self.place, *flags], text=True, **pipes)

    def __call__(self, op, **request):
        line = json.dumps({"op": op, **request})
        with self.turn:
            answer = self._ask(line)
            if answer.get("error", "").startswith("Unavailable"):
                # The server was restarted since the last request, and every connection is dead.
                self.close()
                self.process = self.start("serve")
                answer = self._ask(line)
        assert "ok" in answer, answer
        return answer["ok"]

    def _ask(self, line):
        print(line, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def one_at_a_time(self, command, words):
        """Headgate's "retry" of each id, or its "release" of each fingerprint."""
        lines = "".join(f"{word}\n" for word in words)
        subprocess.run([app(), command, *self.place], input=lines, text=True, check=True)

    @contextmanager
    def worker(self, *flags):
        """A real worker. Once it has stopped, the list holds each job that it ran."""
        ran = []
        with self.start("work", *flags) as process:
            reader = threading.Thread(target=lambda: ran.extend(map(json.loads, process.stdout)))
            reader.start()
            try:
                yield ran
            finally:
                process.stdin.close()
                reader.join()

    def close(self):
        self.process.communicate()


class Yielding(Native):
    """A producer on Postgres that gives way when it has waited for a lock, and tries again.

    In Headgate 0.1.10 an enqueue and an acknowledgement lock `headgate_partition_counter` and
    `headgate_inflight` in opposite orders. If Postgres ends that deadlock by failing the
    acknowledgement, a job that has run is parked as crashed, with no jobctl involved.
    """

    def __init__(self, url, namespace):
        super().__init__(f"{url}?options=-c%20lock_timeout%3D50", namespace)

    def _ask(self, line):
        for _ in range(200):
            answer = super()._ask(line)
            if not answer.get("error", "").startswith("Backend"):  # it says no more than that
                break
        return answer
