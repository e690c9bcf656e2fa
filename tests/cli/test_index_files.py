import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import kdstore
from kdstore.cli import main, terminal

HEADER = "name,lat,lon,country,population,founded,capital\n"


def read_names_by_id(path):
    with kdstore.open(path) as index:
        return dict(zip(index.ids.tolist(), index.take(index.ids, "name")))


def test_build_reports_coordinates_and_counts(run, towns):
    assert towns.stdout == ""
    assert "lat, lon (latitude and longitude" in towns.stderr
    assert "4 points with 5 columns" in towns.stderr
    assert "population: int64" in run("info towns.h5").stdout
    with kdstore.open("towns.h5") as index:
        assert json.loads(run("info towns.h5 --json").stdout) == index.describe()


def test_build_replaces_a_file_only_with_overwrite(run, towns):
    assert "--overwrite" in run("build stops.csv -o towns.h5", code=1).stderr
    run("build stops.csv stops.csv -o towns.h5 --overwrite --memory 256MiB")
    assert list(read_names_by_id("towns.h5").values()) == ["west", "far", "east"] * 2


def test_invalid_coordinates_fail_a_build_or_are_skipped(run):
    text = "x,y,name\n1,2,a\n,3,b\n4,5,c\n"
    assert "line 3, column 'x'" in run("build - -o a.h5", stdin=text, code=1).stderr
    assert os.listdir() == []
    assert "Warning:" in run("build - -o a.h5 --skip-invalid", stdin=text).stderr
    assert read_names_by_id("a.h5") == {0: "a", 2: "c"}


def test_space_applies_to_unnamed_coordinates(run):
    np.save("a.npy", [[0.0, 179.5]])
    run("build a.npy --space latlon -o a.h5")
    assert float(run("nearest a.h5 --at 0,-179.5").rows[0]["distance"]) == pytest.approx(111.195, abs=1e-3)


def test_empty_index(run):
    run("build - -o a.h5", stdin="x,y,name\n")
    assert "0 in 2 dimensions" in run("info a.h5").stdout
    assert run("nearest a.h5 --at 0,0").stdout.splitlines()[1] == "0,,,,,,"


def test_update_reads_new_rows_as_the_stored_types(run, towns):
    added = HEADER.upper() + "1984,5,5,01,7,31.01.2024,\n"
    result = run("update towns.h5 --add - --delete 3 --delete-where country==AA", stdin=added)
    assert "Added 1 point (ids 4 to 4) and deleted 3" in result.stderr
    assert read_names_by_id("towns.h5") == {2: "Gamma", 4: "1984"}


@pytest.mark.parametrize(
    ("flags", "added", "code"),
    [
        ("--add -", HEADER + "a,5,5,CC,1.5,,\n", 1),
        ("--add stops.csv", None, 1),
        ("--delete 99", None, 1),
        ("--delete-where population<0", None, 0),
        ("", None, 2),
    ],
)
def test_failed_or_empty_update_leaves_the_file_unchanged(run, towns, flags, added, code):
    before = Path("towns.h5").read_bytes()
    run(f"update towns.h5 {flags}", stdin=added, code=code)
    assert Path("towns.h5").read_bytes() == before


def test_merge(run, towns):
    run("build - -o more.h5", stdin=HEADER + "Omega,9,9,CC,1,2000-01-01,true\n")
    run("merge towns.h5 more.h5 -o all.h5")
    assert list(read_names_by_id("all.h5").values()) == ["Alpha", "Beta", "Gamma", "Delta", "Omega"]


def test_verify(run, towns):
    assert "OK" in run("verify towns.h5").stdout
    Path("towns.h5").write_bytes(Path("towns.h5").read_bytes().replace(b"Gamma", b"Gamme"))
    assert "name" in run("verify towns.h5", code=1).stderr


@pytest.mark.parametrize("path", ["absent.h5", "towns.csv", "."])
def test_invalid_index_error_is_one_line(run, towns, path):
    assert run("info", path, code=1).stderr.count("\n") == 1


@pytest.mark.parametrize("flags", ["--color country --axes lon,lat", "--at 0,0.4 -k 2"])
def test_plot(run, towns, flags):
    run(f"plot towns.h5 -o a.png {flags}")
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


def test_plot_without_its_extra(run, towns, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "kdstore.plot", raising=False)
    assert "pip install '.[plot]'" in run("plot towns.h5 -o a.png", code=1).stderr


@pytest.mark.parametrize("command", main.commands)
def test_every_help_has_an_example(run, command):
    assert f" kdstore {command}" in run(command, "--help").stdout.partition("Example")[2]


def test_progress_bar_needs_a_terminal_and_a_delay(capsys, monkeypatch):
    with terminal.open_progress_bar() as progress:
        assert progress is None
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    for stage, delay_seconds in [("quick", 1000), ("slow", 0)]:
        monkeypatch.setattr(terminal, "_PROGRESS_DELAY_SECONDS", delay_seconds)
        with terminal.open_progress_bar() as progress:
            progress(stage, 1, 2)
    stderr = capsys.readouterr().err
    assert ("quick" in stderr, "slow" in stderr) == (False, True)
