"""Reads lists whose elements are whole messages, a few megabytes in each round trip.

Redis cannot say what a range of a list weighs, and very large messages may lie together behind
small ones. So single elements are sampled ahead of the read, far apart at first and then closer
together. Each level of samples sizes the requests of the next, and the last sizes the pages.
Samples only choose the size of a page: every element is still read, in order.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jobctl.backends.redis.connection import Command
from jobctl.backends.redis.server import RedisServer
from jobctl.common.batches import BATCH, BATCH_BYTES
from jobctl.errors import StoreDown, StoreError

_LONGEST_PAGE = 4 * BATCH
_MOST_COMMANDS, _MOST_BYTES = 10 * BATCH, 2 * BATCH_BYTES  # in a round trip
# So many bytes may arrive at once, and are not worth sampling for.
_HARMLESS_BYTES = 4 * BATCH_BYTES
# The distances between samples. They are odd, since producers' patterns tend to be even.
_COARSE, _MEDIUM, _FINE = 343, 49, 7
_ALLOCATOR_OVERHEAD = 1.3
# Redis walks the list for each sample, so a level costs length ** 2 / stride. This is some seconds.
_MOST_SAMPLING_COST = 5e10


def read_lists(server: RedisServer, keys: Iterable[bytes]) -> Iterator[tuple[bytes, list[bytes]]]:
    """Yield each list's key with its next page, from the left end, where producers push.

    No element that stays is missed, but one comes again for each that is pushed meanwhile.
    """
    unread = deque(_start_scans(server, list(keys)))
    requests, collect = _send_round(server, unread)
    while requests:
        pages = []
        # Replies past the limit on bytes were dropped, and are asked for again.
        for request, reply in zip(requests, collect()[0], strict=False):
            request.scan.record(request, reply)
            if request.stride == 1 and reply:
                pages.append((request.scan.key, reply))
        scans = dict.fromkeys(request.scan for request in requests)
        unread.extendleft(scan for scan in reversed(scans) if not scan.is_finished)
        # The server works on the next round while the caller works on this one.
        requests, collect = _send_round(server, unread)
        yield from pages


class _Request(NamedTuple):
    """A page of a list, where `stride` is 1, and otherwise one sample."""

    scan: "_Scan"
    stride: int
    start: int
    length: int
    expected_bytes: int

    @property
    def command(self) -> Command:
        return ("LRANGE", self.scan.key, self.start, self.start + self.length - 1)


class _Scan:
    """How far one list has been read, and what is known of the sizes ahead."""

    def __init__(self, key: bytes, length: int, weight: int | None) -> None:
        self.key = key
        self.is_finished = False
        self._length = length
        self._unread_bytes = weight  # None where Redis does not say
        self._position = 0
        # The mean size of an element in the last page, and the least such mean so far.
        self._recent_size = (weight or 0) // (length or 1) + 1
        self._least_size: int | None = None
        # By stride: the sizes of the samples by their index, and the next index to sample.
        self._sizes: dict[int, dict[int, int]] = {_COARSE: {}, _MEDIUM: {}, _FINE: {}}
        self._next_sample = dict.fromkeys(self._sizes, 0)

    def requests(self, budget: int) -> list[_Request]:
        """Return the next page, of about `budget` bytes at most, and the samples beyond it."""
        strides = self._strides()
        guides = [None, *strides]
        requests = self._page(guides[-1], budget)
        for level, stride in enumerate(strides):
            if sum(request.expected_bytes for request in requests) > _MOST_BYTES:
                break  # their replies would be dropped
            horizon = self._position + (len(strides) - level + 1) * _LONGEST_PAGE
            requests += self._samples(stride, guides[level], min(horizon, self._length + stride))
        # A scan with no request would be dropped unfinished.
        return requests or self._page(None, budget)

    def record(self, request: _Request, reply: Sequence[bytes] | None) -> None:
        """Take in the reply to one of `requests`."""
        page = reply or ()
        weight = sum(map(len, page))
        if request.stride > 1:
            self._sizes[request.stride][request.start] = weight
            self._next_sample[request.stride] = request.start + request.stride
            return
        self.is_finished = len(page) < request.length
        self._position += len(page)
        self._recent_size = weight // (len(page) or 1) + 1
        self._least_size = min(self._recent_size, self._least_size or self._recent_size)
        if self._unread_bytes is not None:
            self._unread_bytes -= weight

    def _strides(self) -> list[int]:
        """Return the levels of samples that the rest of the list calls for, coarsest first."""
        left, unread_bytes = self._length - self._position, self._unread_bytes
        is_light = unread_bytes is not None and unread_bytes < _HARMLESS_BYTES
        if is_light or self._least_size is None:
            return []
        strides = [_COARSE, _MEDIUM]
        explained = left * self._least_size * _ALLOCATOR_OVERHEAD
        if unread_bytes is not None and unread_bytes - explained > _HARMLESS_BYTES:
            strides.append(_FINE)
        least_stride = self._length**2 / _MOST_SAMPLING_COST
        return [stride for stride in strides if least_stride <= stride < left]

    def _page(self, guide: int | None, budget: int) -> list[_Request]:
        """Return the request for the next page, or none if the samples at `guide` must go first."""
        start = end = self._position
        # A page at most doubles what was read, so that frequent large messages are met early.
        limit = start + max(1, min(start, _LONGEST_PAGE))
        expected = 0
        while end < limit and (size := self._expected_size(end, guide)) is not None:
            size = max(size, self._recent_size)
            alike = min(limit - end, guide - end % guide) if guide else limit - end
            taken = min(alike, max((budget - expected) // size, 1 if end == start else 0))
            end += taken
            expected += taken * size
            if taken < alike:
                break
        return [_Request(self, 1, start, end - start, expected)] if end > start else []

    def _samples(self, stride: int, guide: int | None, horizon: int) -> list[_Request]:
        """Return the next samples at `stride`, as far as those at `guide` show it to be safe."""
        first = max(self._next_sample[stride], self._position - self._position % stride)
        requests: list[_Request] = []
        expected = 0
        for index in range(first, horizon, stride):
            size = self._expected_size(index, guide)
            if size is None or expected >= BATCH_BYTES // 2:
                break
            requests.append(_Request(self, stride, index, 1, size))
            expected += size if guide else self._recent_size
        return requests

    def _expected_size(self, index: int, stride: int | None) -> int | None:
        """Return the mean of the samples on either side of `index`, or None until they are in."""
        if stride is None or index >= self._length:
            return 0
        sizes, before = self._sizes[stride], index - index % stride
        if before + stride not in sizes:
            return None
        return (sizes.get(before, 0) + sizes[before + stride]) // 2


def _start_scans(server: RedisServer, keys: Sequence[bytes]) -> list[_Scan]:
    """Ask for each list's length and weight, in one round trip."""
    lengths = server.ask_each("LLEN", keys)
    weights = _weights(server, keys)
    return [
        _Scan(key, length or 0, weight)
        for key, length, weight in zip(keys, lengths(), weights, strict=True)
    ]


def _weights(server: RedisServer, keys: Sequence[bytes]) -> list[int | None]:
    """Return each key's bytes, or None where MEMORY is denied or a hosted service lacks it."""
    if keys and not server.nodes.is_cluster:
        link = server.nodes.first
        commands = [link.pack(("MEMORY", "USAGE", key, "SAMPLES", 0)) for key in keys]
        try:
            return link.send(commands, "MEMORY").result()
        except StoreDown:
            raise
        except StoreError:
            pass
    return [None] * len(keys)


def _send_round(
    server: RedisServer, unread: deque[_Scan]
) -> tuple[list[_Request], Callable[[], tuple[list[Any], int]]]:
    """Take as many scans off `unread` as fit in one round trip, and send their requests."""
    requests: list[_Request] = []
    budget = BATCH_BYTES
    while unread and budget > 0 and len(requests) < _MOST_COMMANDS:
        more = unread.popleft().requests(budget)
        budget -= sum(request.expected_bytes for request in more)
        requests += more
    commands = [request.command for request in requests]
    return requests, server.ask_pipeline(commands, _MOST_BYTES)
