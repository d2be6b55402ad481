"""Why a payload is refused, in words that name fields and types but never a value."""

import re
from collections.abc import Iterable
from types import CodeType

from jobctl.errors import JobctlError
from jobctl.model import Ruling, Verdict

_FIELD_NAME = re.compile(r"(?!.*\d{3})[^\W\d][\w-]{0,63}")
_MOST_LISTED = 5

OPAQUE = "payload holds an object that only the application can rebuild"


class PayloadError(JobctlError):
    """A job that this code cannot take."""

    verdict = Verdict.UNCHECKED


class NoHandler(PayloadError):
    """The wire name is not registered."""

    verdict = Verdict.NO_HANDLER


class Undecodable(PayloadError):
    """Bad bytes, a missing or mistyped field, no upcaster, or arguments that do not bind."""

    verdict = Verdict.UNDECODABLE


class FutureVersion(PayloadError):
    """The payload is newer than this code."""

    verdict = Verdict.FUTURE_VERSION


def ruling_on(error: BaseException) -> Ruling:
    if isinstance(error, PayloadError):
        return Ruling(error.verdict, str(error))
    # The application's own message may quote the payload.
    detail = f"the application's code raised {type(error).__name__}, which may pass"
    return Ruling(Verdict.UNCHECKED, detail)


def looks_like_field(key: object) -> bool:
    """False for a key that is more likely data: an address, an id, a sentence."""
    return isinstance(key, str) and bool(_FIELD_NAME.fullmatch(key))


def label(key: object) -> str:
    return str(key) if looks_like_field(key) else "*"


def listed(texts: Iterable[str], separator: str = ", ") -> str:
    distinct = list(dict.fromkeys(texts))
    rest = [f"and {len(distinct) - _MOST_LISTED} more"] if len(distinct) > _MOST_LISTED else []
    return separator.join(distinct[:_MOST_LISTED] + rest)


def quoted(names: Iterable[str]) -> str:
    return listed(f"'{name}'" for name in names)


def literals(function: object) -> set[str]:
    """The strings written in a function's source. Being code, they are safe to show."""
    found: set[str] = set()
    pending = [getattr(function, "__code__", None)]
    while pending:
        match pending.pop():
            case str(text):
                found.add(text)
            case CodeType(co_consts=inner) | (tuple() | frozenset() as inner):
                pending.extend(inner)
    return found
