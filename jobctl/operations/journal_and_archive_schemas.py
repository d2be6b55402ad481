"""The schemas that validate the lines of a journal or an archive when they are read."""

from datetime import UTC, datetime
from functools import cache
from typing import Annotated, Any, NotRequired

from pydantic import AwareDatetime, BeforeValidator, Field, StrictInt, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from jobctl.model import State


def _time(text: object) -> datetime:
    """Parse a time. pydantic alone would take a number, or a time that UTC cannot express."""
    at = datetime.fromisoformat(str(text))
    try:
        at.astimezone(UTC)
    except OverflowError:
        raise ValueError("out of range") from None
    return at


Time = Annotated[AwareDatetime, BeforeValidator(_time)]
RunId = Annotated[str, Field(pattern=r"^[0-9a-f]{8}$")]
Text = Annotated[str, Field(max_length=4096)]
Number = Annotated[StrictInt, Field(ge=0, lt=2**53)]


class StoreShape(TypedDict):
    """The store that a line is about."""

    system: str
    url: str
    namespace: str


class PublicJobShape(TypedDict):
    """The fields of a job that the shared journal holds."""

    id: str
    wire_name: str | None
    version: StrictInt | None
    queue: str | None
    state: State
    attempts: StrictInt | None
    failed_at: Time | None
    reason: str | None
    cause: str | None
    inner_name: NotRequired[str]  # what a dispatcher was to call. `wire_name` is the dispatcher


class JobShape(PublicJobShape):
    """The fields of a job that both the local journal and archives hold."""

    error: str | None
    masked_error: str | None


class SavedLine(JobShape):
    """An archive's line for a job that was about to be discarded."""

    at: Time
    store: StoreShape
    run: NotRequired[RunId]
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


class AboutRun(TypedDict, total=False):
    """What an intent, and a summary in the shared journal, may say of their run."""

    archive: Text | None
    note: Text
    changes: list[str]  # what an edit changed, without payload values
    queue: str  # that was paused or resumed
    undoes: RunId


class IntentLine(JournalLine, AboutRun):
    """The line that is written before a batch is changed."""

    jobs: list[JobShape]
    receipts: NotRequired[dict[str, str]]


class SharedIntentLine(JournalLine, AboutRun):
    """An intent as the shared journal has it."""

    jobs: list[PublicJobShape]


class SharedSummary(AboutRun):
    """What the shared journal says of a whole run."""

    at: Time
    action: Text
    who: Text
    store: StoreShape
    outcomes: dict[str, Number]
    wire_names: list[str | None]
    has_all_jobs: bool
    archive_parts: NotRequired[Number]  # once all of them are there


class SharedSettings(TypedDict):
    """The limits of a shared journal."""

    keep_seconds: Annotated[StrictInt, Field(gt=0, le=36500 * 86400)]
    max_bytes: Number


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
    fields = known_fields(line, shape)
    return None if fields is None else {**line, **fields}


def known_fields(line: dict[str, Any], shape: type) -> dict[str, Any] | None:
    """Return only the fields that `shape` has, parsed, or None if the line does not fit it."""
    try:
        return dict(_adapter(shape).validate_python(line))
    except ValidationError:
        return None
