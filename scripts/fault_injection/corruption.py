"""Corrupts small index files, then searches and verifies them."""

import contextlib
import faulthandler
import itertools
import pickle
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import shapely

import kdstore
from kdstore.compiler import library_loader

from . import FORK, VIOLATION

TIMEOUT_SECONDS = 60
FORMAT_1_PATH = Path(__file__).parents[2] / "tests" / "store" / "reference" / "updated.h5"


def build_sample_files(directory: Path) -> list[Path]:
    rng = np.random.default_rng(0)
    rows = np.arange(size := 150)
    columns = {
        "int64": np.ma.masked_array(rows % 7, rows % 11 == 0),
        "text": [None if row % 13 == 0 else "né" * (row % 5) for row in rows],
        "weight": rng.random(size),
        "seen": rows.astype("datetime64[s]"),
    }
    inputs: dict[str, tuple[np.ndarray, dict[str, Any]]] = {
        "runs of ids": (rng.uniform(0, 80, (size, 3)), {}),
        "scattered ids": (rng.integers(0, 4, (size, 3)) * 25.0, {}),  # and leaves of very unequal sizes
        "periodic": (rng.uniform(0, 80, (size, 2)).astype("float32"), {"period": (80, None)}),
        "sphere": (rng.uniform(0, 80, (size, 2)), {"space": "latlon"}),
    }
    paths = [directory / f"{name}.h5" for name in inputs]
    for path, (points, options) in zip(paths, inputs.values()):
        kdstore.build(path, points, columns=columns, metadata={"a": 1}, leaf_size=6, **options).close()
    for path, step in zip(paths, (9, 2)):
        with kdstore.open(path) as index:
            view = index.subset(rows[rows % step > 0])
        view.save(path, overwrite=True)
    return [*paths, FORMAT_1_PATH]


def list_operations(index: kdstore.Index) -> list[Callable[[], Any]]:
    """Return every search and lookup. The first two together read every stored point and value."""
    scale = 1 if "weight" in index.columns else 1 / 80  # the format 1 file fills a unit square
    queries = np.linspace(5, 75, 4 * index.ndim).reshape(4, -1) * scale
    radius = 1500 if index.space == "latlon" else 15 * scale
    # Conditions are evaluated row by row in a new view's first search, and whenever values are per query.
    conditions = [("int64", ">", 2), ("text", "in", ["né", "nénénéné"]), ("text", "is", None)]
    conditions += [("weight", "<", 0.5), ("seen", ">=", np.datetime64(70, "s"))] * (scale == 1)
    # A batch this large is searched in packets, which would be too slow in the interpreter.
    packet_batch_size = 1 if library_loader.get_level() == library_loader.INTERPRETER else 1024
    per_query_conditions = [("int64", "<=", np.arange(4)), ("text", ">=", ["", "n", "nénénéné", "z"])]
    return [
        lambda: (index.ids, index.points(index.ids)),
        lambda: [index.take(index.ids, name).tolist() for name in index.columns],
        lambda: (len(index), index.bounds, index.metadata, index.columns, index.names, index.period),
        lambda: index.query(queries, k=3),
        lambda: index.query(np.resize(queries, (packet_batch_size, index.ndim)), k=2),
        lambda: index.query(queries[0], k=len(index) + 1),
        lambda: index.table(index.query(queries[1], k=5).ids).to_pylist(),
        lambda: index.query_radius(queries, radius),
        lambda: index.count_radius(queries, 4 * radius),
        lambda: index.query_box(queries[0], queries[-1]),
        lambda: [index.where(*condition).query(queries[1], k=3) for condition in conditions],
        lambda: [index.where(*condition).count_radius(queries[2], 4 * radius) for condition in conditions],
        lambda: [index.where(*condition).ids for condition in conditions],
        lambda: (
            index.query(queries, k=2, where=per_query_conditions),
            index.query_radius(queries, radius, where=per_query_conditions),
        ),
        lambda: index.subset(index.ids[::3]).query(queries, k=3),
        lambda: index.query_self(k=2),
        lambda: index.query_pairs(radius / 3),
        lambda: index.count_pairs(radius),
        lambda: list(itertools.islice(index.iter_nearest(queries[0]), 5)),
        lambda: index.classify(queries, "text", k=3).tolist(),
        lambda: index.cluster(radius),
        lambda: index.cluster(radius, 4),
        lambda: (index.normals(k=4), index.covariances(queries, r=2 * radius)),
        lambda: index.density(queries, radius, rtol=1e-3),
        lambda: index.density(queries, radius, weights="weight" if scale == 1 else None),
        lambda: index.query_boxes(queries[:2], queries[2:]),
        lambda: index.query_polygons(shapely.Point(40 * scale, 40 * scale).buffer(30 * scale, 2)),
        lambda: (index.nodes(2), index.leaf_ids([0, 5])),
    ]


