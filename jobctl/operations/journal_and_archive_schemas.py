"""The schemas that validate the lines of a journal or an archive when they are read."""

from datetime import datetime
from functools import cache
from typing import Annotated, Any, NotRequired

from pydantic import AwareDatetime, BeforeValidator, Field, StrictInt, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from jobctl.model import State

# pydantic alone would take a number for a time.
Time = Annotated[AwareDatetime, BeforeValidator(lambda text: datetime.fromisoformat(str(text)))]


class StoreShape(TypedDict):
    """The store that a line is about."""

    system: str
    url: str
    namespace: str


class JobShape(TypedDict):
    """The fields of a job that both the journal and archives hold."""

    id: str
    wire_name: str | None
    version: StrictInt | None
    queue: str | None
    state: State
    attempts: StrictInt | None
    failed_at: Time | None
    reason: str | None
    cause: str | None
    error: str | None
    masked_error: str | None
    inner_name: NotRequired[str]  # what a dispatcher was to call. `wire_name` is the dispatcher


class SavedLine(JobShape):
    """An archive's line for a job that was about to be discarded."""

    at: Time
    store: StoreShape
    native_state: str
    record: dict[str, Any]
    enqueued_at: NotRequired[Time | None]
    due_at: NotRequired[Time | None]
    stalled: NotRequired[bool | None]
    receipt: NotRequired[Annotated[str, Field(pattern=r"^[0-9a-f]{1,64}$")]]
    slot: NotRequired[Annotated[StrictInt, Field(ge=0)]]


class LeftShape(TypedDict):
    """A job as an edit left it."""

    wire_name: str | None
    queue: str | None
    due_at: Time | None
    payload: str | None  # a digest


class OriginalLine(SavedLine):
    """An archive's line for a job that was about to be edited."""

    left: LeftShape


class MarkLine(TypedDict):
    """An archive's line that says what became of some saved jobs."""

    ids: list[str]


class JournalLine(TypedDict):
    """The fields of every line of a journal."""

    at: Time
    event: str
    action: str
    run: str
    batch: StrictInt
    who: str
    store: StoreShape


class IntentLine(JournalLine):
    """The line that is written before a batch is changed."""

    jobs: list[JobShape]
    archive: NotRequired[str | None]
    receipts: NotRequired[dict[str, str]]


class TransactionShape(TypedDict):
    """Identifies a SQL transaction, so that its fate can be looked up later."""

    server: str
    id: Annotated[StrictInt, Field(gt=0, lt=2**63)]
    rolled_back: list[Annotated[StrictInt, Field(gt=0, lt=2**63)]]


class CommitLine(JournalLine):
    """The line that is written just before a SQL transaction is committed."""

    changed: list[str]
    transaction: TransactionShape | None


class OutcomeLine(JournalLine):
    """The line that is written after a batch is changed."""

    changed: list[str]
    skipped: dict[str, str]


_adapter = cache(TypeAdapter)


def checked(line: dict[str, Any], shape: type) -> dict[str, Any] | None:
    """Return the line with its times and states parsed, or None if it does not fit `shape`."""
    try:
        return {**line, **_adapter(shape).validate_python(line)}
    except ValidationError:
        return None
