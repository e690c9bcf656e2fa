"""Searches that are too large for memory, or too long to finish. Each runs in a subprocess."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux limits and signals")


def test_pairs_that_exceed_memory_can_still_be_counted_and_streamed(python):
    output = python("""
        import resource, kdstore, numpy, psutil
        points = numpy.random.default_rng(0).random((20_000, 2))
        index = kdstore.build(None, points)
        index.count_pairs(0.01), list(index.iter_pairs(0.01)), index.count_radius(points, 0.01)
        limit = psutil.Process().memory_info().data + 300 * 2**20
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))

        print(index.count_pairs(2), sum(len(batch[0]) for batch in index.iter_pairs(2)))
        print(index.count_radius(points, 2).sum())
        for call in (lambda: index.query_pairs(2), lambda: index.query_radius(points, 2)):
            try:
                call()
            except MemoryError as error:
                print(error)
    """)
    pairs, hits, pairs_error, radius_error = output.splitlines()
    assert (pairs, hits) == ("199990000 199990000", "400000000")
    assert "199,990,000" in pairs_error
    assert "iter_pairs" in pairs_error
    assert "400,000,000" in radius_error
    assert "count_radius" in radius_error


@pytest.mark.parametrize(
    "call",
    [
        "index.query(queries, 3)",
        "index.query(queries, 3, workers=1)",
        "kdstore.build('b.h5', itertools.repeat(points), memory='8MiB')",
    ],
)
def test_an_interrupt_stops_a_long_call_and_cleans_up(python, tmp_path, call):
    output = python(
        f"""
        import itertools, signal, kdstore, numpy
        rng = numpy.random.default_rng(0)
        points, queries = rng.random((40_000, 24), "f4"), rng.random((1_000_000, 24), "f4")  # nothing prunes
        index = kdstore.build("a.h5", points)
        before = index.query(queries[:100], 3).ids
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            {call}
        except KeyboardInterrupt:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)  # ends the process if threads are still at the old call
            print((index.query(queries[:100], 3).ids == before).all())
    """
    )
    assert output == "True"
    assert [path.name for path in tmp_path.iterdir()] == ["a.h5"]
