"""What the tasks on the words or characters of a sentence have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, ClassVar

from torch import Tensor

from torchbucket.recipes._recipe import Recipe
from torchbucket.recipes.config._sections import LanguageSection, TaskSection
from torchbucket.recipes.language._builder import LanguageBuilder, labelled_blocks, numbered
from torchbucket.recipes.language._files import read_files
from torchbucket.recipes.language._formats import Block
from torchbucket.recipes.language._head import Encoder, LanguageHead
from torchbucket.recipes.language._padding import means, take
from torchbucket.recipes.language._sentences import (
    Sentence,
    SentenceBatch,
    Sentences,
    convert,
    read_unlabelled,
)
from torchbucket.recipes.language._tallies import Share, Tallies
from torchbucket.recipes.language._words import WordSplitter, characters
from torchbucket.storage import StoreConfig
from torchbucket.train import Counts, Task


class TokenHead(LanguageHead):
    """A task that labels the words or characters of a sentence.

    Attributes:
        is_spelt: The encoder reads characters, and a word is the mean of its own. So one pass
            serves both a segmenter and the tasks on the words that it finds.
        mean_length: Of the training sentences.
        companions: For joint training, the other tasks that have some of its training sentences:
            each one's head, its sentences by what the encoder reads, and the factor of its loss.
    """

    Settings: ClassVar[type[TaskSection]] = LanguageSection
    metrics: ClassVar[tuple[str, ...]]
    reads_text: ClassVar[bool] = False  # whether a sentence on each line can be training data

    @classmethod
    def build(cls, name: str, section: Any, builder: LanguageBuilder) -> tuple[Recipe, Task]:
        return builder.sentence_task(cls, name, section)

    def __init__(self, name: str, classes: Sequence[str], facts: Mapping[str, Any]) -> None:
        super().__init__(name, classes, facts)
        self.is_spelt, self.splitter = facts.get("is_spelt", False), WordSplitter(facts)
        self.read_unit = "character" if self.is_spelt else self.unit
        self.mean_length = 1.0
        self.companions: list[tuple[TokenHead, Mapping[tuple[str, ...], Sentence], float]] = []

    @classmethod
    @abstractmethod
    def annotate(cls, section: Any, unit: str, block: Block) -> Sentence:
        """A labelled file's sentence as this task learns it."""

    @classmethod
    def classes_of(cls, sentences: Sequence[Sentence]) -> list[str]:
        return sorted({tag for sentence in sentences for tag in sentence.tags})

    @classmethod
    def facts_of(cls, sentences: Sequence[Sentence]) -> dict[str, Any]:
        """What else it must remember of the training data."""
        return {}

    @abstractmethod
    def tally(self, found: Sequence[Sentence], wanted: Sequence[Sentence]) -> Tallies: ...

    def make_metrics(self) -> dict[str, Counts]:
        return {key: Share(key) for key in self.metrics}

    def metric_inputs(self, model: Any, batch: SentenceBatch) -> tuple[Tallies]:
        return (self.tally(self.decode(self.outputs(model, batch), batch), batch.sentences),)

    def reading(self, sentence: Sentence) -> tuple[str, ...]:
        """What the encoder is given."""
        tokens = sentence.tokens
        return tuple([c for word in tokens for c in _spelling(word)] if self.is_spelt else tokens)

    def encoded(self, encoder: Encoder, batch: SentenceBatch) -> Tensor:
        states = encoder.states(self.read_unit, list(map(self.reading, batch.sentences)))
        return self._by_token(states, batch)

    def count(self, model: Any, batch: SentenceBatch) -> float:
        """Training batches are by length, so their own counts would favour short sentences."""
        tokens = batch.tokens
        return self.mean_length * len(tokens) if model.training else sum(map(len, tokens))

    def loss(self, model: Any, batch: SentenceBatch) -> tuple[Tensor, float]:
        if not (model.training and self.companions):
            return super().loss(model, batch)
        states = model(readings := list(map(self.reading, batch.sentences)))
        total = self._loss_on(model, states, batch)
        starts = list(accumulate(map(len, readings), initial=0))
        for head, known, factor in self.companions:
            if shared := [n for n, reading in enumerate(readings) if reading in known]:
                rows = [row for n in shared for row in range(starts[n], starts[n + 1])]
                part = SentenceBatch([known[readings[n]] for n in shared])
                total = total + factor * head._loss_on(model, take(states, rows), part)
            else:  # under FSDP all ranks must have the same gradients
                total = total + 0 * sum(p.sum() for p in model.scorer(head.name).parameters())
        return total, self.count(model, batch)

    def read_labelled(self, settings: Any, encoding: str, config: StoreConfig | None) -> Task:
        unit = self.unit if self.is_segmenter or hasattr(settings, "unit") else "word"
        annotate, sentences = partial(self.annotate, settings, unit), list[Sentence]()
        for uri in settings.train:
            files = read_files(uri, settings.encoding or encoding, config)
            sentences += convert(labelled_blocks(type(self), files), annotate, uri)
        return self.task(
            train=Sentences(numbered(sentences, self.classes, ", ".join(settings.train)))
        )

    def read_inputs(self, source: Any, encoding: str, config: StoreConfig | None) -> Sentences:
        return read_unlabelled(
            source, encoding, self.facts.get("word_column"), self.classes, config
        )

    def predict(self, model: Any, batch: SentenceBatch) -> list[dict[str, Any]]:
        found = self.infer(encoder := Encoder(model), self.tokenized(encoder, batch.sentences))
        return [
            ({"text": s.text} if self.shows_text else {"words": list(s.tokens)})
            | self.findings(s, 0)
            for s in found
        ]

    def report(
        self, encoder: Encoder, sentences: Sequence[Sentence], starts: Sequence[int]
    ) -> list[dict[str, Any]]:
        own = sentences if self.unit == "word" else self.tokenized(encoder, sentences)
        return list(map(self.findings, self.infer(encoder, own), starts))

    def as_words(self, encoder: Encoder, sentences: Sequence[Sentence]) -> list[Sentence]:
        return self.tokenized(encoder, sentences)

    def tokenized(self, encoder: Encoder, sentences: Sequence[Sentence]) -> list[Sentence]:
        """Each with its tokens, and with a text in which they can be found."""
        between = " " * (self.unit == "word")
        written = [s._replace(text=s.text or between.join(s.tokens)) for s in sentences]
        if self.unit == "word" and self.lead and self.lead.is_segmenter:
            return self.lead.as_words(encoder, written)
        return list(map(self.by_rules, written))

    def by_rules(self, sentence: Sentence) -> Sentence:
        """With the tokens of its text, where those need no segmenter."""
        text, spaces = sentence.text, self.facts.get("spaces", False)
        if self.unit == "character":
            return sentence._replace(tokens=characters(text, spaces))
        return sentence._replace(tokens=sentence.tokens or self.splitter.split(text, sentence.kept))

    def infer(self, encoder: Encoder, sentences: Sequence[Sentence]) -> list[Sentence]:
        # An empty sentence has a stand-in, so that under FSDP every rank still calls the model.
        filled = SentenceBatch([s if s.tokens else Sentence(["."]) for s in sentences])
        found = self.decode(self.outputs_by(encoder, filled), filled)
        return [f if s.tokens else s for s, f in zip(sentences, found, strict=True)]

    def _loss_on(self, model: Any, states: Tensor, batch: SentenceBatch) -> Tensor:
        outputs = self.score(model.scorer(self.name), self._by_token(states, batch), batch)
        return self.label_loss(outputs, batch)

    def _by_token(self, states: Tensor, batch: SentenceBatch) -> Tensor:
        if not self.is_spelt:
            return states
        return means(states, [len(_spelling(word)) for words in batch.tokens for word in words])


def _spelling(word: str) -> list[str]:
    return characters(word) or [word]
