"""Text from users' files, and users' text on a terminal."""

from __future__ import annotations

import codecs
import re

from torchbucket._errors import DataError

_FORMULA = re.compile(r"\s*(?![+-][\d.]*\Z)[=+@-].", re.DOTALL)


def decode_text(data: bytes, name: str) -> str:
    """Decode a file as editors save it: UTF-8, UTF-16 with a BOM, or GB18030; any line ending."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if is_utf16 else ["utf-8", "gb18030"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    raise DataError(f"{name} is not text in UTF-8, UTF-16 or GB18030; save it as UTF-8")


def as_cell(value: object) -> object:
    """Keep a spreadsheet from running text as a formula. Numbers are left alone."""
    is_formula = isinstance(value, str) and _FORMULA.match(value)
    return f"'{value}" if is_formula else value


def printable(text: str) -> str:
    """Spell out control characters, so that a key or label cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
