import numpy as np
import pytest

import kdstore


@pytest.mark.parametrize("space", ["euclidean", "latlon"])
@pytest.mark.parametrize("k", [1, 5])
def test_the_steps_account_for_the_answer_and_for_every_leaf(rng, space, k):
    index, x = kdstore.build(None, rng.random((700, 2)), space=space, leaf_size=4), rng.random(2)
    steps, (distances, ids) = index.explain(x, k), index.query(x, k)
    assert (steps[0].action, steps[0].level, steps[0].node) == ("enter", 0, 0)

    scanned = [step.node for step in steps if step.action == "scan"]
    assert set(ids) <= set(index.leaf_ids(scanned))
    assert len(scanned) < 2**index.depth / 8

    visits = np.zeros(2**index.depth, int)
    for step in steps:
        if step.action != "enter":
            visits.reshape(2**step.level, -1)[step.node] += 1
        if step.action == "prune":
            assert step.box_distance >= step.best_distance >= distances[-1]
    assert (visits == 1).all()

    best = [step.best_distance for step in steps]
    assert best == sorted(best, reverse=True)
