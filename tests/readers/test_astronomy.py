"""FITS, ECSV and VOTable files, and astropy objects, compared with astropy's results."""

import gzip
import socket
import tracemalloc

import astropy.units as u
import numpy as np
import pytest
from astropy.coordinates import FK4, FK5, AltAz, BarycentricMeanEcliptic, EarthLocation, Galactic, SkyCoord
from astropy.io import fits, votable
from astropy.table import MaskedColumn, QTable, Table
from astropy.time import Time
from astropy.utils.masked import Masked

import kdstore
from kdstore.inputs import sky
from kdstore.readers import numpy_source

RA, DEC = np.array([10.5, 200.25, 359.0]), np.array([-45.0, 0.5, 89.0])
FORMATS = {"fits": "fits", "ecsv": "ascii.ecsv", "vot": "votable"}


@pytest.fixture(autouse=True)
def two_row_chunks(monkeypatch):
    monkeypatch.setattr(numpy_source, "get_chunk_row_count", lambda width: 2)


@pytest.fixture
def save(tmp_path):
    def save_table(table, suffix, **options):
        table.write(path := tmp_path / f"a.{suffix}", format=FORMATS[suffix], overwrite=True, **options)
        return path

    return save_table


def to_icrs_degrees(positions):
    return np.column_stack([positions.icrs.ra.deg, positions.icrs.dec.deg])


def assert_positions_close(points, positions):
    np.testing.assert_allclose(points, to_icrs_degrees(positions), rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("suffix", "options"),
    [("fits", {}), ("ecsv", {}), ("ecsv", {"delimiter": ","}), ("vot", {}), ("vot", {"tabledata_format": "binary2"})],
)
def test_catalog_matches_astropy(read, save, suffix, options):
    table = Table({"RA": (RA * u.deg).to(u.rad), "Dec": (DEC * u.deg).to(u.arcmin)})
    table["id"] = [2**62 + 1, 2, 3]
    table["n"] = MaskedColumn(np.int16([1, 2, 3]), mask=[0, 1, 0], fill_value=-99)
    table["flux"] = np.float32([1.5, 2.5, 3.5]) * u.Jy
    table["name"] = ["007", 'a "b", c', "Vega"]
    table["seen"] = [True, False, True]
    path = save(table, suffix, **options)
    points, columns = read(path)
    assert_positions_close(points, SkyCoord(RA, DEC, unit="deg"))
    expected = Table.read(path)
    expected.convert_bytestring_to_unicode()
    assert columns.to_pydict() == {name: expected[name].tolist() for name in table.colnames[2:]}
    assert [*map(str, columns.schema.types)] == ["int64", "int16", "float", "string", "bool"]
    for name in (f"b.{suffix}.gz", *(["download"] if suffix != "ecsv" else [])):
        content = gzip.compress(path.read_bytes()) if name.endswith("gz") else path.read_bytes()
        assert read(content, name=name)[1] == columns


@pytest.mark.parametrize("suffix", FORMATS)
def test_masked_coordinate_is_rejected_or_skipped(read, save, suffix):
    path = save(Table({"ra": MaskedColumn([1, 2, 3], mask=[0, 0, 1], fill_value=7), "dec": DEC}), suffix)
    with pytest.raises(ValueError, match="row 2, column 'ra': the coordinate is missing"):
        read(path)
    assert np.isnan(read(path, invalid="skip")[0][:, 0]).tolist() == [False, False, True]


@pytest.mark.parametrize("suffix", FORMATS)
def test_units_are_converted_or_rejected(read, save, suffix):
    assert read(save(Table({"ra": [2.0] * u.h, "dec": [1.0] * u.deg}), suffix))[0].tolist() == [[30, 1]]
    with pytest.raises(ValueError, match="needs angles"):
        read(save(Table({"ra": [2.0] * u.km, "dec": [1.0] * u.deg}), suffix))
    with pytest.raises(ValueError, match="different units"):
        read(save(Table({"x": [2.0] * u.pc, "y": [1.0] * u.kpc}), suffix))


@pytest.mark.parametrize("suffix", FORMATS)
def test_empty_table(read, save, suffix):
    assert read(save(Table({"ra": RA, "dec": DEC, "n": [1, 2, 3]})[:0], suffix))[0].shape == (0, 2)


