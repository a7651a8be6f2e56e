"""A file's text as sentences of rows. Nothing here knows what the columns are used for.

There are five layouts, told apart by content:

- CoNLL-U: ten columns, of which the first numbers the words;
- numbered: any other count of columns, numbered likewise, as in Universal NER;
- columns: a word on each line, without a number;
- brackets: semantic roles, with a column such as `(ARG0*` for each predicate;
- text: a sentence on each line.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torchbucket._errors import DataError
from torchbucket.recipes.language._files import TextFile

Layout = Literal["conllu", "numbered", "columns", "brackets", "text"]

COLUMN_SUFFIX = re.compile(r"\.(conll\w*|iob\w*|bio\w*|bmes|tsv)$", re.IGNORECASE)
_ID = re.compile(r"[0-9]{1,9}([-.][0-9]+)?")
_METADATA = re.compile(r"# ?(newdoc|newpar|[\w.:-]+ ?=)( |$)")
_QUOTED = re.compile('"(?:[^"]|"")+"')
_PREDICATE = re.compile(r"\(V[*(]")
_CONLL_WIDTHS = range(8, 11)  # CoNLL-X may lack the last two columns
_CHINESE_STOP = re.compile(r"(?<=\w)[，。！？]")
_SPACES = re.compile(" +")
_MOST = 0.8  # of the lines decide the layout, so that a few bad ones can be named as such


@dataclass
class Block:
    """A sentence, with the number of each row's line. In text, the one row is the whole line.

    `asides` are the rows that are no words: tokens of several words, and empty nodes.
    """

    uri: str
    layout: Layout
    rows: list[list[str]] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    asides: list[list[str]] = field(default_factory=list)
    problem: DataError | None = None

    def error(self, row: int, problem: str) -> DataError:
        return DataError(f"{self.uri}, line {self.lines[row]}: {problem}")

    def words(self, column: int | None) -> list[str]:
        if self.layout == "text":
            return self.rows[0][0].split()
        usual = 1 if self.layout == "columns" else 2
        if self.layout == "brackets":  # the word follows its number, if it has one
            usual = next((n + 1 for n in (3, 1) if self._counts_words(n)), 1)
        return self.column(column or usual, "word")

    def fused_words(self, words: Sequence[str]) -> Iterator[tuple[str, ...]]:
        """Those that are written as one, such as "can" and "not", in lower case."""
        for row in self.asides:
            first, _, last = row[0].partition("-")
            parts = words[int(first) - 1 : int(last[:9])] if last else ()
            if parts[1:] and row[1:2] == ["".join(parts)]:
                yield tuple(part.lower() for part in parts)

    def _counts_words(self, column: int) -> bool:
        cells = [row[column - 1] if column + 1 < len(row) else "" for row in self.rows]
        return any(cells == [str(n) for n in range(at, at + len(cells))] for at in (0, 1))

    def tags(self, column: int | None) -> list[str]:
        width = len(self.rows[0])
        usual = {"conllu": 4, "numbered": 3}.get(self.layout, max(2, width))
        tags = self.column(column or usual, "tag")
        if self.layout == "conllu" and "_" in tags and (column or usual) == 4:
            raise self.error(tags.index("_"), "expected a tag in column 4, found '_'")
        return tags

    def column(self, number: int, what: str) -> list[str]:
        """Columns count from 1."""
        values = [row[number - 1] if number <= len(row) else "" for row in self.rows]
        if what != "word":
            values = [value.strip(" ") for value in values]
        if "" in values:
            raise self.error(values.index(""), f"expected a {what} in column {number}")
        return values


def read_blocks(
    file: TextFile, *, may_be_text: bool, labels: Collection[str] = ()
) -> Iterator[Block]:
    """A sentence with a bad line has a `problem`. `labels` help to tell columns from text."""
    lines = file.text.replace("\n\ufeff", "\n").split("\n")  # joined files keep their marks
    rows = [_fields(line) for line in lines if line.strip() and not _is_aside(line)]
    starred = ("*" in "".join(row) for row in rows)
    has_roles = _PREDICATE.search(file.text) and 2 * sum(starred) > len(rows)
    is_marked = has_roles or COLUMN_SUFFIX.search(file.uri)
    if may_be_text and not (is_marked or _are_columns(lines, rows, labels)):
        for number, line in enumerate(lines, file.first_line):
            if line.strip():
                yield Block(file.uri, "text", [[line.strip()]], [number])
        return
    width = _usual_width(rows)
    layout, has_tabs = "brackets" if has_roles else _layout(rows, width), "\t" in file.text
    block = Block(file.uri, layout)
    for number, line in enumerate([*lines, ""], file.first_line):
        if not line.strip() or line.startswith("-DOCSTART-"):
            if block.rows:
                yield block
                block = Block(file.uri, layout)
            continue
        row = _fields(line)
        if layout == "columns" and line.startswith("  ") and len(row) == width - 1:
            row.insert(0, " ")  # a space as the token, and another after it
        if line.startswith("#") and _is_comment(line, row, block, width, has_tabs):
            continue
        if layout in ("conllu", "numbered") and (match := _ID.fullmatch(row[0])) and match[1]:
            block.asides.append(row)
            continue
        block.rows.append(row)
        block.lines.append(number)
        if not block.problem and (problem := _problem(block, width)):
            block.problem = block.error(-1, problem)


def _fields(line: str) -> list[str]:
    """Only tabs and plain spaces separate. Between tabs, any space can be a token."""
    line = line.rstrip(" \t")
    if "\t" not in line:
        return _SPACES.split(line.lstrip(" "))
    row = [part.strip(" ") or part[:1] for part in line.split("\t")]
    if len(row) in _CONLL_WIDTHS or '"' not in line:
        return row
    # As a spreadsheet saves them. The csv module would take a lone quote for the start of a cell.
    return [part[1:-1].replace('""', '"') if _QUOTED.fullmatch(part) else part for part in row]


def _is_aside(line: str) -> bool:
    return line.startswith(("#", "-DOCSTART-"))


def _is_comment(line: str, row: list[str], block: Block, width: int, has_tabs: bool) -> bool:
    """Of a line that starts with "#", which in the first column could also be a word."""
    if block.layout == "brackets":
        return line.startswith(("#begin ", "#end ")) or bool(_METADATA.match(line))
    if block.layout != "columns":
        return True
    lacks_tabs = has_tabs and "\t" not in line and width > 1
    return not block.rows and (lacks_tabs or len(row) != width or bool(_METADATA.match(line)))


def _usual_width(rows: list[list[str]]) -> int:
    return Counter(map(len, rows)).most_common(1)[0][0] if rows else 0


def _layout(rows: list[list[str]], width: int) -> Layout:
    ids = [row[0] for row in rows if _ID.fullmatch(row[0])]
    counts = "1" in ids and (width > 2 or "2" in ids)
    least = 0.5 if width in _CONLL_WIDTHS else _MOST  # so many columns are a sign by themselves
    if width < 2 or not counts or len(ids) < least * len(rows):
        return "columns"
    return "conllu" if width in _CONLL_WIDTHS else "numbered"


def _are_columns(lines: list[str], rows: list[list[str]], labels: Collection[str]) -> bool:
    width = _usual_width(rows)
    if width < 2 or sum(len(row) == width for row in rows) < _MOST * len(rows):
        return False
    if 2 * sum(map(_is_prose, rows)) > len(rows):
        return False
    has_blocks = "xx " in "".join("x" if line.strip() else " " for line in lines[:-1])
    return (
        sum("\t" in line.strip() for line in lines) >= _MOST * len(rows)
        or sum(row[-1] in labels for row in rows) >= _MOST * len(rows)
        or (_layout(rows, width) != "columns" and (has_blocks or any("_" in row for row in rows)))
        or (has_blocks and 2 * sum(map(_ends_in_tag, rows)) > len(rows))
    )


def _is_prose(row: list[str]) -> bool:
    """As in a chat with a tab after each name."""
    return any(cell.count(" ") > 1 or _CHINESE_STOP.search(cell, 1) for cell in row)


def _ends_in_tag(row: list[str]) -> bool:
    """Tags are in capitals, or else in Latin letters beside words that are not."""
    return row[-1].isascii() and (row[-1].isupper() or (row[-1].isalpha() and not row[0].isascii()))


def _problem(block: Block, width: int) -> str:
    """What is wrong with the newest row."""
    row = block.rows[-1]
    width = len(block.rows[0]) if block.layout == "brackets" else width
    if len(row) != width:
        return f"expected {width} columns like the other lines, found {len(row)}"
    if block.layout in ("columns", "brackets"):
        return ""
    from_zero = block.layout == "numbered" and block.rows[0][0] == "0"
    if row[0] != str(expected := len(block.rows) - from_zero):
        hint = "; is a blank line missing?" * (row[0] == "1")
        return f"expected word number {expected}, found {row[0][:20]!r}{hint}"
    return ""
