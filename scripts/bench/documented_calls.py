"""One statement for each documented call, with the setup code that precedes it."""

from collections.abc import Iterator
from pathlib import Path

import h5py
import laspy
import numpy as np
import pandas as pd

import kdstore

_POINT_COUNT = 20_000
_COMMON_SETUP = "import pickle, numpy as np, kdstore; x = np.load('points.npy'); labels = np.arange(len(x)) % 3"
_OPEN_TEMPLATE = "index = kdstore.open('{}.h5'); x = np.load('{}.npy')[:2000]"
_SEARCHES = ["index.query(x, 5)", "index.query_radius(x, 0.02)", "index.count_pairs(0.02)"]
_CALLS_BY_SETUP = {
    "": [
        "kdstore.open('points.h5')",
        "kdstore.build(None, x)",
        "kdstore.build(None, x.astype('f4'), period=1)",
        "kdstore.build(None, x[:, :2], space='latlon')",
        "kdstore.build(None, x, columns={'label': labels, 'name': labels.astype(str)})",
        "kdstore.build('new.h5', x, overwrite=True)",
        "kdstore.build('new.h5', iter([x] * 50), memory='16MiB', overwrite=True)",
        "kdstore.update('changed.h5', add=x[:10])",
        "kdstore.merge('new.h5', ['points.h5', 'points.h5'], overwrite=True)",
        "kdstore.verify('points.h5')",
        *(f"list(kdstore.read_points('input.{suffix}'))" for suffix in ("csv", "parquet", "hdf5", "las")),
    ],
    _OPEN_TEMPLATE.format("points", "points"): [
        *_SEARCHES,
        "index.query(x[0])",
        "index.query(x, 5, p=1)",
        "index.query(x, 5, p=3, eps=0.1, max_distance=0.5)",
        "index.query_self(3)",
        "next(index.iter_nearest(x[0]))",
        "index.count_radius(x, 0.02)",
        "index.query_box(x[0], x[0] + 0.2)",
        "index.count_box(x[0], x[0] + 0.2)",
        "index.query_pairs(0.02)",
        "list(index.iter_pairs(0.02, index))",
        "index.classify(x, 'name')",
        "index.interpolate(x, 'label')",
        "index.where('label', '>', 0).query(x)",
        "index.where('name', 'in', ['1', '2']).query(x)",
        "index.where('time', '>', '1970-01-01T01:00').query(x)",
        "index.subset(range(100)).query(x)",
        "index.points([1, 2])",
        "index.take([1, 2], 'name')",
        "index.table([1, 2])",
        "index.describe()",
        "index.explain(x[0], 3)",
        "index.nodes(3)",
        "index.preload()",
        "index.save('new.h5', overwrite=True)",
        "pickle.loads(pickle.dumps(index)).query(x)",
    ],
    **{
        _OPEN_TEMPLATE.format(name, name): [f"{call}  # {name}" for call in _SEARCHES]
        for name in ("earth", "periodic", "wide")
    },
    "from kdstore.scipy import KDTree": [
        "KDTree(x).query(x, 5)",
        "KDTree(x).query_ball_point(x, 0.02)",
        "KDTree(x).sparse_distance_matrix(KDTree(x), 0.01)",
    ],
    "from kdstore.sklearn import KNeighborsClassifier, NearestNeighbors": [
        "KNeighborsClassifier().fit(x, labels).predict(x)",
        "NearestNeighbors(radius=0.02).fit(x).radius_neighbors_graph()",
    ],
    "import kdstore.dask, dask.array, tempfile; parts = dask.array.from_array(x, (5000, 3))": [
        "kdstore.dask.build(tempfile.mkdtemp(dir='.') + '/index', parts).query(x)"
    ],
    "import kdstore.plot, matplotlib.pyplot as plt; plt.subplots(); index = kdstore.open('points.h5')": [
        "kdstore.plot.partition(index)",
        "kdstore.plot.search(index, x[0], 5)",
    ],
}


def iter_calls() -> Iterator[tuple[str, str]]:
    """Yield (setup, statement) pairs, to run in the directory that `write_inputs` filled."""
    for setup, calls in _CALLS_BY_SETUP.items():
        for call in calls:
            yield f"{_COMMON_SETUP}\n{setup}", call


def write_inputs(directory: Path, rng: np.random.Generator) -> None:
    points, rows = rng.random((_POINT_COUNT, 3)), np.arange(_POINT_COUNT)
    columns = {"label": rows % 3, "name": (rows % 3).astype(str), "time": rows.astype("datetime64[s]")}
    for name, values, options in [
        ("points", points, {"columns": columns}),
        ("changed", points, {}),
        ("earth", points[:, :2], {"space": "latlon"}),
        ("periodic", points, {"period": 1}),
        ("wide", rng.random((2000, 32), np.float32), {}),
    ]:
        np.save(directory / f"{name}.npy", values)
        kdstore.build(directory / f"{name}.h5", values, **options).close()
    table = pd.DataFrame(dict(zip("xyz", points.T)) | columns)
    table.to_csv(directory / "input.csv", index=False)
    table.to_parquet(directory / "input.parquet")
    with h5py.File(directory / "input.hdf5", "w") as file:
        file["points"] = points
    tile = laspy.create()
    tile.x, tile.y, tile.z = points.T
    tile.write(directory / "input.las")
