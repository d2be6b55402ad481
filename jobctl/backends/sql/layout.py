"""Where a system keeps each fact about a job, as SQL over its jobs table, which is called `j`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jobctl.backends.sql.catalog import Column, Table
from jobctl.backends.sql.database import Database
from jobctl.model import State

# A state crosses the wire as its place in this list, which is cheaper to group by than a word.
STATES = list(State)

# A parameter for `Database.among`: a list, or the text of a Postgres array.
Ids = list[Any] | str


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The columns and SQL expressions that give each fact about a job."""

    table: Table
    id: Column
    key: Column  # unique and indexed: pages follow its order
    payload: Column
    wire_name: str
    queue: str
    state: str  # from `state_case`
    native_state: str
    # Text that differs once the job has been taken, edited, or requeued and parked again.
    token: str
    version: str | None = None  # the envelope's own field; where it is null, `_v` decides
    stamp: str | None = None  # in place of both, where the payload column wraps the arguments
    attempts: str = "NULL"
    reason: str = "NULL"
    error: str = "NULL"
    stalled: str = "false"  # from the row alone, and subqueries
    unrouted: str = "false"  # its last attempt found no handler. It matters while it is retrying
    undecodable: str = "false"  # likewise, its last attempt could not decode the payload
    stuck: str = "false"  # it cannot run until someone acts. From the row alone, and subqueries
    why_stuck: str = ""  # a sentence, not SQL
    holder: str = "NULL"
    # Instants, as `times` defines them.
    last_seen_at: str = "NULL"  # of a stalled job's holder, where that proves it silent
    started_at: str = "NULL"  # null unless it is running. From the row alone, and subqueries
    due_at: str = "NULL"
    failed_at: str = "NULL"
    enqueued_at: str = "NULL"
    # `enqueued_at` is a look-up in another table and grows with `key`, so that a count needs it
    # for two jobs of each group.
    enqueued_in_order: bool = False
    # Joins that only details and tokens need. Counts go without them.
    joins: str = ""
    # The columns that an edit writes, by role. `name`, `queue`, `due` and `version` are filled in
    # by SqlStore.revised, as is the payload.
    editable: Mapping[str, Column] = field(default_factory=dict)
    extras: tuple[str, ...] = ()  # more values for SqlStore.add_details
    # Rows that are dumped, deleted and restored with a job: the table, and its column of job ids.
    dependents: Mapping[str, tuple[Table, str]] = field(default_factory=dict)


def state_case(*branches: tuple[str, State | str]) -> str:
    """SQL for the state of the first condition that holds. With none, the read is an error.

    A branch may lead to a `state_case` of its own. A count runs this for every row, so put the
    usual states first and test each thing once.
    """
    whens = (
        f"WHEN {test} THEN {STATES.index(then) if isinstance(then, State) else then}"
        for test, then in branches
    )
    return f"CASE {' '.join(whens)} END"


def waiting_case(is_later: str, attempts: str, due: State | str = State.READY) -> str:
    """Return the `state_case` of a waiting job: `due`, or else scheduled or retrying."""
    later = state_case((f"{attempts} > 0", State.RETRYING), ("true", State.SCHEDULED))
    return state_case((is_later, later), ("true", due))


def as_text(db: Database, column: Column) -> str:
    """Return SQL for an id as jobctl shows it."""
    if db.is_postgres:
        return f"CAST({column} AS text)"
    return f"iif(typeof({column}) = 'blob', lower(hex({column})), CAST({column} AS text))"


def storable(texts: Iterable[str]) -> list[str]:
    """Return the texts that a text column could hold. The driver would fail on the others."""
    return [text for text in texts if not re.search("[\0\ud800-\udfff]", text)]


def stored_ids(db: Database, column: Column, ids: Iterable[str]) -> Ids:
    """Return the values of `column` that `ids` could stand for, as a query parameter."""
    texts = list(ids)
    if db.is_postgres and column.is_integer:
        bound = 2 ** (8 * int(column.type[-1]) - 1)
        return _array(text for text in texts if _is_integer(text) and -bound <= int(text) < bound)
    if db.is_postgres and column.type == "uuid":
        return _array(filter(_is_uuid, texts))
    if db.is_postgres:
        return storable(texts)
    # A SQLite column holds values of any type, whichever it declares.
    numbers = [int(text) for text in texts if _is_integer(text) and abs(int(text)) < 2**63]
    blobs = [bytes.fromhex(text) for text in texts if re.fullmatch("([0-9a-f]{2}){8,}", text)]
    return [*storable(texts), *numbers, *blobs]


def _array(plain: Iterable[str]) -> str:
    """Return a Postgres array literal of values that need no quotes."""
    # Several times as fast as the driver, which has to consider quoting each item.
    return "{" + ",".join(plain) + "}"


_is_integer = re.compile("0|-?[1-9][0-9]{0,18}").fullmatch
_is_uuid = re.compile("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}").fullmatch
