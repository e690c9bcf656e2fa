"""Incremental decoding of JSON objects, one of whose members may be an array that exceeds memory.

The json module decodes every value, so integers of any size, and the NaN that Python writes, are exact.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

_READ_CHARACTERS = 1 << 20
_MAX_TOKEN_CHARACTERS = 16  # a literal, escape or exponent that the end of the buffer can truncate
_WHITESPACE = re.compile(r"[ \t\r\n\x1e]*")  # with the record separator of RFC 7464
_decode_prefix = json.JSONDecoder(strict=False).raw_decode


class JsonStream:
    def __init__(self, file: TextIO) -> None:
        self._file, self._buffer, self._offset = file, "", 0
        self._discarded_line_count = 0

    def iterate_objects(self, array_name: str) -> Iterator[tuple[bool, Any]]:
        """Yield `(False, object)` for each top-level object, without its array member `array_name`.

        Before the object, yield `(True, element)` for each element of that array.
        """
        while self._peek_character():
            if self._peek_character() != "{":
                raise self._make_error("Expecting an object", self._offset)
            try:
                members, self._offset = _decode_prefix(self._buffer, self._offset)
            except json.JSONDecodeError:  # it exceeds the buffer, or else the error recurs below
                members = {}
                for _ in self._iterate_items("{", "}"):
                    name = str(self._decode_value())
                    self._consume_character(":")
                    if name == array_name and self._peek_character() == "[":
                        yield from ((True, self._decode_value()) for _ in self._iterate_items("[", "]"))
                    else:
                        members[name] = self._decode_value()
            if isinstance(members.get(array_name), list):
                yield from ((True, element) for element in members.pop(array_name))
            yield False, members

    def _iterate_items(self, opening: str, closing: str) -> Iterator[None]:
        """Stop before each item of an object or array, for the caller to decode it."""
        self._consume_character(opening)
        if self._peek_character() != closing:
            yield
            while self._peek_character() == ",":
                self._offset += 1
                yield
        self._consume_character(closing)

    def _decode_value(self) -> Any:
        self._peek_character()
        while True:
            complete_length = len(self._buffer) - _MAX_TOKEN_CHARACTERS
            try:
                value, end = _decode_prefix(self._buffer, self._offset)
            except json.JSONDecodeError as error:
                may_be_truncated = error.pos > complete_length or error.msg.startswith("Unterminated string")
                if not may_be_truncated or not self._extend_buffer():
                    raise self._make_error(error.msg, error.pos) from None
            else:
                if end <= complete_length or not self._extend_buffer():
                    self._offset = end
                    return value

    def _consume_character(self, expected: str) -> None:
        if self._peek_character() != expected:
            raise self._make_error(f"Expecting {expected!r}", self._offset)
        self._offset += 1

    def _peek_character(self) -> str:
        """Skip whitespace, and return the next character, or "" at the end of the file."""
        while True:
            self._offset = _WHITESPACE.match(self._buffer, self._offset).end()  # type: ignore[union-attr]
            if self._offset < len(self._buffer) or not self._extend_buffer():
                return self._buffer[self._offset : self._offset + 1]

    def _extend_buffer(self) -> bool:
        """Read at least as much as is pending, so that a long value takes linear time. False at the end."""
        if text := self._file.read(max(_READ_CHARACTERS, len(self._buffer) - self._offset)):
            self._discarded_line_count += self._buffer.count("\n", 0, self._offset)
            self._buffer, self._offset = self._buffer[self._offset :] + text, 0
        return bool(text)

    def _make_error(self, problem: str, offset: int) -> ValueError:
        line_number = self._discarded_line_count + self._buffer.count("\n", 0, offset) + 1
        return ValueError(f"line {line_number} is not valid JSON ({problem.removesuffix(' at')}); correct it")
