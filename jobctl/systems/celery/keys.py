"""Names and finds the Redis keys of one Celery application. Kombu keeps no index of them."""

import re
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from itertools import chain, compress
from os import fsencode
from typing import Any, NamedTuple

from jobctl.backends.address import parse_address, place_of
from jobctl.backends.redis import RedisServer, paging, text
from jobctl.common.batches import BATCH, batched
from jobctl.common.option_values import duration, known_keys
from jobctl.errors import UsageError
from jobctl.formats.payload import load_json
from jobctl.formats.worker_records import WORKERS_KEY
from jobctl.systems.celery.dead_letters import FOLLOWED_KEY, PARKED_KEY, RESTORED_KEY, SWEEP_KEY
from jobctl.systems.celery.inflight_records import HELD_KEY, WITHDRAWN_KEY
from jobctl.systems.celery.job_format import BodyDecoder, is_envelope, read_message

_BINDING = b"_kombu.binding."
_DEFAULT_SEP = b"\x06\x16"
_DOUBLED = re.compile(rb"(\W+?)\1")
_NOT_FOR_TASKS = re.compile(rb"\.pidbox$|^celeryev(\.|$)")
_MAILBOX = re.compile(rb"(?!reply\.).*\.pidbox")
_PRIORITIES = range(10)
_OTHER_SERVER_TIMEOUT = 5.0


class AppConfig(NamedTuple):
    """The configuration that is known only when the app itself is given as the registry."""

    serializers: BodyDecoder | None = None
    own_scheduler: str | None = None  # a class for beat whose entries jobctl cannot read
    task_functions: Mapping[str, str | None] = {}  # wire names, by their function's name
    result_prefix: bytes | None = None  # of the keys in a Redis result backend
    # The app has settings for these from which jobctl can make no URL.
    has_unfollowed_backend: bool = False
    has_unfollowed_redbeat: bool = False
    has_other_backend: bool = False  # it keeps results, and not on Redis
    unreadable_model: str | None = None  # of its results, which lacks a column that jobctl reads


@dataclass(frozen=True)
class CelerySettings:
    """The `[celery]` table. The names are those of Celery's own settings."""

    global_keyprefix: str | None = None
    priority_steps: tuple[int, ...] = (0, 3, 6, 9)
    sep: str | None = None
    unacked_key: str = "unacked"
    unacked_index_key: str = "unacked_index"
    visibility_timeout: timedelta = timedelta(hours=1)
    result_backend: str | None = None
    redbeat_redis_url: str | None = None

    @classmethod
    def read(cls, table: Mapping[str, Any]) -> "CelerySettings":
        """Check the table's values and return them as settings."""
        values = dict(known_keys(table, cls.__dataclass_fields__, "[celery]"))
        for key, value in values.items():
            if key == "visibility_timeout":
                values[key] = duration(value, f"[celery] {key}")
            elif key == "priority_steps":
                if not isinstance(value, list) or any(type(each) is not int for each in value):
                    raise UsageError(f"[celery] {key} must be a list of whole numbers.")
                values[key] = tuple(value)
            elif not isinstance(value, str):
                raise UsageError(f"[celery] {key} must be text, in quotes.")
        return cls(**values)


def binding_keys(server: RedisServer) -> dict[bytes, list[bytes]]:
    """Return the exchanges that have been declared under each key prefix."""
    exchanges: dict[bytes, list[bytes]] = {}
    for key in server.keyspace.search(re.escape(_BINDING)):
        prefix, _, exchange = key.partition(_BINDING)
        exchanges.setdefault(prefix, []).append(exchange)
    return exchanges