@pytest.mark.parametrize("suffix", ["fits", "ecsv"])
@pytest.mark.parametrize("frame", [Galactic(), FK4(equinox="B1900")])
def test_sky_and_time_columns(read, save, suffix, frame):
    positions = SkyCoord(RA, DEC, unit="deg", frame=frame)
    times = Time(["2020-02-29T12:00:37.25", "1999-01-01", "2024-12-31T23:00:00"], scale="tai")
    path = save(QTable({"where": positions, "t": times, "v": np.arange(6).reshape(3, 2)}), suffix)
    points, columns = read(path)
    assert_positions_close(points, positions)
    assert columns.to_pydict() == {"t": list(times.utc.datetime), "v_1": [0, 2, 4], "v_2": [1, 3, 5]}
    assert kdstore.read_points(path).names == ("ra", "dec")


@pytest.mark.parametrize("suffix", ["fits", "ecsv"])
@pytest.mark.parametrize(
    ("names", "meta", "frame", "stored"),
    [
        ("RA DEC", {"RADESYS": "ICRS", "EQUINOX": 1950.0}, "icrs", "RA DEC"),
        ("RA DEC", {"EQUINOX": 2000.0}, "fk5", "RA DEC"),
        ("RA DEC", {"EQUINOX": 1950.0}, "fk4", "ra dec"),
        ("RA DEC", {"RADECSYS": "FK5", "EQUINOX": 1975}, FK5(equinox="J1975"), "ra dec"),
        ("RA DEC", {"EPOCH": 2016.0}, "icrs", "RA DEC"),
        ("RAJ2000 DEJ2000", {"RADESYS": "FK4"}, "icrs", "RAJ2000 DEJ2000"),
        ("RAB1950 DEB1950", {}, "fk4", "ra dec"),
        ("GLON GLAT", {"RADESYS": "FK5"}, "galactic", "ra dec"),
    ],
)
def test_frames_become_icrs(read, save, suffix, names, meta, frame, stored):
    first, second = names.split()
    path = save(Table({first: RA, second: DEC}, meta=meta), suffix)
    assert_positions_close(read(path, ra=first, dec=second)[0], SkyCoord(RA, DEC, unit="deg", frame=frame))
    assert kdstore.read_points(path, ra=first, dec=second).names == tuple(stored.split())


def test_invalid_position_is_detected_before_frame_conversion(read, save):
    path = save(Table({"ra": [1.0, 99, 3], "dec": [95.0, 2, 3]}, meta={"RADESYS": "FK4"}), "fits")
    with pytest.raises(ValueError, match=r"row 0, column 'dec': 95\.0 is beyond"):
        read(path)
    assert np.isnan(read(path, invalid="skip", missing=99)[0][:, 0]).tolist() == [True, True, False]
    with pytest.raises(ValueError, match="frame is 'GAPPT'"):
        read(save(Table({"ra": RA, "dec": DEC}, meta={"RADESYS": "GAPPT"}), "fits"))


def test_one_of_several_sky_columns_must_be_chosen(read):
    table = Table({"a": SkyCoord(RA, DEC, unit="deg"), "b": SkyCoord(DEC, -DEC, unit="deg", frame="fk4")})
    with pytest.raises(ValueError, match=r"`ra='a\.ra', dec='a\.dec'`"):
        read(table)
    assert_positions_close(read(table, ra="b.ra", dec="b.dec")[0], table["b"])


