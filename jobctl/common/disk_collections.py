"""Collections that grow on disk, so that memory does not grow with the queue."""

import pickle
import sqlite3
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, TypeVar

import orjson

T = TypeVar("T")


class Spool(Generic[T]):
    """Items written once and read back in order, through an unnamed private file."""

    def __init__(self) -> None:
        self._reading = threading.Lock()
        self._file = tempfile.SpooledTemporaryFile(max_size=1 << 20)  # noqa: SIM115
        self._offsets: list[int] = []

    def append(self, item: T) -> None:
        self._offsets.append(self._file.seek(0, 2))
        self._file.write(pickle.dumps(item, pickle.HIGHEST_PROTOCOL))

    def __iter__(self) -> Iterator[T]:
        for offset in self._offsets:
            with self._reading:
                self._file.seek(offset)
                # Only what `append` wrote is unpickled: bytes from a store stay bytes inside it.
                item = pickle.load(self._file)
            yield item

    def __del__(self) -> None:
        self._file.close()


class IdCounter:
    """How often each id has been added."""

    def __init__(self) -> None:
        # The empty name is a private database, which SQLite moves to disk as it grows.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.execute("PRAGMA journal_mode = OFF")
        self._db.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, n INTEGER) WITHOUT ROWID")
        self._empty = True

    def add(self, ids: Sequence[str]) -> None:
        self._empty = self._empty and not ids
        self._db.execute(
            "INSERT INTO ids SELECT value, 1 FROM json_each(?) WHERE true"
            " ON CONFLICT DO UPDATE SET n = n + 1",
            (orjson.dumps(ids).decode(),),
        )

    def counts(self, ids: Sequence[str]) -> dict[str, int]:
        """Return the count of each of `ids` that has been added."""
        if self._empty:
            return {}
        query = "SELECT ids.id, n FROM json_each(?) AS asked JOIN ids ON ids.id = asked.value"
        return dict(self._db.execute(query, (orjson.dumps(ids).decode(),)))

    def fresh(self, ids: Sequence[str]) -> list[str]:
        """Add `ids`, and return those not added before, once each and in order."""
        seen = self.counts(ids)
        unseen = [each for each in dict.fromkeys(ids) if each not in seen]
        self.add(unseen)
        return unseen

    def __del__(self) -> None:
        self._db.close()


class Shelf(Generic[T]):
    """Items by id, in a temporary SQLite database."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("PRAGMA journal_mode = OFF")
        self._db.execute("CREATE TABLE items (id TEXT PRIMARY KEY, item BLOB)")

    def put(self, items: Mapping[str, T]) -> None:
        rows = ((key, pickle.dumps(item)) for key, item in items.items())
        self._db.executemany("REPLACE INTO items VALUES (?, ?)", rows)

    def take(self, ids: Sequence[str]) -> dict[str, T]:
        """Remove and return the items that have these ids."""
        asked, among = (orjson.dumps(ids).decode(),), "id IN (SELECT value FROM json_each(?))"
        rows = self._db.execute(f"SELECT id, item FROM items WHERE {among}", asked).fetchall()
        self._db.execute(f"DELETE FROM items WHERE {among}", asked)
        return {key: pickle.loads(item) for key, item in rows}

    def __iter__(self) -> Iterator[T]:
        return (pickle.loads(item) for (item,) in self._db.execute("SELECT item FROM items"))

    def __del__(self) -> None:
        self._db.close()


class Pending(Generic[T]):
    """Items by id that are mostly taken again at once. All but the newest wait on disk."""

    def __init__(self) -> None:
        self._newest: dict[str, T] = {}
        self._older: Shelf[T] = Shelf()

    def put(self, key: str, item: T) -> None:
        if self._newest:
            self._older.put(self._newest)
        self._newest = {key: item}

    def take(self, key: str) -> T | None:
        """Remove the item with that id, and return it."""
        if key in self._newest:
            return self._newest.pop(key)
        return self._older.take([key]).get(key)

    def __iter__(self) -> Iterator[T]:
        yield from self._older
        yield from self._newest.values()
