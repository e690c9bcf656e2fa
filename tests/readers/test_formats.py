import socket
import sys
from decimal import Decimal
from pathlib import Path

import h5py
import laspy
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import kdstore
from kdstore.readers import read_points

POINTS = np.arange(12.0).reshape(4, 3)


@pytest.mark.parametrize(
    ("array", "dtype"),
    [(POINTS.astype(">f4"), "float32"), (np.asfortranarray(POINTS), "float64"), (POINTS.astype("u1"), "float64")],
)
def test_npy(read, tmp_path, array, dtype):
    np.save(tmp_path / "a.npy", array)
    points, _ = read(tmp_path / "a.npy")
    assert (points.dtype, points.tolist()) == (dtype, POINTS.tolist())


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([[1, 2**53 + 1]]), "row 0, column 'column2'.*float64"),
        (np.array([[1j, 2]]), "real numbers"),
        (np.zeros((2, 2, 2)), r"shape \(2, 2, 2\)"),
        (np.array([[0, 1], [np.nan, 1]]), "row 1"),
        (np.array([[None, 1]]), "objects"),
    ],
)
def test_invalid_npy_is_rejected(read, tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "a.npy")


def test_npz_member_is_chosen_and_never_unpickled(read, tmp_path):
    np.savez(tmp_path / "a.npz", good=POINTS, pickled=np.array([None]))
    assert read(f"{tmp_path}/a.npz:good")[0].tolist() == POINTS.tolist()
    with pytest.raises(ValueError, match="'good', 'pickled'"):
        read(tmp_path / "a.npz")
    with pytest.raises(ValueError, match="allow_pickle"):
        read(f"{tmp_path}/a.npz:pickled")


def test_hdf5_matrices_and_records(read, tmp_path):
    records = np.array([(10, 20, b"Vega", 7)], [("RA", ">f8"), ("Dec", ">f8"), ("name", "S8"), ("n", ">i2")])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["scan/points"], file["stars"] = POINTS, records
        file.create_dataset("outside", (1, 2), "u1", external=[("other.bin", 0, 2)])
    assert read(f"{tmp_path}/a.h5:/scan/points")[0].tolist() == POINTS.tolist()
    points, table = read(f"{tmp_path}/a.h5:/stars")
    assert (points.tolist(), table.to_pydict()) == ([[10, 20]], {"name": ["Vega"], "n": [7]})
    with pytest.raises(ValueError, match="'/scan/points', '/stars'"):
        read(f"{tmp_path}/a.h5:/nothing")
    with pytest.raises(ValueError, match="other files"):
        read(f"{tmp_path}/a.h5:/outside")


def test_parquet_keeps_its_types(read, tmp_path):
    stored = {
        "x": pa.array([1, 2], pa.float32()),
        "y": pa.array([3, 4], pa.float32()),
        "code": pa.array(["1", None]).dictionary_encode(),
        "price": [Decimal("1.50"), None],
        "shape": [b"\0", b"\1"],
    }
    pq.write_table(pa.table(stored), tmp_path / "a.parquet")
    points, table = read(tmp_path / "a.parquet", columns=["CODE", "price"])
    assert (points.dtype, points.tolist()) == ("float32", [[1, 3], [2, 4]])
    assert table.to_pydict() == {"code": ["1", None], "price": [1.5, None]}
    with pytest.raises(ValueError, match=r"'shape' holds binary.*`columns=`"):
        read(tmp_path / "a.parquet")


def test_parquet_directory_is_read_in_order_with_partition_keys(read, tmp_path):
    for part in (10, 2):
        (tmp_path / f"set/tile={part}").mkdir(parents=True)
        pq.write_table(pa.table({"x": [part], "y": [0]}), tmp_path / f"set/tile={part}/part.parquet")
    (tmp_path / "set/_SUCCESS").touch()
    points, table = read(tmp_path / "set")
    assert (points[:, 0].tolist(), table.to_pydict()) == ([2, 10], {"tile": [2, 10]})


def write_tile(path):
    header = laspy.LasHeader(point_format=3)
    header.scales, header.offsets = np.full(3, 0.25), np.array([0, 4_900_000.0, 0])
    tile = laspy.LasData(header)
    tile.x, tile.y, tile.z = (POINTS + header.offsets).T
    tile.classification = [2, 2, 5, 6]
    tile.write(path)
    return POINTS + header.offsets


@pytest.mark.parametrize("name", ["a.las", "a.LAZ"])
def test_lidar(read, tmp_path, name):
    expected = write_tile(tmp_path / name)
    points, table = read(tmp_path / name)
    assert points.tolist() == expected.tolist()
    assert table["classification"].to_pylist() == [2, 2, 5, 6]


def test_truncated_las_is_rejected(read, tmp_path):
    write_tile(tmp_path / "a.las")
    with pytest.raises(ValueError, match="truncated"):
        read((tmp_path / "a.las").read_bytes()[:-34], name="b.las")


@pytest.mark.parametrize(
    ("name", "module", "library", "extra"),
    [
        ("a.laz", "las", "laspy", "las"),
        ("a.fits", "fits", "astropy.io", "astro"),
        ("a.vot", "votable", "astropy.io", "astro"),
        ("a.ecsv", "ecsv", "astropy.table", "astro"),
        ("a.nc", "netcdf", "netCDF4", "netcdf"),
        ("a.xlsx", "xlsx", "openpyxl", "excel"),
    ],
)
def test_missing_extra_error_gives_install_command(read, monkeypatch, name, module, library, extra):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"kdstore.readers.formats.{module}", raising=False)
    with pytest.raises(ImportError, match=rf"needs {library.split('.')[0]}: pip install .*\[{extra}\]"):
        read(b"", name=name)


