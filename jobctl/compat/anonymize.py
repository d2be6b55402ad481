"""Replaces a payload's data with stand-ins, and keeps its structure and formats."""

import math
import re
from collections.abc import Collection, Hashable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import count
from typing import Any
from uuid import UUID

from jobctl.registry import schemas
from jobctl.registry.schemas import Schema

_FEW = 3  # of a list's or a mapping's entries that have one shape
_CLOCK = r"\d\d:\d\d(:\d\d(\.\d+)?)?"
# What a text looks like, and what stands in for it. `n` counts from 1, and `digit` is 1 to 9.
_FORMATS = [
    (re.compile(pattern, re.I | re.ASCII), stand_in)
    for pattern, stand_in in {
        r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}": "00000000-0000-4000-8000-{n:012}",
        r"[\da-f]{32}": "00000000000040008000{n:012}",
        r"\d{4}-\d\d-\d\d": "2000-01-0{digit}",
        rf"\d{{4}}-\d\d-\d\d[T ]{_CLOCK}": "2000-01-0{digit}T00:00:00",
        rf"\d{{4}}-\d\d-\d\d[T ]{_CLOCK}(Z|[+-][\d:]+)": "2000-01-0{digit}T00:00:00+00:00",
        _CLOCK: "00:00:0{digit}",
        rf"{_CLOCK}(Z|[+-][\d:]+)": "00:00:0{digit}+00:00",
        r"-?P[\d.YMWD]*T?[\d.HMS]*[YMWDHS]": "PT{n}S",
        r"-?\d+": "{n}",
        r"-?\d+\.\d+": "{n}.5",
        r"(\d{1,3}\.){3}\d{1,3}": "192.0.2.{digit}",
        r"[\da-f]*(:[\da-f]*){2,7}": "2001:db8::{digit}",
        r"[^@\s/]+@[^@\s]+": "user{n}@example.com",
        r"https?://\S+": "https://example.com/{n}",
    }.items()
]


class Anonymizer:
    """Makes stand-ins. `words` are strings from the application's code, which are not data."""

    def __init__(self, words: Collection[str], *, keep_layout: bool = False) -> None:
        self._words = words
        # Replace letters and digits one for one, for a validator that looks at them.
        self._keep_layout = keep_layout
        self._serial = count(1)

    def shape(self, value: Any, node: Schema) -> Hashable:
        """Return a value that is equal for payloads that differ only in their data."""
        if not isinstance(value, dict | list | tuple | set | frozenset):
            return type(value).__name__ if isinstance(value, int | float | None) else "text"
        node = _fitting_member(node, value)
        if not isinstance(value, dict):
            return "list", frozenset(
                self.shape(each, schemas.item(node, index)) for index, each in enumerate(value)
            )
        return frozenset(self._entry_shape(key, each, node) for key, each in value.items())

    def mask(self, value: Any, node: Schema) -> Any:
        """Return a value with stand-ins that fit its schema, and with long lists cut short."""
        node = _fitting_member(node, value)
        if value is None or "enum" in node:
            return value
        if isinstance(value, dict):
            return self._mask_mapping(value, node)
        if isinstance(value, list | tuple | set | frozenset):
            items = [(each, schemas.item(node, index)) for index, each in enumerate(value)]
            least = max(node.get("minItems", 0), _FEW if "items" in node else 10)
            kept = _sample_indexes([self.shape(*each) for each in items], least)
            return [self.mask(*items[index]) for index in kept]
        return self._mask_scalar(value, node)

    def _mask_scalar(self, value: Any, node: Schema) -> Any:
        if isinstance(value, bool):
            return False
        if isinstance(value, int | float):
            return _stand_in_number(type(value), node, next(self._serial))
        if isinstance(value, timedelta):
            return "PT1S"
        if isinstance(value, date | datetime | time):
            return self._mask_text(value.isoformat(), node)
        return self._mask_text(
            str(value) if isinstance(value, str | UUID | Decimal) else "text", node
        )

    def _is_field(self, key: Any, node: Schema) -> bool:
        """Whether a key is a field's name, and so is kept."""
        if key in schemas.fields(node):
            return True
        # Even where the code has fields today, an older payload may have had data for keys.
        return key in self._words and not schemas.part(node, "additionalProperties")

    def _entry_shape(self, key: Any, value: Any, node: Schema) -> Hashable:
        """Return the shape of one key and value of a mapping."""
        child = _value_schema(node, key)
        # A tag chooses the member of a union, so it is structure.
        tag = child["enum"][0] if len(child.get("enum", ())) == 1 else None
        return key if self._is_field(key, node) else None, repr(tag), self.shape(value, child)

    def _mask_mapping(self, value: Mapping[Any, Any], node: Schema) -> dict[Any, Any]:
        entries = list(value.items())
        shapes = [self._entry_shape(key, each, node) for key, each in entries]
        masked = {}
        for index in _sample_indexes(shapes, max(_FEW, node.get("minProperties", 0))):
            key, each = entries[index]
            name = key
            if not self._is_field(key, node):
                keys = schemas.part(node, "propertyNames")
                if key not in keys.get("enum", ()):
                    name = self._mask_text(str(key), keys, plain="key {n}")
            masked[name] = self.mask(each, _value_schema(node, key))
        return masked

    def _mask_text(self, text: str, node: Schema, plain: str = "text {n}") -> str:
        """Return a stand-in of the text's format, or made from `plain` if it has no known one."""
        if not text or (not node and text in self._words):
            return text
        # Where a format comes with a pattern, as zod writes it, each is tried in turn.
        by_pattern = "pattern" in node and (self._keep_layout or "format" not in node)
        if by_pattern or (self._keep_layout and "format" not in node):
            return _same_layout(text, node.get("pattern", ""), self._words)
        n = next(self._serial)
        short = text if len(text) <= 2048 else ""
        form = next((form for pattern, form in _FORMATS if pattern.fullmatch(short)), plain)
        made = form.format(n=n, digit=n % 9 + 1)
        if "pattern" in node and text.endswith("Z"):
            made = made.replace("+00:00", "Z")
        if node.get("x-limits", {}).get("now_op") == "future":
            made = made.replace("2000-", "2999-")
        return made.ljust(node.get("minLength", 0), "x")[: node.get("maxLength")]


