"""What the SQL stores share to read and change the pause of a queue."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.sql import doctor
from jobctl.backends.sql.catalog import Table
from jobctl.backends.sql.database import Database
from jobctl.errors import StoreDown, StoreError, WriteRefused
from jobctl.model import Queue


def read_queues(
    db: Database, table: Table | None, name: str = "queue", is_paused: str = "paused"
) -> list[Queue]:
    """Return a queue for each row of the table, or none if it is absent or denied."""
    if not (table and table.is_readable):
        return []
    rows = db.rows(f"SELECT {name}, {is_paused} FROM {table}")
    return [Queue(queue, bool(paused)) for queue, paused in rows]


def unread_pauses(table: Table | None) -> list[Gap]:
    """Return a gap if this role may not read the table of queues."""
    if not table or table.is_readable:
        return []
    what = "This role cannot see which queues are paused."
    return [Gap(Unseen.PAUSES, what, f"Grant SELECT on {table.name}.")]


@contextmanager
def pausing(db: Database, needs: Sequence[doctor.Need]) -> Iterator[None]:
    """Open the transaction of a pause or a resume. Raise WriteRefused if it changes nothing."""
    if db.is_postgres and (grants := doctor.missing_grants(db, needs)):
        raise WriteRefused(f"This role may not pause or resume a queue. Run: {' '.join(grants)}")
    try:
        with db.writing(needs[0][0].schema):
            yield
    except StoreDown:
        raise  # the commit may have been made
    except StoreError as error:
        raise WriteRefused(str(error)) from None


def set_paused_column(db: Database, table: Table, queue: str, is_paused: bool) -> bool:
    """Set `paused` in a queue's row, and return whether it changed. No row means not paused."""
    statement = f"UPDATE {table} SET paused = false WHERE queue = :queue AND paused"
    if is_paused:
        statement = f"""INSERT INTO {table} AS known (queue, paused) VALUES (:queue, true)
            ON CONFLICT (queue) DO UPDATE SET paused = true WHERE NOT known.paused"""
    return bool(db.rows(f"{statement} RETURNING 1", queue=queue))