def test_dataset_is_found_behind_another_formats_header(read, tmp_path):
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        file["points"] = POINTS
    with open(tmp_path / "a.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    assert read(f"{tmp_path}/a.mat:/points")[0].tolist() == POINTS.tolist()


def test_member_of_single_table_format_is_rejected(read, tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,2\n")
    with pytest.raises(ValueError, match="remove ':stops'"):
        read(f"{tmp_path}/a.csv:stops")


@pytest.mark.parametrize(
    "suffix", ["npy", "npz", "h5", "parquet", "laz", "csv.gz", "xlsx", "zip", "fits", "vot", "ecsv", "nc", "ply", "pcd"]
)
def test_error_names_invalid_or_missing_file(read, tmp_path, suffix):
    if library := {"nc": "netCDF4", "pcd": "lzf", "xlsx": "openpyxl"}.get(suffix):
        pytest.importorskip(library)  # which the emulated platforms lack
    name = f"a.{suffix}"
    with pytest.raises(FileNotFoundError):
        read(tmp_path / name)
    with pytest.raises(ValueError, match=name):
        read(b"something else entirely", name=name)


def test_several_inputs_share_names_and_types(read, tmp_path):
    (tmp_path / "a.csv").write_text("lat,lon,code,n\n1,2,12,1\n")
    (tmp_path / "b.csv").write_text("N;Longitude;Latitude;Code\n2,5;4;3;34\n")
    pq.write_table(pa.table({"lat": [5], "lon": [6], "code": ["x"], "n": [0.5]}), tmp_path / "c.parquet")
    points, table = read([tmp_path / name for name in ("a.csv", "b.csv", "c.parquet")])
    assert points.tolist() == [[1, 2], [3, 4], [5, 6]]
    assert table.to_pydict() == {"code": ["12", "34", "x"], "n": [1, 2.5, 0.5]}


@pytest.mark.parametrize(
    ("header", "message"),
    [("x,y", "no column is called 'n'"), ("x,y,n,m", "lacks 'm'"), ("lat,lon,n", "the coordinates are")],
)
def test_mismatched_inputs_are_rejected(tmp_path, header, message):
    (tmp_path / "a.csv").write_text("x,y,n\n")
    (tmp_path / "b.csv").write_text(header)
    with pytest.raises(ValueError, match=rf"b\.csv: .*{message}"):
        read_points([tmp_path / "a.csv", tmp_path / "b.csv"])


@pytest.mark.parametrize(
    ("name", "head", "format_name"),
    [
        ("a.grib2", b"GRIB", "GRIB"),
        ("a.e57", b"ASTM-E57", "E57"),
        ("a.json", b'[{"x": 1, "y": 2}]', "JSON"),
        ("a.xml", b'<?xml version="1.0"?><a/>', "XML and HTML"),
        ("a.las.gz", b"\x1f\x8b\x08", "Compressed LAS and LAZ"),
        ("a.fits.zst", b"\x28\xb5", "Compressed FITS"),
        ("download", b"II*\0", "TIFF"),
        ("a.csv", b"PK\3\4\xff", "Archive"),
    ],
)
def test_unsupported_format_is_named(read, name, head, format_name):
    with pytest.raises(
        ValueError, match=f"{name}: {format_name} files are not supported.*text, Parquet.*PCD"
    ) as raised:
        read(head, name=name)
    assert "encoding" not in str(raised.value)


@pytest.mark.parametrize("heading", ["PAR1", "LASF", "ORC", "ply", "CDF", "SIMPLE", "II"])
@pytest.mark.parametrize("separator", [",", "\t"])
def test_heading_does_not_match_a_signature(read, heading, separator):
    assert read(f"{heading},x,y\n1,2,3\n".replace(",", separator))[0].tolist() == [[2, 3]]


@pytest.mark.parametrize(("scheme", "path_type"), [("http", str), ("ftp", str), ("https", Path)])
def test_url_is_rejected_as_local_path(scheme, path_type):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        url = path_type(f"{scheme}://127.0.0.1:{listener.getsockname()[1]}/a.h5")
        for operation in (
            read_points,
            lambda path: kdstore.update(path, delete=[0]),
            lambda path: kdstore.build(path, POINTS),
            kdstore.build(None, POINTS).save,
        ):
            with pytest.raises(FileNotFoundError, match=r"is a URL.*download"):
                operation(url)


@pytest.mark.parametrize("unit_location", ["astropy's Parquet", "astropy's HDF5", "Arrow's fields"])
def test_declared_angle_units_are_converted(read, tmp_path, unit_location):
    records = np.array([(2, -np.pi / 4)], [("ra", "f8"), ("dec", "f8")])
    header = ["datatype:", "- {name: ra, unit: hourangle}", "- {name: dec, unit: rad}"]
    path = tmp_path / ("a.h5" if "HDF5" in unit_location else "a.parquet")
    if "HDF5" in unit_location:
        with h5py.File(path, "w") as file:
            file["t"], file["t.__table_column_meta__"] = records, np.array(header, "S")
        path = f"{path}:/t"
    elif "astropy" in unit_location:
        metadata = {"table_meta_yaml": "\n".join(header)}
        pq.write_table(pa.table([records["ra"], records["dec"]], ["ra", "dec"], metadata=metadata), path)
    else:
        units = {"ra": "hourangle", "dec": "rad"}
        fields = [pa.field(name, pa.float64(), metadata={"unit": unit}) for name, unit in units.items()]
        pq.write_table(pa.table([records["ra"], records["dec"]], schema=pa.schema(fields)), path)
    assert read(path)[0].tolist() == [[30, -45]]
