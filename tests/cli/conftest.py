import csv
import io
from pathlib import Path

import pytest
from click.testing import CliRunner

from kdstore.cli import main

TOWNS = """\
name,lat,lon,country,population,founded,capital
Alpha,0,0,AA,100,2020-01-15,true
Beta,0,1,AA,5000,2021-06-30,false
Gamma,0,3,BB,70000,,false
Delta,-33.5,151.25,NA,,2019-03-01,
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a command in an empty directory and check its exit code; `.rows` is its output read as CSV."""
    monkeypatch.chdir(tmp_path)

    def run_command(command, *arguments, code=0, stdin=None):
        result = CliRunner().invoke(main, [*command.split(), *arguments], input=stdin, catch_exceptions=False)
        assert result.exit_code == code, result.output
        result.rows = list(csv.DictReader(io.StringIO(result.stdout_bytes.decode(), newline="")))
        return result

    return run_command


@pytest.fixture
def towns(run):
    Path("towns.csv").write_text(TOWNS)
    Path("stops.csv").write_text("name;Longitude;Latitude\nwest;0,1;0\nfar;90;45\neast;2,9;0\n")
    return run("build towns.csv -o towns.h5")
