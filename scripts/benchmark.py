#!/usr/bin/env python3
"""Times kdstore against SciPy, scikit-learn, pykdtree and napf. Needs Linux and the `bench` extra.

    scripts/benchmark.py seven nearest --data DIR --json results.json
    scripts/benchmark.py seven nearest --data DIR --json results.json --holdout
    scripts/benchmark.py real --data DIR --json results.json --cpu avx2,avx512
    scripts/benchmark.py real --data DIR --json results.json --no-peers --only 'LiDAR.*k=1$' --threads 1
    scripts/benchmark.py report --json results.json --chart chart.png

A ratio is the best baseline's value divided by kdstore's, so kdstore is better above 1. Every library is
called through its public API on the same cores, and the run stops if two results differ. kdstore searches a
mapped file; the baselines search trees in memory. Baselines are first timed on samples of the input, and
those within 1.5 times of the best are timed in full. A time is the best of one to nine runs, as many
for kdstore as for the leading baselines. To save build time, `nearest` omits scikit-learn from 1M points up
and SciPy's balanced tree at 20M, and `real` omits scikit-learn up to three dimensions. `startup` installs the
project into a temporary directory.
"""

import argparse
import importlib
import os
import sys
import tempfile
import time
from pathlib import Path

from bench import results

from kdstore.compiler import library_loader

# Suite NAME is the function `run_NAME_suite` in bench/suites/NAME.py.
SUITES = (
    "seven",
    "nearest",
    "searches",
    "real",
    "small",
    "filters",
    "updates",
    "remote",
    "clusters",
    "shapes",
    "regions",
    "readers",
    "joins",
    "builds",
    "adapters",
    "cli",
    "startup",
    "large",
)


def parse_thread_counts(text: str) -> list[int]:
    counts, available = sorted({int(item) for item in text.split(",")}), os.process_cpu_count()
    if counts[0] < 1 or counts[-1] > available:
        raise argparse.ArgumentTypeError(f"thread counts must be from 1 to {available}, got {text}")
    return counts


def parse_cpu_levels(text: str) -> list[str]:
    if not set(names := text.split(",")) <= set(usable := library_loader.list_usable_levels()):
        raise argparse.ArgumentTypeError(f"this CPU supports only {', '.join(usable)}, got {text}")
    return names


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all), or report")
    add("--data", type=Path, help="directory with cities.csv.gz, letters.csv, lone-star.laz and scan.npz")
    add("--only", default="", metavar="REGEX", help="run the rows whose names match")
    add("--threads", type=parse_thread_counts, default=f"1,{os.process_cpu_count()}", help="default: 1 and all")
    add(
        "--cpu",
        type=parse_cpu_levels,
        default=library_loader.get_level(),
        metavar="LEVELS",
        help="instruction sets to time kdstore at; `startup` and `large` may use only the first",
    )
    add("--holdout", action="store_true", help="use the second set of seeds, and sizes 1.3 times as large")
    add("--scale", type=float, default=1.0, help="multiply sizes by this")
    add(
        "--no-peers",
        action="store_true",
        help="time kdstore alone; baseline times are read from --json, which is not modified",
    )
    add("--json", type=Path, help="add rows to this file, replacing previous values of the same rows")
    add("--folder", type=Path, help="directory for temporary files, on a disk (default: the system's)")
    add("--chart", type=Path, metavar="PNG", help="output path of the chart that `report` draws")
    options = parser.parse_intermixed_args()
    is_report = options.suites == ["report"]
    if not is_report and (unknown := set(options.suites) - set(SUITES)):
        parser.error(f"no suite named {', '.join(sorted(unknown))}; choose from {', '.join(SUITES)}")
    if (is_report or (options.no_peers and options.json)) and not (options.json and options.json.is_file()):
        parser.error("--json must name the file of an earlier run")
    if not options.scale > 0:
        parser.error(f"--scale must be above 0, got {options.scale:g}")
    return options


def run_suites(options: argparse.Namespace, previous_rows: list[results.Row]) -> None:
    from bench.runner import Runner
    from bench.timing import set_cpu_level

    set_cpu_level(options.cpu[0])
    runner = Runner(
        data_directory=options.data,
        working_directory=Path(),
        thread_counts=options.threads,
        levels=options.cpu,
        name_pattern=options.only,
        holdout=options.holdout,
        scale=options.scale,
        with_baselines=not options.no_peers,
        json_path=options.json,
        previous_rows=previous_rows,
    )
    for suite in options.suites or SUITES:
        started = time.perf_counter()
        print(f"\n### {suite}\n\n{results.format_table_header(results.COLUMNS)}", flush=True)
        with tempfile.TemporaryDirectory(prefix="kdstore-benchmark-", dir=options.folder) as directory:
            runner.suite, runner.working_directory = suite, Path(directory).resolve()
            getattr(importlib.import_module(f"bench.suites.{suite}"), f"run_{suite}_suite")(runner)
        print(f"\n{suite} took {time.perf_counter() - started:.0f} s", file=sys.stderr)
    print("", *results.format_geometric_means(runner.rows), sep="\n")


def main() -> None:
    options = parse_arguments()
    previous_rows = results.load_rows(options.json) if options.json and options.json.exists() else []
    if options.suites != ["report"]:
        run_suites(options, previous_rows)
        return
    from bench import report

    rows = [row for row in previous_rows if (row.scale, row.holdout) == (options.scale, options.holdout)]
    if not rows:
        raise SystemExit(f"{options.json} has no rows at --scale {options.scale:g}.")
    print(*report.format_tables(rows), sep="\n")
    if options.chart:
        report.draw_chart(rows, options.chart)


if __name__ == "__main__":
    main()
