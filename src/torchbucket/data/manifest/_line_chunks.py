"""Lines in chunks, as version 2 of the manifest has them, and one by one, as version 1 did.

A chunk is up to 64 KiB of lines that follow each other at equal gaps. Two bytes for each line say
where it starts in its chunk, so that any line can be fetched alone.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from torchbucket.data.manifest._columns import ROWS_AT_ONCE, Piece, count_samples, pack


def in_chunks(lines: Piece, are_apart: np.ndarray | bool = False) -> Piece:
    """From `offsets`, `lengths` and `line_numbers`, and `objects` if they are of several.

    `are_apart` marks the lines, from the second on, that must start a chunk.
    """
    if not len(starts := lines["offsets"]):
        return {}
    stops, numbers = starts + lines["lengths"], lines["line_numbers"]
    gaps = starts[1:] - stops[:-1]
    usual = int(np.median(gaps).clip(0, 0xFFFF)) if len(gaps) else 0
    is_border = are_apart | (gaps != usual) | (np.diff(numbers) != 1) | (np.diff(starts >> 16) != 0)
    firsts = np.flatnonzero(np.concatenate([[True], is_border]))
    counts = np.diff(firsts, append=len(starts))
    return {name: column[firsts] for name, column in lines.items()} | pack(
        lengths=stops[firsts + counts - 1] - starts[firsts],
        gaps=np.full(len(firsts), usual),
        row_ends=counts,
        row_starts=starts - np.repeat(starts[firsts], counts),
    )


def one_by_one(columns: Piece) -> Iterator[Piece]:
    """The samples of a manifest of lines, with a chunk for each."""
    ends, starts, count = columns["row_ends"], columns["row_starts"], count_samples(columns)
    for first in range(0, count, ROWS_AT_ONCE):
        rows = np.arange(first, min(count, first + ROWS_AT_ONCE))
        rows = columns["rows"][rows] if "rows" in columns else rows
        chunks = ends.searchsorted(rows, "right")
        following = starts.take(rows + 1, mode="clip") - columns["gaps"][chunks]
        stops = np.where(rows + 1 == ends[chunks], columns["lengths"][chunks], following)
        places = rows - np.where(chunks, ends[chunks - 1], 0)
        yield pack(
            labels=np.full(len(rows), -1),
            objects=columns["objects"][chunks],
            offsets=columns["offsets"][chunks] + starts[rows],
            lengths=stops - starts[rows],
            line_numbers=columns["line_numbers"][chunks] + places,
        )
