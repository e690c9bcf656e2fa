"""Times contenders under equal conditions: the same threads and repeats, and the best run of each."""

import contextlib
import gc
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from threadpoolctl import threadpool_limits

from kdstore.compiler import library_loader

type Call = Callable[[Any], Any]

_SHORTLIST_MARGIN = 1.5
_TOLERANCE_SECONDS = 0.003  # starting threads can cost this much, regardless of the batch size
_REPEAT_MARGIN = 1.25


class Contender(NamedTuple):
    """One library's call for one row. Only the function that `prepare(threads)` returns is timed."""

    prepare: Callable[[int], Call]
    normalize: Call = lambda result: result  # converts a result for comparison


def make_contender(call: Call) -> Contender:
    """Return a contender that has no setup and no thread parameter."""
    return Contender(lambda _: call)


@contextlib.contextmanager
def limit_cores(count: int) -> Iterator[None]:
    """Limit OpenMP, BLAS, calls without a `workers` argument, and child processes to `count` cores."""
    allowed = os.sched_getaffinity(0)
    # Without this variable scikit-learn uses the core count that it cached on its first call.
    with threadpool_limits(count), mock.patch.dict(os.environ, OMP_NUM_THREADS=str(count)):
        os.sched_setaffinity(0, sorted(allowed)[-count:])
        try:
            yield
        finally:
            os.sched_setaffinity(0, allowed)


def set_cpu_level(level: str) -> None:
    """Select kdstore's instruction set, in this process and its children."""
    if level != library_loader.get_level():
        library_loader.set_level(level)
    os.environ["KDSTORE_CPU"] = level


def time_call(call: Call, inputs: Any = None) -> tuple[float, Any]:
    gc.disable()  # as timeit does; collections would penalize baselines that return lists
    try:
        started = time.perf_counter()
        result = call(inputs)
        return time.perf_counter() - started, result
    finally:
        gc.enable()


def shortlist_baselines(calls: dict[str, Call], inputs: np.ndarray) -> dict[str, Call]:
    """Return the baselines that are worth timing in full, judged on growing samples of `inputs`."""
    for call in calls.values():
        call(inputs[:8])  # a first call may load code
    for divisor in (512, 64, 16):
        if len(calls) < 2 or len(inputs) < 8 * divisor:
            continue
        # Runs of consecutive rows preserve any spatial order of the inputs.
        sample = np.concatenate([chunk[: len(chunk) // divisor] for chunk in np.array_split(inputs, 8)])
        seconds = {name: time_call(call, sample)[0] for name, call in calls.items()}
        cutoff = _SHORTLIST_MARGIN * min(seconds.values()) + _TOLERANCE_SECONDS
        for name, call in calls.items():
            if cutoff < seconds[name] < 2 * cutoff:  # retry, so one outlier cannot eliminate the fastest
                seconds[name] = time_call(call, sample)[0]
        calls = {name: call for name, call in calls.items() if seconds[name] <= cutoff}
    return calls


def time_contenders(
    subject: Call, levels: list[str], baselines: dict[str, Call], inputs: Any, check: Callable[[str, Any, Any], None]
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the best seconds per level and per baseline. `check` gets a baseline's name and both results."""

    def time_subject(level: str) -> tuple[float, Any]:
        set_cpu_level(level)
        return time_call(subject, inputs)

    subject_results = [time_subject(level)[1] for level in levels]  # warm-up: maps pages and loads code
    seconds = {}
    for name, call in baselines.items():
        seconds[name], result = time_call(call, inputs)
        for subject_result in subject_results:
            check(name, subject_result, result)
        del result, subject_result
    del subject_results
    subject_seconds = {level: time_subject(level)[0] for level in levels}
    fastest = min(seconds.values(), default=0)
    slowest = max(fastest, *subject_seconds.values())
    repeats = 0 if slowest > 4 else 1 if slowest > 0.5 else 2 if slowest > 0.1 else 4 if slowest > 0.03 else 8
    leaders = [
        name
        for name, first_seconds in seconds.items()
        if first_seconds <= _REPEAT_MARGIN * fastest + _TOLERANCE_SECONDS
    ]
    for _ in range(repeats):  # interleaved, so that background load affects all contenders equally
        for name in leaders:
            seconds[name] = min(seconds[name], time_call(baselines[name], inputs)[0])
        for level in levels:
            subject_seconds[level] = min(subject_seconds[level], time_subject(level)[0])
    return subject_seconds, seconds
