"""What the journal and archives say of a store and of a job, for when they are read back."""

from datetime import datetime
from functools import cache
from typing import Annotated, Any, NotRequired

from pydantic import AwareDatetime, BeforeValidator, Field, StrictInt, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from jobctl.model import State

# pydantic alone would take a number for a time.
Time = Annotated[AwareDatetime, BeforeValidator(lambda text: datetime.fromisoformat(str(text)))]


class StoreShape(TypedDict):
    system: str
    url: str
    namespace: str


class JobShape(TypedDict):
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


class SavedLine(JobShape):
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
    left: LeftShape


class MarkLine(TypedDict):
    ids: list[str]


class JournalLine(TypedDict):
    at: Time
    event: str
    action: str
    run: str
    batch: StrictInt
    who: str
    store: StoreShape


class IntentLine(JournalLine):
    jobs: list[JobShape]
    archive: NotRequired[str | None]
    receipts: NotRequired[dict[str, str]]


class TransactionShape(TypedDict):
    server: str
    id: Annotated[StrictInt, Field(gt=0, lt=2**63)]
    rolled_back: list[Annotated[StrictInt, Field(gt=0, lt=2**63)]]


class CommitLine(JournalLine):
    changed: list[str]
    transaction: TransactionShape | None


class OutcomeLine(JournalLine):
    changed: list[str]
    skipped: dict[str, str]


_adapter = cache(TypeAdapter)


def checked(line: dict[str, Any], shape: type) -> dict[str, Any] | None:
    """The line with its times and states read, or None if it is damaged."""
    try:
        return {**line, **_adapter(shape).validate_python(line)}
    except ValidationError:
        return None
