"""What the four language tasks have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchbucket.recipes._recipe import Recipe
from torchbucket.recipes.config._sections import LanguageSection, TaskSection
from torchbucket.recipes.language._builder import SEGMENTATION, LanguageBuilder
from torchbucket.recipes.language._formats import Block
from torchbucket.recipes.language._sentences import (
    Sentence,
    SentenceBatch,
    Sentences,
    read_unlabelled,
)
from torchbucket.recipes.language._tallies import Tallies
from torchbucket.recipes.language._words import characters, split_words
from torchbucket.storage import StoreConfig
from torchbucket.train import Task


class LanguageHead(Recipe):
    """Its tokens are words or characters, as `unit` says."""

    Settings: ClassVar[type[TaskSection]] = LanguageSection
    builder, collate_fn = LanguageBuilder, SentenceBatch
    metrics: ClassVar[tuple[str, ...]]
    reads_text: ClassVar[bool] = False  # whether a sentence on each line can be training data

    @classmethod
    def build(cls, name: str, section: Any, builder: LanguageBuilder) -> tuple[Recipe, Task]:
        return builder.task(cls, name, section)

    def __init__(self, name: str, classes: Sequence[str], facts: Mapping[str, Any]) -> None:
        super().__init__(name, classes, facts)
        self.unit: str = facts["unit"]
        self._segmenter: Recipe | None = None
        self._punctuated = frozenset(facts.get("punctuated", ()))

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

    def scorer_sizes(self) -> dict[str, int]:
        return {"labels": len(self.classes)}

    @abstractmethod
    def label_loss(self, outputs: Any, batch: SentenceBatch) -> Tensor:
        """The sum over all tokens; so is `soft_loss`."""

    @abstractmethod
    def soft_loss(
        self, outputs: Any, teachers: Any, batch: SentenceBatch, temperature: float
    ) -> Tensor: ...

    @abstractmethod
    def decode(self, outputs: Any, batch: SentenceBatch) -> list[Sentence]:
        """The batch's sentences with the model's answers in place of their own."""

    @abstractmethod
    def tally(self, found: Sequence[Sentence], wanted: Sequence[Sentence]) -> Tallies: ...

    @abstractmethod
    def result(self, sentence: Sentence) -> dict[str, Any]:
        """A decoded sentence as `predict` gives it."""

    def meet(self, heads: Iterable[Recipe]) -> None:
        self._segmenter = next((h for h in heads if h.facts["recipe"] == SEGMENTATION), None)

    def read_inputs(self, source: Any, encoding: str, config: StoreConfig | None) -> Sentences:
        return read_unlabelled(
            source, encoding, self.facts.get("word_column"), self.classes, config
        )

    def loss(self, mean_length: float, model: Any, batch: SentenceBatch) -> tuple[Tensor, float]:
        total = self.label_loss(self.outputs(model, batch), batch)
        return total, _count(mean_length, model, batch)

    def distill(
        self,
        mean_length: float,
        temperature: float,
        other: Recipe,
        model: Any,
        teacher: Any,
        batch: SentenceBatch,
    ) -> tuple[tuple[Tensor, float], tuple[Tensor, float]]:
        outputs, count = self.forward(model, batch), _count(mean_length, model, batch)
        soft = self.soft_loss(outputs, other.forward(teacher, batch), batch, temperature)
        return (soft, count), (self.label_loss(outputs, batch), count)

    def metric_inputs(self, model: Any, batch: SentenceBatch) -> tuple[Tallies]:
        return (self.tally(self.decode(self.outputs(model, batch), batch), batch.sentences),)

    def predict(self, model: Any, batch: SentenceBatch) -> list[dict[str, Any]]:
        sentences = self._tokenized(model, batch.sentences)
        # An empty sentence has a stand-in, so that under FSDP every rank still calls the model.
        filled = SentenceBatch([s if s.tokens else Sentence(["."]) for s in sentences])
        found = self.decode(self.forward(model, filled), filled)
        return [self.result(f if s.tokens else s) for s, f in zip(sentences, found, strict=True)]

    def _tokenized(self, model: Any, sentences: list[Sentence]) -> list[Sentence]:
        """Each with its tokens, and with a text in which they can be found."""
        if self.unit == "character":
            texts = [sentence.text or "".join(sentence.tokens) for sentence in sentences]
            spaces = self.facts.get("spaces", False)
            return [Sentence(characters(text, spaces), text) for text in texts]
        if self._segmenter:
            raw = SentenceBatch([Sentence(text=sentence.text) for sentence in sentences])
            split = [result["words"] for result in self._segmenter.predict(model, raw)]
        else:
            split = [split_words(sentence.text, self._punctuated) for sentence in sentences]
        return [
            Sentence(sentence.tokens or words, sentence.text or " ".join(sentence.tokens))
            for sentence, words in zip(sentences, split, strict=True)
        ]


def label_numbers(batch: SentenceBatch, device: torch.device) -> Tensor:
    return torch.tensor([n for sentence in batch.sentences for n in sentence.labels], device=device)


def _count(mean_length: float, model: Any, batch: SentenceBatch) -> float:
    """Training batches are by length: their own counts would favour words of short sentences."""
    return mean_length * len(batch.sentences) if model.training else sum(map(len, batch.tokens))
