"""Text classification: one label for a text, or for a pair of texts."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchbucket._util.progress import first_few, say
from torchbucket.data import Loader
from torchbucket.recipes._recipe import Recipe, soft_target_loss
from torchbucket.recipes.config._sections import TextClassSection
from torchbucket.recipes.language._builder import LanguageBuilder
from torchbucket.recipes.language._head import Encoder, LanguageHead, label_numbers
from torchbucket.recipes.language._padding import means
from torchbucket.recipes.language._sentences import BETWEEN_TEXTS, Sentence, SentenceBatch
from torchbucket.recipes.language._text_rows import read_labelled, read_scored, read_texts
from torchbucket.recipes.language._token_head import TokenHead
from torchbucket.recipes.language._words import UNSPACED, characters
from torchbucket.storage import StoreConfig
from torchbucket.train import Counts, Task, class_metrics

_FACTS = {"text_column", "pair_column", "columns", "max_characters"}
_TOKEN = re.compile(rf"[^\W{UNSPACED}]+|\S")
_VOCABULARY_CHARACTERS = 10_000_000  # of a sample of the texts


class TextClassHead(LanguageHead):
    Settings, shows_text = TextClassSection, True

    @classmethod
    def build(cls, name: str, section: Any, builder: LanguageBuilder) -> tuple[Recipe, Task]:
        splits, classes = read_labelled(name, section, builder)
        count, listed = len(splits["train"]), first_few(classes)
        say(f"{name}: {count:,} texts to train on, in {len(classes):,} classes ({listed})")
        facts = section.model_dump(include=_FACTS, exclude_none=True)
        head = cls(name, classes, {**facts, "unit": "text", "has_pieces": builder.has_pieces})
        builder.vocabularies.append(partial(head._vocabulary, splits["train"]))
        return head, builder.task(head, section, **splits)

    def scorer_sizes(self) -> dict[str, int]:
        return {"labels": len(self.classes), "parts": 4 if self.is_for_pairs else 1}

    @property
    def is_for_pairs(self) -> bool:
        return "pair_column" in self.facts

    def make_metrics(self) -> dict[str, Counts]:
        return class_metrics(self.classes)

    def metric_inputs(self, model: Any, batch: SentenceBatch) -> tuple[Tensor, Tensor]:
        return (scores := self.outputs(model, batch)), label_numbers(batch, scores.device)

    def encoded(self, encoder: Encoder, batch: SentenceBatch) -> Tensor:
        """The mean over each text. A pair is read as one, and its two means are compared."""
        if not self.is_for_pairs:
            tokens = [self._tokens(s.text, s.tokens) for s in batch.sentences]
            return means(encoder.states(self._read_unit, tokens), list(map(len, tokens)))
        parts = [
            (self._tokens(s.text), [BETWEEN_TEXTS], self._tokens(s.pair)) for s in batch.sentences
        ]
        states = encoder.states(self._read_unit, [[*a, *b, *c] for a, b, c in parts])
        pooled = means(states, [len(part) for three in parts for part in three])
        first, second = pooled[::3], pooled[2::3]
        return torch.cat([first, second, (first - second).abs(), first * second], 1)

    def score(self, scorer: Any, states: Tensor, batch: SentenceBatch) -> Tensor:
        return scorer(states).float()  # type: ignore[no-any-return]

    def label_loss(self, outputs: Tensor, batch: SentenceBatch) -> Tensor:
        wanted = label_numbers(batch, outputs.device)
        return functional.cross_entropy(outputs, wanted, reduction="sum")

    def soft_loss(
        self, outputs: Tensor, teachers: Tensor, batch: SentenceBatch, temperature: float
    ) -> Tensor:
        return soft_target_loss(outputs, teachers, temperature)

    def count(self, model: Any, batch: SentenceBatch) -> float:
        return len(batch.sentences)

    def decode(self, outputs: Tensor, batch: SentenceBatch) -> list[Sentence]:
        chances, numbers = (part.tolist() for part in outputs.softmax(1).max(1))
        return [
            sentence._replace(tags=[self.classes[number]], probability=round(chance, 6))
            for sentence, number, chance in zip(batch.sentences, numbers, chances, strict=True)
        ]

    def findings(self, sentence: Sentence, start: int) -> dict[str, Any]:
        return {"label": sentence.tags[0], "probability": sentence.probability}

    def read_labelled(self, settings: Any, encoding: str, config: StoreConfig | None) -> Task:
        return self.task(train=read_scored(settings, self.classes, encoding, config))

    def read_inputs(self, source: Any, encoding: str, config: StoreConfig | None) -> Any:
        return read_texts(source, self.facts, encoding, config)

    def predict(self, model: Any, batch: SentenceBatch) -> list[dict[str, Any]]:
        return [
            {"text": s.text} | ({"pair": s.pair} if self.is_for_pairs else {}) | self.findings(s, 0)
            for s in self.decode(self.forward(model, batch), batch)
        ]

    def as_words(self, encoder: Encoder, sentences: Sequence[Sentence]) -> list[Sentence]:
        return [s._replace(tokens=s.tokens or self._tokens(s.text)) for s in sentences]

    def report(
        self, encoder: Encoder, sentences: Sequence[Sentence], starts: Sequence[int]
    ) -> list[dict[str, Any]]:
        batch = SentenceBatch(list(sentences))
        return list(map(self.findings, self.decode(self.outputs_by(encoder, batch), batch), starts))

    @property
    def _read_unit(self) -> str:
        return self.lead.unit if self.lead else "word"

    def _tokens(self, text: str, words: Sequence[str] = ()) -> Sequence[str]:
        """Those of the model's other tasks, so that one pass can serve all."""
        text = text[: self.facts["max_characters"]]
        if self._read_unit == "character":
            tokens: Sequence[str] = characters(text)
        elif isinstance(self.lead, TokenHead):
            tokens = words or self.lead.splitter.split(text)
        else:  # a tokenizer of pieces finds them best in the text as it is
            tokens = words or (text.split() if self.facts["has_pieces"] else _TOKEN.findall(text))
        return tokens or ["."]

    def _vocabulary(self, train: Any) -> tuple[str, Iterable[Sequence[str]]]:
        def sample() -> Iterator[Sequence[str]]:
            left, alone = _VOCABULARY_CHARACTERS, {"rank": 0, "world_size": 1}
            options: Any = {"shuffle": True, "seed": 0, "max_bad_samples": len(train), **alone}
            for batch in Loader(train, batch_size=256, collate_fn=list, **options):
                for text in (text for s in batch for text in (s.text, s.pair) if text):
                    yield self._tokens(text)
                    left -= min(len(text), self.facts["max_characters"])
                if left <= 0:
                    return

        return self._read_unit, sample()
