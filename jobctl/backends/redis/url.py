"""Parses a Redis URL into the servers that it names and their logins."""

import os
import re
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote, urlsplit

from jobctl.backends.address import SWITCHES, Address, unknown_option
from jobctl.errors import UsageError

_TLS_FILES = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile")
_TLS_OPTIONS = (*_TLS_FILES, "ssl_password", "ssl_ciphers", "ssl_cert_reqs", "ssl_check_hostname")
_OPTIONS = (
    *("db", "virtual_host", "username", "password", "ssl", *_TLS_OPTIONS),
    *("master_name", "sentinel_username", "sentinel_password"),
)
# What tunes an application's client, and says neither where to connect nor how safely.
_TUNING = re.compile(
    r"(?!ssl|tls)\w*(?:timeout|keepalive|retry|retries|pool|connections|interval|_class)\w*"
    r"|(?:socket|client|encoding|lib|fanout|read|write)_\w+"
    r"|encoding|charset|decode_responses|protocol|family|single_connection_client"
)
_TLS_SCHEMES = {"rediss", "valkeys", "ssl", "tls"}
_SCHEMES = {"redis", "valkey", "unix", "socket", "sentinel", "cluster", *_TLS_SCHEMES}


@dataclass(frozen=True)
class Endpoint:
    """One Redis server, and how to log in to it."""

    role: str  # for messages: "Redis", "the Sentinel"
    host: str  # or the path of a socket
    port: int | None
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    database: int = 0
    tls: dict[str, Any] | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return f"{self.role} at {self.host}{f':{self.port}' if self.port else ''}"

    def peer(self, role: str, host: bytes, port: bytes | int) -> "Endpoint":
        """Return another server of the same deployment, with the same login."""
        return replace(self, role=role, host=host.decode() or self.host, port=int(port))


@dataclass(frozen=True)
class Route:
    """The server that a URL names, or the Sentinels that know where it is."""

    # With `sentinels`, its host and port are still to be asked for.
    server: Endpoint
    sentinels: tuple[Endpoint, ...] = ()
    master_name: str | None = None


def parse_route(address: Address) -> Route:
    scheme, _, rest = address.target.partition("://")
    rest, _, query = rest.partition("?")
    login, _, place = rest.rpartition("@")
    hosts, slash, path = place.partition("/")
    username, _, password = map(unquote, login.partition(":"))
    options = _options(address.target, query)
    kinds = set(scheme.split("+"))
    if not kinds <= _SCHEMES:
        raise UsageError(f"jobctl does not know {scheme}://. Use redis://, or rediss:// for TLS.")
    server = Endpoint(
        "Redis",
        unquote(slash + path),
        None,
        username or options.get("username"),
        address.password or password or options.get("password"),
    )
    databases = options.get("db"), options.get("virtual_host")
    if kinds & {"unix", "socket"}:
        return Route(replace(server, database=_database(*databases)))

    tls = _tls(options, kinds)
    segments = [unquote(segment) for segment in path.split("/") if segment]
    master_name = options.get("master_name")
    if "sentinel" in kinds and segments and not segments[0].isdigit():
        master_name = segments.pop(0)
    server = replace(server, tls=tls, database=_database(*databases, "/".join(segments)))
    places = _places(hosts, 26379 if "sentinel" in kinds else 6379)
    if "sentinel" in kinds:
        sentinel_login = options.get("sentinel_username"), options.get("sentinel_password")
        sentinels = (Endpoint("the Sentinel", *at, *sentinel_login, tls=tls) for at in places)
        return Route(server, tuple(sentinels), master_name)
    if len(places) > 1:
        raise UsageError(
            "The URL names several Redis servers. Name one: any node of a Cluster will do. "
            "A list of Sentinels starts with sentinel://."
        )
    return Route(replace(server, host=places[0][0], port=places[0][1]))


def _options(target: str, query: str) -> dict[str, str]:
    """Return the URL's options by name, without those that only tune a client."""
    options: dict[str, str] = {}
    for key, _, value in (pair.partition("=") for pair in query.split("&") if pair):
        name, value = key.lower(), unquote(value)
        if name not in _OPTIONS:
            if not _TUNING.fullmatch(name):
                raise unknown_option(target, key, _OPTIONS)
        elif value and options.setdefault(name, value) != value:
            raise UsageError(f"The store's URL gives {name} twice. Keep one.")
    return options


def _is_on(options: dict[str, str], key: str, default: str) -> bool:
    if (is_on := SWITCHES.get(options.get(key, default).lower())) is None:
        raise UsageError(f"{key} in the URL must be true or false.")
    return is_on


def _places(hosts: str, default_port: int) -> list[tuple[str, int]]:
    """Return each host and port of a list of them."""
    try:
        urls = [urlsplit(f"//{host}") for host in hosts.replace(";", ",").split(",")]
        return [(url.hostname or "localhost", url.port or default_port) for url in urls]
    except ValueError:
        raise UsageError("The URL's host or port is not valid. Write it like host:6379.") from None


def _database(*places: str | None) -> int:
    """Return the database's number.

    The path and options must agree, as clients rank them differently.
    """
    texts = [text for text in places if text]
    if not all(re.fullmatch("[0-9]{1,9}", text) for text in texts):
        raise UsageError("A Redis database is a number. Write the URL like redis://host:6379/0.")
    if len(numbers := set(map(int, texts))) > 1:
        raise UsageError("The URL names two databases, by its path, db or virtual_host. Keep one.")
    return max(numbers, default=0)


def _tls(options: dict[str, str], kinds: set[str]) -> dict[str, Any] | None:
    """Return arguments for redis-py's SSLConnection, which names the options."""
    given = {key: value for key, value in options.items() if key.startswith("ssl_")}
    # A TLS option beside redis:// asks for TLS: the password must not go out in the clear.
    if not (_is_on(options, "ssl", "no") or given or kinds & _TLS_SCHEMES):
        return None
    required = given.get("ssl_cert_reqs", "required").lower().removeprefix("ssl.")
    required = required.removeprefix("cert_")
    if required not in ("required", "optional", "none"):
        raise UsageError("ssl_cert_reqs in the URL must be required, optional or none.")
    for option in _TLS_FILES:
        if option in given and not os.access(given[option], os.R_OK):
            raise UsageError(f"{option} in the URL: cannot read {given[option]}. Check the path.")
    check_hostname = _is_on(given, "ssl_check_hostname", "yes") and required != "none"
    return {**given, "ssl_cert_reqs": required, "ssl_check_hostname": check_hostname}
