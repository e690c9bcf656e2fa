"""The `readers` suite: a build from each file format, and matching of astropy's sky coordinates.

A format's baseline is a lower bound: its library's read, then a build from arrays that are already in memory.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

import kdstore

from .. import geo_formats
from ..datasets import format_count
from ..runner import Runner
from ..timing import Contender, make_contender

type Columns = dict[str, np.ndarray]
_MAX_SLOWDOWN = 1.5
_MATCHING_TARGET = 8


def _make_astropy_writer(file_format: str, **options: str) -> geo_formats.Writer:
    def write(path: Path, points: np.ndarray, columns: Columns) -> None:
        from astropy.table import Table

        table = Table({"ra": points[:, 1] % 360, "dec": points[:, 0]} | columns)
        table.write(path, format=file_format, overwrite=True, **options)

    return write


def _read_table(path: Path, **options: str) -> object:
    from astropy.table import Table

    return Table.read(path, **options)


def _make_netcdf_writer(file_format: str) -> geo_formats.Writer:
    def write(path: Path, points: np.ndarray, columns: Columns) -> None:
        import netCDF4

        with netCDF4.Dataset(path, "w", format=file_format) as file:
            file.createDimension("row", len(points))
            for name, values in ({"lat": points[:, 0], "lon": points[:, 1]} | columns).items():
                file.createVariable(name, values.dtype, ("row",))[:] = values

    return write


def _read_netcdf(path: Path) -> object:
    import netCDF4

    with netCDF4.Dataset(path) as file:
        return [variable[:] for variable in file.variables.values()]


def _write_hdf5(path: Path, points: np.ndarray, columns: Columns) -> None:
    with h5py.File(path, "w") as file:
        file.update({"lat": points[:, 0], "lon": points[:, 1]} | columns)


def _read_hdf5(path: Path) -> object:
    with h5py.File(path) as file:
        return [dataset[:] for dataset in file.values()]


def _make_vertex_records(points: np.ndarray, columns: Columns) -> np.ndarray:
    xyz = np.float32([*points.T, np.roll(points[:, 0], 1)])
    return np.rec.fromarrays([*xyz, *columns.values()], names=[*"xyz", *columns])


def _make_ply_writer(file_format: str) -> geo_formats.Writer:
    def write(path: Path, points: np.ndarray, columns: Columns) -> None:
        rows, ply_types = _make_vertex_records(points, columns), {"f4": "float", "f8": "double", "i4": "int"}
        lines = ["ply", f"format {file_format} 1.0", f"element vertex {len(rows)}"]
        lines += [f"property {ply_types[rows.dtype[name].str[1:]]} {name}" for name in rows.dtype.names]
        with path.open("wb") as file:
            file.write("\n".join([*lines, "end_header\n"]).encode())
            if file_format == "ascii":
                np.savetxt(file, rows, "%s")
            else:
                rows.tofile(file)

    return write


def _read_ply(path: Path) -> object:
    from trimesh.exchange.ply import load_ply

    with path.open("rb") as file:
        return load_ply(file, skip_materials=True)


def _make_pcd_writer(encoding: str) -> geo_formats.Writer:
    def write(path: Path, points: np.ndarray, columns: Columns) -> None:
        from pypcd4 import Encoding, PointCloud

        rows = _make_vertex_records(points, columns)
        fields = [rows[name] for name in rows.dtype.names]
        point_cloud = PointCloud.from_points(fields, rows.dtype.names, [field.dtype for field in fields])
        point_cloud.save(path, Encoding(encoding))

    return write


def _read_pcd(path: Path) -> object:
    from pypcd4 import PointCloud

    return PointCloud.from_path(path)


_FORMATS: dict[str, tuple[str, geo_formats.Writer, Callable[[Path], object]]] = geo_formats.FORMATS | {
    "FITS": (".fits", _make_astropy_writer("fits"), _read_table),
    "ECSV": (
        ".ecsv",
        _make_astropy_writer("ascii.ecsv"),
        functools.partial(_read_table, format="ecsv", engine="pyarrow"),
    ),
    "VOTable, text": (".vot", _make_astropy_writer("votable"), _read_table),
    "VOTable, binary": (".vot", _make_astropy_writer("votable", tabledata_format="binary2"), _read_table),
    "NetCDF 3": (".nc", _make_netcdf_writer("NETCDF3_64BIT_OFFSET"), _read_netcdf),
    "NetCDF 4": (".nc", _make_netcdf_writer("NETCDF4"), _read_netcdf),
    "HDF5, a dataset an axis": (".h5", _write_hdf5, _read_hdf5),
    "PLY, binary": (".ply", _make_ply_writer("binary_little_endian"), _read_ply),
    "PLY, text": (".ply", _make_ply_writer("ascii"), _read_ply),
    "PCD, binary": (".pcd", _make_pcd_writer("binary"), _read_pcd),
    "PCD, compressed": (".pcd", _make_pcd_writer("binary_compressed"), _read_pcd),
    "PCD, text": (".pcd", _make_pcd_writer("ascii"), _read_pcd),
}
_ROW_COUNTS = geo_formats.ROW_COUNTS | {
    "ECSV": 200_000,
    "VOTable, text": 30_000,
    "VOTable, binary": 30_000,
    "PLY, text": 100_000,
    "PCD, text": 200_000,
}


def run_readers_suite(runner: Runner) -> None:
    for name in _FORMATS:
        _measure_file_build(runner, name)
    for catalog_count, source_count in [(1_000_000, 1_000_000), (1_000_000, 100_000), (100_000, 100_000)]:
        _measure_sky_match(runner, catalog_count, source_count)


def _generate_sphere_points(runner: Runner, purpose: str, nominal_count: int) -> np.ndarray:
    rng, count = runner.make_rng(purpose), runner.scale_count(nominal_count)
    latitudes = np.degrees(np.arcsin(rng.uniform(-1, 1, count)))
    return np.column_stack([latitudes, rng.uniform(-180, 180, count)])


def _measure_file_build(runner: Runner, format_name: str) -> None:
    (suffix, write, read), nominal_count = _FORMATS[format_name], _ROW_COUNTS.get(format_name, 1_000_000)
    if not runner.is_selected(name := f"build from {format_name}, {format_count(nominal_count)} rows"):
        return
    latlon = _generate_sphere_points(runner, "file", nominal_count)
    path = runner.working_directory / f"points{suffix}"
    columns = {"n": np.arange(len(latlon), dtype=np.int32), "value": runner.make_rng("values").random(len(latlon))}
    write(path, latlon, columns)
    stream = kdstore.read_points(path)
    points = np.concatenate([chunk for chunk, _ in stream])

    def read_and_build(_: None) -> kdstore.Index:
        read(path)
        return kdstore.build(None, points, columns=columns, space=stream.space)

    def match_indexes(actual: kdstore.Index, expected: kdstore.Index) -> bool:
        ids = np.arange(len(points))
        has_rows = np.array_equal(actual.table(ids)["n"], columns["n"]) and len(actual) == len(latlon)
        return has_rows and np.array_equal(actual.query(points[:100], 2)[1], expected.query(points[:100], 2)[1])

    runner.compare_timings(
        name,
        make_contender(lambda _: kdstore.build(None, kdstore.read_points(path))),
        {"library's read + build from arrays": make_contender(read_and_build)},
        match=match_indexes,
        threads=runner.all_cores,
        is_self_comparison=True,
        target=1 / _MAX_SLOWDOWN,
    )
    path.unlink()


def _measure_sky_match(runner: Runner, catalog_count: int, source_count: int) -> None:
    name = f"match {format_count(source_count)} SkyCoords to {format_count(catalog_count)}, with the build"
    if not runner.is_selected(name):
        return
    from astropy.coordinates import SkyCoord

    catalog, sources = (
        SkyCoord(*_generate_sphere_points(runner, purpose, count).T[::-1], unit="deg")
        for purpose, count in (("stars", catalog_count), ("seen", source_count))
    )

    def match_with_kdstore(threads: int, _: None) -> Any:
        distances, ids = kdstore.build(None, catalog, workers=threads).query(sources, workers=threads)
        return ids.ravel(), distances.ravel()

    def match_with_astropy(_: None) -> Any:
        for coordinates in (catalog, sources):  # astropy caches its tree and Cartesian coordinates
            coordinates.cache.clear()
        return sources.match_to_catalog_sky(catalog)

    runner.compare_timings(
        name,
        Contender(lambda threads: functools.partial(match_with_kdstore, threads)),
        {"astropy": Contender(lambda _: match_with_astropy, lambda result: (result[0], result[1].arcsec))},
        match=lambda a, b: np.array_equal(a[0], b[0]) and np.allclose(a[1], b[1], rtol=0, atol=1e-6),
        target=_MATCHING_TARGET,
    )
