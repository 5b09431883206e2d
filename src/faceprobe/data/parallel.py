"""Parallel image processing. Pillow and OpenCV release the GIL, so threads are sufficient."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from faceprobe.resources import count_usable_cores


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function(item)` for each of the `items`, in order, with one thread for each core.

    The number of pending calls is bounded, which limits memory use and the latency of Ctrl-C.
    """
    thread_count = count_usable_cores()
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
