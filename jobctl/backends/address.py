"""Parses a store's URL, and gives a form of it that holds no secret."""

import difflib
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal
from urllib.parse import quote, unquote

from jobctl.backends.dotnet_connection_string import equivalent_url
from jobctl.common import redaction
from jobctl.errors import UsageError

Engine = Literal["postgres", "sqlite", "redis"]

_ENGINES: dict[str, Engine] = {
    "postgres": "postgres",
    "postgresql": "postgres",
    "sqlite": "sqlite",
    **dict.fromkeys(("redis", "rediss", "unix", "valkey", "valkeys", "sentinel"), "redis"),
}
_URL = re.compile(r"([A-Za-z][\w+.-]*)://(.*)", re.DOTALL)
_HOST = re.compile(r"(\[[^\]]*\]|[^:]*)(:\d*)?")
_QUERY_START = re.compile(r"\?\w+=")
_SECRET_KEY = re.compile(
    r"pass(?!file)|pwd|secret|token|credential|\bauth\b|(?:\b|_|api|access)key\b", re.I
)
_KEY = re.compile(r"([\w.-]+)\s*=")
_LOGIN = re.compile(r"(?<=://)([^/@]*)@")
_LIBPQ_PAIR = re.compile(r"\s*(\w+)\s*=\s*('(?:[^'\\]|\\.)*'|(?:[^\s\\]|\\.)*)")
SWITCHES = {
    **dict.fromkeys(("true", "1", "yes", "on"), True),
    **dict.fromkeys(("false", "0", "no", "off"), False),
}
_PUBLIC = {
    "host",
    "hostaddr",
    "port",
    "dbname",
    "user",
    "service",
    "db",
    "virtual_host",
    "master_name",
}
_NOT_THE_PLACE = re.compile(
    r"^\w+(?=://)|(?<=://)[^/@]*@|:(?:5432|6379)\b|/0?(?=\?|$)|[?& ]?\b(?:user|ssl\w*)=[^& ]*"
)


@dataclass(frozen=True)
class Address:
    """Where a store is, in one form for its driver and another for messages."""

    engine: Engine
    # For the driver: a URL with its password escaped, a libpq string, or SQLite's file path.
    target: str = field(repr=False)
    public: str
    # From --password-file. It replaces any password in `target`.
    password: str | None = field(default=None, repr=False)
    # Whether the text that it was read from holds a password or the like.
    has_secret: bool = False

    @property
    def unproven_user(self) -> str:
        """Return the URL's user, which may be a misplaced password until a server accepts it."""
        login = _LOGIN.search(self.public)
        return unquote(login[1]) if login and self.password is None else ""

    @property
    def before_login(self) -> str:
        """Return `public` as it may be shown before a server has accepted the login."""
        return _LOGIN.sub("", self.public, count=1) if self.unproven_user else self.public


def parse_address(text: str, *, folder: Path = Path(), password: str | None = None) -> Address:
    """Read a URL or a libpq string. A relative SQLite path is taken from `folder`."""
    for secret in (password, os.environ.get("PGPASSWORD")):
        redaction.remember(secret or "")
    if url := equivalent_url(text):
        password_note = " with the password in place of ***" if "@" in url else ""
        raise UsageError(
            f"The store's URL is a .NET connection string. Write it as {url}{password_note}"
        )
    address = _parse(text.strip(), folder)
    if address.engine == "sqlite":
        return address
    shown = unquote(address.before_login)
    if _names_a_secret(shown) or re.search(r"=\S*://\S*@", shown):
        raise UsageError(
            "The store's URL has a password where a host, a database or another option belongs. "
            "Write it like scheme://USER:PASSWORD@host/database."
        )
    return replace(address, password=password)


def _parse(text: str, folder: Path) -> Address:
    has_secret = _names_a_secret(unquote(text))
    if url := _URL.fullmatch(text):
        scheme, rest = url[1].lower(), url[2]
        engine = _ENGINES.get(scheme.partition("+")[0])
        if engine == "sqlite":
            if "@" in rest and not rest.startswith(("/", ".")):
                raise UsageError("A SQLite URL has no login. Write it like sqlite:///path.db.")
            path = (folder / unquote(rest.partition("?")[0]).removeprefix("/")).resolve()
            return Address(engine, str(path), f"sqlite:///{path}", has_secret=has_secret)
        if scheme == "sentinel":
            rest = _join_sentinels(rest)
        if engine:
            scheme = "postgresql" if engine == "postgres" else scheme
            target, public = _split_secrets(scheme, rest)
            login = _LOGIN.search(target)
            # The public URL has only a user, and only one that is used.
            has_secret |= bool(login and f"://{login[1].removesuffix(':')}@" not in public)
            return Address(engine, target, public, has_secret=has_secret)
    elif text and not _LIBPQ_PAIR.sub("", text):
        return Address("postgres", text, _public_libpq(text), has_secret=has_secret)
    # The text is not repeated, since there is no telling which part of it is the password.
    raise UsageError(
        "The store's URL is not one that jobctl knows. It starts with postgresql://, redis://, "
        "rediss://, unix:// or sqlite:///, or is a libpq string such as 'host=db dbname=app'."
    )


