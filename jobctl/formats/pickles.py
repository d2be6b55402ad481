"""Reads pickles as data: nothing that one names is imported or called."""

import pickle
import re
from collections.abc import Collection
from typing import Any

from jobctl.formats.payload import MAX_BYTES, MAX_DEPTH, TOO_LARGE
from jobctl.model import Unreadable, Verdict

NOT_PICKLE = Unreadable(Verdict.UNDECODABLE, "payload is not a valid pickle")

_SHORT_RUN = b"|".join(b"\\x%02x.{%d}" % (length, length) for length in range(256))
# A pickle of only these opcodes is a tree of plain values. None of them names anything, refers
# back to a value or carries a size beyond one byte, so Python's own loader is safe on it.
_PLAIN = re.compile(
    rb"\x80[\x04\x05](?:\x95.{8})?"
    rb"(?:[\x94N()\]}aestu\x85-\x89]*+(?:[\x8cC](?:%b)|K.|M..|J.{4}|G.{8}))*+"
    rb"[\x94N()\]}aestu\x85-\x89]*+\." % _SHORT_RUN,
    re.DOTALL,
).fullmatch
_PLAIN_BYTES = 16 * 1024
_NOT_CONTAINERS = bytes(set(range(256)) - set(b"()]}\x85\x86\x87"))


def load_pickle(
    data: bytes, mappings: Collection[str] = (), *, exact: bool = False
) -> tuple[Any, bool]:
    """Return the value or an Unreadable, and whether it holds an Opaque. Never raises.

    A call of a name in `mappings` is read as the mapping that it is given. With `exact`, a value
    that would be read as its equal of another type is an Opaque too.
    """
    size = len(data)
    is_shallow = size <= MAX_DEPTH or (
        size <= _PLAIN_BYTES and len(data.translate(None, _NOT_CONTAINERS)) <= MAX_DEPTH
    )
    if is_shallow and _PLAIN(data):
        try:
            return pickle.loads(data), False
        except Exception:
            return NOT_PICKLE, False
    if size > MAX_BYTES:
        return TOO_LARGE, False
    from jobctl.formats.pickle_interpreter import interpret

    try:
        return interpret(data, mappings, exact)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, Warning):
        return NOT_PICKLE, False
