"""Throwaway Postgres and Redis servers on free loopback ports, as root or not."""

import glob
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import psycopg
import pytest
import redis

ROOT = Path(__file__).resolve().parents[2]


def skip_outside_ci(why):
    """For what older distributions cannot install, which must not fail a contributor's run."""
    if not os.environ.get("CI"):
        pytest.skip(why)


def program(name):
    """The path of a program that scripts/test installs. A missing one is a failure."""
    folders = [
        *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True),
        os.environ["PATH"],
        *sorted(glob.glob(str(ROOT / ".tools/*/bin"))),
        "/usr/sbin",
    ]
    found = shutil.which(name, path=os.pathsep.join(folders))
    if not found and name == "valkey-server":
        skip_outside_ci("valkey-server is not installed")
    assert found, f"{name} is not installed: run scripts/test"
    return found


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=60, what="a condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.03)
    return result


class Server:
    """A child process with a folder of its own. Use it as a context manager."""

    stop_signal = signal.SIGTERM
    refuses_root = False

    def __init__(self):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="jobctl-test-"))
        self.process = None
        self.owner = {}
        if self.refuses_root and os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self.owner = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)

    def command(self):
        raise NotImplementedError

    def answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def run(self, *command):
        """Run a set-up program as the server's own user."""
        subprocess.run(command, check=True, capture_output=True, cwd=self.folder, **self.owner)

    def start(self):
        log = self.folder / "server.log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                self.command(), stdout=output, stderr=output, cwd=self.folder, **self.owner
            )
        wait_for(lambda: self.process.poll() is not None or self.answers(), what="a server")
        assert self.process.poll() is None, log.read_text()

    def stop(self, how=None):
        self.process.send_signal(how or self.stop_signal)
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)


class Postgres(Server):
    stop_signal = signal.SIGQUIT
    refuses_root = True

    def __init__(self, **settings):
        super().__init__()
        self.data = self.folder / "data"
        self.settings = {"fsync": "off", **settings}

    def command(self):
        if not self.data.exists():
            self.run(
                *(program("initdb"), "-D", self.data, "-U", "postgres", "-A", "trust"),
                *("-E", "UTF8", "--locale=C", "--no-sync"),
            )
        settings = {
            "port": self.port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": self.folder,
            **self.settings,
        }
        flags = [f"--{name}={value}" for name, value in settings.items()]
        return [program("postgres"), "-D", self.data, *flags]

    def url(self, database="postgres"):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def answers(self):
        try:
            psycopg.connect(self.url()).close()
        except psycopg.OperationalError:
            return False
        return True

    def new_database(self):
        """The URL of a new, empty database."""
        name = f"test_{uuid.uuid4().hex[:12]}"
        with psycopg.connect(self.url(), autocommit=True) as admin:
            admin.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def drop_database(self, url):
        with psycopg.connect(self.url(), autocommit=True) as admin:
            admin.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


class Redis(Server):
    def __init__(self, *flags, binary="redis-server"):
        super().__init__()
        self.flags = flags
        self.binary = binary

    def command(self):
        return [
            *(program(self.binary), "--port", str(self.port), "--bind", "127.0.0.1"),
            *("--save", "", *self.flags),
        ]

    def url(self, database=0):
        return f"redis://127.0.0.1:{self.port}/{database}"

    def has_loaded(self):
        with socket.create_connection(("127.0.0.1", self.port)) as probe:
            probe.sendall(b"PING\r\n")
            return probe.recv(5) == b"+PONG"

    def new_database(self):
        """The URL of an empty database. It is the same one each time."""
        with redis.Redis.from_url(self.url()) as client:
            client.flushall()
        return self.url()

    def drop_database(self, url):
        self.new_database()
