import threading
import types

import pytest

from kdstore.runtime import threads
from kdstore.runtime.progress import ProgressCounter


def test_run_for_each_does_not_wait_for_threads_that_start_late(monkeypatch):
    late_functions, processed_items = [], []
    mock_module = types.SimpleNamespace(start_new_thread=lambda function, _: late_functions.append(function))
    monkeypatch.setattr(threads, "_thread", mock_module)
    threads.run_for_each(range(1, 6), processed_items.append, 3)
    for function in late_functions:
        function()
    assert (len(late_functions), processed_items) == (2, [1, 2, 3, 4, 5])


@pytest.mark.parametrize("item_count", [0, 1, 50])
def test_both_maps_return_every_result(item_count):
    items, expected = range(item_count), [str(item) for item in range(item_count)]
    assert list(threads.map_in_order(str, items, 3)) == expected
    assert sorted(threads.map_as_completed(str, items, 3, threading.Event())) == list(enumerate(expected))


def test_map_in_order_reads_a_bounded_number_of_items_ahead():
    items = iter(range(100))
    assert next(threads.map_in_order(str, items, 3)) == "0"
    assert next(items) <= 4


def test_map_as_completed_raises_without_waiting_for_a_blocked_call():
    cancelled, returned = threading.Event(), threading.Event()

    def block_or_fail(item):
        if item == "fail":
            raise KeyError(item)
        cancelled.wait(30)
        returned.set()

    with pytest.raises(KeyError):
        list(threads.map_as_completed(block_or_fail, ["block", "fail"], 2, cancelled))
    assert not returned.is_set()
    cancelled.set()


def test_progress_counter_reports_increasing_sums_up_to_the_total():
    reports = []
    counter = ProgressCounter(lambda *report: reports.append(report), "stage", 100)
    counter.add(0)
    threads.run_for_each([3] * 40, counter.add, 4)
    assert reports == [("stage", done, 100) for done in (*range(0, 100, 3), 100)]
