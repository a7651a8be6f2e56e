"""What all language tasks have in common: one encoder, and a scorer above it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchbucket.recipes._recipe import ReadyRecipe, Recipe
from torchbucket.recipes.language._builder import SEGMENTATION, LanguageBuilder
from torchbucket.recipes.language._sentences import Sentence, SentenceBatch
from torchbucket.train import Counts, Task

Tokens = Sequence[Sequence[str]]  # of each sentence


class Encoder:
    """The model, which reads the same tokens only once however many tasks ask."""

    def __init__(self, model: Any) -> None:
        self.model, self._states = model, dict[Any, Tensor]()

    def states(self, unit: str, tokens: Tokens) -> Tensor:
        # Words and characters may be the same by chance, and ranks must call the model alike.
        if (key := (unit, *map(tuple, tokens))) not in self._states:
            self._states[key] = self.model(tokens)
        return self._states[key]


class LanguageHead(ReadyRecipe):
    """A task with a scorer of its own above the shared encoder.

    Attributes:
        unit: What its tokens are: "word" or "character". It is "text" for a whole text's label.
        lead: The head that divides text into words for this model, if one can.
        shows_text: Whether a result of `predict` starts with the text, or with the words.
    """

    builder, collate_fn = LanguageBuilder, SentenceBatch
    shows_text: ClassVar[bool] = False

    def __init__(self, name: str, classes: Sequence[str], facts: Mapping[str, Any]) -> None:
        super().__init__(name, classes, facts)
        self.unit: str = facts["unit"]
        self.lead: LanguageHead | None = None

    def meet(self, heads: Iterable[Recipe]) -> None:
        own = [head for head in heads if isinstance(head, LanguageHead) and head.unit != "text"]
        self.lead = min(own, key=lambda h: (not h.is_segmenter, h.unit != "word"), default=None)

    @property
    def is_segmenter(self) -> bool:
        return bool(self.facts["recipe"] == SEGMENTATION)

    def example_inputs(self) -> tuple[Any, ...]:
        return ()  # the model has its own

    def task(self, **more: Any) -> Task:
        return Task(
            self.name,
            loss=self.loss,
            collate_fn=self.collate_fn,
            metrics=self.make_metrics(),
            metric_inputs=self.metric_inputs,
            classes=self.classes,
            predict=self.predict,
            **more,
        )

    def scorer_sizes(self) -> dict[str, int]:
        return {"labels": len(self.classes)}

    @abstractmethod
    def make_metrics(self) -> dict[str, Counts]: ...

    @abstractmethod
    def metric_inputs(self, model: Any, batch: SentenceBatch) -> tuple[Any, ...]: ...

    @abstractmethod
    def encoded(self, encoder: Encoder, batch: SentenceBatch) -> Tensor:
        """The rows that `score` takes."""

    @abstractmethod
    def score(self, scorer: Any, states: Tensor, batch: SentenceBatch) -> Any: ...

    @abstractmethod
    def label_loss(self, outputs: Any, batch: SentenceBatch) -> Tensor:
        """The sum over the batch; so is `soft_loss`."""

    @abstractmethod
    def soft_loss(
        self, outputs: Any, teachers: Any, batch: SentenceBatch, temperature: float
    ) -> Tensor: ...

    @abstractmethod
    def count(self, model: Any, batch: SentenceBatch) -> float:
        """What the losses are divided by."""

    @abstractmethod
    def decode(self, outputs: Any, batch: SentenceBatch) -> list[Sentence]:
        """The batch's sentences with the model's answers in place of their own."""

    @abstractmethod
    def findings(self, sentence: Sentence, start: int) -> dict[str, Any]:
        """A decoded sentence's answers. Its text is at the character `start` of the input."""

    @abstractmethod
    def as_words(self, encoder: Encoder, sentences: Sequence[Sentence]) -> list[Sentence]:
        """Each with its words, which may be given, and with a text in which they can be found."""

    @abstractmethod
    def report(
        self, encoder: Encoder, sentences: Sequence[Sentence], starts: Sequence[int]
    ) -> list[dict[str, Any]]:
        """The findings for sentences that the lead has divided into words."""

    def forward(self, model: Any, batch: SentenceBatch) -> Any:
        return self.outputs_by(Encoder(model), batch)

    def outputs_by(self, encoder: Encoder, batch: SentenceBatch) -> Any:
        return self.score(encoder.model.scorer(self.name), self.encoded(encoder, batch), batch)

    def loss(self, model: Any, batch: SentenceBatch) -> tuple[Tensor, float]:
        return self.label_loss(self.outputs(model, batch), batch), self.count(model, batch)

    def distill(
        self, temperature: float, other: ReadyRecipe, model: Any, teacher: Any, batch: SentenceBatch
    ) -> tuple[tuple[Tensor, float], tuple[Tensor, float]]:
        outputs, count = self.forward(model, batch), self.count(model, batch)
        soft = self.soft_loss(outputs, other.forward(teacher, batch), batch, temperature)
        return (soft, count), (self.label_loss(outputs, batch), count)


def label_numbers(batch: SentenceBatch, device: torch.device) -> Tensor:
    numbers = [number for sentence in batch.sentences for number in sentence.labels]
    return torch.tensor(numbers, dtype=torch.int64, device=device)