class Namespace:
    """The keys under one `global_keyprefix`. Its bindings are read once, when first needed."""

    def __init__(
        self,
        server: RedisServer,
        name: str,
        settings: CelerySettings,
        app_config: AppConfig | None = None,
    ) -> None:
        self.server, self.settings, self.prefix = server, settings, fsencode(name)
        self.app_config = app_config or AppConfig()
        self.unacked_index = self.prefix + settings.unacked_index_key.encode()
        self.parked = self.prefix + PARKED_KEY.encode()
        self.followed = self.prefix + FOLLOWED_KEY.encode()
        self.restored = self.prefix + RESTORED_KEY.encode()
        self.workers = self.prefix + WORKERS_KEY.encode()
        self.sweep = self.prefix + SWEEP_KEY.encode()
        self._servers = {place_of(server.address.public): server}

    def held(self, worker_id: str) -> bytes:
        """Return the key of the hash of the jobs in a guarded worker's memory."""
        return self.prefix + (HELD_KEY + worker_id).encode()

    def withdrawn(self, worker_id: str) -> bytes:
        """Return the key of the set of the jobs that a guarded worker must not start."""
        return self.prefix + (WITHDRAWN_KEY + worker_id).encode()

    def server_for(self, setting: str) -> RedisServer:
        """Return the server whose URL is in this setting, or else the broker."""
        if (url := getattr(self.settings, setting)) is None:
            return self.server
        address = parse_address(url)
        if address.engine != "redis":
            advice = "Leave it out for another store."
            raise UsageError(f"[celery] {setting} must be a Redis URL. {advice}")
        if (place := place_of(address.public)) not in self._servers:
            timeout = min(_OTHER_SERVER_TIMEOUT, self.server.timeout)
            self._servers[place] = RedisServer(address, timeout)
            weakref.finalize(self, self._servers[place].close)
        return self._servers[place]

    @cached_property
    def _declared(self) -> dict[bytes, list[bytes]]:
        return binding_keys(self.server)

    @property
    def exchanges(self) -> list[bytes]:
        return self._declared.get(self.prefix, [])

    @property
    def mailboxes(self) -> list[bytes]:
        """The exchanges on which workers take remote control commands."""
        return list(filter(_MAILBOX.fullmatch, self.exchanges))

    def nodes(self) -> set[str]:
        """Return the names of the workers that have opened a mailbox, and not closed it."""
        start = self.prefix + _BINDING
        return {
            text(self._split(binding)[-1].removesuffix(b"." + key.removeprefix(start)))
            for pages in paging.sets(self.server, [start + each for each in self.mailboxes])
            for key, page in pages.items()
            for binding in page
        }

    def foreign_workers(self) -> int:
        """Count the workers that have a mailbox under another prefix of this database."""
        keys = [
            prefix + _BINDING + exchange
            for prefix, exchanges in self._declared.items()
            for exchange in filter(_MAILBOX.fullmatch, exchanges)
            if prefix != self.prefix
        ]
        return sum(filter(None, self.server.each("SCARD", keys)))

    def foreign_prefixes(self) -> tuple[bytes, ...]:
        """Return the prefixes of the other apps in this database that this one's does not have."""
        return tuple(each for each in self._declared if not self.prefix.startswith(each))

    def _own(self, keys: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the keys under this prefix, except those under another app's longer one."""
        longer = tuple(each for each in self._declared if len(each) > len(self.prefix))
        return (key for key in keys if key.startswith(self.prefix) and not key.startswith(longer))

    @cached_property
    def _bindings(self) -> list[tuple[bytes, bytes]]:
        """Each binding, as its exchange and its routing key, pattern and queue joined by `sep`."""
        start = self.prefix + _BINDING
        keys = [start + each for each in self.exchanges if not _NOT_FOR_TASKS.search(each)]
        return [
            (key.removeprefix(start), binding)
            for pages in paging.sets(self.server, keys)
            for key, page in pages.items()
            for binding in page
        ]

    @cached_property
    def _sep(self) -> bytes:
        """Kombu's separator within bindings and list names: as set, or as the bindings show."""
        if self.settings.sep:
            return self.settings.sep.encode()
        bindings = [binding for _, binding in self._bindings]
        if any(_DEFAULT_SEP in each for each in bindings):
            return _DEFAULT_SEP
        # A direct binding has an empty pattern, so the separator stands twice in a row.
        return next((found[1] for found in map(_DOUBLED.search, bindings) if found), _DEFAULT_SEP)

    def _split(self, binding: bytes) -> list[bytes]:
        """Split a binding into parts, of which the routing key is first and the queue last."""
        # With ":" as the separator, a name may hold it too.
        twice = self._sep * 2
        return binding.split(twice, 1) if twice in binding else binding.split(self._sep, 2)

    @cached_property
    def routes(self) -> dict[tuple[str, str], str]:
        """The queue for each exchange and routing key."""
        split = ((exchange, self._split(binding)) for exchange, binding in self._bindings)
        return {(text(exchange), text(parts[0])): text(parts[-1]) for exchange, parts in split}

    def _priority_lists(self, steps: Iterable[int]) -> dict[bytes, str]:
        """Return the queue of each list that the declared queues have at these priorities."""
        queues = {self._split(binding)[-1] for _, binding in self._bindings}
        ends = [b"%b%d" % (self._sep, step) for step in steps if step]
        return {self.prefix + q + end: text(q) for end in (*ends, b"") for q in queues}

    @cached_property
    def bound_lists(self) -> dict[bytes, str]:
        """The lists of the declared queues, each with its queue. An empty one has no key."""
        return self._priority_lists(self.settings.priority_steps)

    def queue_of(self, key: bytes) -> str:
        """Return the name of the queue that a list belongs to."""
        if key in self.bound_lists:
            return self.bound_lists[key]
        name = key.removeprefix(self.prefix)
        queue, _, priority = name.rpartition(self._sep)
        return text(queue if queue and priority.isdigit() else name)

    def list_for(self, queue: str, priority: object) -> bytes:
        """Return the key of the list in which Kombu puts a message of this queue and priority."""
        level = priority if type(priority) is int else 0
        step = max((each for each in self.settings.priority_steps if each <= level), default=0)
        return self.prefix + queue.encode() + (b"%b%d" % (self._sep, step) if step else b"")

    def list_in_queue(self, name: str, queue: str) -> str:
        """Return the list of `queue` with the priority of the list `name`, both unprefixed."""
        return queue + name.removeprefix(self.queue_of(self.prefix + name.encode()))

    def lists(self) -> list[bytes]:
        """Return the key of every list that holds tasks now."""
        return sorted([*self._non_empty(self.bound_lists), *self.unbound_lists()])

    def unbound_lists(self) -> set[bytes]:
        """Return the lists of tasks that have other priority steps, or were never declared.

        They are told from other programs' lists by what they hold.
        """
        keyspace = self.server.keyspace
        # An earlier scan of the keys lacks a list that a retry has made since.
        since = self._priority_lists(_PRIORITIES) if keyspace.age else {}
        unknown = set(
            self._non_empty(
                key
                for key in self._own(chain(keyspace.lists(), since))
                if key not in self.bound_lists and not _NOT_FOR_TASKS.search(key)
            )
        )
        found: set[bytes] = set()
        for end in (0, -1):
            entries = self._replies("LINDEX", unknown - found, end)
            found.update(key for key, raw in entries if _is_task(raw))
        return found

    def other_message_lists(self) -> set[bytes]:
        """Return the lists that are not read as queues, but have a Kombu message at either end."""
        known = {*self.bound_lists, *self.unbound_lists()}
        unknown = {
            key
            for key in self._own(self.server.keyspace.lists())
            if key not in known and not _NOT_FOR_TASKS.search(key)
        }
        ends = (self._replies("LINDEX", unknown, end) for end in (0, -1))
        return {key for key, raw in chain(*ends) if is_envelope(load_json(raw))}

    @cached_property
    def unacked(self) -> list[bytes]:
        """The hashes of claimed messages: the usual one, and any that looks like a renamed one."""
        keys = [self.prefix + self.settings.unacked_key.encode()]
        alike = set(self._own(self.server.keyspace.search(rb"(?i)unack"))) - set(keys)
        for key, (_, raw) in self._replies("HRANDFIELD", alike, 1, "WITHVALUES"):
            entry = load_json(raw)
            if isinstance(entry, list) and len(entry) == 3 and is_envelope(entry[0]):
                keys.append(key)
        return keys

    def holds_celery(self) -> bool:
        """Return whether the bindings here are Celery's, and not another Kombu program's."""
        if b"celery.pidbox" in self.exchanges or self.server.call("EXISTS", self.parked):
            return True
        has_other_messages = False
        for _, raw in self._replies("LINDEX", self._non_empty(self.bound_lists), 0):
            if _is_task(raw):
                return True
            has_other_messages |= is_envelope(load_json(raw))
        return bool(self._bindings) and not has_other_messages

    def _non_empty(self, lists: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the lists that are not empty."""
        for keys in batched(lists, 50 * BATCH):
            yield from compress(keys, self.server.each("LLEN", keys))

    def _replies(
        self, command: str, keys: Iterable[bytes], *arguments: int | str
    ) -> Iterator[tuple[bytes, Any]]:
        """Run a command on each key, and yield the keys whose reply is not empty, with it."""
        for some, replies in self.server.stream(command, keys, *arguments):
            yield from compress(zip(some, replies, strict=True), replies)


def _is_task(raw: bytes) -> bool:
    return raw.startswith(b"{") and bool(read_message(raw).name)
