import os
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from kdstore.compiler import library_loader

# `pytest --hypothesis-profile=thorough` uses random seeds and many more examples.
_COMMON_SETTINGS = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("seeded", derandomize=True, max_examples=10, **_COMMON_SETTINGS)
settings.register_profile("thorough", derandomize=False, max_examples=200, print_blob=True, **_COMMON_SETTINGS)
settings.load_profile("seeded")
# A shell starts background jobs with SIGINT ignored, which would disable the tests of Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def interpreted():
    """Run kernels as Python, which checks array bounds and allows monkeypatching."""
    library_loader.set_level(library_loader.INTERPRETER)
    yield
    library_loader.set_level(None)


@pytest.fixture(params=library_loader.list_usable_levels())
def level(request):
    """Select each instruction set that this CPU supports."""
    library_loader.set_level(request.param)
    yield request.param
    library_loader.set_level(None)


@pytest.fixture
def python(tmp_path):
    """Return a function that runs a script in a subprocess in `tmp_path` and returns its stdout."""

    def run(script, **variables):
        process = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(script)],
            cwd=tmp_path,
            env=os.environ | {name: str(value) for name, value in variables.items()},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert process.returncode == 0, process.stderr
        return process.stdout.strip()

    return run
