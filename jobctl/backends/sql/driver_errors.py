"""Driver errors as jobctl's own. No message repeats a parameter or a stored value."""

import re
import sqlite3
from typing import Any

from jobctl.common.program import program
from jobctl.common.redaction import redact
from jobctl.errors import JobctlError, NoQueueFound, StoreDown, StoreError, UsageError
from jobctl.model import SkipReason

# SQLSTATE classes whose messages name objects. Others, and triggers, may quote a row.
_NAMES_ONLY = ("08", "0A", "23", "25", "28", "3D", "3F", "40", "42", "53", "54", "55", "57", "58")

_LONGEST_NAME = 63  # bytes, after which Postgres cuts a name short

_SKIPS = {
    "23505": SkipReason.CONFLICT,
    "23P01": SkipReason.CONFLICT,
    "23503": SkipReason.PROTECTED,
    "SQLITE_CONSTRAINT_UNIQUE": SkipReason.CONFLICT,
    "SQLITE_CONSTRAINT_PRIMARYKEY": SkipReason.CONFLICT,
    "SQLITE_CONSTRAINT_FOREIGNKEY": SkipReason.PROTECTED,
}


class Violation(StoreError):
    """One job broke a constraint. It is skipped, and the others can still be changed."""

    def __init__(self, message: str, skip: SkipReason) -> None:
        super().__init__(message)
        self.skip = skip


class BadValue(StoreError):
    """The server could not convert a value, or a column does not admit it."""


def damaged_record() -> Violation:
    """Return the error that skips an archived job whose record cannot be restored."""
    return Violation(
        "The archive holds a record that is not an unfinished job.", SkipReason.CORRUPT
    )


def too_slow(store: str, timeout: float) -> StoreDown:
    """Return the error for a server that did not answer in time."""
    return StoreDown(f"{store} did not answer within {timeout:g}s. Check it, or raise --timeout.")


def translate(error: Exception, store: str, timeout: float) -> JobctlError:
    """Return jobctl's error for an error of either driver."""
    if isinstance(error, sqlite3.Error):
        return _from_sqlite(error, store, timeout)
    return _from_postgres(error, store, timeout)


def without_user(failure: JobctlError, user: str) -> JobctlError:
    """Mask `user` where a server that refused the login repeats it, since it may be a password."""
    if not user:
        return failure
    name = re.escape(" ".join(user.split()))
    if len(user.encode()) > _LONGEST_NAME:
        name = re.escape(user.encode()[:_LONGEST_NAME].decode(errors="ignore")) + r'[^"\s]*'
    # Postgres puts it in the quotes of its language, and PgBouncer after a colon.
    quoted = rf'(?:(?<=["«»])|(?<=[«:] )){name}(?![\w:/-])'
    message = re.sub(quoted, "***", str(failure))
    if 'role "***" does not exist' in message:
        message += " If that is the password, it goes after the user and a colon."
    failure.args = (message,)
    return failure


def _from_postgres(error: Any, store: str, timeout: float) -> JobctlError:
    from psycopg import OperationalError
    from psycopg.errors import ConnectionTimeout

    code = error.sqlstate or ""
    if code == "57014" or isinstance(error, ConnectionTimeout):
        return too_slow(store, timeout)
    if not code and isinstance(error, OperationalError):
        message = redact(" ".join(str(error).partition("\nMultiple connection")[0].split()))
        if wrong := re.search(r'invalid "?(\w+)"? value:|for connection option "(\w+)"', message):
            option = wrong[1] or wrong[2]
            return UsageError(f"Postgres does not take that value of {option}. Check the URL.")
        if missing := re.search(r'database "[^"]*" does not exist|no such database: \S+', message):
            return NoQueueFound(f"No queue found at {store}: {missing[0]}. Check the URL.")
        return StoreDown(
            f"Cannot reach {store}: {message.rstrip('.')}. Check the URL and the server."
        )
    if code.startswith(_NAMES_ONLY):
        message = redact(error.diag.message_primary or "")
    else:
        message = f"{type(error).__name__} (SQLSTATE {code or 'unknown'})"
    if code.startswith(("08", "28", "57P")):
        return StoreDown(f"Lost the connection to {store}: {message}. Run the command again.")
    if code in _SKIPS:
        return Violation(f"{store} refused: {message}.", _SKIPS[code])
    if code in ("23502", "23514"):
        return BadValue(f"{store} refused: {message}. Its log has the details.")
    if code.startswith(("22", "54")):
        return BadValue(f"{store} could not convert a value: {message}. Its log has the details.")
    if code == "42501" and error.diag.source_function == "check_enable_rls":
        return StoreError(
            f"Row-level security may hide jobs from this role ({message}). "
            "Connect as the table's owner, or as a role with BYPASSRLS."
        )
    advice = {
        "42501": f"`{program()} doctor` prints the grants that this role lacks.",
        "25006": "Connect to the primary, with a role that may write.",
        "55P03": "Another transaction holds a lock: run the command again once it has ended.",
        "40001": "Run the command again.",
        "40P01": "Run the command again.",
    }.get(code, "Its log has the details.")
    return StoreError(f"{store} refused: {message}. {advice}")


def _from_sqlite(error: sqlite3.Error, store: str, timeout: float) -> JobctlError:
    code = getattr(error, "sqlite_errorname", "")
    if code in _SKIPS:
        return Violation(f"{store} refused: {error}.", _SKIPS[code])
    if code.endswith(("_NOTNULL", "_CHECK", "_DATATYPE", "_MISMATCH")):
        return BadValue(f"{store} refused: {error}.")
    if code.startswith("SQLITE_BUSY"):
        return StoreDown(f"{store} stayed locked for {timeout:g}s. Try again, or raise --timeout.")
    if code == "SQLITE_NOTADB":
        return NoQueueFound(f"No queue found at {store}: it is not a SQLite database.")
    if code.startswith(("SQLITE_CANTOPEN", "SQLITE_READONLY")):
        return StoreError(f"{store}: {error}. Check the permissions of the file and its folder.")
    return StoreError(f"{store} refused: {error}.")
