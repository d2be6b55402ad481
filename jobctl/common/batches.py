"""Splits long streams into batches of bounded size."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

from jobctl.model import Job

T = TypeVar("T")

BATCH = 1000
BATCH_BYTES = 4 << 20
_GROWTH = 32


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    source = iter(items)
    while batch := list(islice(source, size)):
        yield batch


def job_batches(jobs: Iterable[Job]) -> Iterator[list[Job]]:
    """Yield batches that are bounded in jobs and in bytes. A very large job ends its batch."""
    batch, weight = [], 0
    for job in jobs:
        batch.append(job)
        weight += job.size
        if weight >= BATCH_BYTES or len(batch) == BATCH:
            yield batch
            batch, weight = [], 0
    if batch:
        yield batch


def next_batch_size(count: int, weight: int, most: int) -> int:
    """Return how many items to read next, given that `count` of them took `weight` bytes."""
    return max(1, min(most, count * _GROWTH, count * BATCH_BYTES // 2 // (weight + 1)))


def read_ahead(items: Iterable[T]) -> Iterator[T]:
    """Yield `items`, with a thread fetching the next while the caller works on the last."""
    from concurrent.futures import ThreadPoolExecutor

    source = iter(items)
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, source, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, source, None)
            yield item