def test_fits_scales_nulls_and_cells(read, tmp_path):
    stored = {
        "ra": ("J", [1000, 2000, 3000]),
        "dec": ("I", [-100, 0, 100]),
        "mag": ("I", [4, -1, 8]),
        "big": ("K", [-(2**63), 0, 2**63 - 1]),
        "small": ("B", [0, 128, 255]),
        "pos": ("2E", np.arange(6).reshape(3, 2)),
        "spectrum": ("100E", np.zeros((3, 100))),
        "text": ("4A", ["a   ", "", " b"]),
    }
    hdu = fits.BinTableHDU.from_columns(
        [fits.Column(name, code, array=cells) for name, (code, cells) in stored.items()]
    )
    hdu.writeto(path := tmp_path / "a.fits")
    cards = {
        "TSCAL1": 0.01,
        "TZERO2": 0.5,
        "TSCAL2": 0.25,
        "TSCAL3": 0.5,
        "TNULL3": -1,
        "TZERO4": 2**63,
        "TZERO5": -128,
    }
    for key, value in cards.items():
        fits.setval(path, key, value=value, ext=1)
    with pytest.raises(ValueError, match=r"'spectrum'.*`columns=`"):
        read(path)
    points, columns = read(path, columns=["mag", "big", "small", "pos_2", "text"])
    expected = fits.getdata(path)
    assert points.tolist() == np.column_stack([expected["ra"], expected["dec"]]).tolist()
    assert columns.to_pydict() == {
        "mag": [2, None, 4],
        "big": expected["big"].tolist(),
        "small": expected["small"].tolist(),
        "pos_2": [1, 3, 5],
        "text": ["a", None, " b"],
    }


def test_fits_extensions(read, tmp_path):
    binary = fits.BinTableHDU(Table({"ra": RA, "dec": DEC}), name="STARS")
    text = fits.TableHDU.from_columns(
        [fits.Column("ra", "F8.3", array=RA[:2]), fits.Column("dec", "F8.3", array=DEC[:2])], name="OLD"
    )
    fits.HDUList([fits.PrimaryHDU(np.zeros((2, 2))), binary, text]).writeto(path := tmp_path / "a.fits")
    with pytest.raises(ValueError, match=r"one table, found 2; choose one .* 'STARS', 'OLD'"):
        read(path)
    assert read(f"{path}:stars")[0][:, 0].tolist() == RA.tolist()
    assert read(f"{path}:2")[0].tolist() == [[10.5, -45], [200.25, 0.5]]
    with pytest.raises(ValueError, match="images are not supported"):
        read(path.read_bytes()[:5760], name="b.fits")
    with pytest.raises(ValueError, match="is truncated"), pytest.warns(match="truncated"):
        read(path.read_bytes()[: 3 * 2880 + 20], name="c.fits")


def test_nulls_in_an_ascii_table(read, tmp_path):
    cells = {"ra": ("F6.1", [1.5, 77.5, 3.5]), "dec": ("F6.1", [1.5, 2.5, 3.5]), "n": ("I4", [-99, 0, 555])}
    columns = [fits.Column(name, code, array=values) for name, (code, values) in cells.items()]
    fits.TableHDU.from_columns(columns).writeto(path := tmp_path / "a.fits")
    fits.setval(path, "TNULL1", value="NULL", ext=1)
    fits.setval(path, "TNULL3", value="-99", ext=1)
    points, columns = read(
        path.read_bytes().replace(b"77.5", b"NULL").replace(b"555", b"   "), "b.fits", invalid="skip"
    )
    assert np.isnan(points[:, 0]).tolist() == [False, True, False]
    assert columns["n"].to_pylist() == [None, 0, None]


