"""A command that is killed while it writes its output leaves no file."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import kdstore

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="relies on unnamed files and signals")

SCRIPT = """
import os, sys, pyarrow.parquet
from kdstore.cli import main
from kdstore.runtime import filesystem

write_table = pyarrow.parquet.ParquetWriter.write_table

def write_and_kill(*arguments):
    write_table(*arguments)
    os.kill(os.getpid(), int(sys.argv[1]))

pyarrow.parquet.ParquetWriter.write_table = write_and_kill
if sys.argv[2] == "named":
    filesystem.open_unnamed_file = lambda *_: None
main(["radius", "index.h5", "--at", "0,0", "-r", "9", "-o", "out.parquet"])
"""


@pytest.mark.parametrize(
    ("signal_name", "temporary_file_type"), [("SIGTERM", "unnamed"), ("SIGKILL", "unnamed"), ("SIGTERM", "named")]
)
def test_a_killed_command_leaves_only_the_previous_output(tmp_path, signal_name, temporary_file_type):
    kdstore.build(tmp_path / "index.h5", np.eye(2)).close()
    (tmp_path / "out.parquet").write_text("previous")
    signal_number = signal.Signals[signal_name].value
    command = [sys.executable, "-c", SCRIPT, str(signal_number), temporary_file_type]
    assert subprocess.run(command, cwd=tmp_path, timeout=120).returncode == -signal_number
    assert sorted(os.listdir(tmp_path)) == ["index.h5", "out.parquet"]
    assert (tmp_path / "out.parquet").read_text() == "previous"
