"""Feather and Arrow IPC files, and saved Arrow streams."""

from collections.abc import Iterator

import pyarrow as pa

from ..arrow_source import ArrowSource
from ..options import ReadOptions


class FeatherSource(ArrowSource):
    def __init__(self, path: str, options: ReadOptions) -> None:
        super().__init__(path, options)
        with pa.OSFile(path) as file:
            magic = file.read(6)
            if magic.startswith(b"FEA1"):
                raise ValueError("Feather version 1 is not supported; write the file as version 2")
            file.seek(0)
            self._open_reader = pa.ipc.open_file if magic == b"ARROW1" else pa.ipc.open_stream
            self._schema = self._open_reader(file).schema
        self._read_schema(self._schema)

    def _iter_batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        fields = sorted(map(self._schema.get_field_index, names))
        with pa.OSFile(self.path) as file:
            reader = self._open_reader(file, options=pa.ipc.IpcReadOptions(included_fields=fields))
            is_stream = self._open_reader is pa.ipc.open_stream
            for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
                # Arrow trusts a file's offsets, so corrupt ones would be read out of bounds.
                batch.validate(full=True)
                yield batch
