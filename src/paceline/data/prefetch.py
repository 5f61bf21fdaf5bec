"""Loads ahead of the training loop, on threads: decoding and copying release the GIL."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from paceline.launch.resources import core_count

Job = TypeVar("Job")
Result = TypeVar("Result")

_MOST_THREADS = 32


def prefetch(
    load: Callable[[Job], Result], jobs: Iterable[Job], *, workers: int, depth: int
) -> Generator[Result, None, None]:
    """`load` of each job, in order, with at most `depth` results loading or waiting in all.

    An error is raised where its result was due. With no workers, each job runs when it is asked for.
    """
    if workers == 0:
        yield from map(load, jobs)
        return
    jobs = iter(jobs)
    pool = ThreadPoolExecutor(workers, thread_name_prefix="loader")
    try:
        pending = deque(pool.submit(load, job) for job in itertools.islice(jobs, max(depth, 1)))
        while pending:
            result = pending.popleft().result()
            pending.extend(pool.submit(load, job) for job in itertools.islice(jobs, 1))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)


def on_all_cores(work: Callable[[Job], Result], jobs: Iterable[Job]) -> Generator[Result, None, None]:
    workers = min(core_count(), _MOST_THREADS)
    return prefetch(work, jobs, workers=workers, depth=4 * workers)
