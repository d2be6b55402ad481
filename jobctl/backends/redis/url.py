"""Which Redis servers a URL names, and how to log in to them."""

import os
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote, urlsplit

from jobctl.backends.address import Address
from jobctl.errors import UsageError
from jobctl.values import known_keys

_TLS_FILES = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile")
_TLS_OPTIONS = (*_TLS_FILES, "ssl_password", "ssl_ciphers", "ssl_cert_reqs", "ssl_check_hostname")
_NO = ("0", "false", "no", "off")


@dataclass(frozen=True)
class Endpoint:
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
        """Another server of the same deployment, with the same login."""
        return replace(self, role=role, host=host.decode() or self.host, port=int(port))


@dataclass(frozen=True)
class Route:
    # With `sentinels`, its host and port are still to be asked for.
    server: Endpoint
    sentinels: tuple[Endpoint, ...] = ()
    master_name: str | None = None


def parse_route(address: Address) -> Route:
    """Options that only tune an application's client, such as its pool size, are passed over."""
    scheme, _, rest = address.target.partition("://")
    rest, _, query = rest.partition("?")
    login, _, place = rest.rpartition("@")
    hosts, slash, path = place.partition("/")
    username, _, password = map(unquote, login.partition(":"))
    pairs = (pair.partition("=") for pair in query.split("&"))
    options = {key.lower(): unquote(value) for key, _, value in pairs if value}
    kinds = set(scheme.split("+"))
    server = Endpoint(
        "Redis",
        unquote(slash + path),
        None,
        username or options.get("username"),
        address.password or password or options.get("password"),
    )
    database = options.get("db") or options.get("virtual_host")
    if kinds & {"unix", "socket"}:
        return Route(replace(server, database=_database(database)))

    tls = _tls(options, kinds)
    segments = [unquote(segment) for segment in path.split("/") if segment]
    master_name = options.get("master_name")
    if "sentinel" in kinds and segments and not segments[0].isdigit():
        master_name = segments.pop(0)
    server = replace(server, tls=tls, database=_database(database or "/".join(segments)))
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


def _places(hosts: str, default_port: int) -> list[tuple[str, int]]:
    try:
        urls = [urlsplit(f"//{host}") for host in hosts.replace(";", ",").split(",")]
        return [(url.hostname or "localhost", url.port or default_port) for url in urls]
    except ValueError:
        raise UsageError("The URL's host or port is not valid. Write it like host:6379.") from None


def _database(text: str | None) -> int:
    if text and not text.isdecimal():
        raise UsageError("A Redis database is a number. Write the URL like redis://host:6379/0.")
    return int(text or 0)


def _tls(options: dict[str, str], kinds: set[str]) -> dict[str, Any] | None:
    """Arguments for redis-py's SSLConnection, which names the options."""
    given = {key: value for key, value in options.items() if key.startswith("ssl_")}
    known_keys(given, _TLS_OPTIONS, "the URL's TLS options")
    # A TLS option beside redis:// asks for TLS: the password must not go out in the clear.
    if not (given or kinds & {"rediss", "valkeys"} or options.get("ssl", "no").lower() not in _NO):
        return None
    required = given.get("ssl_cert_reqs", "required").lower().removeprefix("ssl.")
    required = required.removeprefix("cert_")
    if required not in ("required", "optional", "none"):
        raise UsageError("ssl_cert_reqs in the URL must be required, optional or none.")
    for option in _TLS_FILES:
        if option in given and not os.access(given[option], os.R_OK):
            raise UsageError(f"{option} in the URL: cannot read {given[option]}. Check the path.")
    check_hostname = required != "none" and given.get("ssl_check_hostname", "").lower() not in _NO
    return {**given, "ssl_cert_reqs": required, "ssl_check_hostname": check_hostname}
