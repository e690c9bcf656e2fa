"""Short seeded runs of scripts/stress.py."""

import subprocess
import sys
from pathlib import Path

import pytest
from platforms import requires_fork

pytestmark = requires_fork

SCRIPT = Path(__file__).parents[2] / "scripts" / "stress.py"


def run_stress(*options):
    result = subprocess.run([sys.executable, SCRIPT, *options], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    lines = (line.split(maxsplit=1) for line in result.stdout.splitlines())
    return {label: int(count) for count, label in lines}


@pytest.mark.parametrize("kills", ["--kills=8 --folder-kills=0", "--kills=0 --folder-kills=8"])
def test_killed_writers_lose_no_commit_and_readers_stay_correct(kills):
    counts = run_stress(*kills.split(), "--damages=0")
    assert counts["kills"] == 8
    assert counts["answers checked by readers"] > 0


def test_corrupt_files_are_detected_without_a_crash():
    # Interpreted kernels detect an out-of-bounds read that compiled ones might not.
    counts = run_stress("--kills=0", "--damages=30", "--interpret")
    assert counts["refused by open"] > 0
    assert counts["searched, then caught by verify"] > 0
