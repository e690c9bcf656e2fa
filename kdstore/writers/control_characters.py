"""Escapes the characters that a terminal would interpret."""

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_DIRECTION_CONTROLS_AND_SEPARATORS = [*range(0x2028, 0x202F), *range(0x2066, 0x206A)]
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in _CONTROLS + _DIRECTION_CONTROLS_AND_SEPARATORS}


def escape_control_characters(text: str) -> str:
    """Replace each control character with its Python escape, such as ``\\x1b``."""
    return text.translate(_ESCAPES)
