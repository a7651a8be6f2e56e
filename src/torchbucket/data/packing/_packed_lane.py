"""The lane of a pack, which tokenizes the same lane of its documents a window at a time.

A window is a pure function of the place where it begins, so a resume tokenizes only that one again.
Running text goes on from one window into the next, and only the end of a lane is padded.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from torchbucket._errors import ConfigError, DataError
from torchbucket._util.seeds import derive, generators_restored, seed_generators
from torchbucket.data.lanes._lane import Lane, Notes, Opening, Sample, staggered
from torchbucket.data.lanes._mixed import MixedLane
from torchbucket.data.loading._bad_samples import BAD_SAMPLE, sample_failure
from torchbucket.data.order._permutation import permute
from torchbucket.data.packing._sequences import PackedSequence, Piece, fill_bins
from torchbucket.data.packing._tokenizing import Document, Function, HuggingFace

# Stored positions depend on these.
_RUNNING_TOKENS = 1 << 14  # in a window
_WHOLE_SEQUENCES = 96  # in a window, so that its last, half-empty one is about half a percent
_FIRST_DOCUMENTS, _MOST_DOCUMENTS = 8, 128  # that are tokenized at once

_MOST_EMPTY = 100_000
_NOTHING = Document(np.empty(0, np.int32))


@dataclass(frozen=True)
class Packing:
    tokenize: Function | HuggingFace
    length: int
    whole: bool

    def pieces(self, samples: Sequence[Sample], replace_bad: bool) -> list[Piece]:
        """One for each sample. That of a bad or an empty one has no tokens."""
        prepared, bad = {}, {}
        for at, sample in enumerate(samples):
            try:
                prepared[at] = self.tokenize.prepare(sample.make())
            except Exception as error:
                bad[at] = _reason(error, sample, replace_bad)
        try:
            found = dict(zip(prepared, self.tokenize(list(prepared.values())), strict=True))
        except ConfigError:
            raise
        except Exception:  # one by one, the bad sample is found and named
            found = {}
            for at in prepared:
                try:
                    if hasattr(value := samples[at].make(), "seek"):
                        value.seek(0)
                    (found[at],) = self.tokenize([self.tokenize.prepare(value)])
                except Exception as error:
                    bad[at] = _reason(error, samples[at], replace_bad)
        return [
            self._piece(found.get(at, _NOTHING), sample, bad.get(at))
            for at, sample in enumerate(samples)
        ]

    def _piece(self, document: Document, sample: Sample, bad: str | None) -> Piece:
        size, notes = len(document.tokens), sample.notes
        if bad or not size or (self.whole and size > self.length):
            counts = Counter(cut_examples=1, cut_tokens=size - self.length) if size else Counter()
            counts["empty_documents"] = not (size or bad)
            notes = Notes(counts, [*(notes.bad if notes else ()), *filter(None, [bad])])
        return Piece(document, 0, min(size, self.length) if self.whole else size, sample, notes)


def _reason(error: Exception, sample: Sample, replace_bad: bool) -> str:
    failure = sample_failure(error, sample.origins()[0].name, None)
    if not (replace_bad and isinstance(failure, BAD_SAMPLE)):
        raise failure
    return str(failure)


class PackedLane:
    """Its place is a list of six values:

    1. The place of its documents where the window begins.
    2. The number of the sequence that was being made there.
    3. How many sequences it has given in all.
    4. How many tokens, or whole sequences, it has taken from the window.
    5. How many documents lie before the window.
    6. About how many of the window's documents are used.
    """

    def __init__(self, packing: Packing, documents: Lane, opening: Opening, place: Any) -> None:
        self._packing, self._documents, self._opening = packing, documents, opening
        place = place or [documents.place(), 0, 0, 0, 0, 0]
        self._start, self._began, self._done, self._taken, self._before, self._used = place
        self._count, self._size = 0, 1  # of the window: its documents, and its tokens or sequences
        self._window: list[Any] | None = None  # what is left of it, the next last

    def take(self, count: int) -> list[Sample]:
        packing, taken = self._packing, list[Sample]()
        while len(taken) < count and (pieces := self._next_sequence()):
            taken.append(PackedSequence(pieces, packing.length, packing.tokenize))
            self._done += 1
        return taken

    def place(self) -> list[Any]:
        used = self._used if self._window is None else self._count * self._taken // self._size
        return [self._start, self._began, self._done, self._taken, self._before, used]

    def close(self) -> None:
        self._documents.close()

    def _next_sequence(self) -> list[Piece]:
        if self._packing.whole:
            if not (window := self._left()):
                return []
            self._taken += 1
            return window.pop()  # type: ignore[no-any-return]
        pieces, room = list[Piece](), self._packing.length
        while room and (window := self._left()):
            pieces += (more := _cut(window, room))
            size = sum(piece.stop - piece.start for piece in more)
            room, self._taken = room - size, self._taken + size
        return pieces if room < self._packing.length else []

    def _left(self) -> list[Any]:
        """Nothing only at the lane's end."""
        if self._window is None:
            self._window = self._read_window()
            if self._packing.whole:
                del self._window[len(self._window) - self._taken :]
            elif self._taken:
                _cut(self._window, self._taken)
        if not self._window:
            self._start, self._began, self._taken = self._documents.place(), self._done, 0
            self._before += self._count
            self._window = self._read_window()
        return self._window

    def _read_window(self) -> list[Any]:
        packing, (settings, lane, shared, _) = self._packing, self._opening
        wanted = _WHOLE_SEQUENCES * packing.length if packing.whole else _RUNNING_TOKENS
        if not (packing.whole or self._began):
            wanted = staggered(wanted, self._opening)
        seed = derive(settings.seed, settings.first_pass, lane, self._began)
        if isinstance(self._documents, MixedLane):
            self._documents.at = self._began
        pieces, tokens, count = list[Piece](), 0, _FIRST_DOCUMENTS
        with contextlib.nullcontext() if get_worker_info() else generators_restored():
            while tokens < wanted and (samples := self._documents.take(count)):
                seed_generators(derive(seed, len(pieces)))
                pieces += (more := packing.pieces(samples, shared.replace_bad))
                tokens += sum(piece.stop for piece in more)
                lacking = (wanted - tokens) * len(pieces) // max(1, tokens)
                count = min(max(lacking, _FIRST_DOCUMENTS), _MOST_DOCUMENTS)
                if not tokens and len(pieces) > _MOST_EMPTY:
                    name = samples[-1].origins()[0].name
                    raise DataError(f"{len(pieces):,} documents in a row, up to {name}, are empty")
        self._count, self._size = len(pieces), max(1, tokens)
        if not tokens:
            return []
        if not packing.whole:
            return pieces[::-1]
        self._size = len(bins := fill_bins(pieces, packing.length))
        return [bins[at] for at in permute(np.arange(len(bins)), len(bins), seed, 0).tolist()]


def _cut(window: list[Piece], room: int) -> list[Piece]:
    """Take up to so many tokens from it, and the empty documents among and after them."""
    taken = []
    while window and (size := window[-1].stop - window[-1].start) <= room:
        taken.append(window.pop())
        room -= size
    if window and room:
        piece = window[-1]
        taken.append(piece._replace(stop=piece.start + room))
        window[-1] = piece._replace(start=piece.start + room, notes=None)
    return taken
