"""A file as a list of pieces, and cutting those into parts. Nothing is copied.

Each byte is summed once, in stretches that end at the borders of blocks. CRCs combine, so those of
a zip entry, a block and a part all follow from these.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from zlib_ng import zlib_ng

from torchbucket.storage.http._messages import Gathered
from torchbucket.storage.io._reader import BLOCK

Data = bytes | memoryview | range  # a range stands for those bytes of the memory that goes with it


class Piece(NamedTuple):
    """A stretch of a file.

    Attributes:
        data: Its bytes, or a function that makes them and is called only when they are needed.
        holes: For each CRC32 of another piece that it holds, the offset of that in this piece,
            and the other piece's index minus this one's.
    """

    size: int
    data: Data | Callable[[], Data]
    holes: Sequence[tuple[int, int]] = ()


class PlannedPart(NamedTuple):
    number: int
    offset: int
    size: int
    data: list[Data]
    crc32s: list[int]  # of its blocks

    def body(self, memory: memoryview | None) -> Gathered:
        sizes = [min(BLOCK, self.size - at) for at in range(0, self.size, BLOCK)]
        crc32 = _combined(list(zip(self.crc32s, sizes, strict=True)))
        return Gathered([_view(each, memory) for each in self.data], self.size, crc32)

    def is_in(self, memory: memoryview) -> bool:
        """Whether this memory gives the same bytes as that in which it was planned."""
        if any(isinstance(each, range) and each.stop > len(memory) for each in self.data):
            return False
        pieces = [Piece(len(each), each) for each in self.data]
        return next(plan_parts(pieces, 1 << 62, memory)).crc32s == self.crc32s


def plan_parts(
    pieces: Sequence[Piece], part_size: int, memory: memoryview | None
) -> Iterator[PlannedPart]:
    """`part_size` is a multiple of the block's. An empty file has one empty part."""
    number, offset, size, found, crc32s = 1, 0, 0, list[Data](), list[int]()
    for data, stretches in _summed(pieces, memory):
        first = at = 0
        for crc32, length in stretches:
            if size == part_size:
                yield PlannedPart(
                    number, offset, size, found + [data[first:at]] * (at > first), crc32s
                )
                number, offset, first = number + 1, offset + size, at
                size, found, crc32s = 0, [], []
            before = crc32s.pop() if size % BLOCK else 0
            crc32s.append(zlib_ng.crc32_combine(before, crc32, length))
            size, at = size + length, at + length
        found += [data[first:at]] * (at > first)
    yield PlannedPart(number, offset, size, found, crc32s)


def _summed(
    pieces: Sequence[Piece], memory: memoryview | None
) -> Iterator[tuple[Data, list[tuple[int, int]]]]:
    """Each piece with its holes filled, and the CRC and length of each of its stretches."""
    starts = [0]
    for piece in pieces:
        starts.append(starts[-1] + piece.size)
    early: dict[int, tuple[Data, list[tuple[int, int]]]] = {}
    totals: dict[int, int] = {}

    def sum_of(number: int) -> tuple[Data, list[tuple[int, int]]]:
        size, data, holes = pieces[number]
        data = data() if callable(data) else data
        if holes:
            filled = bytearray(data)
            for at, distance in holes:
                if (other := number + distance) not in totals:
                    early[other] = sum_of(other)
                filled[at : at + 4] = totals[other].to_bytes(4, "little")
            data = bytes(filled)
        view, cuts = _view(data, memory), [0, *range(BLOCK - starts[number] % BLOCK, size, BLOCK)]
        if len(view) != size:
            raise ValueError(f"a piece of {size:,} bytes has become one of {len(view):,}")
        spans = zip(cuts, [*cuts[1:], size], strict=True) if size else ()
        stretches = [(zlib_ng.crc32(view[start:stop]), stop - start) for start, stop in spans]
        totals[number] = _combined(stretches)
        return data, stretches

    for number in range(len(pieces)):
        yield early.pop(number) if number in early else sum_of(number)


def _view(data: Data, memory: memoryview | None) -> memoryview:
    if isinstance(data, range):
        assert memory is not None
        return memory[data.start : data.stop]
    return memoryview(data)


def _combined(stretches: list[tuple[int, int]]) -> int:
    return reduce(lambda crc32, more: zlib_ng.crc32_combine(crc32, *more), stretches, 0)
