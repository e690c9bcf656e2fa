"""Write the reference pickles that are missing, using the kdstore release that is installed.

    python scripts/make_reference_pickles.py VERSION

An existing pickle is never rewritten: it represents what users have stored. The tests compare each one with
a new object from the same function, so a case may be added but not changed.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import xarray as xr

import kdstore
import kdstore.scipy
import kdstore.sklearn
import kdstore.xarray

DIRECTORY = Path(__file__).parents[1] / "tests" / "store" / "reference" / "pickles"
ROWS = np.arange(120)
POINTS = (ROWS[:, None] + 1) ** 2 * np.array([7919, 8521, 9123]) % 1021 / 1021
LATLON = POINTS[:, :2] * [160, 340] - [80, 170]
COLUMNS = {
    "name": [f"point {row}" for row in ROWS],
    "group": ["abc"[row % 3] for row in ROWS],
    "count": ROWS * 7 % 11,
    "weight": POINTS.sum(axis=1),
    "day": np.datetime64("2024-01-01") + ROWS.astype("timedelta64[D]"),
}
ESTIMATOR_PARAMETERS = {
    "NearestNeighbors": {"radius": 0.3},
    "KNeighborsClassifier": {"weights": "distance"},
    "KNeighborsRegressor": {"p": 1},
    "KNeighborsTransformer": {},
    "RadiusNeighborsClassifier": {"radius": 0.5},
    "RadiusNeighborsRegressor": {"radius": 0.5},
    "RadiusNeighborsTransformer": {"radius": 0.3},
    "LocalOutlierFactor": {"novelty": True},
}


def build_indexes() -> dict[str, kdstore.Index]:
    index = kdstore.build(None, POINTS, columns=COLUMNS, key="name", names=["x", "y", "z"])
    view = index.where("group", "in", ["a", "b"]).where("count", ">", 2).where("day", "<", "2024-04-01")
    return {
        "index": index,
        "view": view.where("name", "!=", "point 3").where("x", "<=", 0.9).subset(ROWS[::2]),
        "latlon_index": kdstore.build(None, LATLON, space="latlon", crs="EPSG:4326"),
        "periodic_index": kdstore.build(None, POINTS.astype(np.float32), period=[1, None, 1]),
    }


def build_scipy_trees() -> dict[str, object]:
    return {"KDTree": kdstore.scipy.KDTree(POINTS), "cKDTree": kdstore.scipy.cKDTree(POINTS, boxsize=1)}


def fit_estimators() -> dict[str, object]:
    estimators = {}
    for name, parameters in ESTIMATOR_PARAMETERS.items():
        targets = COLUMNS["group" if "Classifier" in name else "weight"]
        estimators[name] = getattr(kdstore.sklearn, name)(**parameters).fit(POINTS, targets)
    haversine = kdstore.sklearn.KNeighborsRegressor(metric="haversine")
    estimators["haversine_regressor"] = haversine.fit(np.radians(LATLON), COLUMNS["weight"])
    return estimators


def build_xarray_dataset() -> xr.Dataset:
    grids = {name: (("y", "x"), LATLON[:, axis].reshape(10, 12)) for axis, name in enumerate(["lat", "lon"])}
    dataset = xr.Dataset({"row": (("y", "x"), ROWS.reshape(10, 12))}, coords=grids)
    return dataset.set_xindex(["lat", "lon"], kdstore.xarray.LatLonIndex)


def main() -> None:
    output_directory = DIRECTORY / sys.argv[1]
    output_directory.mkdir(parents=True, exist_ok=True)
    objects = build_indexes() | build_scipy_trees() | fit_estimators() | {"dataset": build_xarray_dataset()}
    for name, value in objects.items():
        if not (path := output_directory / f"{name}.pickle").exists():
            path.write_bytes(pickle.dumps(value))


if __name__ == "__main__":
    main()
