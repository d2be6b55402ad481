"""Connecting to Postgres. Nothing here outlives a transaction, so a pooler can sit in between."""

import difflib
import math
import os
import re
import socket
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from jobctl.backends.address import Address
from jobctl.errors import UsageError

URL = "postgresql+psycopg://"
ENGINE_OPTIONS = {"use_native_hstore": False}
Error = psycopg.Error

_LONGEST_LOCK_WAIT = 5.0
_SSL_MODES = {"true": "require", "1": "require", "false": "disable", "0": "disable"}
# Options of asyncpg, SQLAlchemy and Prisma that tune a client, and do not say where to connect.
_OTHER_CLIENTS = {
    *("async_fallback", "command_timeout", "connection_limit", "pgbouncer", "pool_timeout"),
    *("prepared_statement_cache_size", "statement_cache_size", "schema", "timeout"),
}


def connect(address: Address, timeout: float, *, write: bool) -> "psycopg.Connection[Any]":
    try:
        settings: dict[str, Any] = conninfo_to_dict(_for_libpq(address.target))
    except psycopg.ProgrammingError as error:
        raise UsageError(f"Postgres cannot read the store's URL. {_advice(error)}") from None
    if address.password is not None:
        settings["password"] = address.password
    settings |= {"connect_timeout": math.ceil(timeout), "client_encoding": "UTF8"}
    return psycopg.connect(autocommit=True, prepare_threshold=None, **settings)


def at_host(target: str, host: str, port: int) -> str:
    """The same login and TLS settings, for another server."""
    return make_conninfo(
        _for_libpq(target), host=host, port=port, hostaddr="", target_session_attrs="any"
    )


def _advice(error: Exception) -> str:
    # libpq quotes the part that it stopped at, which may be a piece of a password.
    if not (
        unknown := re.match('invalid (?:URI query parameter:|connection option) "(.*)"', str(error))
    ):
        return "Check its quotes and %-escapes."
    known = [option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()]
    close = difflib.get_close_matches(unknown[1].lower(), known, n=1)
    return "It has an option that libpq does not know" + (
        f": did you mean {close[0]}?" if close else "."
    )


def _for_libpq(target: str) -> str:
    place, _, query = target.partition("?")
    if not target.startswith("postgresql://") or not query:
        return target
    pairs = []
    for key, _, value in (pair.partition("=") for pair in query.split("&") if pair):
        if key == "sslmode":
            pairs.append(f"sslmode={value.lower()}")
        elif key == "ssl":
            # First, so that an sslmode beside it decides.
            pairs.insert(0, f"sslmode={_SSL_MODES.get(value.lower(), value.lower())}")
        elif key not in _OTHER_CLIENTS:
            pairs.append(f"{key}={value}")
    return f"{place}?{'&'.join(pairs)}"


def begin(timeout: float, *, write: bool) -> str:
    # The server gives up a little sooner than the client, so that no statement is left running.
    limit = min(math.ceil(timeout * 900), 2**31 - 1)
    settings = {
        "statement_timeout": limit,
        "idle_in_transaction_session_timeout": max(limit, 10_000),
        "lock_timeout": min(limit, int(_LONGEST_LOCK_WAIT * 1000)),
        # Fail, where a policy would leave rows out in silence.
        "row_security": "off",
        "jit": "off",
        # Not at start-up: PgBouncer would leave it on the connection for the next client.
        "application_name": "jobctl",
    }
    mode = "READ COMMITTED" if write else "REPEATABLE READ READ ONLY"
    local = "".join(f"; SET LOCAL {name} = {value}" for name, value in settings.items())
    return f"BEGIN ISOLATION LEVEL {mode}{local}"


def interrupt(connection: "psycopg.Connection[Any]") -> None:
    """End a wait from another thread. A server that hangs would not answer a cancel request."""
    with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(connection.fileno())) as end:
        end.shutdown(socket.SHUT_RDWR)
