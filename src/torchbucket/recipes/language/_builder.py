"""From a config's language tasks to `Task`s and their model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from torchbucket._errors import ConfigError, DataError
from torchbucket._util.progress import say
from torchbucket.recipes._models import plain_name
from torchbucket.recipes._recipe import Builder, some
from torchbucket.recipes._valid_fraction import split_rows
from torchbucket.recipes.config._reading import validated
from torchbucket.recipes.config._sections import (
    BiLstmArguments,
    EntitySection,
    HuggingFaceArguments,
    LanguageSection,
    Section,
    TrainingConfig,
)
from torchbucket.recipes.language._bilstm import build_vocabulary
from torchbucket.recipes.language._files import TextFile, read_files
from torchbucket.recipes.language._formats import Block, read_blocks
from torchbucket.recipes.language._huggingface import read_pretrained
from torchbucket.recipes.language._sentences import UNKNOWN, Sentence, Sentences, convert
from torchbucket.recipes.language._tallies import Share
from torchbucket.recipes.language._words import punctuated
from torchbucket.storage import StoreConfig
from torchbucket.train import SPLITS, Task

if TYPE_CHECKING:
    from torchbucket.recipes.language._head import LanguageHead

SEGMENTATION = "word-segmentation"
_ARGUMENTS: dict[str, type[Section]] = {
    "bilstm": BiLstmArguments,
    "huggingface": HuggingFaceArguments,
}


class LanguageBuilder(Builder):
    def __init__(self, config: TrainingConfig, store: StoreConfig) -> None:
        super().__init__(config, store)
        self._arguments = validated(
            _ARGUMENTS[self.model_name], config.model.args, ["model", "args"]
        )
        self._segments = any(section.recipe == SEGMENTATION for section in config.tasks.values())
        self._files: dict[tuple[str, str], list[TextFile]] = {}  # tasks often share them
        self._tokens: dict[str, list[Sequence[str]]] = {"word": [], "character": []}
        self._scorers: dict[str, dict[str, int]] = {}
        self._weights: dict[str, Tensor] = {}

    def task(
        self, kind: type[LanguageHead], name: str, section: LanguageSection
    ) -> tuple[LanguageHead, Task]:
        splits, unit = self._read_splits(kind, name, section)
        train, teacher = splits["train"], self.teachers.get(name)
        head = self._head(kind, name, section, unit, train)
        self._tokens[unit] += [sentence.tokens for sentence in train]
        self._scorers[name] = head.scorer_sizes()
        lengths = [len(sentence.tokens) for sentence in train]
        counts = f"{len(train):,} sentences of {sum(lengths):,} {unit}s"
        classes = f"{len(head.classes):,} classes ({some(head.classes)})"
        say(f"{name}: {counts} to train on, in {classes}")
        other, mean_length = teacher.head if teacher else head, sum(lengths) / len(lengths)
        if type(other) is not type(head) or (other.classes, other.unit) != (head.classes, unit):
            raise ConfigError(f"tasks.{name}.teacher must have the same recipe, classes and unit")
        distill = partial(head.distill, mean_length, section.temperature, other)
        datasets: dict[str, Any] = {
            split: Sentences(
                _numbered(sentences, head.classes, f"{split}/{name}"),
                has_own_files=self._has_own_files(section, split),
            )
            for split, sentences in splits.items()
        }
        return head, Task(
            name,
            **datasets,
            loss=partial(head.loss, mean_length),
            collate_fn=head.collate_fn,
            lengths=lengths,
            metrics={key: Share(key) for key in head.metrics},
            metric_inputs=head.metric_inputs,
            classes=head.classes,
            model_inputs=_refuse_onnx,
            predict=head.predict,
            teacher=teacher.model if teacher else None,
            distill=distill if teacher else None,
        )

    def describe_model(self, tasks: Sequence[Task]) -> dict[str, Any]:
        self._files.clear()
        arguments = {"scorers": self._scorers, **self._arguments.model_dump()}
        if self.model_name == "bilstm":
            vocabulary = build_vocabulary(self._tokens["word"], self._tokens["character"])
            return {"name": self.model_name, "args": {**arguments, "vocabulary": vocabulary}}
        encoder, self._weights = read_pretrained(arguments.pop("encoder"), self.store)
        return {"name": self.model_name, "args": arguments | encoder}

    def initialize(self, model: nn.Module) -> None:
        if self._weights:
            model.get_submodule("encoder.pretrained").load_state_dict(self._weights)
            self._weights = {}

    def _model_name(self) -> str:
        if (name := plain_name(self.config.model.name or "bilstm")) not in _ARGUMENTS:
            raise ConfigError(f"model.name: language tasks need {' or '.join(_ARGUMENTS)}")
        return name

    def _read_splits(
        self, kind: type[LanguageHead], name: str, section: LanguageSection
    ) -> tuple[dict[str, list[Sentence]], str]:
        """Also returns the unit."""

        def read(split: str, unit: str) -> list[Sentence]:
            annotate = partial(kind.annotate, section, unit)
            uris = getattr(section, split)
            return [
                s for uri in uris for s in convert(self._blocks(kind, section, uri), annotate, uri)
            ]

        unit = "character" if section.recipe == SEGMENTATION else None
        if isinstance(section, EntitySection):
            unit = section.unit or ("character" if self._segments else None)
        splits = {key: read(key, unit or "word") for key in SPLITS if getattr(section, key)}
        if unit is None:
            tokens = (t for part in splits["train"] for t in part.tokens)
            unit = "character" if all(len(token) == 1 for token in tokens) else "word"
        if fraction := section.valid_fraction:
            whole = splits["train"]
            parts = split_rows(
                name,
                Sentences(whole),
                lambda rows: Sentences(whole[row] for row in rows),
                [sentence.tags for sentence in whole],
                fraction,
                self.config.seed,
                self.record,
            )
            splits["train"], splits["valid"] = ([whole[row] for row in rows] for rows in parts)
        return splits, unit

    def _has_own_files(self, section: LanguageSection, split: str) -> bool:
        own, train = (
            {file.uri for uri in uris for file in self._files_at(section, uri)}
            for uris in (getattr(section, split), section.train)
        )
        return bool(own) and own.isdisjoint(train)

    def _files_at(self, section: LanguageSection, uri: str) -> list[TextFile]:
        key = uri, section.encoding or self.config.encoding
        if key not in self._files:
            self._files[key] = read_files(*key, self.store)
        return self._files[key]

    def _blocks(
        self, kind: type[LanguageHead], section: LanguageSection, uri: str
    ) -> Iterator[Block]:
        for file in self._files_at(section, uri):
            yield from read_blocks(file, may_be_text=kind.reads_text, labels=set("BMIES"))

    def _head(
        self,
        kind: type[LanguageHead],
        name: str,
        section: LanguageSection,
        unit: str,
        train: list[Sentence],
    ) -> LanguageHead:
        if len(tags := {tag for sentence in train for tag in sentence.tags}) < 2:
            raise DataError(f"tasks.{name}.train has no label but {tags.pop()!r}; is it labelled?")
        facts = section.model_dump(include={"recipe", "word_column"}, exclude_none=True)
        if unit == "word" and not self._segments:
            facts["punctuated"] = punctuated({word for s in train for word in s.tokens})
        if (
            unit == "character"
            and section.recipe != SEGMENTATION
            and any(" " in s.tokens for s in train)
        ):
            facts["spaces"] = True
        return kind(name, kind.classes_of(train), {**facts, "unit": unit, **kind.facts_of(train)})


def _numbered(sentences: list[Sentence], labels: list[str], what: str) -> Iterator[Sentence]:
    numbers = {label: number for number, label in enumerate(labels)}
    if unknown := sorted({tag for sentence in sentences for tag in sentence.tags} - set(labels)):
        say(
            f"{what} has labels that training lacks, and that no model can predict: {some(unknown)}"
        )
    return (s._replace(labels=[numbers.get(tag, UNKNOWN) for tag in s.tags]) for s in sentences)


def _refuse_onnx(batch: Any) -> tuple[Any, ...]:
    raise ConfigError(
        "a language model cannot be exported to ONNX, since its tokenizer and decoding are Python "
        "code; deploy without ONNX, and use tb.load_model"
    )
