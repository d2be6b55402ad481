"""What a Redis server says of its clients and of itself.

None of these commands is among @read, and hosted services remove some of them. A fact that the
server will not tell is None, which means unknown and never "no".
"""

from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

from jobctl.backends import liveness
from jobctl.backends.redis.connection import Connection, Word
from jobctl.backends.redis.server import RedisServer, pairs, text
from jobctl.errors import StoreDown, StoreError

# What `list_clients` needs, for messages.
CLIENT_LIST_ACCESS = "+client|list on the primary"


def call_if_allowed(link: Connection, *command: Word) -> Any:
    """Return the reply, or None if this user is denied the command or the server lacks it."""
    try:
        return link.call(*command)
    except StoreDown:
        raise
    except StoreError:
        return None


def ask_primaries(server: RedisServer, *command: Word) -> list[Any] | None:
    """Return each primary's reply to a question about its clients, or None if one will not say.

    A replica gives None too, since workers are not its clients.
    """
    if server.is_replica:
        return None
    replies = [call_if_allowed(link, *command) for link in server.nodes.links]
    return None if None in replies else replies


def read_info(link: Connection, *sections: str) -> dict[str, str] | None:
    """Return the fields of INFO by name."""
    if (reply := call_if_allowed(link, "INFO", *sections)) is None:
        return None
    return dict(line.partition(":")[::2] for line in text(reply).splitlines())


def read_config(link: Connection, pattern: str) -> dict[str, str] | None:
    """Return the server's settings whose names match the pattern."""
    if (reply := call_if_allowed(link, "CONFIG", "GET", pattern)) is None:
        return None
    return {text(name): text(value) for name, value in pairs(reply).items()}


@dataclass(frozen=True, slots=True)
class Client:
    """One connection, as CLIENT LIST shows it."""

    id: int
    address: str  # HOST:PORT
    name: str
    database: int
    age: timedelta
    idle: timedelta
    flags: str
    last_command: str

    @property
    def host(self) -> str:
        return self.address.rpartition(":")[0]

    @property
    def port(self) -> str:
        return self.address.rpartition(":")[2]

    @property
    def is_blocked(self) -> bool:
        """Whether it waits in a blocking command, such as BRPOP."""
        return "b" in self.flags

    @property
    def is_subscriber(self) -> bool:
        return "P" in self.flags


def list_clients(server: RedisServer, *filters: Word) -> list[Client] | None:
    """Return the connections to every database. `filters` are those of CLIENT LIST."""
    if (replies := ask_primaries(server, "CLIENT", "LIST", *filters)) is None:
        return None
    return [_parse_client(line) for reply in replies for line in text(reply).splitlines() if line]


def _parse_client(line: str) -> Client:
    fields = dict(each.partition("=")[::2] for each in line.split())

    def number(name: str) -> int:
        value = fields.get(name, "")
        return int(value) if value.isdecimal() else 0

    return Client(
        id=number("id"),
        address=fields.get("addr", ""),
        name=fields.get("name", ""),
        database=number("db"),
        age=timedelta(seconds=number("age")),
        idle=timedelta(seconds=number("idle")),
        flags=fields.get("flags", ""),
        last_command=fields.get("cmd", ""),
    )


def own_database(server: RedisServer) -> int:
    """Return the number of the database that jobctl reads."""
    return server.nodes.first.endpoint.database or 0


class NodeStatus:
    """The status of the node that holds a key. Each fact is read once, when it is first needed."""

    def __init__(self, server: RedisServer, key: bytes) -> None:
        self._server, self._key = server, key

    @cached_property
    def _info(self) -> dict[str, str]:
        return read_info(self._server.nodes.owner(self._key)) or {}

    @property
    def uptime(self) -> timedelta | None:
        """How long the node has run, give or take a second."""
        seconds = self._info.get("uptime_in_seconds", "")
        return timedelta(seconds=int(seconds)) if seconds.isdecimal() else None

    @property
    def may_have_loaded_keys(self) -> bool:
        """False if the node is known to have started empty."""
        info = self._info
        return info.get("rdb_last_load_keys_loaded") != "0" or info.get("aof_enabled") == "1"

    @cached_property
    def closes_idle_connections(self) -> bool | None:
        """Whether the setting `timeout` is on. It spares subscribers and blocked clients."""
        settings = read_config(self._server.nodes.owner(self._key), "timeout")
        if settings and "timeout" in settings:
            return settings["timeout"] != "0"
        # Hosted services deny CONFIG. A client that has idled for so long shows as much.
        for client in list_clients(self._server, "TYPE", "normal") or ():
            if client.flags == "N" and client.idle >= liveness.LONGEST_PAUSE:
                return False
        return None

    def facts(self, *, of_subscribers: bool = False) -> liveness.ServerFacts:
        """Return what may have closed a worker's connection, or with the flag its subscription."""
        closes_idle = False if of_subscribers else self.closes_idle_connections
        started_at, grants = None, []
        if (uptime := self.uptime) is None:
            grants.append("+info")
        else:  # the latest that it can have started
            started_at = self._server.now().replace(microsecond=0) - uptime + timedelta(seconds=1)
        if closes_idle is None:
            grants.append("+config|get")
        # A primary that was once a replica keeps the offset at which it took over, but no time.
        has_failed_over = self._info.get("second_repl_offset", "-1") != "-1"
        return liveness.ServerFacts(started_at, closes_idle, has_failed_over, " ".join(grants))
