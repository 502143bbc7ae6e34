"""How many cores this process may use, an ordered map over them, and batches of bounded size."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def cores() -> int:
    available = len(os.sched_getaffinity(0))
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(available, int(limit))) if limit.isdigit() else available


def ordered_map(
    function: Callable[[T], R], items: Iterable[T], workers: int | None = None, pool: ThreadPoolExecutor | None = None
) -> Iterator[R]:
    """Like `map`, on threads, and never far ahead of the consumer."""
    workers = workers or cores()
    running: deque[Future[R]] = deque()
    with nullcontext(pool) if pool else ThreadPoolExecutor(workers) as threads:
        try:
            for item in items:
                running.append(threads.submit(function, item))
                if len(running) > 4 * workers:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            wait([future for future in running if not future.cancel()])


def iter_batches(items: Iterable[T], get_size: Callable[[T], int], max_size: int) -> Iterator[list[T]]:
    """Consecutive items whose sizes sum to at most `max_size`. An item that reaches it alone is a batch of its own."""
    batch: list[T] = []
    total = 0
    for item in items:
        size = get_size(item)
        if batch and total + size > max_size:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch
