import laspy
import numpy as np


def test_withheld_queries_are_not_reported_as_invalid(run):
    tile = laspy.create(point_format=3)
    tile.x, tile.y, tile.z = np.arange(9.0).reshape(3, 3)
    tile.withheld = [0, 1, 0]
    tile.write("a.las")
    run("build a.las -o a.h5")
    result = run("nearest a.h5 --from a.las")
    assert [row["id"] for row in result.rows] == ["0", "", "2"]
    assert ("marked as withheld" in result.stderr, "invalid coordinates" in result.stderr) == (True, False)
