"""Weighted majority vote among neighbors."""

from ..array_types import Float64Array, Int64Array


def find_majority_neighbors(
    labels: Int64Array, weights: Float64Array, k: int, totals: Float64Array, positions: Int64Array
) -> None:
    """For each query, write the position of the nearest neighbor with the majority label, or -1.

    Labels are integers below `len(totals)`. A neighbor with zero weight does not vote.
    """
    for query in range(len(positions)):
        first, end = query * k, (query + 1) * k
        for index in range(first, end):
            totals[labels[index]] = 0
        for index in range(first, end):
            totals[labels[index]] += weights[index]
        best_position, max_total = -1, 0.0
        for index in range(first, end):
            if weights[index] > 0 and totals[labels[index]] > max_total:
                best_position, max_total = index, totals[labels[index]]
        positions[query] = best_position