def place_of(public: str) -> str:
    """Return a public URL without its login and defaults, to tell if two name the same store."""
    return _NOT_THE_PLACE.sub("", public).replace("localhost", "127.0.0.1")


def unknown_option(target: str, key: str, known: Collection[str]) -> UsageError:
    """Return the error for an unknown option. It is not named if it may be part of a password."""
    options = target.partition("?")[2] if _URL.fullmatch(target) else target
    found = re.search(rf"(?:^|[&\s]){re.escape(key)}\s*=", options)
    # A password with a raw & or space runs on into what looks like the next option.
    is_safe = (
        found
        and re.fullmatch(r"[A-Za-z_][\w.-]{0,63}", key)
        and not _SECRET_KEY.search(options[: found.start()])
        and "@" not in options[found.start() :]
    )
    close = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.7)
    return UsageError(
        "The store's URL has an option that jobctl does not know"
        + (f": {key}." if is_safe else ", not named here since it may be part of the password.")
        + (f" Did you mean {close[0]}?" if close else " Take it out, or correct it.")
    )


def is_secret_key(key: str) -> bool:
    """Return whether an option or a variable is named like a password."""
    return bool(_SECRET_KEY.search(key))


def _names_a_secret(text: str) -> bool:
    """Return whether `text` has a `key=value` whose key is that of a password or the like."""
    return any(map(_SECRET_KEY.search, _KEY.findall(text)))


def _is_public(key: str) -> bool:
    # TLS options stay, so that a pasted command is checked as strictly as the typed one.
    return key in _PUBLIC or (key.startswith("ssl") and not _SECRET_KEY.search(key))


def _join_sentinels(rest: str) -> str:
    """Rewrite Celery's `a;sentinel://b`, which repeats the login and the database, as `a,b`."""
    logins, hosts, paths, queries = [], [], [], []
    for each in re.split(r";\s*sentinel://", rest.rstrip(";"), flags=re.I):
        url, _, query = _split_secrets("sentinel", each)[0].partition("://")[2].partition("?")
        login, at, place = url.rpartition("@")
        host, slash, path = place.partition("/")
        logins.append(login + at)
        hosts.append(host)
        paths.append(slash + path)
        queries += [query] if query else []
    return f"{max(logins)}{','.join(hosts)}{max(paths)}{'?' if queries else ''}{'&'.join(queries)}"


def _split_secrets(scheme: str, rest: str) -> tuple[str, str]:
    """Return a URL for the driver and one for messages, and remember its secrets for redaction."""
    # People paste passwords with a raw @, / or #, so the login runs to the last @ before the query.
    query_at = next(
        (
            found.start()
            for found in _QUERY_START.finditer(rest)
            if _ends_login(rest, found.start())
        ),
        len(rest),
    )
    login, at, place = rest[:query_at].rpartition("@")
    user, colon, password = login.partition(":")
    escaped = quote(unquote(password), safe="")
    for form in (password, unquote(password), escaped):
        redaction.remember(form)
    query = rest[query_at:]
    for key, _, value in (pair.partition("=") for pair in query[1:].split("&")):
        if _SECRET_KEY.search(key):
            redaction.remember(value)
            redaction.remember(unquote(value))
    user = quote(unquote(user), safe="")
    if not all(map(_HOST.fullmatch, re.split("[,;]", place.partition("/")[0]))):
        raise UsageError("The store's URL has a port that is not a number, or a password but no @.")
    shown_query = "&".join(
        pair for pair in query[1:].split("&") if "=" in pair and _is_public(pair.partition("=")[0])
    )
    # Postgres lets the option replace the URL's user, so a login proves nothing about that one.
    is_replaced = scheme == "postgresql" and re.search("[?&]user=", query)
    shown_login = f"{user}@" if user and not is_replaced else ""
    return (
        f"{scheme}://{user}{colon}{escaped}{at}{place}{query}",
        f"{scheme}://{shown_login}{place}{'?' if shown_query else ''}{shown_query}",
    )


def _ends_login(rest: str, position: int) -> bool:
    """Return whether the `?key=` at `position` starts the query, and is not inside a password."""
    before = rest[:position]
    if re.search(r"@[\w.-]+(:\d+|/)", rest[position:]) and re.match(r"[^/\[@]*:\D", before):
        return False
    return "@" in before or not re.match(r"[^/\[]*:(?!\d+([/,;]|$))", before)


def _public_libpq(text: str) -> str:
    """Return a libpq string with only its public options, and remember its secrets."""
    pairs = _LIBPQ_PAIR.findall(text)
    for key, value in pairs:
        if _SECRET_KEY.search(key):
            redaction.remember(value.strip("'"))
            redaction.remember(re.sub(r"\\(.)", r"\1", value.strip("'")))
    return " ".join(f"{key}={value}" for key, value in pairs if _is_public(key))
