"""All of the package's threads. They are started per call, so that a forked child inherits none."""

import _thread
import collections
import itertools
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from .resources import count_usable_cores

if TYPE_CHECKING:
    from concurrent.futures import Future

_SLICE_SECONDS = 0.03  # Ctrl-C is handled only between kernel calls
_MAX_THREADS = 32  # or the number of usable cores, if that is greater
_MAX_STREAM_THREADS = 6  # each holds a chunk in memory, and one producer cannot keep more of them busy
_MIN_SECONDS_PER_THREAD = 4e-4  # less work than this does not repay waking another core


class _ThreadState(threading.local):
    errors: list[BaseException] | None = None  # of the `run_tasks` call that this thread is working for


_thread_state = _ThreadState()


def resolve_thread_count(workers: int) -> int:
    if not isinstance(workers, int | np.integer):
        raise TypeError(f"workers must be an integer, not {workers!r}")
    if workers == -1:
        return count_usable_cores()
    if workers < 1:
        raise ValueError(f"workers must be -1 (every core) or at least 1, not {workers}")
    if workers > _MAX_THREADS:
        return min(int(workers), max(_MAX_THREADS, count_usable_cores()))
    return int(workers)


def run_tasks[Task](
    get_next_task: Callable[[], Task | None], make_worker: Callable[[], Callable[[Task], object]], thread_count: int
) -> None:
    """The thread pool: run tasks, on the calling thread too, until `get_next_task` returns None.

    The first exception stops all threads and is raised here.
    """
    errors: list[BaseException] = []
    lock, outer_errors = threading.Lock(), _thread_state.errors
    running_locks: list[threading.Lock] = []  # each is held until its thread has finished
    is_closed = False

    def run_worker() -> None:
        _thread_state.errors, worker = errors, None
        try:
            while not errors:
                if outer_errors:  # this call is nested in a task of a pool that has failed
                    raise outer_errors[0]
                with lock:
                    task = get_next_task()
                if task is None:
                    return
                worker = worker or make_worker()
                worker(task)
        except BaseException as error:
            errors.append(error)
        finally:
            _thread_state.errors = outer_errors

    def run_thread() -> None:
        with lock:
            if is_closed:
                return
            (running_lock := threading.Lock()).acquire()
            running_locks.append(running_lock)
        run_worker()
        running_lock.release()

    def join_started_threads() -> None:
        """On a busy machine, a thread can take longer to start than all the tasks take to run."""
        nonlocal is_closed
        with lock:
            is_closed = True
        for running_lock in running_locks:
            with running_lock:
                pass

    try:
        for _ in range(thread_count - 1):
            _thread.start_new_thread(run_thread, ())  # Thread.start would wait for another core to wake
        run_worker()
        join_started_threads()
    except BaseException as error:  # Ctrl-C while joining
        errors.insert(0, error)
        join_started_threads()
    if errors:
        raise errors[0]


def run_for_each[Item](items: Iterable[Item], function: Callable[[Item], object], thread_count: int) -> None:
    iterator = iter(items)
    if thread_count == 1 and _thread_state.errors is None:
        for item in iterator:
            function(item)
        return
    run_tasks(lambda: next(iterator, None), lambda: function, thread_count)


def run_kernel_in_slices(
    kernel: Callable[..., object], arguments: tuple[object, ...], count: int, workers: int, first_slice_size: int
) -> None:
    """Call `kernel(*arguments, start, stop)` on slices that cover `range(count)`."""
    if count <= first_slice_size:
        kernel(*arguments, 0, count)
    else:
        run_in_slices(0, count, lambda: lambda *bounds: kernel(*arguments, *bounds), workers, first_slice_size)


