"""PLY and PCD files, compared with the results of trimesh and pypcd4."""

import sys

import numpy as np
import pytest
import trimesh
from pypcd4 import Encoding, PointCloud

from kdstore.readers import numpy_source

VERTICES = [(0.5, 1, 2, 255, -7), (3, 4, 5, 0, 8), (6, 7, 8.25, 9, 2**31 - 1), (9, 9, 9, 1, 0)]
PROPERTIES = {"x": "float", "y": "float32", "z": "float", "red": "uchar", "label": "int"}
BYTE_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}


@pytest.fixture(autouse=True)
def three_row_chunks(monkeypatch):
    monkeypatch.setattr(numpy_source, "get_chunk_row_count", lambda width: 3)


def make_ply(data_format, faces=(), with_camera=False):
    def encode_row(values, *codes):
        if data_format == "ascii":
            return (" ".join(map(str, values)) + "\n").encode()
        return b"".join(
            np.array(value, BYTE_ORDERS[data_format] + code).tobytes() for value, code in zip(values, codes)
        )

    lines = ["ply", f"format {data_format} 1.0", *(["element camera 1", "property double f"] if with_camera else [])]
    lines += ["element vertex 4", *(f"property {value_type} {name}" for name, value_type in PROPERTIES.items())]
    lines += [f"element face {len(faces)}", "property list uchar int vertex_indices", "end_header\n"]
    rows = [encode_row([1.5], "f8")] * with_camera + [
        encode_row(vertex, "f4", "f4", "f4", "u1", "i4") for vertex in VERTICES
    ]
    rows += [encode_row([len(face), *face], "u1", *["i4"] * len(face)) for face in faces]
    return "\n".join(lines).encode() + b"".join(rows)


@pytest.mark.parametrize("data_format", BYTE_ORDERS)
def test_ply_vertices_match_trimesh(read, tmp_path, data_format):
    points, columns = read(make_ply(data_format, [(0, 1, 2)]), name="a.ply")
    assert points.dtype == np.float32
    assert points.tolist() == trimesh.load(tmp_path / "a.ply", process=False).vertices.tolist()
    assert columns.to_pydict() == {"red": [255, 0, 9, 1], "label": [-7, 8, 2**31 - 1, 0]}
    other = read(make_ply(data_format, [(0, 1, 2), (0, 1, 2, 3)], with_camera=True), name="download")
    assert (other[0].tolist(), other[1]) == (points.tolist(), columns)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_ply("binary_big_endian")[:-5], "truncated: it has 3 of 4"),
        (make_ply("ascii").removesuffix(b"9 9 9 1 0\n"), "truncated: it has 3 of 4"),
        (make_ply("ascii").replace(b"3 4 5 0 8", b"3 4 5"), "do not match the header"),
        (make_ply("ascii").replace(b"property int", b"property list uchar int"), "'label' is a list"),
        (make_ply("ascii").replace(b"vertex 4", b"splat 4"), "no vertices"),
        (make_ply("ascii")[:60], "no end_header"),
    ],
    ids=range(6),
)
def test_invalid_ply_is_rejected(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content, name="a.ply")


@pytest.mark.parametrize("encoding", [Encoding.ASCII, Encoding.BINARY, Encoding.BINARY_COMPRESSED])
def test_pcd_points_match_pypcd4(read, tmp_path, rng, encoding):
    xyz = rng.integers(0, 4, (3, 40)).astype(np.float32)
    xyz[:, 4] = np.nan
    colors = rng.integers(0, 256, (40, 3), np.uint8)
    packed, value_type = PointCloud.encode_rgb(colors), np.float32
    if encoding == Encoding.ASCII:  # as PCL writes it
        packed, value_type = packed.view(np.uint32), np.uint32
    cloud = PointCloud.from_points(
        [*xyz, packed, np.arange(40)], ("x", "y", "z", "rgb", "ring"), [np.float32] * 3 + [value_type, np.uint16]
    )
    cloud.save(path := tmp_path / "a.pcd", encoding)
    with pytest.raises(ValueError, match=r"row 4.*`invalid='skip'`"):
        read(path)
    points, columns = read(path, invalid="skip")
    np.testing.assert_array_equal(points, PointCloud.from_path(path).numpy(("x", "y", "z")), strict=True)
    assert columns.to_pydict() == dict(zip(("red", "green", "blue"), colors.T.tolist()), ring=[*range(40)])
    with pytest.raises(ValueError, match=r"b\.pcd"):
        read(path.read_bytes()[:-30], name="b.pcd", invalid="skip")


