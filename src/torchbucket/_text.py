"""Text from users' files, and users' text on a terminal."""

from __future__ import annotations

import codecs
import io
import re
from itertools import islice

from torchbucket._errors import DataError

_FORMULA = re.compile(r"\s*(?![+-][\d.]*\Z)[=+@-].", re.DOTALL)
_HIGH_BYTES = re.compile(rb"[\x80-\xff]+\d?")
_JUDGED_BYTES = 1 << 20


def decode_text(data: bytes, name: str) -> str:
    """Decode a file as editors save it; see `encoding_of`. Any line ending becomes LF."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{name} is not text in UTF-8, UTF-16 or GB18030 (see line {line}); save it as UTF-8"
        ) from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def encoding_of(data: bytes) -> str:
    """UTF-8, unless it is what Windows writes in China (GB18030) or in the West (1252).

    Nearly anything decodes as those two, so UTF-8 with a bad line must not be taken for them.
    """
    if _decodes(data, "utf-8"):
        return "utf-8"
    lines = list(islice((line for line in io.BytesIO(data) if not line.isascii()), 1000))
    if 2 * sum(_decodes(line, "utf-8") for line in lines) > len(lines):
        return "utf-8"
    # An accented letter is one high byte, where a Chinese character has two, or one and a digit.
    runs = _HIGH_BYTES.findall(b"".join(lines)[:_JUDGED_BYTES])
    is_western = 2 * sum(len(run) == 1 for run in runs) > len(runs) and b"\0" not in data
    candidates = ["cp1252", "gb18030"] if is_western else ["gb18030"]
    return next((encoding for encoding in candidates if _decodes(data, encoding)), "utf-8")


def _decodes(data: bytes, encoding: str) -> bool:
    try:
        data.decode(encoding)
    except UnicodeDecodeError:
        return False
    return True


def as_cell(value: object) -> object:
    """Keep a spreadsheet from running text as a formula. Numbers are left alone."""
    is_formula = isinstance(value, str) and _FORMULA.match(value)
    return f"'{value}" if is_formula else value


def printable(text: str) -> str:
    """Spell out control characters, so that a key or label cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
