"""Bridges the adapters that have yet to move to `walks` and `Write`."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from jobctl.backends.redis import walks
from jobctl.backends.redis.server import RedisServer as Server
from jobctl.backends.redis.server import text
from jobctl.backends.redis.store import RedisStore as Store
from jobctl.backends.redis.writes import PRELUDE, Write, expect, write
from jobctl.backends.store import Traces
from jobctl.batches import BATCH, batched
from jobctl.model import DISCARD, RESTORE, Edit, Job, Selection, Skip

SCRIPT_BATCH = 250


def landmark(pattern: bytes) -> bytes:
    return pattern


def glob_escape(prefix: bytes) -> bytes:
    return prefix


class RedisServer:
    def __init__(self, server: Any) -> None:
        self.server: Server = getattr(server, "server", server)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.server, name)

    def search(self, pattern: bytes) -> list[bytes]:
        return self.server.keyspace.search(pattern)

    def scan(self, pattern: bytes, *options: Any) -> Iterator[list[bytes]]:
        space, prefix = self.server.keyspace, pattern[:-1]
        if options:
            return batched((key for key in space.lists() if key.startswith(prefix)), BATCH)
        return batched(
            space.search(prefix[1:]) if prefix[:1] == b"*" else space.starting(prefix), BATCH
        )

    def stream(self, name: str, pages: Any, *arguments: Any) -> Any:
        return self.server.stream(name, chain.from_iterable(pages), *arguments)

    def members(self, key: bytes) -> list[list[bytes]]:
        return [walks.members(self.server, key)]

    def items(self, name: str, key: bytes) -> Iterator[dict[bytes, bytes]]:
        walk = walks.hashes if name == "HSCAN" else walks.sorted_sets
        return (pages[key] for pages in walk(self.server, [key]))

    def elements(self, key: bytes, *, popped_left: bool) -> Iterator[list[bytes]]:
        rounds = walks.lists(self.server, [key], popped_left=popped_left)
        return batched((each for pages in rounds for each in pages[key][::-1]), BATCH)

    def ask_pipeline(self, commands: Any) -> Any:
        collect = self.server.ask_pipeline(commands)
        return lambda: collect()[0]

    def absent(self, keys: Sequence[bytes]) -> list[bytes]:
        return [k for k, n in zip(keys, self.server.each("EXISTS", keys), strict=True) if not n]

    def change(
        self, script: str, key: bytes, shared: Any, rows: Any, per_call: int = SCRIPT_BATCH
    ) -> dict[str, Skip]:
        results: list[Any] = []
        for batch in batched(rows.values(), per_call):
            results += self.server.script(PRELUDE + script, key, chain(shared, *batch))
        return {job_id: Skip(text(why)) for job_id, why in zip(rows, results, strict=True) if why}


class Rewrite(NamedTuple):
    present: Any
    commands: Any


def restore_records(server: Any, key: bytes, records: Any, rewrite: Any) -> dict[str, Skip]:
    skips, writes = {}, {}
    for job_id, record in records.items():
        try:
            found = rewrite(job_id, record)
        except (ValueError, TypeError, KeyError):
            found = Skip.CORRUPT
        if isinstance(found, Skip):
            skips[job_id] = found
        else:
            checks = [expect(0, *each, otherwise=Skip.PRESENT) for each in found.present]
            writes[job_id] = Write(checks, found.commands)
    return skips | write(server.server, key, writes)


class RedisStore(Store):
    server: Any

    def __init__(self, server: Any, *more: Any) -> None:
        super().__init__(server, *more)

    def traces(self, names: frozenset[str]) -> Traces:
        return Traces(super().traces(names).counts, self.late_spots())

    def late_spots(self) -> Any:
        return ()

    def counts(self, selection: Selection, *, timed: bool = False) -> Any:
        return getattr(self, "count")(selection, timed=timed)  # noqa: B009

    def apply(self, jobs: Sequence[Job], edit: Edit) -> Mapping[str, Skip]:
        old: Any = self
        if edit == RESTORE:
            return dict(old.restore({job.id: job.record for job in jobs}))
        if edit == DISCARD:
            return dict(old.discard(jobs))
        return dict(old.requeue(jobs, reset_attempts=edit.reset_attempts))
