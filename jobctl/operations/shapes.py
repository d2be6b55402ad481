"""Whether a line read back from the journal or an archive is as jobctl wrote it."""

from datetime import datetime
from typing import Any

from jobctl.model import State

Text = str | None
Number = int | None
# What both kinds of file say of a store and of a job, as shapes for `has_shape`.
STORE = {"system": str, "url": str, "namespace": str}
JOB = {
    "id": str,
    "state": frozenset(State),
    "version": Number,
    "attempts": Number,
    "failed_at": (type(None), datetime),
    **dict.fromkeys(("wire_name", "queue", "reason", "cause", "error", "masked_error"), Text),
}


def has_shape(value: Any, shape: Any) -> bool:
    """A shape is a type, a set of words, or shapes: a tuple of choices, a list, a dict."""
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(
            key in value and has_shape(value[key], each) for key, each in shape.items()
        )
    if isinstance(shape, list):
        return isinstance(value, list) and all(has_shape(each, shape[0]) for each in value)
    if isinstance(shape, tuple):
        return any(has_shape(value, each) for each in shape)
    if isinstance(shape, frozenset):
        return isinstance(value, str) and value in shape
    if shape is datetime:
        try:
            return datetime.fromisoformat(value).tzinfo is not None
        except (TypeError, ValueError):
            return False
    return isinstance(value, shape)
