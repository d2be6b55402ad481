"""Connecting to Postgres. Nothing here outlives a transaction, so a pooler can sit in between."""

import logging
import math
import os
import re
import socket
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from jobctl.backends.address import SWITCHES, Address, unknown_option
from jobctl.errors import JobctlError, UsageError

try:
    import psycopg
    from psycopg.conninfo import conninfo_to_dict, make_conninfo
except ImportError:
    raise JobctlError(
        "Postgres needs psycopg. Installing it here would switch Django away from psycopg2, so "
        "add it for one command: uv run --no-sync --with 'psycopg[binary]' python -m jobctl ..."
        if find_spec("psycopg2")
        else "Postgres needs psycopg. Install it: pip install 'psycopg[binary]'"
    ) from None

# It would print a warning of its own beside each error that jobctl reports.
logging.getLogger("psycopg").addHandler(logging.NullHandler())

URL = "postgresql+psycopg://"
ENGINE_OPTIONS = {"use_native_hstore": False}
Error = psycopg.Error

_LONGEST_LOCK_WAIT = 5.0
# What tunes another client or labels a host's URL, and says neither where to connect nor how
# safely: asyncpg, SQLAlchemy, Prisma, pgx, Django's URL readers, Vercel and Supabase.
_TUNING = re.compile(
    r"async_fallback|(?:command_|socket_)?timeout|connection_limit|pgbouncer|pool_\w+|schema"
    r"|\w*statement_cache_\w+|max_\w+_lifetime|prepare_threshold|default_query_exec_mode"
    r"|conn_max_age|conn_health_checks|atomic_requests|disable_server_side_cursors|workaround|supa",
    re.IGNORECASE,
)


def connect(address: Address, timeout: float, *, write: bool) -> "psycopg.Connection[Any]":
    """Open a psycopg connection in autocommit mode, with no prepared statements."""
    try:
        settings: dict[str, Any] = conninfo_to_dict(_for_libpq(address.target))
    except psycopg.ProgrammingError as error:
        raise _unreadable(address.target, error) from None
    if address.password is not None:
        settings["password"] = address.password
    settings |= {"connect_timeout": math.ceil(timeout), "client_encoding": "UTF8"}
    try:
        return psycopg.connect(autocommit=True, prepare_threshold=None, **settings)
    except psycopg.OperationalError as error:
        # Early releases of psycopg 3.1 keep only the value of libpq's complaint about an option.
        for option, value in settings.items():
            if str(error) == f'connection is bad: "{value}"':
                raise psycopg.OperationalError(f"invalid {option} value:") from None
        raise


def at_host(target: str, host: str, port: int) -> str:
    """Return a connection string with the same login and TLS settings, for another server."""
    return make_conninfo(
        _for_libpq(target), host=host, port=port, hostaddr="", target_session_attrs="any"
    )


def _unreadable(target: str, error: Exception) -> UsageError:
    """Return the error for a URL that libpq cannot parse."""
    # libpq's own words quote the part that it stopped at, which may be a piece of a password.
    if unknown := re.match('invalid (?:URI query parameter:|connection option) "(.*)"', str(error)):
        known = [option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()]
        return unknown_option(target, unknown[1], known)
    return UsageError("Postgres cannot read the store's URL. Check its quotes and %-escapes.")


def _for_libpq(target: str) -> str:
    """Rewrite a URL for libpq: translate `ssl`, and drop the options of other clients."""
    place, _, query = target.partition("?")
    if not target.startswith("postgresql://") or not query:
        return target
    pairs = []
    for key, _, value in (pair.partition("=") for pair in query.split("&") if pair):
        if key == "sslmode":
            pairs.append(f"sslmode={value.lower()}")
        elif key == "ssl":
            # First, so that an sslmode beside it decides.
            is_on = SWITCHES.get(value.lower())
            mode = value.lower()
            if is_on is not None:
                mode = "require" if is_on else "disable"
            pairs.insert(0, f"sslmode={mode}")
        elif not _TUNING.fullmatch(key):
            pairs.append(f"{key}={value}")
    return f"{place}?{'&'.join(pairs)}"


def begin(timeout: float, *, write: bool) -> str:
    """Return the SQL that begins a transaction and sets its time limits."""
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