def run_in_slices(
    start: int,
    stop: int,
    make_worker: Callable[[], Callable[[int, int], object]],
    workers: int,
    first_slice_size: int = 16,
) -> None:
    """Call a worker on slices that cover `range(start, stop)`, sized by the duration of earlier slices.

    The first slice runs on the calling thread, and its duration decides the thread count. Each thread makes
    its own worker.
    """
    first_worker = make_worker()
    position, start_time = min(stop, start + first_slice_size), time.perf_counter()
    first_worker(start, position)
    if position == stop:
        return
    item_seconds = (time.perf_counter() - start_time) / first_slice_size + 1e-10
    useful_threads = 1 + int(item_seconds * (stop - position) / _MIN_SECONDS_PER_THREAD)
    thread_count = min(resolve_thread_count(workers), useful_threads)
    idle_workers, slice_size = [first_worker], first_slice_size

    def get_next_slice() -> tuple[int, int] | None:
        nonlocal position, slice_size
        max_size = stop
        if thread_count > 1:  # a fraction of the remainder, so that the threads finish together
            max_size = max((stop - position) // (2 * thread_count), int(1e-4 / item_seconds))
        slice_size = max(1, min(int(_SLICE_SECONDS / item_seconds), max_size, 32 * slice_size))
        slice_start, position = position, min(stop, position + slice_size)
        return (slice_start, position) if slice_start < stop else None

    def make_timed_worker() -> Callable[[tuple[int, int]], None]:
        try:
            worker = idle_workers.pop()
        except IndexError:
            worker = make_worker()

        def run_slice(bounds: tuple[int, int]) -> None:
            nonlocal item_seconds
            slice_start_time = time.perf_counter()
            worker(*bounds)
            item_seconds = (time.perf_counter() - slice_start_time) / (bounds[1] - bounds[0]) + 1e-10

        return run_slice

    run_tasks(get_next_slice, make_timed_worker, thread_count)


def map_as_completed[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], thread_count: int, cancelled: threading.Event
) -> Iterator[tuple[int, Result]]:
    """Yield the index and result of each item as it completes, for calls that block on a network.

    The calling thread only waits and joins no thread, so an exception or Ctrl-C reaches it at once, and a
    stalled call cannot delay the interpreter's exit. No call starts once the caller has set `cancelled`.
    """
    import queue

    outcomes: queue.SimpleQueue[tuple[int, Result] | BaseException] = queue.SimpleQueue()

    def report_error(operation: Callable[[], object]) -> None:
        try:
            operation()
        except BaseException as error:
            outcomes.put(error)

    def run_item(index: int) -> None:
        report_error(lambda: outcomes.put((index, function(items[index]))))

    indices = itertools.takewhile(lambda _: not cancelled.is_set(), range(len(items)))
    if pending_count := len(items):
        thread_count = min(thread_count, pending_count)
        _thread.start_new_thread(report_error, (lambda: run_for_each(indices, run_item, thread_count),))
    while pending_count:
        try:
            outcome = outcomes.get(timeout=0.25)  # on Windows, Ctrl-C does not interrupt an unbounded wait
        except queue.Empty:
            continue
        if isinstance(outcome, BaseException):
            raise outcome
        pending_count -= 1
        yield outcome


def map_in_order[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Generator[Result]:
    """Yield `function(item)` for a stream of items, in order, with at most one item buffered per thread."""
    iterator = iter(items)
    first_items = collections.deque(itertools.islice(iterator, 2))
    if len(first_items) < 2:  # starting a thread would cost more than a small table does
        yield from map(function, first_items)
        return
    from concurrent.futures import ThreadPoolExecutor

    iterator = itertools.chain((first_items.popleft() for _ in range(2)), iterator)
    thread_count = min(thread_count, _MAX_STREAM_THREADS)
    executor, is_abandoned = ThreadPoolExecutor(thread_count), False
    try:
        yield from executor.map(function, iterator, buffersize=thread_count)
    except GeneratorExit:
        # The garbage collector can close this inside a starting thread, where joining threads deadlocks.
        is_abandoned = True
        raise
    finally:
        executor.shutdown(wait=not is_abandoned, cancel_futures=True)


def run_in_background[Result](function: Callable[[], Result]) -> Future[Result]:
    from concurrent.futures import ThreadPoolExecutor

    executor = ThreadPoolExecutor(1)
    future = executor.submit(function)
    executor.shutdown(wait=False)
    return future
