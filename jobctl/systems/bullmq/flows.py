"""Reads BullMQ's flows: a job's parent and children, and the parents that wait in vain."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice

from jobctl.backends.redis import Command, paging
from jobctl.systems.bullmq.keys import Namespace

_WAITS_FOR = b":dependencies"


def find_stuck(space: Namespace, parents: Iterable[bytes]) -> dict[bytes, str]:
    """Return, by key, why each of these jobs or of those under them cannot run until someone acts.

    Such a job waits for a child that has failed or is gone, or for a child that is stuck itself.
    """
    stuck: dict[bytes, str] = {}
    waiter_of: dict[bytes, bytes] = {}  # for each child that has children too
    level = list(parents)
    seen = set(level)
    while level:
        below = []
        for parent, child, trouble in _children_of_note(space, level):
            if trouble:
                stuck.setdefault(parent, f"It waits for {space.job_id(child)}, {trouble}.")
                continue
            waiter_of[child] = parent
            if child not in seen:
                seen.add(child)
                below.append(child)
        level = below
    for child in list(stuck):
        while (waiter := waiter_of.get(child)) and waiter not in stuck:
            stuck[waiter] = f"It waits for {space.job_id(child)}, which is stuck."
            child = waiter
    return stuck


def _children_of_note(
    space: Namespace, parents: list[bytes]
) -> Iterator[tuple[bytes, bytes, str | None]]:
    """Yield (parent, child, trouble) for each awaited child that has ended or has children."""
    for pages in paging.sets(space.server, [key + _WAITS_FOR for key in parents]):
        # A child under another prefix is another namespace's, and may be closed to this user.
        links = [
            (key.removesuffix(_WAITS_FOR), child)
            for key, page in pages.items()
            for child in page
            if child.startswith(space.prefix)
        ]
        replies = iter(space.server.pipeline([r for link in links for r in _child_reads(*link)]))
        for parent, child in links:
            row, has_children, is_awaited = islice(replies, 3)
            created, finished = row or (None, None)
            if not is_awaited:
                continue
            if not created:
                yield parent, child, "which is gone"
            elif finished:
                yield parent, child, "which has failed"
            elif has_children:
                yield parent, child, None


def _child_reads(parent: bytes, child: bytes) -> list[Command]:
    """Return the reads of one child. The last rules out one that has completed meanwhile."""
    return [
        ("HMGET", child, "timestamp", "finishedOn"),
        ("EXISTS", child + _WAITS_FOR),
        ("SISMEMBER", parent + _WAITS_FOR, child),
    ]


def children_of(space: Namespace, key: bytes) -> Iterator[tuple[bytes, bool]]:
    """Yield the key of each of a job's children, and whether it has completed. Those come last."""
    server = space.server
    unfinished: Iterator[Mapping[bytes, Iterable[bytes]]] = chain(
        paging.sorted_sets(server, [key + b":unsuccessful"]),
        paging.hashes(server, [key + b":failed"]),
        paging.sets(server, [key + _WAITS_FOR]),
    )
    for pages in unfinished:
        yield from ((child, False) for page in pages.values() for child in sorted(page))
    for results in paging.hashes(server, [key + b":processed"]):
        yield from ((child, True) for page in results.values() for child in sorted(page))
