"""The errors that refuse a payload, and helpers that word them without quoting a value."""

import re
from collections.abc import Iterable
from types import CodeType

from jobctl.errors import JobctlError
from jobctl.model import CheckResult, Verdict

_FIELD_NAME = re.compile(r"(?!.*\d{3})[^\W\d][\w-]{0,63}")
_MOST_LISTED = 5

OPAQUE = "payload holds an object that only the application can rebuild"


class PayloadError(JobctlError):
    """A job that this code cannot take. Raised as it is, it means that jobctl cannot tell."""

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


def result_for_error(error: BaseException) -> CheckResult:
    """Return the result for an error that was raised while a job was checked."""
    if isinstance(error, PayloadError):
        return CheckResult(error.verdict, str(error))
    # The application's own message may quote the payload.
    detail = f"the application's code raised {type(error).__name__}, which may pass"
    return CheckResult(Verdict.UNCHECKED, detail)


def looks_like_field(key: object) -> bool:
    """Whether a key looks like a field's name, and not like data such as an address or an id."""
    return isinstance(key, str) and bool(_FIELD_NAME.fullmatch(key))


def label(key: object) -> str:
    """Return a key as it may be shown: itself if it looks like a field's name, and else `*`."""
    return str(key) if looks_like_field(key) else "*"


def listed(texts: Iterable[str], separator: str = ", ") -> str:
    """Join the first few distinct texts, and say how many more there are."""
    distinct = list(dict.fromkeys(texts))
    rest = [f"and {len(distinct) - _MOST_LISTED} more"] if len(distinct) > _MOST_LISTED else []
    return separator.join(distinct[:_MOST_LISTED] + rest)


def quoted(names: Iterable[str]) -> str:
    """Join names as `listed` does, each in quotes."""
    return listed(f"'{name}'" for name in names)


def literals(function: object) -> set[str]:
    """Return the strings written in a function's source. Being code, they are safe to show."""
    found: set[str] = set()
    pending = [getattr(function, "__code__", None)]
    while pending:
        match pending.pop():
            case str(text):
                found.add(text)
            case CodeType(co_consts=inner) | (tuple() | frozenset() as inner):
                pending.extend(inner)
    return found
