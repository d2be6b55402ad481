"""Where one Celery application keeps its messages."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from os import fsencode
from typing import Any

from jobctl.backends.redis import text
from jobctl.backends.redis.legacy import RedisServer, glob_escape, landmark
from jobctl.errors import UsageError
from jobctl.formats.payload import load_json
from jobctl.systems.celery.messages import is_envelope, read_message
from jobctl.systems.celery.parked import FOLLOWED_KEY, PARKED_KEY
from jobctl.values import duration, known_keys

BINDING = b"_kombu.binding."
BINDINGS = landmark(re.escape(BINDING))
_UNACKED = landmark(rb"(?i)unack")
_DEFAULT_SEP = b"\x06\x16"
_DOUBLED = re.compile(rb"(\W+?)\1")
_NOT_FOR_TASKS = re.compile(rb"\.pidbox$|^celeryev(\.|$)")


@dataclass(frozen=True)
class Settings:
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
    def read(cls, table: Mapping[str, Any]) -> "Settings":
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


def prefixes(server: RedisServer) -> set[bytes]:
    return {key.partition(BINDING)[0] for key in server.search(BINDINGS)}


class Layout:
    def __init__(self, server: RedisServer, namespace: str, settings: Settings) -> None:
        self.server, self.settings, self.prefix = server, settings, fsencode(namespace)
        self.unacked_index = self.prefix + settings.unacked_index_key.encode()
        self.parked = self.prefix + PARKED_KEY.encode()
        self.followed = self.prefix + FOLLOWED_KEY.encode()
        self._foreign = tuple(
            other for other in prefixes(server) - {self.prefix} if other.startswith(self.prefix)
        )

    @cached_property
    def exchanges(self) -> dict[bytes, list[bytes]]:
        """Each exchange's bindings: routing key, pattern and queue, joined by `sep`."""
        start = self.prefix + BINDING
        return {
            key.removeprefix(start): [each for page in self.server.members(key) for each in page]
            for key in self.server.search(BINDINGS)
            if key.startswith(start) and not _NOT_FOR_TASKS.search(key.removeprefix(start))
        }

    @cached_property
    def sep(self) -> bytes:
        if self.settings.sep:
            return self.settings.sep.encode()
        members = [each for bindings in self.exchanges.values() for each in bindings]
        if any(_DEFAULT_SEP in each for each in members):
            return _DEFAULT_SEP
        # A direct binding has an empty pattern, so the separator stands twice in a row.
        return next((found[1] for found in map(_DOUBLED.search, members) if found), _DEFAULT_SEP)

    @cached_property
    def routes(self) -> dict[tuple[str, str], bytes]:
        """The queue for each exchange and routing key."""
        return {
            (text(exchange), text(parts[0])): parts[-1]
            for exchange, bindings in self.exchanges.items()
            for parts in map(self._split, bindings)
        }

    def _split(self, binding: bytes) -> list[bytes]:
        # With ":" as the separator, a name may hold it too.
        twice = self.sep * 2
        return binding.split(twice, 1) if twice in binding else binding.split(self.sep, 2)

    @cached_property
    def bound_lists(self) -> dict[bytes, str]:
        queues = {self._split(each)[-1] for members in self.exchanges.values() for each in members}
        ends = [b"%b%d" % (self.sep, step) for step in self.settings.priority_steps if step]
        return {self.prefix + q + end: text(q) for end in (*ends, b"") for q in queues}

    def queue_of(self, key: bytes) -> str:
        if key in self.bound_lists:
            return self.bound_lists[key]
        name = key.removeprefix(self.prefix)
        queue, _, priority = name.rpartition(self.sep)
        return text(queue if queue and priority.isdigit() else name)

    def lists(self) -> list[bytes]:
        """Every list of tasks, longest first.

        A binding names most of them, but not one with other priority steps, or that a producer
        wrote to without declaring it. Those are told from others' lists by what they hold.
        """
        found = set(self.bound_lists)
        for page in self.server.scan(glob_escape(self.prefix) + b"*", "TYPE", "list"):
            others = [
                key
                for key in page
                if key not in found
                and not (key.startswith(self._foreign) or _NOT_FOR_TASKS.search(key))
            ]
            for end in (0, -1):
                entries = self.server.each("LINDEX", others, end)
                found.update(k for k, raw in zip(others, entries, strict=True) if is_task(raw))
        keys = sorted(found)
        lengths = dict(zip(keys, self.server.each("LLEN", keys), strict=True))
        return sorted(filter(lengths.get, keys), key=lengths.__getitem__, reverse=True)

    @cached_property
    def unacked(self) -> list[bytes]:
        """The hashes of claimed messages: the usual one, and any that looks like a renamed one."""
        keys = [self.prefix + self.settings.unacked_key.encode()]
        for key in self.server.search(_UNACKED):
            if key.startswith(self.prefix) and not (key.startswith(self._foreign) or key in keys):
                sample = self.server.call("HRANDFIELD", key, 1, "WITHVALUES")
                entry = load_json(sample[1]) if sample else None
                if isinstance(entry, list) and len(entry) == 3 and is_envelope(entry[0]):
                    keys.append(key)
        return keys

    def holds_celery(self) -> bool:
        """Any Kombu program leaves bindings. It is another's if its messages are not tasks."""
        if any(self.server.each("EXISTS", [self.prefix + BINDING + b"celery.pidbox", self.parked])):
            return True
        entries = self.server.each("LINDEX", list(self.bound_lists), 0)
        messages = [raw for raw in entries if raw and is_envelope(load_json(raw))]
        return bool(self.exchanges) and (not messages or any(map(is_task, messages)))


def is_task(raw: bytes | None) -> bool:
    return bool(raw and raw.startswith(b"{") and read_message(raw).name)
