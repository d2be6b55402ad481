"""A sample queue in a folder: a SQLite store, a registry and settings."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from jobctl.backends.sql.database import require_sqlalchemy
from jobctl.errors import UsageError

_MARK = "# Made by `jobctl demo`."
_APPLICATION_ID = b"jctl"  # SQLite keeps it in the file's header
_JOURNAL = "demo-journal.jsonl"
_EXPORT = "stranded.jsonl"  # the runbook's, which `export` would not overwrite
_SETTINGS = f"""{_MARK}
url = "sqlite:///queue.db"
registry = "demo_jobs:registry"
journal = "{_JOURNAL}"

[table.columns]
holder = "locked_by"
lease_until = "locked_until"

[table.states]
running = "running"
"""
_NO_HANDLER = "no-handler: no handler is registered for send-email"


def make_demo(folder: Path) -> None:
    """Write the demo, or reset its queue and journal. Edits to its other files are kept."""
    require_sqlalchemy("sqlite")
    store = folder / "queue.db"
    texts = {
        folder / "jobctl.toml": _SETTINGS,
        folder / "demo_jobs.py": Path(__file__).with_name("demo_jobs.py").read_text(),
    }
    for path in (store, *texts):
        if path.is_symlink() or (path.exists() and not _is_ours(path)):
            raise UsageError(f"{path} is not the demo's. Name another folder: jobctl demo DIR")
    if folder.is_file():
        raise UsageError(f"{folder} is a file. Name a folder: jobctl demo DIR")
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in texts.items():
        if not path.exists():
            path.write_text(text)
    with closing(sqlite3.connect(store)) as db, db:
        db.executescript(
            f"""PRAGMA application_id = {int.from_bytes(_APPLICATION_ID)};
            DROP TABLE IF EXISTS jobs;
            CREATE TABLE jobs (
                id INTEGER PRIMARY KEY AUTOINCREMENT, wire_name TEXT, payload TEXT, state TEXT,
                attempts INTEGER, error TEXT, enqueued_at TEXT, due_at TEXT, failed_at TEXT,
                locked_by TEXT, locked_until TEXT, queue TEXT DEFAULT 'default');
            CREATE INDEX jobs_by_name ON jobs (wire_name);"""
        )
        db.executemany(f"INSERT INTO jobs VALUES (NULL, {'?, ' * 10}'default')", _jobs())
    # The new jobs have the old ids, so the journal would count the old ones' tries against them.
    for path in (folder / _JOURNAL, folder / _EXPORT):
        if _is_only_about(path, store):
            path.unlink()


def _is_only_about(path: Path, store: Path) -> bool:
    """Return whether each line of a journal or an export names this store."""
    if path.is_symlink() or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            urls = {json.loads(line)["store"]["url"] for line in file}
        return {store.samefile(url.removeprefix("sqlite:///")) for url in urls} == {True}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False


def _is_ours(path: Path) -> bool:
    """Return whether `jobctl demo` made this file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(72)
    return _MARK.encode() in head or head[68:] == _APPLICATION_ID


def _jobs() -> Iterator[tuple[object, ...]]:
    """Yield the rows of the sample jobs."""
    for n in range(4):
        mail = {"to": f"customer{n}@example.com", "subject": "Your receipt"}
        yield _job("send-email", mail, "quarantined", error=_NO_HANDLER)
    for n in range(2):
        mail = {"recipient": f"customer{n}@example.com"}
        yield _job("send-email", mail, "quarantined", error="undecodable: field 'to' is missing")
    yield _job("send-email", {"to": "customer9@example.com"}, "done")
    for n in range(3):
        yield _job(
            "email:welcome", {"address": f"new{n}@example.com"}, "ready", due_in=24 * (n + 1)
        )
    for n in range(5):
        yield _job("email:welcome", {"email": f"new{n}@example.com", "_v": 2}, "ready")
    yield _job(
        "email:welcome",
        {"email": "new@example.com", "_v": 2},
        "running",
        lease=("worker-1", 24 * 60),
    )
    yield _job("email:welcome", {"email": "new@example.com", "_v": 3}, "ready")
    for n in range(2):
        yield _job("resize-image", {"image_id": n, "size": 1280}, "ready")
    yield _job("resize-image", {"image_id": 7, "width": 320}, "blocked")
    yield _job("resize-image", {"image_id": 8, "width": 320}, "failed", attempts=1)
    for order in (1041, 1057):
        error = f"exhausted: TimeoutError: no reply for order {order}"
        yield _job("charge-card", {"order_id": order, "_v": 2}, "dead", attempts=5, error=error)
    yield _job("charge-card", {"number": "A-17"}, "ready", attempts=2, due_in=1)
    yield _job("sync-crm", {"account_id": 12}, "ready", due_in=24 * 21)
    yield _job("resize-image", {"image_id": 9, "width": 320}, "running", lease=("worker-2", -30))
    yield _job("shop.send-email", {"to": "customer7@example.com"}, "ready", due_in=6)


def _job(
    name: str,
    payload: dict[str, Any],
    state: str,
    *,
    attempts: int = 0,
    error: str | None = None,
    due_in: int = 0,  # hours
    lease: tuple[str, int] | None = None,  # its holder, and the minutes that are left of it
) -> tuple[object, ...]:
    """Return one row of the jobs table."""
    now = datetime.now(UTC).replace(microsecond=0)
    enqueued = now - timedelta(minutes=40)
    due = now + timedelta(hours=due_in) if due_in else enqueued
    parked = state in ("quarantined", "dead", "failed")
    failed = (now - timedelta(minutes=35)).isoformat() if parked else None
    times = (enqueued.isoformat(), due.isoformat(), failed)
    claim = (lease[0], (now + timedelta(minutes=lease[1])).isoformat()) if lease else (None, None)
    return (name, json.dumps(payload), state, attempts, error, *times, *claim)
