"""Parses and follows the payload paths that people type: `customer.id`, or `0` for an argument."""

import re
from collections.abc import Mapping, Sequence
from datetime import date, time
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple
from uuid import UUID

from jobctl.errors import NotEditable, UsageError
from jobctl.formats import lossless_json
from jobctl.formats.payload import call_payload, load_json
from jobctl.model import Body, Call

Path = tuple[str, ...]
ABSENT: Any = object()


class Place(NamedTuple):
    """A dict and a key, or a list and an index. The dict may lack the key."""

    holder: Any
    key: Any

    @property
    def value(self) -> Any:
        """The value at this place, or ABSENT."""
        if isinstance(self.holder, dict):
            return self.holder.get(self.key, ABSENT)
        return self.holder[self.key]


def typed(text: str, flag: str) -> Path:
    """Parse a path that was given to `flag`. `\\.` is a dot within a key."""
    steps = tuple(each.replace("\\.", ".") for each in re.split(r"(?<!\\)\.", text.strip()))
    if not all(steps):
        raise UsageError(f"{flag}: '{text}' is not a path. Write it like customer.id or 0.")
    return steps


def spelled(path: Path) -> str:
    """Return a path as it would be typed."""
    return ".".join(step.replace(".", "\\.") for step in path)


def assignment(text: str, flag: str, right: str = "VALUE") -> tuple[Path, str]:
    """Split `PATH=VALUE` into the path and the value's text. `right` names VALUE in the error."""
    path, equals, value = text.partition("=")
    if not equals:
        raise UsageError(f"{flag} takes PATH={right}, with an equals sign.")
    return typed(path, flag), value


def typed_value(text: str) -> Any:
    """Parse a typed value as JSON, or return the text itself if it is not JSON."""
    try:
        return text if text.strip("- ") in ("NaN", "Infinity") else lossless_json.loads(text)
    except NotEditable:
        return text


def locate(args: Sequence[Any], named: Mapping[str, Any], path: Path) -> Place | None:
    """Return the place that a path names, or None if it leads through something absent."""
    holder: Any = args if args and is_position(path[0]) else named
    place = None
    for step in path:
        place = _place_in(holder, step)
        if place is None:
            return None
        holder = place.value
    return place


def _place_in(holder: Any, step: str) -> Place | None:
    """Return the place that one step names in a dict or a list, or None in anything else."""
    index = _index(step)
    if isinstance(holder, dict):
        # A pickle's keys may be numbers.
        is_number_key = step not in holder and index is not None and index in holder
        return Place(holder, index if is_number_key else step)
    if isinstance(holder, list | tuple) and index is not None and index < len(holder):
        return Place(holder, index)
    return None


def is_position(step: str) -> bool:
    """Whether a step is a number, and so can name a positional argument or a list's item."""
    return _index(step) is not None


def _index(step: str) -> int | None:
    return int(step) if re.fullmatch("[0-9]{1,18}", step) else None


def as_call(body: Body) -> Call | None:
    """Return a body as arguments, or None if it cannot be read."""
    value = load_json(body) if isinstance(body, bytes | str) else body
    if isinstance(value, dict):
        return Call((), value)
    if isinstance(value, list):
        return Call(value, {})
    return value if isinstance(value, Call) else None


def matches(call: Call, path: Path, text: str) -> bool:
    """Whether the value at `path` is that text, or the JSON value that the text spells."""
    place = locate(call.args, call_payload(call), path)
    if not place or (value := place.value) is ABSENT:
        return False
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        try:
            return Decimal(repr(value) if isinstance(value, float) else value) == Decimal(text)
        except InvalidOperation:
            return False
    if isinstance(value, date | time):
        return text in (value.isoformat(), str(value))
    if isinstance(value, UUID):
        return text.lower() in (str(value), value.hex)
    wanted = typed_value(text)
    if isinstance(value, bool) or value is None:
        return wanted is value or text == str(value)
    return bool(value in (text, wanted) or (isinstance(value, tuple) and list(value) == wanted))
