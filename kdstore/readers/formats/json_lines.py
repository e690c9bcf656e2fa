"""JSON Lines: one object per line. One pass collects the keys, and another streams the rows."""

import json
import tempfile
import weakref
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import batched, chain, islice, pairwise
from typing import Any, NamedTuple

import pyarrow as pa

from ...inputs.axis_names import fold_name
from ...runtime.arrow_bridge import make_string_array
from ..delimited.cell_source import trim_cells
from ..delimited.chunker import MAX_RECORD_BYTES
from ..delimited.row_source import SAMPLE_ROW_COUNT, NumberedRow, RowSource, Value, format_values
from ..delimited.sample import Layout, SplitSample
from ..delimited.text_file import ENCODING_HINT, TextFile
from ..delimited.type_inference import is_date_column
from ..options import ReadOptions

type Record = dict[str, Value]

_READ_BYTES = 1 << 20
_MAX_KEY_COUNT = 4_096
_SCAN_BATCH_SIZE = 256
_NESTED_TYPES = frozenset({dict, list})
_PADDING = b" \t\r\n\x1e"  # RFC 7464 puts a record separator before each object


class JsonLinesSource(RowSource):
    _row_noun = "line"

    def __init__(self, path: str, options: ReadOptions, text: TextFile | None = None) -> None:
        """`text` is the file at `path`, if the caller has opened it already."""
        super().__init__(path, options)
        self._pipe_copy = None
        with closing(text or TextFile(path, options.encoding)) as text:
            if text.is_pipe:
                self._pipe_copy = tempfile.TemporaryFile(dir=options.scratch)  # noqa: SIM115
                weakref.finalize(self, self._pipe_copy.close)
                self._pipe_copy.writelines(_read_blocks(text))
        keys = _scan_keys(self._read_records(), options.missing)
        if not keys.header:
            raise ValueError("the file is empty")
        self.header, self._column_indices = keys.header, keys.column_indices

        with closing(self._read_rows(())) as numbered_rows:
            rows = [keys.header, *(row for _, row in islice(numbered_rows, SAMPLE_ROW_COUNT))]
        layout = Layout(SplitSample.DELIMITER, keys.header, 1, options.request.select_by_name(keys.header))
        self._apply_layout(SplitSample(map(format_values, rows), options), layout)
        # A writer that quotes its coordinates does not distinguish numbers from strings.
        if keys.native_columns.issuperset(layout.coordinates.positions):
            self.types = {self.header[index]: pa.string() for index in keys.text_columns}
        self.decimal = self._sniff_decimal_mark(rows, layout)

    def _read_rows(self, columns: Sequence[str]) -> Generator[NumberedRow]:
        indices, width = self._column_indices, len(self.header)
        for line_number, record in self._read_records():
            row: list[Value] = [None] * width
            for key, value in record.items():
                if value is not None:
                    if key not in indices:
                        raise ValueError(f"line {line_number}: the file changed during reading (key {key!r})")
                    row[indices[key]] = value
            yield line_number, row

    def _read_records(self) -> Iterator[tuple[int, Record]]:
        if self._pipe_copy is not None:
            self._pipe_copy.seek(0)
            yield from _decode_lines(iter(partial(self._pipe_copy.read, _READ_BYTES), b""))
        else:
            with closing(TextFile(self.path, self._options.encoding)) as text:
                yield from _decode_lines(_read_blocks(text))


def is_json_object(line: bytes) -> bool:
    line = line.strip(_PADDING)
    try:
        return line.startswith(b"{") and bool(json.loads(line))
    except ValueError:
        return False


class _Keys(NamedTuple):
    header: list[str]
    column_indices: dict[str, int]  # by key
    native_columns: set[int]  # have a JSON number or boolean
    text_columns: set[int]  # have only strings, which are not all dates


