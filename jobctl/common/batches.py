"""Long streams, a bounded part at a time."""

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
    """Bounded in jobs and in bytes. A job that is larger than a batch ends one."""
    batch, weight = [], 0
    for job in jobs:
        batch.append(job)
        weight += job.size
        if weight >= BATCH_BYTES or len(batch) == BATCH:
            yield batch
            batch, weight = [], 0
    if batch:
        yield batch


def fitting(count: int, weight: int, most: int) -> int:
    """How many to read next, now that `count` have weighed `weight`. It leaves room to spare."""
    return max(1, min(most, count * _GROWTH, count * BATCH_BYTES // 2 // (weight + 1)))


def read_ahead(items: Iterable[T]) -> Iterator[T]:
    """`items`, with a thread fetching the next while the caller works on the last."""
    from concurrent.futures import ThreadPoolExecutor

    source = iter(items)
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, source, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, source, None)
            yield item
