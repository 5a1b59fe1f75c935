"""The thread pool on which serial, GIL-free kernels run concurrently."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import ContextVar, copy_context
from functools import cache, partial
from typing import Any

from polyadic.kernels.blas import single_blas_thread as single_blas_thread

_THREAD_COUNT = ContextVar("thread_count", default=0)


def get_thread_count() -> int:
    """Return how many threads to use: ``OMP_NUM_THREADS`` if set, else one per usable core."""
    return _THREAD_COUNT.get() or _count_cores()


def bind_thread_count[Result](
    thread_count: int, function: Callable[..., Result], *arguments: Any
) -> Callable[[], Result]:
    """Return a job for another thread, with the caller's context and BLAS limit."""
    context = copy_context()
    context.run(_THREAD_COUNT.set, thread_count)
    blas_limit = single_blas_thread if single_blas_thread.is_active else nullcontext()

    def run_job() -> Result:
        with blas_limit:
            return function(*arguments)

    return partial(context.run, run_job)


def split_evenly(size: int, part_count: int) -> list[slice]:
    """Split ``range(size)`` into ``part_count`` slices of nearly equal length."""
    return [slice(size * k // part_count, size * (k + 1) // part_count) for k in range(part_count)]


def count_useful_threads(work: int, work_per_thread: int) -> int:
    """Return how many threads get at least ``work_per_thread`` each, or 1."""
    return max(min(get_thread_count(), work // work_per_thread), 1)


def split_work(size: int, work: int, work_per_thread: int) -> list[slice]:
    """Split ``range(size)`` among `count_useful_threads` threads."""
    return split_evenly(size, count_useful_threads(work, work_per_thread))


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Return ``[function(item) for item in items]``, computed by the pool and the caller."""
    if len(items) < 2 or (thread_count := get_thread_count()) == 1:
        return [function(item) for item in items]
    pool = _get_pool(os.getpid())
    futures = {
        index: pool.submit(bind_thread_count(thread_count, function, items[index]))
        for index in range(1, len(items))
    }
    try:
        results = {0: function(items[0])}
        # Running the jobs that have not started also keeps nested calls from deadlocking.
        results |= {k: function(items[k]) for k in reversed(futures) if futures[k].cancel()}
        return [results[k] if k in results else futures[k].result() for k in range(len(items))]
    finally:
        for future in futures.values():
            future.cancel()


def map_ordered[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Iterator[Result]:
    """Yield ``function(item)`` for each item, with at most ``thread_count + 2`` in progress."""
    if thread_count == 1:
        yield from map(function, items)
        return
    inner_count = max(get_thread_count() // thread_count, 1)
    with ThreadPoolExecutor(thread_count, thread_name_prefix="polyadic-blocks") as pool:
        futures: deque[Future[Result]] = deque()
        for item in items:
            futures.append(pool.submit(bind_thread_count(inner_count, function, item)))
            if len(futures) > thread_count + 1:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


@cache
def _count_cores() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return (requested.isdecimal() and int(requested)) or os.process_cpu_count() or 1


@cache
def _get_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the pool of this process; a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(max(_count_cores() - 1, 1), thread_name_prefix="polyadic")
