"""The `seven` suite: k-nearest search on seven standard workloads."""

from .. import datasets
from ..runner import Runner
from .nearest import measure_batch


def run_seven_suite(runner: Runner) -> None:
    k_values = (1, 10)
    measure_batch(datasets.make_uniform(runner, 2_000_000), "queries", 300_000, k_values)
    measure_batch(datasets.make_uniform(runner, 50_000), "queries", 100_000, k_values)
    lidar = datasets.load_lidar(runner)
    measure_batch(lidar, "itself", 0, k_values)
    measure_batch(lidar, "off the surface", 30_000, k_values)
    measure_batch(datasets.load_cities(runner)[1], "anywhere on Earth", 100_000, k_values)
    measure_batch(datasets.make_uniform(runner, 200_000, 8), "queries", 10_000, k_values)
    letters, get_queries = datasets.load_letters(runner)
    measure_batch(letters, "last fifth", 0, k_values, queries=get_queries)
