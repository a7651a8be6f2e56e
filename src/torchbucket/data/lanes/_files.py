"""The lanes of text files that have no index, and are read from their start.

The files are permuted, laid end to end, and cut into a part for each lane. A cut near the end of a
file moves there. Elsewhere both lanes read the file, and each keeps its fraction of the lines. A
lane gathers blocks of lines into a window, and shuffles that.
"""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, count, islice
from typing import Any, NamedTuple

import numpy as np

from torchbucket._errors import DataError
from torchbucket._util.seeds import derive
from torchbucket._util.text import not_decodable
from torchbucket.data.formats._lines import LineBlock, line_blocks, line_item
from torchbucket.data.formats._strands import RangeAhead
from torchbucket.data.lanes._lane import Fit, Opening, Origin, Sample, staggered
from torchbucket.data.loading._bad_samples import sample_failure
from torchbucket.data.manifest._compression import (
    Unpacked,
    compression_of,
    held_bytes,
    require_right_suffix,
)
from torchbucket.data.manifest._manifest import Manifest
from torchbucket.data.manifest._scanning import located
from torchbucket.data.order._permutation import permute
from torchbucket.data.order._windows import (
    OPEN_BYTES,
    SMALLEST_WINDOW,
    Rows,
    power_of_two,
    window_bytes,
)
from torchbucket.storage import StoreConfig

# Stored positions depend on these.
_BLOCK = 1 << 20
_WHOLE = 1 << 32  # the fractions of a file count up to this
_SPREAD = 0x9E3779B9  # the golden ratio of that, which spreads a fraction evenly over the lines
_SNAP = 32  # a cut moves by at most this part of a lane
_MOST_LANES, _MOST_REREAD, _READS_OF_A_FILE = 128, 0.3, 4
_FILES_SAMPLED, _BYTES_SAMPLED = 8, 1 << 20

_MOST_FILES_AHEAD, _MOST_EMPTY_PASSES = 32, 100


class Part(NamedTuple):
    """The lines of a file whose fraction is from `low` to `high`."""

    file: int
    low: int
    high: int


