"""Subprocesses, in which start-up time, memory and the command line are measured."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any


def run_python(*arguments: object, **variables: str) -> str:
    """Return the stdout of a new interpreter, with bytecode caching enabled as it is for users."""
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(
        command, env=environment | variables, cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} exited with status {process.returncode}:\n{process.stderr}")
    return process.stdout


def run_probe(name: str, *arguments: object, **variables: str) -> dict[str, Any]:
    """Return the result of a function in probes.py, plus the seconds since launch as "elapsed"."""
    launched = time.monotonic()
    measurements = json.loads(run_python("-m", "bench.probes", name, json.dumps(arguments, default=str), **variables))
    return measurements | {"elapsed": measurements["returned"] - launched}