def _fitting_member(node: Schema, value: Any) -> Schema:
    """Return the member of a union that fits a value best, or the empty schema."""
    members = schemas.branches(node)
    is_sequence = isinstance(value, set | frozenset)
    fitting = [each for each in members if schemas.fits(each, [] if is_sequence else value)]
    if isinstance(value, dict):
        fitting.sort(key=lambda each: -len(schemas.fields(each).keys() & value.keys()))
    return fitting[0] if fitting else {}


def _value_schema(node: Schema, key: Any) -> Schema:
    """Return the schema of the value under a key of an object."""
    return schemas.fields(node).get(key, schemas.part(node, "additionalProperties"))


def _sample_indexes(shapes: list[Hashable], least: int) -> list[int]:
    """Return the indexes of the first few entries, and of the first of each further shape."""
    firsts = {shape: index for index, shape in reversed(list(enumerate(shapes)))}
    return sorted({*range(min(least, len(shapes))), *firsts.values()})


def _stand_in_number(kind: type, node: Schema, n: int) -> int | float:
    """Return a number within the node's bounds, based on the serial number `n` if they allow."""
    low = max(node.get("minimum", -math.inf), node.get("exclusiveMinimum", -math.inf))
    high = min(node.get("maximum", math.inf), node.get("exclusiveMaximum", math.inf))
    step = node.get("multipleOf", 1)
    above = (low // step + 1) * step
    options = [n * step, above, (high // step - 1) * step, (low + high) / 2]
    inside = [x for x in options if low < x < high and (kind is float or x == int(x))]
    chosen: int | float = kind(inside[0] if inside else node.get("minimum", node.get("maximum", n)))
    return chosen


def _same_layout(text: str, pattern: str, words: Collection[str]) -> str:
    """Replace letters and digits one for one, but for words of the pattern or of the code."""

    def replace(run: re.Match[str]) -> str:
        if len(run[0]) > 1 and (run[0] in pattern or run[0] in words) and run[0].isalpha():
            return run[0]
        return "".join("1" if c.isdigit() else "A" if c.isupper() else "a" for c in run[0])

    return re.sub(r"[^\W\d_]+|\d+|[^\x00-\x7f]", replace, text)
