"""Reads and writes a pickle for an edit, so that each value which is not edited stays as it was.

It is parsed and never run, so it may hold only types that jobctl can make by itself.
"""

import pickle
from collections import OrderedDict
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from jobctl.errors import NotEditable
from jobctl.formats.lossless_json import Number
from jobctl.formats.pickled_objects import opaques_in
from jobctl.formats.pickles import load_pickle
from jobctl.model import Unreadable

# An earlier protocol may be Python 2's, whose text cannot be told from bytes.
_PROTOCOL_HEADERS = (b"\x80\x03", b"\x80\x04", b"\x80\x05")
_SCALARS = {
    *(type(None), bool, int, float, str, bytes, bytearray),
    *(Decimal, UUID, date, timedelta, timezone, ZoneInfo),
}


def loads(stored: bytes, *, spare_opaques: int = 0) -> Any:
    """Parse a pickle, or raise NotEditable if it could not be written back without loss.

    A value that the pickle holds twice becomes two values, so that a change reaches only one.
    `spare_opaques` is the number of Opaque values that the caller writes back by itself.
    """
    if not stored.startswith(_PROTOCOL_HEADERS):
        raise NotEditable("its payload is not a pickle of protocol 3 to 5")
    value, has_opaque = load_pickle(stored, exact=True)
    if isinstance(value, Unreadable):
        raise NotEditable(value.detail)
    if has_opaque and not (spare_opaques and len(list(opaques_in(value))) == spare_opaques):
        raise NotEditable("its pickle holds an instance of a class that jobctl cannot write back")
    return value


def dumps(value: Any, like: bytes) -> bytes:
    """Pickle a value in the protocol of the pickle `like`, which the workers are known to read."""
    return pickle.dumps(_storable(value), like[1])


def _storable(value: Any) -> Any:
    """Return a copy made of plain types, or raise NotEditable for any other type."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind in (dict, OrderedDict):
        return kind((_storable(key), _storable(each)) for key, each in value.items())
    if kind in (list, tuple, set, frozenset):
        return kind(map(_storable, value))
    if kind in (datetime, time):
        return value.replace(tzinfo=_storable(value.tzinfo))
    if kind is Number:
        return float(value)
    raise NotEditable(f"a {kind.__name__} cannot be stored in its pickle")