def _scan_keys(records: Iterator[tuple[int, Record]], missing: Sequence[str]) -> _Keys:
    """Collect the keys in order of appearance. Case variants are one column unless a record has both."""
    value_types: dict[str, set[type]] = {}
    text_keys: set[str] = set()
    case_sensitive_names: set[str] = set()
    for batch in batched((record for _, record in records), _SCAN_BATCH_SIZE, strict=False):
        for record_keys in dict.fromkeys(map(tuple, batch)):
            names = sorted(map(fold_name, record_keys))
            case_sensitive_names.update(name for name, next_name in pairwise(names) if name == next_name)
        for key in dict.fromkeys(chain.from_iterable(batch)):
            values = [value for record in batch if (value := record.get(key)) is not None]
            types = value_types.setdefault(key, set())
            types.update(map(type, values))
            if types == {str} and key not in text_keys:
                strings = [value for value in map(str, values) if value.strip() not in missing]
                if not is_date_column(trim_cells(make_string_array(*strings))):
                    text_keys.add(key)
        if len(value_types) > _MAX_KEY_COUNT:
            raise ValueError(
                f"the records have more than {_MAX_KEY_COUNT:,} distinct keys, nested ones included, and "
                "each would be a column. Remove the objects whose keys vary, or encode them as strings"
            )

    # A null that replaces a nested object is not a separate column.
    parents = {key[:end] for key in value_types for end, char in enumerate(key) if char == "."}
    keys = _Keys([], {}, set(), set())
    indices_by_name: dict[str, int] = {}
    for key, types in value_types.items():
        if types or key not in parents:
            name = key if fold_name(key) in case_sensitive_names else fold_name(key)
            index = keys.column_indices[key] = indices_by_name.setdefault(name, len(keys.header))
            if index == len(keys.header):
                keys.header.append(key.strip())
            if types - {str}:
                keys.native_columns.add(index)
    keys.text_columns.update({keys.column_indices[key] for key in text_keys} - keys.native_columns)
    return keys


def _read_blocks(text: TextFile) -> Iterator[bytes]:
    return chain([text.head], iter(partial(text.read, _READ_BYTES), b""))


def _split_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    pending = b""
    for block in blocks:
        # The last line waits for the next block, which may continue it or complete its CR LF.
        *lines, pending = (pending + block).splitlines(keepends=True) or [b""]
        yield from lines
        if len(pending) > MAX_RECORD_BYTES:
            raise ValueError(f"a line is over {MAX_RECORD_BYTES >> 20} MiB long. Write one object per line")
    yield pending


def _decode_lines(blocks: Iterator[bytes]) -> Iterator[tuple[int, Record]]:
    decode = json.JSONDecoder(object_pairs_hook=_build_object).decode
    for line_number, line in enumerate(_split_lines(blocks), 1):
        if not (line := line.strip(_PADDING)):
            continue
        try:
            record = decode(line.decode())
            if not isinstance(record, dict):
                raise ValueError("the value is not an object. Write one {...} on each line")
            if record.get("type") == "Feature" and "geometry" in record:
                raise ValueError("this is a GeoJSON feature. Read it from an uncompressed .geojsonl file")
            if not _NESTED_TYPES.isdisjoint(map(type, record.values())):
                record = _build_object(list(_flatten_object(record, "")))
        except UnicodeDecodeError:
            raise ValueError(f"line {line_number} is not UTF-8 text. {ENCODING_HINT}") from None
        except json.JSONDecodeError as error:
            raise ValueError(
                f"line {line_number} is not valid JSON ({error.msg}, at character {error.pos + 1}): "
                f"{line[:80].decode(errors='replace')!r}. Each line must hold one complete object"
            ) from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"line {line_number}: {error}") from None
        yield line_number, record


def _build_object[Item](pairs: list[tuple[str, Item]]) -> dict[str, Item]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} occurs twice in one object. Rename or remove one")
    return result


def _flatten_object(record: dict[str, Any], prefix: str) -> Iterator[tuple[str, Value]]:
    """Yield a nested object's members under dotted keys, and an array as JSON text."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flatten_object(value, f"{prefix}{key}.")
        else:
            yield prefix + key, json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
