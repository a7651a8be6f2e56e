"""Data that is not counted beforehand, for the trainers that need a length."""

from __future__ import annotations

from itertools import islice
from typing import Any

from torchbucket._errors import ConfigError
from torchbucket._util.progress import Progress
from torchbucket.data._mixture import mix
from torchbucket.data._stacks import has_lanes, is_mixture
from torchbucket.data.lanes._lane import Fit, Origin, Sample
from torchbucket.data.loading._bad_samples import report_bad_samples
from torchbucket.data.packing._pack import Packed
from torchbucket.data.packing._sequences import PackedSequence

_MOST_TOKENS_HELD = 1 << 28


def with_length(dataset: Any, *, is_exact: bool, max_bad_samples: int = 0) -> Any:
    """Other datasets stay as they are.

    Args:
        is_exact: Each epoch must have each sample once, so the data is gone through now. Otherwise
            it goes round endlessly, and an epoch is about one pass.
    """
    if not has_lanes(dataset) or is_mixture(dataset):
        return dataset
    if not is_exact:
        return mix({"all": dataset})
    return held(dataset, max_bad_samples) if isinstance(dataset, Packed) else dataset._indexed()


def held(packed: Packed, max_bad_samples: int, most: int | None = None) -> _HeldSequences:
    """A pack's sequences, or the first `most`, tokenized now and kept in memory."""
    length, count = packed.packing.length, most or packed._estimate()
    if count * length > _MOST_TOKENS_HELD:
        raise ConfigError(
            f"{packed!r} has about {count * length:,} tokens, too many to tokenize beforehand. "
            "Measure the run in steps and not in epochs, and validate on a smaller part"
        )
    sequences, bad = [], 0
    with Progress("Tokenizing", total=count) as progress:
        for sequence in islice(packed._in_order(replace_bad=max_bad_samples > 0), most):
            (notes := sequence.notes).count()
            bad = report_bad_samples(notes.bad, bad, max_bad_samples)
            sequence.pieces = [
                piece._replace(origin=_OnlyOrigins(piece.origin)) for piece in sequence.pieces
            ]
            sequences.append(sequence)
            progress.advance()
    return _HeldSequences(packed, sequences)


class _OnlyOrigins(Sample):
    """A document's name, without its text."""

    __slots__ = ("_origins",)

    def __init__(self, sample: Sample) -> None:
        self._origins = sample.origins()

    def origins(self) -> list[Origin]:
        return self._origins


class _HeldSequences:
    def __init__(self, packed: Packed, sequences: list[PackedSequence]) -> None:
        self._packed, self._sequences = packed, sequences

    def __len__(self) -> int:
        return len(self._sequences)

    def __getitem__(self, index: int) -> Any:
        return self._sequences[index].make()

    def fingerprint(self) -> str:
        return self._packed.fingerprint()

    def _origins(self, index: int) -> list[Origin]:
        return self._sequences[index].origins()

    def _documents(self) -> list[Any]:
        return self._packed._documents()

    def _lane_fit(self) -> Fit:
        return self._packed._lane_fit()

    def _tokenizers(self) -> list[str]:
        return self._packed._tokenizers()
