"""Opening a SQLite file, with the functions that jobctl's statements call."""

import hashlib
import re
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from jobctl.backends.address import Address
from jobctl.backends.sql.times import unix_seconds
from jobctl.errors import NoQueueFound
from jobctl.formats.payload import version_of

URL = "sqlite://"
ENGINE_OPTIONS: dict[str, object] = {}
Error = sqlite3.Error


def connect(address: Address, timeout: float, *, write: bool) -> sqlite3.Connection:
    """Open the file, roll back any interrupted write, and register jobctl's SQL functions."""
    path = Path(address.target)
    if not path.is_file():
        raise NoQueueFound(f"No queue found at {address.public}: there is no such file.")
    connection = _open(path, "rw" if write else "ro", timeout)
    try:
        connection.execute("PRAGMA schema_version").fetchall()
    except sqlite3.Error as error:
        if error.sqlite_errorname != "SQLITE_READONLY_ROLLBACK":
            connection.close()
            raise
        # A writer was killed halfway. Nobody can read until SQLite has undone that.
        with closing(_open(path, "rw", timeout)) as recovery:
            recovery.execute("PRAGMA schema_version").fetchall()
    connection.execute("PRAGMA foreign_keys = ON")
    connection.text_factory = lambda data: data.decode(errors="backslashreplace")
    # "Deterministic" has SQLite read the clock once for a statement, and not for each row.
    connection.create_function("jobctl_now", 0, time.time, deterministic=True)
    connection.create_function("jobctl_instant", -1, unix_seconds, deterministic=True)
    connection.create_function("jobctl_stamp", 1, _stamp, deterministic=True)
    connection.create_function("jobctl_digest", -1, _digest, deterministic=True)
    connection.create_function("jobctl_matches", 2, _matches, deterministic=True)
    return connection


def _open(path: Path, mode: str, timeout: float) -> sqlite3.Connection:
    uri = f"{path.as_uri()}?mode={mode}"
    return sqlite3.connect(
        uri, uri=True, timeout=timeout * 0.9, isolation_level=None, check_same_thread=False
    )


def _stamp(payload: bytes | None) -> str:
    return str(version_of(payload))


def _matches(pattern: str, text: bytes | None) -> bool:
    return bool(text and re.search(pattern.encode(), text))


def _digest(*values: object) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=12).hexdigest()


def begin(timeout: float, *, write: bool) -> str:
    return "BEGIN IMMEDIATE" if write else "BEGIN"


def interrupt(connection: sqlite3.Connection) -> None:
    with suppress(sqlite3.ProgrammingError):  # closed in the meantime
        connection.interrupt()