def test_fits_table_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(numpy_source, "get_chunk_row_count", lambda width: 2000)
    Table({"ra": np.zeros(200_000), "dec": np.zeros(200_000)}).write(path := tmp_path / "a.fits")
    list(kdstore.read_points(path))
    tracemalloc.start()
    rows = sum(len(points) for points, _ in kdstore.read_points(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (rows, peak < path.stat().st_size / 3) == (200_000, True)


def make_document(*tables, systems=""):
    start = '<?xml version="1.0"?>\n<VOTABLE version="1.4" xmlns="http://www.ivoa.net/xml/VOTable/v1.3">'
    return f"{start}<RESOURCE>{systems}{''.join(tables)}</RESOURCE></VOTABLE>"


def make_table_element(name="t", ucds=("pos.eq.ra;meta.main", "pos.eq.dec;meta.main"), ref="", group="", data=None):
    field_elements = [
        f'<FIELD ID="{name}{name_suffix}" name="{name_suffix}" datatype="double" ucd="{ucd}" {ref}/>'
        for name_suffix, ucd in zip("ab", ucds)
    ]
    rows = "".join(f"<TR><TD>{ra}</TD><TD>{dec}</TD></TR>" for ra, dec in zip(RA, DEC))
    data = data or f"<TABLEDATA>{rows}</TABLEDATA>"
    return f'<TABLE name="{name}">{group}{"".join(field_elements)}<DATA>{data}</DATA></TABLE>'


FK4_COOSYS, ICRS_COOSYS = ('<COOSYS ID="old" system="eq_FK4" equinox="B1900"/>', '<COOSYS ID="new" system="ICRS"/>')
GROUP = '<GROUP ref="old"><FIELDref ref="ta"/><FIELDref ref="tb"/></GROUP>'


@pytest.mark.parametrize(
    ("text", "frame"),
    [
        (make_document(make_table_element()), "icrs"),
        (make_document(make_table_element(), systems=FK4_COOSYS), FK4(equinox="B1900")),
        (make_document(make_table_element(ref='ref="old"'), systems=ICRS_COOSYS + FK4_COOSYS), FK4(equinox="B1900")),
        (make_document(make_table_element(ref='ref="new"'), systems=ICRS_COOSYS + FK4_COOSYS), "icrs"),
        (make_document(make_table_element(group=GROUP), systems=ICRS_COOSYS + FK4_COOSYS), FK4(equinox="B1900")),
        (make_document(make_table_element(ucds=("pos.galactic.lon", "pos.galactic.lat"))), "galactic"),
    ],
    ids=range(6),
)
def test_votable_descriptors_and_systems(read, text, frame):
    assert_positions_close(read(text, name="a.xml")[0], SkyCoord(RA, DEC, unit="deg", frame=frame))


def test_votable_member_selection(read, tmp_path):
    with pytest.raises(ValueError, match="'ICRS or eq_FK4'"):
        read(make_document(make_table_element(), systems=ICRS_COOSYS + FK4_COOSYS), name="a.vot")
    with pytest.raises(ValueError, match="'I/239', 'second'"):
        read(
            make_document(make_table_element().replace('name="t"', 'name="I/239"'), make_table_element("second")),
            name="a.vot",
        )
    expected = votable.parse_single_table(tmp_path / "a.vot").array
    for member in ("I/239", "second", "1"):
        assert read(f"{tmp_path}/a.vot:{member}")[0].tolist() == [list(row) for row in expected.tolist()]


def test_votable_link_is_not_followed(read, tmp_path):
    (tmp_path / "rows").write_bytes(np.array([1, 2], ">f8").tobytes())
    data = f'<BINARY><STREAM href="{(tmp_path / "rows").as_uri()}"/></BINARY>'
    with pytest.raises(ValueError, match="not followed"):
        read(make_document(make_table_element(data=data)), name="a.vot")


@pytest.mark.parametrize("frame", ["icrs", "galactic", "fk4"])
@pytest.mark.parametrize("form", ["radians", "grid", "scalar", "cartesian"])
def test_sky_coordinates_are_icrs_degrees(frame, form):
    positions = SkyCoord(np.radians(RA) * u.rad, np.radians(DEC) * u.rad, distance=2 * u.pc, frame=frame)
    positions = {
        "grid": positions.reshape(3, 1),
        "scalar": positions[0],
        "cartesian": SkyCoord(positions.cartesian, frame=frame),
    }.get(form, positions)
    expected = np.stack([positions.icrs.ra.deg, positions.icrs.dec.deg], axis=-1)
    for value in (positions, positions.frame):
        np.testing.assert_allclose(sky.to_icrs_degrees(value), expected, rtol=0, atol=1e-10, strict=True)


@pytest.mark.parametrize("frame", ["icrs", "galactic"])
def test_masked_sky_coordinates_are_nan(frame):
    positions = SkyCoord(Masked(RA * u.deg, [False, True, False]), DEC * u.deg, frame=frame)
    assert np.isnan(sky.to_icrs_degrees(positions)).any(axis=1).tolist() == [False, True, False]


def test_altaz_conversion_uses_no_network(monkeypatch):
    network_calls = []

    def record_and_raise(*arguments, **options):
        network_calls.append(arguments)
        raise OSError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", record_and_raise)
    monkeypatch.setattr(socket.socket, "connect", record_and_raise)
    site = AltAz(obstime=Time("2020-01-01"), location=EarthLocation.from_geodetic(0, 50))
    zenith = sky.to_icrs_degrees(SkyCoord(0, 90, unit="deg", frame=site))
    assert (zenith[1], network_calls) == (pytest.approx(50, abs=0.2), [])


def test_ecsv_with_aligned_columns_and_comments(read, save):
    header = save(Table({"ra": [1.0], "dec": [2.0], "n": [3]}), "ecsv").read_text().partition("ra dec n")[0]
    points, columns = read(f"{header}ra  dec n \n1   2   null\n# a note\n3.5 4   5\n", "b.ecsv", missing="null")
    assert (points.tolist(), columns.to_pydict()) == ([[1, 2], [3.5, 4]], {"n": [None, 5]})


@pytest.mark.parametrize("form", ["SkyCoord", "column", "QTable", "Table"])
def test_astropy_objects_as_points_and_queries(rng, form):
    def make_input(positions):
        extra = {"n": MaskedColumn(np.arange(len(positions)), mask=np.arange(len(positions)) == 1)}
        return {
            "SkyCoord": positions,
            "column": QTable({"position": positions} | extra),
            "QTable": QTable({"ra": positions.icrs.ra.to(u.hourangle), "dec": positions.icrs.dec.to(u.rad)} | extra),
            "Table": Table({"RAJ2000": positions.icrs.ra, "DEJ2000": positions.icrs.dec} | extra),
        }[form]

    stars = SkyCoord(rng.uniform(0, 360, 200), rng.uniform(-90, 90, 200), unit="deg", frame="galactic")
    queries = SkyCoord(rng.uniform(0, 360, 50), rng.uniform(-90, 90, 50), unit="deg", frame="fk5")
    index = kdstore.build(None, make_input(stars))
    nearest, separations, _ = queries.match_to_catalog_sky(stars)
    distances, ids = index.query(make_input(queries))
    assert (index.space, ids.ravel().tolist()) == ("radec", nearest.tolist())
    np.testing.assert_allclose(distances.ravel(), separations.arcsec, rtol=0, atol=1e-6)
    if form != "SkyCoord":
        assert index.where("n", "is", None).ids.tolist() == [1]
    with pytest.raises((TypeError, ValueError), match=r"radec|coordinates|unit"):
        kdstore.build(None, to_icrs_degrees(stars)).query(make_input(queries))


def test_table_frame_applies_to_queries():
    table = Table({"ra": RA, "dec": DEC}, meta={"RADESYS": "FK4"})
    index = kdstore.build(None, SkyCoord(RA, DEC, unit="deg", frame="fk4"))
    for queries in (table, table[1]):
        assert np.max(index.query(queries)[0]) < 1e-6


@pytest.mark.parametrize(("name", "options"), [("a.parquet", {}), ("a.txt", {"format": "ascii.ecsv"})])
def test_other_formats_reject_non_icrs_sky_column(read, tmp_path, name, options):
    def write_table(frame):
        table = Table({"c": SkyCoord(RA, DEC, unit="deg", frame=frame)})
        table.write(tmp_path / name, overwrite=True, **options)
        return tmp_path / name

    assert read(write_table("icrs"))[0][:, 0].tolist() == RA.tolist()
    with pytest.raises(ValueError, match="frame fk4, not ICRS"):
        read(write_table("fk4"))


ECLIPTIC_UCDS = ("pos.ecliptic.lon", "pos.ecliptic.lat")
EQUATORIAL_UCDS = ("pos.eq.ra", "pos.eq.dec")


@pytest.mark.parametrize("ref", ['ref="c"', ""])
@pytest.mark.parametrize(
    ("attributes", "ucds", "frame"),
    [
        ('system="ecl_FK5" equinox="J1950"', ECLIPTIC_UCDS, BarycentricMeanEcliptic(equinox="J1950")),
        ('equinox="J1975"', ECLIPTIC_UCDS, BarycentricMeanEcliptic(equinox="J1975")),
        ('equinox="J1975"', EQUATORIAL_UCDS, FK5(equinox="J1975")),
        ('equinox="B1900"', EQUATORIAL_UCDS, FK4(equinox="B1900")),
    ],
    ids=range(4),
)
def test_votable_equinox_is_applied(read, attributes, ucds, frame, ref):
    text = make_document(make_table_element(ucds=ucds, ref=ref), systems=f'<COOSYS ID="c" {attributes}/>')
    assert_positions_close(read(text, name="a.vot")[0], SkyCoord(RA, DEC, unit="deg", frame=frame))


def test_fk4_ecliptic_is_rejected(read):
    text = make_document(make_table_element(ucds=ECLIPTIC_UCDS), systems='<COOSYS ID="c" system="ecl_FK4"/>')
    with pytest.raises(ValueError, match="frame is 'ecl_FK4'"):
        read(text, name="a.vot")


def test_coosys_of_another_resource_does_not_apply(read, tmp_path):
    text = make_document(
        make_table_element("old"), "</RESOURCE><RESOURCE>", make_table_element("plain"), systems=FK4_COOSYS
    )
    (path := tmp_path / "a.vot").write_text(text)
    assert_positions_close(read(f"{path}:old")[0], SkyCoord(RA, DEC, unit="deg", frame=FK4(equinox="B1900")))
    assert_positions_close(read(f"{path}:plain")[0], SkyCoord(RA, DEC, unit="deg"))


@pytest.mark.parametrize("suffix", ["fits", "ecsv"])
def test_equinox_keyword_applies_to_ecliptic_columns(read, save, suffix):
    table = Table({"a": RA, "b": DEC}, meta={"RADESYS": "FK5", "EQUINOX": 1950.0})
    for number, (name, ucd) in enumerate(zip("ab", ECLIPTIC_UCDS), 1):
        if suffix == "fits":
            table.meta[f"TUCD{number}"] = ucd
        else:
            table[name].meta["ucd"] = ucd
    expected = SkyCoord(RA, DEC, unit="deg", frame=BarycentricMeanEcliptic(equinox="J1950"))
    assert_positions_close(read(save(table, suffix))[0], expected)


@pytest.mark.parametrize("has_time", [False, True])
@pytest.mark.parametrize("fill", ["default", "zero", "max", "signed max"])
@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
def test_fits_unsigned_masks_written_by_astropy(read, save, dtype, fill, has_time):
    maximum = np.iinfo(dtype).max
    fill_value = {"default": None, "zero": 0, "max": maximum, "signed max": maximum // 2}[fill]
    values = np.array([1, 2, maximum - 1], dtype)
    table = Table({"ra": RA, "dec": DEC, "n": MaskedColumn(values, mask=[0, 1, 0], fill_value=fill_value)})
    if has_time:
        table["t"] = Time(["2020-01-01"] * 3)
    assert read(save(table, "fits"))[1]["n"].to_pylist() == [1, None, maximum - 1]


@pytest.fixture
def save_fits_integers(tmp_path):
    """Save stored integers with the keywords that scale them, as the standard defines those."""

    def save_column(code, stored, cards, bitpix_comment="array data type"):
        columns = [fits.Column(name, "D", array=RA / 10) for name in ("ra", "dec")]
        hdu = fits.BinTableHDU.from_columns([*columns, fits.Column("n", code, array=stored)])
        hdu.writeto(path := tmp_path / "a.fits")
        for key, value in cards.items():
            fits.setval(path, key, value=value, ext=1)
        return path.read_bytes().replace(b"array data type", bitpix_comment.ljust(15).encode())

    return save_column


@pytest.mark.parametrize(
    ("code", "stored", "cards", "comment", "expected"),
    [
        ("I", [32767, 0, 1], {"TZERO3": 32768, "TNULL3": 32767}, "array data type", [None, 32768, 32769]),
        ("I", [-32768, 0, 1], {"TZERO3": 32768, "TNULL3": -32768}, "array data type", [None, 32768, 32769]),
        ("I", [9, 9 - 32768, 1], {"TZERO3": 32768, "TNULL3": 9}, "8-bit bytes", [None, 9, 32769]),
        ("B", [0, 128, 255], {"TZERO3": -128, "TNULL3": 0}, "8-bit bytes", [None, 0, 127]),
        ("B", [0, 128, 255], {"TZERO3": -128, "TNULL3": -128}, "array data type", [None, 0, 127]),
        ("I", [4, 8, 2], {"TSCAL3": 0.5, "TNULL3": 4}, "array data type", [None, 4, 1]),
    ],
)
@pytest.mark.parametrize("time_cards", [{}, {"COMMENT": "__serialized_columns__"}], ids=["streamed", "in memory"])
def test_fits_null_of_offset_columns(read, save_fits_integers, code, stored, cards, comment, expected, time_cards):
    content = save_fits_integers(code, stored, cards | time_cards, comment)
    assert read(content, name="b.fits")[1]["n"].to_pylist() == expected


def test_ambiguous_fits_null_is_rejected(read, save_fits_integers):
    content = save_fits_integers("I", [32767, -1, 0], {"TZERO3": 32768, "TNULL3": 32767})
    with pytest.raises(ValueError, match="'n' has TNULL=32767 and holds both 32767 and 65535"):
        read(content, name="b.fits")


def make_votable(fields, *rows):
    field_elements = "".join(f"<FIELD {attributes}/>" for attributes in fields)
    cells = "".join(f"<TR>{''.join(f'<TD>{cell}</TD>' for cell in row)}</TR>" for row in rows)
    return make_document(f"<TABLE>{field_elements}<DATA><TABLEDATA>{cells}</TABLEDATA></DATA></TABLE>")


TEXT_TYPE = 'datatype="char" arraysize="*"'


@pytest.mark.parametrize(
    ("ra_attribute", "dec_attribute", "ra_text"),
    [
        ("unit='\"h:m:s\"'", "unit='\"d:m:s\"'", "10 30 00"),
        ('unit="h:m:s"', 'unit="d:m:s"', "10:30:00.0"),
        ('unit="hms"', 'unit="dms"', "10 30.0"),
        ('xtype="hms"', 'xtype="dms"', "10:30:00"),
        ('unit="deg"', 'unit="deg"', "157.5"),
        ("", "", "10h30m00s"),
    ],
)
def test_sexagesimal_angles(read, ra_attribute, dec_attribute, ra_text):
    field_elements = [
        f'name="a" ucd="pos.eq.ra" {TEXT_TYPE} {ra_attribute}',
        f'name="b" ucd="pos.eq.dec" {TEXT_TYPE} {dec_attribute}',
    ]
    text = make_votable(field_elements, [ra_text, "-00 30 00"], [ra_text, "10 61 00"], ["", "1"])
    with pytest.raises(ValueError, match="row 1, column 'b'"):
        read(text, name="a.vot")
    points = read(text, name="a.vot", invalid="skip")[0]
    np.testing.assert_array_equal(points, [[157.5, -0.5], [np.nan] * 2, [np.nan] * 2])


@pytest.mark.parametrize("suffix", FORMATS)
def test_sexagesimal_angles_need_a_unit_and_follow_the_frame(read, save, suffix):
    table = Table({"RAB1950": ["10:30:00"], "DEB1950": ["-00:30:00"]})
    options = {"ra": "RAB1950", "dec": "DEB1950"}
    with pytest.raises(ValueError, match="could be hours or degrees"):
        read(save(table, suffix), **options)
    table["RAB1950"].unit = "h"
    assert_positions_close(read(save(table, suffix), **options)[0], SkyCoord([157.5], [-0.5], unit="deg", frame="fk4"))


@pytest.mark.parametrize("ucds", [("POS_EQ_RA_MAIN", "POS_EQ_DEC_MAIN", "POS_EQ_RA", "POS_EQ_DEC"), ("",) * 4])
def test_numeric_pair_is_preferred_to_text_pair(read, ucds):
    names, types = ("RAJ2000", "DEJ2000", "_RAJ2000", "_DEJ2000"), [TEXT_TYPE] * 2 + ['datatype="double"'] * 2
    field_elements = [f'name="{name}" ucd="{ucd}" {datatype}' for name, ucd, datatype in zip(names, ucds, types)]
    points, columns = read(make_votable(field_elements, ["01 00", "+02 00", 15.001, 2.001]), name="a.vot")
    assert (points.tolist(), columns["RAJ2000"].to_pylist()) == ([[15.001, 2.001]], ["01 00"])


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("following_key", ["datatype", "meta", "schema"])
def test_empty_comment_in_ecsv_header(read, save, following_key, newline):
    text = save(Table({"ra": RA, "dec": DEC}, meta={"RADESYS": "FK4"}), "ecsv").read_text()
    text = text.replace(f"# {following_key}:", f"#\n#   \n# {following_key}:").replace("\n", newline)
    assert_positions_close(read(text, name="b.ecsv")[0], SkyCoord(RA, DEC, unit="deg", frame="fk4"))


@pytest.mark.parametrize("declaration", ["keyword", "sky column", "mask"])
def test_hdf5_table_applies_astropy_header(read, tmp_path, declaration):
    positions = SkyCoord(RA, DEC, unit="deg", frame="icrs" if declaration == "mask" else "fk4")
    table = Table({"c": positions} if declaration == "sky column" else {"ra": RA, "dec": DEC})
    table.meta |= {"RADESYS": "FK4"} if declaration == "keyword" else {}
    table["n"] = MaskedColumn([1, 2, 3], mask=[0, 1, 0]) if declaration == "mask" else [1, 2, 3]
    table.write(path := tmp_path / "a.h5", path="t", serialize_meta=True)
    points, columns = read(path)
    assert_positions_close(points, positions)
    assert columns.to_pydict() == {"n": table["n"].tolist()}


def test_gaia_archive_angle_unit(read):
    field_elements = [
        f'name="{name}" datatype="double" unit="Angle[{unit}]"' for name, unit in (("ra", "deg"), ("dec", "mas"))
    ]
    assert read(make_votable(field_elements, [150, 3_600_000]), name="a.vot")[0].tolist() == [[150, 1]]


IPAC_COLUMNS = """\
|      ra|     dec|    n|
|  double|  double|  int|
|     deg|  arcmin|     |
|    null|    null|  -99|
"""


@pytest.mark.parametrize("name", ["a.tbl", "a.ipac", "download"])
@pytest.mark.parametrize(("keywords", "frame"), [("", "icrs"), ("\\EQUINOX = 'B1950'\n\\ A note\n", "fk4")])
def test_ipac_table(read, name, keywords, frame):
    points, columns = read(f"{keywords}{IPAC_COLUMNS}   150.25    -30.0     7 \n   151.25     90.0   -99\n", name)
    assert_positions_close(points, SkyCoord([150.25, 151.25], [-0.5, 1.5], unit="deg", frame=frame))
    assert columns.to_pydict() == {"n": [7, None]}


@pytest.mark.parametrize("row", ["   150.25-30.00000     7", "   150.25    -30.0     71"])
def test_misaligned_ipac_row_is_rejected(read, row):
    with pytest.raises(ValueError, match="line 5 has a value that is not between"):
        read(f"{IPAC_COLUMNS}{row}\n", "a.ipac")


@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
@pytest.mark.parametrize(
    ("meta", "mask", "message"),
    [({"RADESYS": "FK4"}, None, "frame FK4, not ICRS"), ({}, [0, 1, 0], "marked in column 'n.mask'")],
)
def test_streaming_readers_reject_unapplied_astropy_header(read, tmp_path, name, meta, mask, message):
    table = Table({"ra": RA, "dec": DEC, "n": MaskedColumn([1, 2, 3], mask=mask) if mask else [1, 2, 3]}, meta=meta)
    options = {"format": "ascii.ecsv", "serialize_method": "data_mask"} if name == "a.csv" else {}
    table.write(tmp_path / name, **options)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name)


def test_ecsv_as_delimited_text_rejects_another_time_scale(read, tmp_path):
    table = Table({"ra": [1.0], "dec": [2.0], "t": Time(["2020-01-01"], scale="tai")})
    table.write(tmp_path / "a.csv", format="ascii.ecsv")
    with pytest.raises(ValueError, match=r"scale tai, not UTC.*\.ecsv"):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize("suffix", FORMATS)
def test_column_units_convert_later_files(save, tmp_path, suffix):
    def read_depth(depth):
        return kdstore.read_points(save(Table({"ra": [1.0], "dec": [2.0], "depth": depth}), suffix))

    kdstore.build(path := tmp_path / "index.h5", read_depth([500.0] * u.m)).close()
    kdstore.update(path, add=read_depth([2.0] * u.km))
    assert kdstore.open(path).where("depth", "==", 2000).ids.tolist() == [1]
