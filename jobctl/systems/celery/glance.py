"""Names, versions and states of the usual messages, several times as fast as `read_message`.

A usual message is protocol 2 in plain JSON, and names no other task. Any doubt is left to
`read_message`.
"""

import re
from binascii import a2b_base64
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from orjson import loads

from jobctl.formats.payload import (
    MAX_DEPTH,
    MAX_VERSION,
    VERSION_HEADER,
    beyond_limits,
    has_long_number,
    load_json,
)
from jobctl.model import State
from jobctl.systems.celery.messages import BEFORE_TAG, JSON

Kind = tuple[str | None, int | None, State]

_NO_LINKS = {"callbacks": None, "errbacks": None, "chain": None, "chord": None}
_ENDS_UNLINKED = b'}, {"callbacks": null, "errbacks": null, "chain": null, "chord": null}]'
# A version in the payload, a task among the arguments, or a value that has to be rebuilt.
_NEEDS_READING = re.compile(rb'_(?:(?<="_)v"|(?<=subtask_)type"|_type__")').search

# A message laid out as Celery itself writes one. Gives its body, name, id, ETA, whether it is a
# retry, its stamp and its delivery tag. Each `.*` jumps to the end, and is followed by a character
# that is rare on the way back.
_AS_WRITTEN = (
    r'\{"body": "([^"]*+)", "content-encoding": "utf-8", "content-type": "application/json", '
    r'"headers": \{"lang": "py", "task": "([^"]*+)", "id": "([^"]++)", "shadow": [^,]*+, '
    r'"eta": (?:null|"([^"]*+)"), "expires": [^,]*+, "group": [^,]*+, "group_index": [^,]*+, '
    r'"retries": (?:0|([1-9])).*\{(?<= "stamps": \{)\}'
    rf'(?:, "{VERSION_HEADER}": ([1-9][0-9]{{0,8}})'
    rf'|, "(?!{VERSION_HEADER}"|compression")[^"]*+": (?:"[^"]*+"|\w++))*'
    r'\}, "properties": \{.*y_encoding": "base64", "delivery_tag": "([^"]*+)"[^}]*+\}\}'
)
_LISTED = re.compile(_AS_WRITTEN.encode(), re.DOTALL).fullmatch
_CLAIMED = re.compile(rf"\[{_AS_WRITTEN}, [^\]]*+\]".encode(), re.DOTALL).fullmatch


class Glance(NamedTuple):
    positions: dict[str, int]  # of the usual messages, by identity
    kinds: Sequence[Kind]  # by position
    others: Sequence[int]
    contents: Sequence[Any]  # each body's arguments, keywords and links, by position


def glance(
    entries: Sequence[bytes], now: datetime, *, is_claimed: bool = False, parses: bool = True
) -> Glance:
    """Unless it `parses`, a body is taken to be whole if it starts and ends as it should."""
    due = State.RUNNING if is_claimed else State.READY
    try:
        return _all_at_once(entries, now, due, parses) or _one_by_one(entries, now, due)
    except (ValueError, TypeError):
        return _one_by_one(entries, now, due)


def _state(eta: str, is_retry: object, now: datetime, due: State) -> State:
    if datetime.fromisoformat(eta) <= now:
        return due
    return State.RETRYING if is_retry else State.SCHEDULED


def _all_at_once(
    entries: Sequence[bytes], now: datetime, due: State, parses: bool
) -> Glance | None:
    """For a page that holds nothing else, as most of a backlog's do. No envelope is parsed."""
    matches: list[Any] = list(map(_CLAIMED if due is State.RUNNING else _LISTED, entries))
    if not (matches and all(matches)):
        return None
    rows = list(map(re.Match.groups, matches))
    encoded, names, ids, etas, retries, stamps, tags = zip(*rows, strict=True)
    bodies = list(map(a2b_base64, encoded))
    joined = b"[%b]" % b",".join(bodies)
    if (
        _NEEDS_READING(joined)
        or joined.count(_ENDS_UNLINKED + b",[[") != len(rows) - 1
        or not (joined.startswith(b"[[[") and joined.endswith(_ENDS_UNLINKED + b"]"))
        or (max(map(len, bodies)) > 2 * MAX_DEPTH and any(map(beyond_limits, bodies)))
    ):
        return None
    contents: list[Any] = []
    if parses:
        contents = list(map(load_json, bodies)) if has_long_number(joined) else loads(joined)
        if list(map(len, contents)) != [3] * len(rows):
            return None
    states = [due] * len(rows)
    if any(etas):
        pairs = zip(etas, retries, strict=True)
        states = [_state(eta.decode(), retry, now, due) if eta else due for eta, retry in pairs]
    versions = [int(each or 1) for each in stamps] if any(stamps) else [1] * len(rows)
    identities = _texts(map(BEFORE_TAG.encode().join, zip(ids, tags, strict=True)))
    positions = dict(zip(identities, range(len(rows)), strict=True))
    return Glance(positions, list(zip(_texts(names), versions, states, strict=True)), (), contents)


def _texts(words: Iterable[bytes]) -> list[str]:
    joined = b'"'.join(words).decode()
    if "\\" in joined:
        raise ValueError("an escape, which only a parser reads")
    return joined.split('"')


def _one_by_one(entries: Sequence[bytes], now: datetime, due: State) -> Glance:
    positions: dict[str, int] = {}
    kinds: list[Any] = [None] * len(entries)
    others, contents = [], list(kinds)
    for at, raw in enumerate(entries):
        try:
            envelope = loads(raw)[0] if due is State.RUNNING else loads(raw)
            headers, body = envelope["headers"], a2b_base64(envelope["body"])
            args, kwargs, links = content = load_json(body)
            name, version = headers["task"], headers.get(VERSION_HEADER, 1)
            if (
                links == _NO_LINKS
                and envelope["content-type"] == JSON
                and (type(name), type(version), type(args), type(kwargs)) == (str, int, list, dict)
                and 0 < version <= MAX_VERSION
                and not _NEEDS_READING(body)
            ):
                eta, tag = headers["eta"], envelope["properties"]["delivery_tag"]
                state = _state(eta, headers["retries"] > 0, now, due) if eta else due
                positions[headers["id"] + BEFORE_TAG + tag] = at
                kinds[at], contents[at] = (name, version, state), content
                continue
        except (ValueError, TypeError, LookupError, AttributeError):
            pass
        others.append(at)
    return Glance(positions, kinds, others, contents)