def test_pcd_padding_counts_and_alpha(read):
    header = (
        "# .PCD v0.7\nVERSION 0.7\nFIELDS x y _ rgba h\nSIZE 8 8 1 4 2\nTYPE F F U U I\nCOUNT 1 1 4 1 2\n"
        "WIDTH 1\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS 1\nDATA binary\n"
    )
    encode_row = np.array((1, 2, 0, 0x04010203, -5, 6), "<f8,<f8,<u4,<u4,<i2,<i2").tobytes()
    points, columns = read(header.encode() + encode_row + bytes(100), name="download")
    assert points.tolist() == [[1, 2]]
    assert columns.to_pylist() == [{"red": 1, "green": 2, "blue": 3, "alpha": 4, "h_1": -5, "h_2": 6}]


@pytest.mark.parametrize("data_format", BYTE_ORDERS)
@pytest.mark.parametrize("next_line", [b"format", b"element vertex", b"property uchar", b"end_header"])
def test_ply_comments_do_not_affect_layout(read, data_format, next_line):
    comments = b"comment big ascii end_header\nobj_info element vertex 9\n\ncomment H\xf6he\n"
    content = make_ply(data_format).replace(next_line, comments + next_line, 1)
    points, columns = read(content, name="a.ply")
    assert points.tolist() == [list(vertex[:3]) for vertex in VERTICES]
    assert columns["label"].to_pylist() == [vertex[4] for vertex in VERTICES]


@pytest.mark.parametrize(
    ("name", "expected_name"), [(b"red", "red_2"), (b"scan angle", "scan angle"), (b"H\xf6he", "Höhe")]
)
def test_ply_property_names_are_preserved(read, name, expected_name):
    content = make_ply("binary_little_endian").replace(b"label", name)
    points, columns = read(content, name="a.ply", encoding="cp1252")
    assert (points[3].tolist(), columns.column_names) == ([9, 9, 9], ["red", expected_name])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"property uchar", b"proprety uchar", "invalid line 'proprety"),
        (b"uchar red", b"byte red", "invalid line 'property byte"),
        (b"binary_big_endian", b"binary", "invalid line 'format binary"),
        (b"format binary_big_endian 1.0\n", b"", "0 format lines"),
        (b"vertex 4", b"vertex -4", "invalid line 'element"),
        (b"label", b"H\xf6he", "`encoding=`"),
    ],
)
def test_invalid_ply_header_is_rejected(read, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(make_ply("binary_big_endian").replace(old, new), name="a.ply")


@pytest.fixture
def write_pcd(tmp_path):
    def write_file(encoding):
        values = np.tile(np.arange(5, dtype=np.float32), (40, 1))
        cloud = PointCloud.from_points(values, ("x", "y", "z", "first", "last"), [np.float32] * 5)
        cloud.save(tmp_path / "source.pcd", encoding)
        return (tmp_path / "source.pcd").read_bytes()

    return write_file


@pytest.mark.parametrize("encoding", [Encoding.ASCII, Encoding.BINARY, Encoding.BINARY_COMPRESSED])
@pytest.mark.parametrize(
    "replacements",
    [
        {b"first": b"gain(dB)"},
        {b"first": "a/b:[µ]".encode()},
        {b"VERSION 0.7": b"# DATA \xe9\nVERSION .5"},
        {b"COUNT 1 1 1 1 1\n": b"", b"POINTS 40\n": b""},
        {b"FIELDS": b"FIELDS _", b"SIZE": b"SIZE 1", b"TYPE": b"TYPE U", b"COUNT": b"COUNT 0"},
    ],
    ids=["parentheses", "punctuation", "version", "defaults", "empty padding"],
)
def test_pcd_header_variants(read, write_pcd, encoding, replacements):
    content = write_pcd(encoding)
    for old, new in replacements.items():
        content = content.replace(old, new, 1)
    points, columns = read(content, name="a.pcd")
    assert points.tolist() == [[0, 1, 2]] * 40
    assert columns.to_pylist() == [{replacements.get(b"first", b"first").decode(): 3, "last": 4}] * 40


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b" last", b"", "4 FIELDS but 5 in SIZE"),
        (b"SIZE 4", b"SIZE 3", "'x' has the invalid TYPE F, SIZE 3"),
        (b"POINTS 40", b"POINTS 4", "give 40 points, but POINTS is 4"),
        (b"SIZE 4", b"SIZE 8", "holds 800 bytes, but the header describes 960"),
        (b"binary_compressed", b"zipped", "DATA is 'zipped'"),
    ],
)
def test_inconsistent_pcd_header_is_rejected(read, write_pcd, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(write_pcd(Encoding.BINARY_COMPRESSED).replace(old, new, 1), name="a.pcd")


def test_pcd_without_lzf_names_the_extra(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "lzf", None)
    monkeypatch.delitem(sys.modules, "kdstore.readers.formats.pcd", raising=False)
    with pytest.raises(ImportError, match=r"needs lzf: pip install .*\[clouds\]"):
        read(b"", name="a.pcd")
