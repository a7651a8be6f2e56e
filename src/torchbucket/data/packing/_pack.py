"""`pack`: documents as sequences of tokens, made while they are read."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any, Literal

from torch.utils.data import IterableDataset

from torchbucket._counters import FamilyTie
from torchbucket._errors import ConfigError, DataError, require_at_least, require_one_of
from torchbucket._util.seeds import generators_restored, seed_generators
from torchbucket.data._mixture import Mixture
from torchbucket.data._stacks import has_lanes, is_mixture, offers
from torchbucket.data.lanes._lane import Fit, Lane, Opening, Shared
from torchbucket.data.lanes._mixed import MixedLane
from torchbucket.data.lanes._sources import estimate_length, lane_fit, open_lane
from torchbucket.data.order._fingerprint import fingerprint, fingerprint_of_values, tokenizers_of
from torchbucket.data.order._lanes import Shape
from torchbucket.data.order._through_lanes import Settings
from torchbucket.data.packing._packed_lane import PackedLane, Packing
from torchbucket.data.packing._sequences import Piece
from torchbucket.data.packing._tokenizing import Function, HuggingFace

_THREADS_VARIABLE = "TOKENIZERS_PARALLELISM"
_FIRST_DOCUMENTS, _MOST_WITHOUT_LOSS = 16, 1024
_EVEN_LANE = 2048  # in documents; lanes of so many differ in their tokens by a few percent
_LANES_SAMPLED, _TOKENS_SAMPLED, _MOST_TOKENS_COUNTED = 4, 1 << 18, 1 << 21
_SHORTEST_LANE = 128  # in sequences, so that the padding at its end is under half a percent


def pack(
    dataset: Any,
    tokenize: Any,
    *,
    length: int,
    column: str = "text",
    prompt: str | None = None,
    chat: bool = False,
    whole: bool | None = None,
    weights_count: Literal["documents", "tokens"] = "documents",
) -> Any:
    """Tokenize documents while a loader reads them, and pack them into sequences of one length.

    Each sequence is a dict of `input_ids`, `labels` and `position_ids`, which are int64 tensors.
    Positions start again with each document. The label is -100 for a document's first token, for a
    prompt and for padding. `tb.counters()` tells how many tokens were packed, padded and cut.

    Args:
        dataset: Any map-style dataset, or a mixture. For a tokenizer, its samples may be strings,
            dicts, lines or tensors of tokens.
        tokenize: A tokenizer from transformers, whose end token is put after each text. Or a
            function from a list of samples to a list with the tokens of each, or with a dict of
            `input_ids` and `labels` for each. A function adds its own end token.
        length: How many tokens a sequence has; at least 2.
        column: The key of the text in a dict or a JSON line. A string or any other line is the text
            itself.
        prompt: The key of a text that is put before that of `column`, and is left out of the loss.
            With None there is no prompt.
        chat: Whether `column` has a list of messages, for the tokenizer's chat template. The loss
            then counts only the assistant's turns.
        whole: With True, each document stays in one sequence, and the end of a longer one is cut
            off. With False, documents run on across sequences. None means True with `prompt` or
            `chat`, and else False.
        weights_count: Whether a mixture's weights are shares of the `"documents"` or of the
            `"tokens"`. With `"tokens"`, each sequence has one source.

    Returns:
        Data for a `Loader`, an `ObjectStream`, a `Task` or `mix`. It has no indices, and it has a
        length only if `dataset` is a mixture.

    Raises:
        ConfigError: `prompt` and `chat` are both given, they or `column` are given with a function,
            or the tokenizer lacks an end token or a chat template that it needs.
        SampleError: None of the first documents can be tokenized.
        DataError: The loss would count none of their tokens.
    """
    require_at_least(2, length=length)
    require_one_of(("documents", "tokens"), weights_count=weights_count)
    if chat and prompt:
        raise ConfigError("give either prompt or chat=True")
    tokenizer: Function | HuggingFace
    if hasattr(tokenize, "eos_token_id"):
        tokenizer = HuggingFace(tokenize, column, prompt, chat)
    elif chat or prompt or column != "text":
        raise ConfigError(
            "column, prompt and chat go with a tokenizer; a function gets the samples"
        )
    else:
        tokenizer = Function(tokenize)
    packing = Packing(tokenizer, int(length), bool(chat or prompt) if whole is None else whole)
    if tokenizers_of(dataset):
        raise ConfigError("this dataset is packed already")
    if not is_mixture(dataset):
        return Packed(dataset, packing)
    if weights_count == "documents":
        return PackedMixture(dataset, packing)
    packed = {name: Packed(source, packing) for name, source in dataset.datasets.items()}
    options = dataset.epoch, dataset.with_source, dataset.allow_new_weights
    return Mixture(packed, dataset.weights, *options)


class Packed:
    """What `pack` makes of one dataset. It has no length, since only tokenizing it would tell."""

    def __init__(self, dataset: Any, packing: Packing) -> None:
        if isinstance(dataset, IterableDataset | str) or not offers(dataset, "__len__"):
            raise ConfigError(f"pack takes a map-style dataset, not {type(dataset).__name__}")
        if not has_lanes(dataset) and not len(dataset):
            raise ConfigError("the dataset to pack is empty")
        self.dataset, self.packing, self._family = dataset, packing, FamilyTie()
        first: list[Piece] = []
        for pieces in self._sample(1, _FIRST_DOCUMENTS, shuffle=False):
            first += pieces
            if any(map(_has_loss, pieces)) or len(first) >= _MOST_WITHOUT_LOSS:
                break
        if not any(map(_has_loss, first)):
            list(islice(self._sample(1, len(first), shuffle=False, replace_bad=False), 1))
            raise DataError(
                f"the loss would count no token of the first {len(first):,} documents of "
                f'{dataset!r:.80}. They are empty, all prompt, or without the role "assistant"'
            )
        self._first_mean = sum(piece.stop for piece in first) / max(1, len(first))
        tokens = [piece.document.tokens.tolist() for piece in first]
        with _one_thread():
            text = repr((packing.tokenize.traits(), tokens))
        self._digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]

    def __iter__(self) -> Iterator[Any]:
        """One pass, in order."""
        return (sequence.make() for sequence in self._in_order(replace_bad=False))

    def __repr__(self) -> str:
        return f"<{self.dataset!r:.80} packed by {self.packing.length}>"

    def fingerprint(self) -> str:
        return fingerprint_of_values(
            [fingerprint(self.dataset), self.packing.length, self.packing.whole]
        )

    def _in_order(self, *, replace_bad: bool) -> Iterator[Any]:
        shared = Shared(replace_bad)
        lane = self._open_lane(Opening(Settings(Shape(1, 1, 1), 0, False), 0, shared), None)
        with shared.closing, contextlib.closing(lane):
            while sequences := lane.take(1):
                yield from sequences

    def _documents(self) -> list[Any]:
        return [self.dataset]

    def _tokenizers(self) -> list[str]:
        return [f"{self.packing.tokenize.name} ({self._digest})"]

    def _has_lanes(self) -> bool:
        return True

    def _open_lane(self, opening: Opening, place: Any) -> Lane:
        documents = open_lane(
            self.dataset, opening._replace(is_for_packing=True), place and place[0]
        )
        return PackedLane(self.packing, documents, opening, place)

    def _lane_fit(self, is_for_packing: bool = False) -> Fit:
        length = self.packing.length
        documents = estimate_length(self.dataset)
        useful = documents * self._first_mean / length / _SHORTEST_LANE
        return Fit(
            useful, lane_fit(self.dataset, is_for_packing=True).most, length, documents / _EVEN_LANE
        )

    def _estimate(self) -> int:
        return math.ceil(estimate_length(self.dataset) * self._mean / self.packing.length)

    def _passes_at(self, place: list[Any]) -> Any:
        return sum(place[-2:]) / estimate_length(self.dataset)

    @cached_property
    def _mean(self) -> float:
        """The tokens of a document: over all of a small dataset, and else over a sample."""
        total, documents, tokens = estimate_length(self.dataset), 0, 0
        for pieces in self._sample(_LANES_SAMPLED, 4 * _FIRST_DOCUMENTS, shuffle=True):
            documents, tokens = documents + len(pieces), tokens + sum(p.stop for p in pieces)
            is_large = tokens * total > _MOST_TOKENS_COUNTED * documents
            if is_large and tokens >= _TOKENS_SAMPLED:
                break
        return max(1, tokens) / max(1, documents)

    def _sample(
        self, count: int, each: int, *, shuffle: bool, replace_bad: bool = True
    ) -> Iterator[list[Piece]]:
        """The next documents of `count` lanes, again and again. They are the same in every run."""
        settings, shared = Settings(Shape(1, count, count), 0, shuffle), Shared(replace_bad)
        with shared.closing as closing:
            lanes = [
                open_lane(self.dataset, Opening(settings, n, shared, True), None)
                for n in range(count)
            ]
            for lane in lanes:
                closing.callback(lane.close)
            while samples := [sample for lane in lanes for sample in lane.take(each)]:
                with generators_restored(), _one_thread():
                    seed_generators(0)
                    pieces = self.packing.pieces(samples, replace_bad)
                yield pieces


def _has_loss(piece: Piece) -> bool:
    is_learnt = piece.document.is_learnt
    return piece.stop > 0 and (is_learnt is None or bool(is_learnt[: piece.stop].any()))


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """A tokenizer that has used its threads complains in every process that is forked later."""
    before = os.environ.get(_THREADS_VARIABLE)
    os.environ[_THREADS_VARIABLE] = "false"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_THREADS_VARIABLE, None)
        else:
            os.environ[_THREADS_VARIABLE] = before


class PackedMixture(Mixture):
    """What `pack` makes of a mixture whose weights count documents."""

    def __init__(self, mixture: Mixture, packing: Packing) -> None:
        if mixture.with_source:
            raise ConfigError(
                'with_source needs weights_count="tokens", under which each sequence has one source'
            )
        super().__init__(
            mixture.datasets, mixture.weights, mixture.epoch, False, mixture.allow_new_weights
        )
        self._packing = packing
        self._packs = [Packed(source, packing) for source in self.datasets.values()]

    def fingerprint(self) -> str:
        return fingerprint_of_values(
            [list(self.datasets), [each.fingerprint() for each in self._packs]]
        )

    @cached_property
    def _natural_length(self) -> int:
        shares = zip(self._packs, self.weights.values(), strict=True)
        mean = sum(each._mean * share for each, share in shares if share)
        return math.ceil(self._draws_an_epoch() * mean / self._packing.length)

    def _tokenizers(self) -> list[str]:
        return [name for each in self._packs for name in each._tokenizers()]

    def _has_lanes(self) -> bool:
        return True

    def _open_lane(self, opening: Opening, place: Any) -> Lane:
        documents = MixedLane(self, opening._replace(is_for_packing=True), place and place[0])
        return PackedLane(self._packing, documents, opening, place)

    def _lane_fit(self, is_for_packing: bool = False) -> Fit:
        return Fit.of_all([each._lane_fit() for each in self._packs])

    def _passes_at(self, place: list[Any]) -> Any:
        return super()._passes_at(place[0])
