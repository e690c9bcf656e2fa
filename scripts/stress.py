"""Kill writers while readers query, and corrupt index files. Exits with 1 if a guarantee is violated.

python scripts/stress.py [--kills 500] [--folder-kills 500] [--damages 10000] [--seed 0]

"""

import argparse
import sys
import tempfile
from pathlib import Path

from fault_injection import VIOLATION, corruption, directory_crashes, file_crashes

from kdstore.compiler import library_loader


def main() -> int:
    parser = argparse.ArgumentParser(description="Kill writers while readers query, and corrupt index files.")
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--folder-kills", type=int, help="by default, as many as --kills")
    parser.add_argument("--damages", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--interpret", action="store_true", help="run kernels uncompiled, with bounds checks")
    options = parser.parse_args()
    library_loader.set_level(library_loader.INTERPRETER if options.interpret else None)
    violation_count = 0
    for subject, run_trials, trial_count in (
        ("file", file_crashes.kill_writers, options.kills),
        (
            "directory",
            directory_crashes.kill_writers,
            options.kills if options.folder_kills is None else options.folder_kills,
        ),
        ("corruption", corruption.corrupt_files, options.damages),
    ):
        if trial_count:
            print(f"{subject}:", file=sys.stderr, flush=True)
            with tempfile.TemporaryDirectory() as directory:
                counts = run_trials(Path(directory), trial_count, options.seed)
            for label, count in sorted(counts.items()):
                print(f"{count:>8}  {label}", flush=True)
                violation_count += count * label.startswith(VIOLATION)
    return int(violation_count > 0)


if __name__ == "__main__":
    sys.exit(main())