def run_operations(path: Path) -> list[bytes | Exception]:
    results: list[bytes | Exception] = []
    with kdstore.open(path) as index, np.errstate(all="ignore"):
        for operation in list_operations(index):
            try:
                results.append(pickle.dumps(operation()))
            except Exception as error:
                results.append(error)
    return results


def read_array_offsets(path: Path) -> list[np.ndarray]:
    """Return the file offsets of the bytes of each array."""
    with h5py.File(path) as file:
        return [array.id.get_offset() + np.arange(array.nbytes) for array in file.values() if array.nbytes]


def corrupt_bytes(content: bytes, array_offsets: list[np.ndarray], rng: np.random.Generator) -> tuple[str, bytes]:
    if rng.random() < 0.1:
        return "truncations", content[: rng.integers(len(content))]
    changed = np.frombuffer(content, np.uint8).copy()
    # Much of a small file is padding, so most flips target one array, chosen regardless of its size.
    offsets = array_offsets[rng.integers(len(array_offsets))] if rng.random() < 0.8 else np.arange(len(changed))
    for offset in rng.choice(offsets, min(len(offsets), rng.choice([1, 1, 1, 2, 16])), replace=False):
        changed[offset] ^= 1 << rng.integers(8) if rng.random() < 0.5 else rng.integers(1, 256)
    return "files with flipped bytes", changed.tobytes()


def classify_outcome(path: Path, expected_results: list[bytes | Exception]) -> str:
    try:
        results = run_operations(path)
    except kdstore.IndexFileError:
        return "refused by open"
    # An interpreted kernel raises IndexError where a compiled one would read out of bounds.
    if any(isinstance(result, IndexError) for result in results):
        return VIOLATION + "reads out of bounds"
    with contextlib.suppress(kdstore.IndexFileError):
        kdstore.verify(path)
        return "harmless" if results == expected_results else VIOLATION + "changed answers that were not caught"
    return "searched, then caught by verify"


def run_trials(path: Path, samples: list[Any], trials: range, seed: int, sender: Any) -> None:
    faulthandler.enable()
    for trial in trials:
        content, array_offsets, expected_results = samples[trial % len(samples)]
        corruption_type, content = corrupt_bytes(content, array_offsets, np.random.default_rng([seed, trial]))
        path.unlink(missing_ok=True)
        path.write_bytes(content)
        sender.send((corruption_type, classify_outcome(path, expected_results)))


def corrupt_files(directory: Path, trial_count: int, seed: int) -> Counter[str]:
    samples = [
        (path.read_bytes(), read_array_offsets(path), run_operations(path)) for path in build_sample_files(directory)
    ]
    for *_, results in samples:
        for result in results:
            if isinstance(result, Exception):
                raise result
    counts = Counter({VIOLATION + "crashes": 0, VIOLATION + "hangs": 0})
    trial = 0
    while trial < trial_count:  # one child process runs all trials, unless it dies
        receiver, sender = FORK.Pipe(duplex=False)
        child = FORK.Process(
            target=run_trials, args=(directory / "corrupted.h5", samples, range(trial, trial_count), seed, sender)
        )
        child.start()
        sender.close()
        for trial_index in range(trial, trial_count):
            trial = trial_index + 1
            try:
                labels = receiver.recv() if receiver.poll(TIMEOUT_SECONDS) else (VIOLATION + "hangs",)
            except EOFError:
                labels = (VIOLATION + "crashes",)
            counts.update(labels)
            if labels[-1].startswith(VIOLATION):
                print(f"seed {seed}, trial {trial_index}: {labels[-1]}", file=sys.stderr)
            if len(labels) == 1:
                break
        child.kill()
        child.join()
    return counts
