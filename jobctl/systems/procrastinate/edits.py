"""Which edits Procrastinate could not take, or would leave a job's locks behind."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from jobctl.errors import NotEditable
from jobctl.formats.payload import VERSION_KEY
from jobctl.model import Call, Edit, Payload, Record

_LONGEST_NAME = 128


def as_stored(payload: Payload) -> Payload:
    """Return a payload as it is stored. Version 1 has no `_v`, which unguarded tasks refuse."""
    if payload.call.args:
        raise NotEditable("Procrastinate takes only keyword arguments")
    if payload.version != 1:
        return payload
    kwargs = {key: value for key, value in payload.call.kwargs.items() if key != VERSION_KEY}
    return Payload(Call((), kwargs), None)


def require_valid_names(row: Record, edit: Edit) -> None:
    """Refuse a name or queue that is too long, and a rename of a job whose lock has its name."""
    if any(len(each or "") > _LONGEST_NAME for each in (edit.name, edit.queue)):
        raise NotEditable(f"a name or queue has at most {_LONGEST_NAME} characters")
    if edit.name not in (None, row["task_name"]):
        _require_unlocked(row, "its name", [row["task_name"]])


def require_same_locks(row: Record, before: Call, after: Call) -> None:
    """Refuse to replace a value that is part of the job's lock, which would keep the old one."""
    old, new = (Counter(values_in(call.kwargs)) for call in (before, after))
    if new - old:
        _require_unlocked(row, "a value that this edit replaces", list(old - new))


def _require_unlocked(row: Record, what: str, texts: list[str]) -> None:
    """Raise NotEditable if the job's lock or queueing lock contains one of `texts`."""
    for kind in ("lock", "queueing_lock"):
        if row[kind] and any(_is_part(text, row[kind]) for text in texts):
            raise NotEditable(f"its {kind} holds {what}; discard it and defer it anew")


def _is_part(text: str, lock: str) -> bool:
    """Return whether `text` is a whole word or number of `lock`: 42 of `a42`, not `a420`."""
    if not text or text not in lock:
        return False
    before, after = (r"\d" if end.isdigit() else r"[^\W\d_]" for end in (text[0], text[-1]))
    return bool(re.search(f"(?<!{before}){re.escape(text)}(?!{after})", lock))


def values_in(value: Any) -> Iterator[str]:
    """Yield a payload's values at any depth, as a lock would spell them."""
    if isinstance(value, dict):
        value = [each for key, each in value.items() if key != VERSION_KEY]
    if isinstance(value, list | tuple):
        for each in value:
            yield from values_in(each)
    elif value is not None:
        yield str(value)