class TextFiles:
    """Making one checks the start of the first file."""

    def __init__(self, objects: Manifest, encoding: str, config: StoreConfig | None) -> None:
        self.objects, self.encoding, self.config = objects, encoding, config
        self.sizes = np.array(objects.sizes)
        first = next((n for n in range(len(objects)) if compression_of(objects.key(n))), 0)
        with contextlib.closing(_File(self, first, 0)) as file:
            next(file.blocks(), None)
            self.held_bytes = file.held_bytes

    def first_lines(self, count: int) -> list[bytes]:
        """Of the largest file, as UTF-8."""
        with contextlib.closing(_File(self, int(self.sizes.argmax()), 0)) as file:
            lines = (
                block.data[start:stop].decode(block.encoding, "replace").encode()
                for block in file.blocks()
                for start, stop in zip(block.starts, block.stops, strict=True)
            )
            return list(islice(lines, count))

    def fit(self, is_for_packing: bool) -> Fit:
        """Tokenizing takes so much longer than decompressing that a file can have more readers."""
        if is_for_packing:
            return Fit(1, _READS_OF_A_FILE * len(self.sizes))
        most = min(_MOST_LANES, OPEN_BYTES / (self.held_bytes + 1.5 * SMALLEST_WINDOW))
        lanes, ends = power_of_two(most), np.cumsum(self.sizes)
        while True:
            cuts = [_cut(ends, lanes, lane) for lane in range(1, lanes)]
            reread = sum(self.sizes[ends.searchsorted(cut)] for cut in cuts if cut not in ends)
            if reread <= _MOST_REREAD * ends[-1]:
                return Fit(lanes, lanes)
            lanes //= 2

    @functools.cached_property
    def estimate(self) -> int:
        """The number of lines, going by the starts of a few files."""
        count = len(self.sizes)
        numbers = permute(np.arange(min(count, _FILES_SAMPLED)), count, 0, 0).tolist()
        files = [_File(self, number, _BYTES_SAMPLED, _BYTES_SAMPLED) for number in numbers]
        lines = 0
        for file in files:
            count = scanned = 0
            try:
                for block in file.blocks():
                    count, scanned = count + len(block.numbers), block.offset + len(block.data)
            except DataError:
                if not file.content.stored_position == _BYTES_SAMPLED < file.info.size:
                    raise  # it is not only cut off where we have cut it
            finally:
                file.close()
            lines += count * file.content.tell() // max(1, scanned)
        stored = sum(min(file.info.size, _BYTES_SAMPLED) for file in files)
        return max(1, lines * int(self.sizes.sum()) // max(1, stored))

    def parts(self, seed: int | None, pass_: int, lanes: int) -> Callable[[int], list[Part]]:
        """Those of each lane, in one pass."""
        order = np.arange(len(self.sizes))
        order = order if seed is None else permute(order, len(order), seed, pass_)
        ends = np.cumsum(self.sizes[order])

        def parts_of(lane: int) -> list[Part]:
            start, stop, parts = _cut(ends, lanes, lane), _cut(ends, lanes, lane + 1), []
            for at in range(ends.searchsorted(start, "right"), ends.searchsorted(stop) + 1):
                if size := int(self.sizes[order[at]]):
                    before = int(ends[at]) - size
                    span = (min(max(0, x - before), size) * _WHOLE // size for x in (start, stop))
                    parts.append(Part(int(order[at]), *span))
            return parts

        return parts_of


def _cut(ends: Rows, lanes: int, lane: int) -> int:
    total = int(ends[-1])
    at = int(ends.searchsorted(cut := total * lane // lanes))
    nearest = min(int(ends[at - 1]) if at else 0, int(ends[at]), key=lambda end: abs(end - cut))
    return nearest if abs(nearest - cut) * lanes * _SNAP <= total else cut


class _File:
    """Its first bytes are asked for at once."""

    def __init__(self, files: TextFiles, number: int, ahead: int, most: int = 1 << 62) -> None:
        self.store, self.info = located(files.objects, number, files.config)
        self.uri, self._encoding = self.store.uri(self.info.key), files.encoding
        self._source = RangeAhead(self.store, self.info, 0, min(self.info.size, most), ahead)
        self.content = Unpacked(self._source.read, self.uri, compression_of(self.uri))
        self.close = self._source.close

    def blocks(self) -> Iterator[LineBlock]:
        require_right_suffix(self.uri, start := self._source.peek(32))
        self.held_bytes = held_bytes(compression_of(self.uri), start)
        return line_blocks(self.content, self._encoding, _BLOCK)


class _BlockText(NamedTuple):
    """A block's text, without what keeps its file open."""

    data: bytes
    encoding: str
    bucket: str
    key: str
    uri: str


_Row = tuple[_BlockText, int, int, int]  # its start, its stop and its line number


class Line(Sample):
    __slots__ = ("_at", "_row", "_transform", "_window")

    def __init__(self, row: _Row, transform: Any, window: Any = None, at: int = 0) -> None:
        """`window` has the blocks and the rows among which it is number `at`."""
        self._row, self._transform, self._window, self._at = row, transform, window, at

    @property
    def held_bytes(self) -> int:  # type: ignore[override]
        return self._row[2] - self._row[1] + 256

    def make(self) -> Any:
        (data, encoding, bucket, key, uri), start, stop, number = self._row
        line, uri = data[start:stop], f"{uri}:{number}"
        try:
            if encoding != "utf-8":
                line = line.decode(encoding).encode()
            elif not line.isascii():
                line.decode()
        except UnicodeDecodeError:
            raise not_decodable(uri, encoding) from None
        item = line_item(line, bucket, key, uri)
        try:
            return item if self._transform is None else self._transform(item)
        except Exception as error:
            raise sample_failure(error, uri, None)  # noqa: B904 - it sets the cause

    def origins(self) -> list[Origin]:
        held, _, _, number = self._row
        return [Origin("", f"{held.uri}:{number}")]

    def other(self) -> Sample:
        held, rows = self._window
        block, *place = rows[at := (self._at + 1) % len(rows)].tolist()
        return Line((held[block], *place), self._transform, self._window, at)

    def portable(self) -> _Row:
        held, start, stop, number = self._row
        return held._replace(data=held.data[start:stop]), 0, stop - start, number


class FileLane:
    """Its place is where its window begins, the lines before that, and the lines taken from it.

    A window begins at a pass, a part of that pass, and a block of that part.
    """

    def __init__(
        self, files: TextFiles, transform: Any, opening: Opening, place: list[int] | None
    ) -> None:
        self._files, self._transform, self._opening = files, transform, opening
        settings = opening.settings
        *start, self._before, self._taken = place or [settings.first_pass, 0, 0, 0, 0]
        self._start, self._next = start, start
        is_small = opening.is_for_packing or not settings.shuffle
        lanes = settings.shape.lanes
        # A lane holds the end of its last window beside the next.
        self._size = SMALLEST_WINDOW if is_small else window_bytes(2 * lanes, files.held_bytes)
        self._held: list[_BlockText] = []
        self._rows: Rows | None = None  # of the window: each one's block, start, stop and number
        self._parts, self._ahead = self._parts_from(*start[:2]), deque[tuple[Any, ...]]()
        self._open_ahead()
        self._blocks = self._blocks_from(start[2])

    def take(self, count: int) -> list[Sample]:
        taken: list[Sample] = []
        while len(taken) < count:
            if self._rows is None or self._taken >= len(self._rows):
                if not self._next_window():
                    break
                continue
            first, held, window = self._taken, self._held, (self._held, self._rows)
            rows = self._rows[first : first + count - len(taken)].tolist()
            transform, self._taken = self._transform, first + len(rows)
            taken += [
                Line((held[block], start, stop, number), transform, window, at)
                for at, (block, start, stop, number) in enumerate(rows, first)
            ]
        return taken

    def place(self) -> list[int]:
        return [*self._start, self._before, self._taken]

    def close(self) -> None:
        self._blocks.close()
        while self._ahead:
            if file := self._ahead.pop()[-1]:
                file.close()

    def _next_window(self) -> bool:
        if self._rows is not None:
            self._before, self._taken = self._before + len(self._rows), 0
        self._start, self._held, found, size = self._next, [], [np.empty((0, 4), int)], 0
        wanted = self._size if any(self._start[1:]) else staggered(self._size, self._opening)
        for self._next, held, rows in self._blocks:  # noqa: B020
            if held:
                found.append(np.insert(rows, 0, len(self._held), axis=1))
                self._held.append(held)
                size += len(held.data)
            # A window stays within a pass, so that each line comes once before any comes again.
            if size >= wanted or self._next[0] != self._start[0]:
                break
        self._rows, settings = np.concatenate(found), self._opening.settings
        if settings.shuffle:
            seed, count = derive(settings.seed, self._opening.number, *self._start), len(self._rows)
            self._rows = self._rows[permute(np.arange(count), count, seed, 0)]
        return self._next != self._start

    def _parts_from(self, first_pass: int, first: int) -> Iterator[tuple[int, int, Part | None]]:
        """None ends a pass."""
        (settings, lane, shared, _), files = self._opening, self._files
        seed = settings.seed if settings.shuffle else None
        parts = shared.once((id(files), seed), lambda: functools.lru_cache(4)(files.parts))
        last = None if settings.is_endless else settings.first_pass
        for pass_ in count(first_pass) if last is None else range(first_pass, last + 1):
            own = parts(seed, pass_, settings.shape.lanes)(lane)
            for number, part in enumerate(chain(own[first:], [None]), first):
                yield pass_, number, part
            first = 0

    def _open_ahead(self) -> None:
        """Small files wait for their first bytes together."""
        while len(self._ahead) < _MOST_FILES_AHEAD:
            if sum(file.info.size for *_, file in self._ahead if file) >= _BLOCK:
                return
            if (found := next(self._parts, None)) is None:
                return
            file = found[2] and _File(self._files, found[2].file, self._size // 2)
            self._ahead.append((*found, file))

    def _blocks_from(self, skip: int) -> Any:
        """Each as where the next begins, its text, and its rows."""
        empty_passes = 0
        while self._ahead:
            pass_, number, part, file = self._ahead.popleft()
            if part is None:
                if (empty_passes := empty_passes + 1) > _MOST_EMPTY_PASSES:
                    raise DataError(f"{self._files.objects.root} has too few lines to go round")
                yield [pass_ + 1, 0, 0], None, None
            else:
                with contextlib.closing(file):
                    if file.info.size < _BLOCK:
                        self._open_ahead()
                    for at, block in enumerate(file.blocks()):
                        if at >= skip:
                            held, rows = _own_part(file, part, block)
                            empty_passes *= not len(rows)
                            yield [pass_, number, at + 1], held, rows
            skip = 0
            self._open_ahead()


def _own_part(file: _File, part: Part, block: LineBlock) -> tuple[_BlockText, Rows]:
    held = _BlockText(block.data, block.encoding, file.store.bucket, file.info.key, file.uri)
    fractions = block.numbers * _SPREAD % _WHOLE
    own = (part.low <= fractions) & (fractions < part.high)
    return held, np.stack([block.starts, block.stops, block.numbers], 1)[own]
