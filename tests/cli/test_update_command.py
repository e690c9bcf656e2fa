"""Keys and directory indexes from the command line."""

import os
from pathlib import Path

import pytest

import kdstore

MOVES = "name,lat,lon,country,population,founded,capital\nBeta,9,9,AA,1,,\nZeta,8,8,BB,2,,\n"


def read_ids_by_name(path):
    with kdstore.open(path) as index:
        return dict(zip(index.take(index.ids, "name"), index.ids.tolist()))


@pytest.mark.parametrize("layout", ["", "--folder"])
def test_rows_are_replaced_and_deleted_by_key(run, towns, layout):
    Path("moves.csv").write_text(MOVES)
    run(f"build towns.csv --key Name {layout} -o keyed")
    assert os.path.isdir("keyed") == bool(layout)
    stderr = run("update keyed --add moves.csv --delete-keys Alpha --delete-where population>60000").stderr
    assert "Added 2 points (ids 4 to 5), replacing 1, and deleted 2 in keyed." in stderr
    assert "'Omega'" in run("update keyed --delete-keys Delta,Omega", code=1).stderr
    run("compact keyed")
    run("verify keyed")
    assert read_ids_by_name("keyed") == {"Delta": 3, "Beta": 4, "Zeta": 5}
    assert run("nearest keyed --at 9,9").rows[0]["name"] == "Beta"
    assert "name: text (the key)" in run("info keyed").stdout


def test_integer_keys_are_exact_and_added_to_the_selected_columns(run):
    Path("a.csv").write_text("x,y,k,name\n0,0,-5,a\n1,1,9007199254740993,b\n2,2,7,c\n")
    run("build a.csv --key k --columns name -o a.h5")
    assert "'a' is not one" in run("update a.h5 --delete-keys a", code=2).stderr
    run("update a.h5 --delete-keys=-5,9007199254740993")
    assert read_ids_by_name("a.h5") == {"c": 2}


def test_key_errors_name_the_cause(run, towns):
    assert "Did you mean 'name'" in run("build towns.csv --key nme -o a.h5", code=2).stderr
    assert "'AA' more than once" in run("build towns.csv --key country -o a.h5", code=1).stderr
    assert "no key" in run("update towns.h5 --delete-keys Alpha", code=2).stderr


def test_directory_needs_overwrite_only_if_it_holds_an_index(run, towns):
    os.mkdir("towns")
    run("build towns.csv --folder -o towns")
    assert "--overwrite" in run("build towns.csv --folder -o towns", code=1).stderr
    run("build towns.csv --folder -o towns --overwrite")
    run("merge towns towns.h5 -o both.h5")
    assert len(kdstore.open("both.h5")) == 8
