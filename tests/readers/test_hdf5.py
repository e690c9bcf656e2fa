"""HDF5 datasets whose attributes or layout change what their numbers mean."""

import h5py
import numpy as np
import pytest

from kdstore.readers import read_points

NAN = np.nan


@pytest.fixture
def save(tmp_path):
    def save_dataset(values, name="a.h5", fillvalue=None, **attributes):
        with h5py.File(tmp_path / name, "w") as file:
            file.create_dataset("points", data=values, fillvalue=fillvalue).attrs.update(attributes)
        return tmp_path / name

    return save_dataset


@pytest.mark.parametrize(
    ("dtype", "attributes", "expected"),
    [
        (">i2", {"scale_factor": np.float32(0.01), "_FillValue": np.int16(-99)}, [[1, 2], [NAN, NAN]]),
        ("i2", {"scale_factor": [0.5], "add_offset": [10.0]}, [[60, 110], [-39.5, 12]]),
        ("i2", {"scale_factor": [1, 2]}, [[100, 400], [-99, 8]]),
        ("i2", {"ScaleFactor": 2.0, "Offset": 1.0, "MissingValue": "-99"}, [[201, 401], [NAN, NAN]]),
        ("f4", {"missing_value": [-1, 200]}, [[NAN, NAN], [-99, 4]]),
        ("i2", {"scale_factor": 0.5, "valid_range": np.int16([0, 200])}, [[50, 100], [NAN, NAN]]),
        ("i2", {"scale_factor": 0.5, "valid_range": [-50.0, 50.0]}, [[NAN, NAN], [-49.5, 2]]),
        ("f8", {"valid_min": 0}, [[100, 200], [NAN, NAN]]),
        ("i2", {"_Unsigned": "true", "valid_max": np.int16(-1)}, [[100, 200], [65437, 4]]),
        ("i8", {"fillvalue": -99}, [[100, 200], [NAN, NAN]]),
        ("i2", {"Offset": 7, "title": "no packing"}, [[100, 200], [-99, 4]]),
    ],
)
def test_numbers_are_unpacked(read, save, dtype, attributes, expected):
    path = save(np.array([[100, 200], [-99, 4]], dtype), **attributes)
    np.testing.assert_array_equal(read(path, invalid="skip")[0], expected)


def test_fill_value_is_an_invalid_coordinate_or_null(read, save):
    path = save(np.float32([[1, 2, -999.9], [3, 4, 5]]), _FillValue=-999.9)
    with pytest.raises(ValueError, match="row 0, column 'column3': the coordinate is missing"):
        read(path)
    assert read(path, coords=["column1", "column2"])[1].to_pydict() == {"column3": [None, 5]}
    records = np.array([(1, 2, -1, b"a"), (3, 4, 7, b"b")], [("x", "f8"), ("y", "f8"), ("n", "i8"), ("s", "S1")])
    assert read(save(records, _FillValue=-1))[1].to_pydict() == {"n": [None, 7], "s": ["a", "b"]}


@pytest.mark.parametrize(
    "attributes", [{"scale_factor": "large"}, {"scale_factor": 0}, {"add_offset": [1, 2, 3]}, {"valid_range": 1}]
)
def test_invalid_packing_attributes_are_rejected(read, save, attributes):
    with pytest.raises(ValueError, match=r"a\.h5: .*(attribute|scale factor|valid range)"):
        read(save([[1, 2]], **attributes))


def test_angles_are_converted_and_other_units_must_agree(read, save):
    radians = save(np.float32([[np.pi / 2, -np.pi / 4]]), units=np.bytes_("radians"))
    np.testing.assert_allclose(read(radians, space="latlon")[0], [[90, -45]], rtol=1e-7)
    with pytest.raises(ValueError, match="`space='latlon'`"):
        read(radians)
    meters, same, feet = (save([[1, 2]], f"{unit}.h5", units=unit) for unit in ("m", "Meters", "ft"))
    with pytest.raises(ValueError, match=r"unit 'm'.*needs angles"):
        read(meters, space="radec")
    assert len(read([meters, same, save([[1, 2]])])[0]) == 3
    with pytest.raises(ValueError, match=r"ft\.h5 has .* 'ft', but .*m\.h5 has the unit 'm'"):
        read_points([meters, feet])


def write_virtual(path, sources, rows):
    layout = h5py.VirtualLayout((rows, 2), "f8")
    for index, source in enumerate(sources):
        layout[2 * index : 2 * index + 2] = h5py.VirtualSource(source, "points", (2, 2))
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("points", layout)
    return path


@pytest.mark.parametrize("depth", [1, 2])
def test_virtual_dataset_needs_its_sources(read, save, tmp_path, depth):
    source = save([[1.0, 2], [3, 4]])
    virtual = write_virtual(tmp_path / "v.h5", ["a.h5"], 2)
    if depth == 2:
        virtual = write_virtual(tmp_path / "outer.h5", [str(virtual)], 2)
    assert read(virtual)[0].tolist() == [[1, 2], [3, 4]]
    save([[1.0, 2]])
    with pytest.raises(ValueError, match="too short"):
        read(virtual)
    save([[1.0, 2], [3, 4]], scale_factor=0.01)
    with pytest.raises(ValueError, match="does not share"):
        read(virtual)
    h5py.File(source, "w").close()
    with pytest.raises(ValueError, match="restore that dataset"):
        read(virtual)
    source.unlink()
    with pytest.raises(ValueError, match=r"a\.h5:points, which is missing"):
        read(virtual)


def test_unwritten_rows_are_rejected(read, save, tmp_path):
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file.create_dataset("untouched", (4, 2), "f8")
        file.create_dataset("half", (4, 2), "f8", chunks=(2, 2))[:2] = 1
        file.create_dataset("marked", (4, 2), "f8", chunks=(2, 2), fillvalue=-1)[:2] = 1
        file["link"] = h5py.ExternalLink("absent.h5", "/points")
    incomplete = write_virtual(tmp_path / "v.h5", [str(save([[1.0, 2], [3, 4]]))], 3)
    for source in (f"{tmp_path}/b.h5:/untouched", f"{tmp_path}/b.h5:/half", incomplete):
        with pytest.raises(ValueError, match="never written"):
            read(source)
    assert np.isnan(read(f"{tmp_path}/b.h5:/marked", invalid="skip")[0][:, 0]).tolist() == [0, 0, 1, 1]
    with pytest.raises(ValueError, match=r"link to absent\.h5"):
        read(f"{tmp_path}/b.h5:/link")
