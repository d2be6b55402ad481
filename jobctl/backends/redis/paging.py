"""Reads many large keys a page at a time, with one round trip for a page of each.

Each function yields rounds: by key, its next page. A round is bounded in entries and in bytes,
and keys that have nothing more are left out.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jobctl.backends.redis.connection import Command
from jobctl.backends.redis.key_scan import Recent
from jobctl.backends.redis.server import RedisServer, pairs
from jobctl.common.batches import BATCH, BATCH_BYTES, next_batch_size

_MOST_KEYS = _MOST_ENTRIES = 10 * BATCH  # in a round
_FIRST_STEP, _LONGEST_STEP = 1, 2 * BATCH


def hashes(server: RedisServer, keys: Iterable[bytes]) -> Iterator[dict[bytes, dict[bytes, bytes]]]:
    """Yield pages of hashes, with each field once."""
    return _mappings(server, "HSCAN", keys, first_entries=1)


def sorted_sets(
    server: RedisServer, keys: Iterable[bytes]
) -> Iterator[dict[bytes, dict[bytes, bytes]]]:
    """Yield pages of sorted sets, with each member once and its score."""
    return _mappings(server, "ZSCAN", keys, first_entries=_MOST_ENTRIES)


def sets(server: RedisServer, keys: Iterable[bytes]) -> Iterator[dict[bytes, list[bytes]]]:
    """Yield pages of sets, with each member once."""
    seen: defaultdict[bytes, Recent[bytes]] = defaultdict(Recent)
    for pages in _scan(server, "SSCAN", keys, _MOST_ENTRIES):
        yield {key: seen[key].fresh(page) for key, page in pages.items()}


def lists(
    server: RedisServer, keys: Iterable[bytes], *, popped_left: bool
) -> Iterator[dict[bytes, list[bytes]]]:
    """Yield pages of lists of ids, from the end that is pushed to the end that is popped.

    No element that stays is missed, but one comes again for each that is pushed meanwhile. For
    lists of whole messages, see `payload_lists`.
    """

    def ask(key: bytes, done: int, step: int) -> Command:
        span = (-done - step, -done - 1) if popped_left else (done, done + step - 1)
        return ("LRANGE", key, *span)

    def read(reply: list[bytes], done: int, step: int) -> tuple[list[bytes], int]:
        return reply, done + step if len(reply) == step else 0

    return _rounds(server, keys, ask, read, 1)


def streams(server: RedisServer, keys: Iterable[bytes]) -> Iterator[dict[bytes, list[Any]]]:
    """Yield pages of streams, oldest entry first. A cursor packs both halves of an id."""

    def ask(key: bytes, cursor: int, step: int) -> Command:
        return ("XRANGE", key, b"%d-%d" % divmod(cursor, 1 << 64), "+", "COUNT", step)

    def read(reply: list[Any], _cursor: int, step: int) -> tuple[list[Any], int]:
        milliseconds, number = map(int, reply[-1][0].split(b"-"))
        return reply, (milliseconds << 64) + number + 1 if len(reply) == step else 0

    return _rounds(server, keys, ask, read, _MOST_ENTRIES)


def members(server: RedisServer, key: bytes) -> list[bytes]:
    """Return every member of one small set, such as that of the queues."""
    return [member for pages in sets(server, [key]) for member in pages.get(key, ())]


def absent(server: RedisServer, keys: Sequence[bytes]) -> set[bytes]:
    """Return the keys that do not exist. Give it about one round of keys at a time."""
    # Mostly all are there or none is, which one command can tell unless they are on several nodes.
    if keys and not server.nodes.is_cluster:
        number = server.call("EXISTS", *keys)
        if number in (0, len(keys)):
            return set() if number else set(keys)
    return {key for key, found in zip(keys, server.each("EXISTS", keys), strict=True) if not found}


def orphans(
    server: RedisServer, accounted: Mapping[bytes, int], exists: Callable[[bytes, bytes], Command]
) -> Iterator[tuple[bytes, bytes, bytes]]:
    """Yield (set, member, score) for each entry of these sorted sets whose job is gone.

    `accounted` gives for each set how many of its jobs were found, so that only a set of another
    size is read. `exists(set, member)` is a command that gives 0 where the job is gone.
    """
    sizes = zip(accounted, server.each("ZCARD", list(accounted)), strict=True)
    for pages in sorted_sets(server, (key for key, n in sizes if n and n != accounted[key])):
        entries = [(key, member) for key, page in pages.items() for member in page]
        found = server.pipeline([exists(*each) for each in entries])
        absent = [each for each, is_there in zip(entries, found, strict=True) if not is_there]
        # A job that has just been moved or deleted has left its set too.
        scores = server.pipeline([("ZSCORE", *each) for each in absent])
        yield from ((*each, score) for each, score in zip(absent, scores, strict=True) if score)


def _mappings(
    server: RedisServer, name: str, keys: Iterable[bytes], first_entries: int
) -> Iterator[dict[bytes, dict[bytes, bytes]]]:
    """Yield the pages of HSCAN or ZSCAN as dicts, without the entries that a scan repeats."""
    seen: defaultdict[bytes, Recent[bytes]] = defaultdict(Recent)
    for pages in _scan(server, name, keys, first_entries):
        found = {}
        for key, flat in pages.items():
            page = pairs(flat)
            fresh = seen[key].fresh(list(page))
            found[key] = page if len(fresh) == len(page) else {each: page[each] for each in fresh}
        yield found


def _scan(
    server: RedisServer, name: str, keys: Iterable[bytes], first_entries: int
) -> Iterator[dict[bytes, list[bytes]]]:
    return _rounds(
        server,
        keys,
        lambda key, cursor, step: (name, key, cursor, "COUNT", step),
        lambda reply, _cursor, _step: (reply[1], int(reply[0])),
        first_entries,
    )


def _rounds(
    server: RedisServer,
    keys: Iterable[bytes],
    ask: Callable[[bytes, int, int], Command],
    read: Callable[[Any, int, int], tuple[list[bytes], int]],
    entries: int,
) -> Iterator[dict[bytes, list[bytes]]]:
    """Yield the next page of each key, round after round, sizing each round by those before it.

    `ask` takes a key, a cursor and a step. `read` gives a page and the next cursor, or 0.
    """

    def send(width: int) -> tuple[list[tuple[bytes, int]], list[int], Any]:
        some = [unread.popleft() for _ in range(min(width, len(unread)))]
        share = max(1, min(_LONGEST_STEP, entries // max(1, len(some))))
        # A reply is weighed only once it is here, so a step at most doubles what a key has given.
        # Since a scan is in no order, a page then holds few large values, however rare they are.
        steps = [min(share, max(trusted, taken[key])) for key, _ in some]
        commands = [ask(*each, step) for each, step in zip(some, steps, strict=True)]
        return some, steps, server.ask_pipeline(commands, BATCH_BYTES)

    unread = deque((key, 0) for key in keys)
    taken: Counter[bytes] = Counter()
    trusted, answered, weight = max(entries, _FIRST_STEP), 0, 0
    asked, steps, collect = send(_MOST_KEYS)
    while asked:
        replies, more_weight = collect()
        unread.extendleft(reversed(asked[len(replies) :]))
        pages, going_on = {}, []
        for (key, cursor), step, reply in zip(asked, steps, replies, strict=False):
            page, cursor = read(reply, cursor, step) if reply else ([], 0)
            if page:
                pages[key] = page
                taken[key] += min(step, len(page))
            if cursor:
                going_on.append((key, cursor))
        unread.extendleft(reversed(going_on))
        # By all that was read so far, since a page of small values says little of the next.
        answered, weight = answered + len(replies), weight + more_weight
        entries = next_batch_size(taken.total(), weight, _MOST_ENTRIES)
        # The server works on the next round while the caller works on this one.
        asked, steps, collect = send(next_batch_size(answered, weight, _MOST_KEYS))
        if pages:
            yield pages
