"""From a config's language tasks to `Task`s and their model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from torchbucket._errors import ConfigError, DataError
from torchbucket._util.progress import first_few, say
from torchbucket._util.ranks import find_ranks
from torchbucket.recipes._models import plain_name
from torchbucket.recipes._recipe import Builder
from torchbucket.recipes._valid_fraction import split_rows
from torchbucket.recipes.config._reading import validated
from torchbucket.recipes.config._sections import (
    BiLstmArguments,
    EntitySection,
    HuggingFaceArguments,
    LanguageSection,
    Section,
    TextSection,
    TrainingConfig,
)
from torchbucket.recipes.language._bilstm import build_vocabulary
from torchbucket.recipes.language._boundaries import sentence_spans
from torchbucket.recipes.language._files import TextFile, read_files
from torchbucket.recipes.language._formats import Block, read_blocks
from torchbucket.recipes.language._huggingface import count_pieces, read_pretrained
from torchbucket.recipes.language._sentences import UNKNOWN, Sentence, Sentences, convert
from torchbucket.recipes.language._teachers import CachingTeacher, with_teacher_labels
from torchbucket.recipes.language._words import punctuated, splitting_of
from torchbucket.storage import StoreConfig
from torchbucket.train import SPLITS, Task, described_names

if TYPE_CHECKING:
    from torchbucket.recipes.language._head import LanguageHead
    from torchbucket.recipes.language._token_head import TokenHead

SEGMENTATION = "word-segmentation"
_ARGUMENTS: dict[str, type[Section]] = {
    "bilstm": BiLstmArguments,
    "huggingface": HuggingFaceArguments,
}


class LanguageBuilder(Builder):
    """Reads the sentences of a config's language tasks, and describes the model they share.

    Attributes:
        has_pieces: Whether the encoder has a tokenizer of its own. Otherwise it needs a vocabulary.
        vocabularies: For each task, a function that gives a unit and training sentences in it.
    """

    def __init__(self, config: TrainingConfig, store: StoreConfig) -> None:
        super().__init__(config, store)
        self._arguments = validated(
            _ARGUMENTS[self.model_name], config.model.args, ["model", "args"]
        )
        self.has_pieces = self.model_name == "huggingface"
        self.vocabularies: list[Callable[[], tuple[str, Iterable[Sequence[str]]]]] = []
        self._segments = any(section.recipe == SEGMENTATION for section in config.tasks.values())
        self._files: dict[tuple[str, str], list[TextFile]] = {}  # tasks often share them
        self._trained: dict[TokenHead, Sequence[Sentence]] = {}
        self._caching_teachers: dict[str | None, CachingTeacher] = {}  # by URI
        self._scorers: dict[str, dict[str, int]] = {}

    def task(self, head: LanguageHead, section: TextSection, **data: Any) -> Task:
        """`data` has the splits, and perhaps `lengths`."""
        name, teacher = head.name, self.teachers.get(head.name)
        other: Any = teacher.head if teacher else head
        if (
            type(other) is not type(head)
            or other.classes != head.classes
            or other.unit != head.unit
        ):
            raise ConfigError(f"tasks.{name}.teacher must have the same recipe, classes and unit")
        self._scorers[name] = head.scorer_sizes()
        return head.task(
            **data,
            teacher=teacher.model if teacher else None,
            distill=partial(head.distill, section.temperature, other) if teacher else None,
        )

    def sentence_task(
        self, kind: type[TokenHead], name: str, section: LanguageSection
    ) -> tuple[TokenHead, Task]:
        if self.config.joint and section.teacher:
            raise ConfigError(f"tasks.{name}.teacher: a task with a teacher cannot be joint")
        splits, unit, fused = self._read_splits(kind, name, section)
        head = self._head(kind, name, section, unit, splits["train"], fused)
        splits = {key: numbered(own, head.classes, f"{key}/{name}") for key, own in splits.items()}
        splits["train"] += [s for uri in section.unlabelled for s in self._raw(head, section, uri)]
        lengths = [len(sentence.tokens) for sentence in splits["train"]]
        head.mean_length = sum(lengths) / len(lengths)
        counts = f"{len(lengths):,} sentences of {sum(lengths):,} {unit}s"
        classes = f"{len(head.classes):,} classes ({first_few(head.classes)})"
        say(f"{name}: {counts} to train on, in {classes}")
        self._trained[head] = splits["train"]
        self.vocabularies.append(lambda: (head.read_unit, map(head.reading, splits["train"])))
        datasets = {
            split: Sentences(sentences, has_own_files=self._has_own_files(section, split))
            for split, sentences in splits.items()
        }
        self._cache_teacher(name, section, splits["train"])
        if self.config.joint and self.has_pieces:  # for the others, it would change saved orders
            lengths = count_pieces(self._pretrained[0], map(head.reading, splits["train"]))
        task = self.task(head, section, **datasets, lengths=lengths)
        keys = ("loss", "distill", "metric_inputs") if section.unlabelled else ()
        own: Any = {
            key: partial(with_teacher_labels, self.teachers[name], getattr(task, key))
            for key in keys
        }
        return head, dataclasses.replace(task, **own)

    def describe_model(self, tasks: Sequence[Task]) -> dict[str, Any]:
        self._files.clear()
        if self.config.joint:
            self._join({task.name: task.weight for task in tasks})
        arguments = {"scorers": self._scorers, **self._arguments.model_dump()}
        if self.has_pieces:
            del arguments["encoder"], arguments["layers"]
            return {"name": self.model_name, "args": arguments | self._pretrained[0]}
        tokens: dict[str, list[Sequence[str]]] = {"word": [], "character": []}
        for unit, sentences in (give() for give in self.vocabularies):
            tokens[unit] += sentences
        vocabulary = build_vocabulary(tokens["word"], tokens["character"])
        return {"name": self.model_name, "args": {**arguments, "vocabulary": vocabulary}}

    def initialize(self, model: nn.Module) -> None:
        if self.has_pieces:
            pretrained, weights = model.get_submodule("encoder.pretrained"), self._pretrained[1]
            pretrained.load_state_dict({key: weights[key] for key in pretrained.state_dict()})
            weights.clear()

    @cached_property
    def _pretrained(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        arguments: Any = self._arguments
        return read_pretrained(arguments.encoder, arguments.layers, self.store)

    def _model_name(self) -> str:
        if (name := plain_name(self.config.model.name or "bilstm")) not in _ARGUMENTS:
            raise ConfigError(f"model.name: language tasks need {' or '.join(_ARGUMENTS)}")
        return name

    def _raw(self, head: TokenHead, section: LanguageSection, uri: str) -> Iterator[Sentence]:
        """The sentences of text files, with their tokens."""
        if head.unit == "word" and self._segments:
            raise ConfigError(f"tasks.{head.name}.unlabelled: its words would need the segmenter")
        for file in self._files_at(section, self.config.placed(uri)):
            spans = sentence_spans(file.text, head.splitter.known)
            yield from (head.by_rules(Sentence(text=file.text[start:end])) for start, end in spans)

    def _cache_teacher(
        self, name: str, section: LanguageSection, train: Sequence[Sentence]
    ) -> None:
        """Each rank then reads all sentences once, in place of its share in every epoch."""
        teacher = self.teachers.get(name)
        is_long = self.config.steps or self.config.epochs > find_ranks().world_size
        if teacher and is_long and (reading := getattr(teacher.head, "reading", None)):
            model = self._caching_teachers.setdefault(
                section.teacher, CachingTeacher(teacher.model)
            )
            model.expect(map(reading, train))
            self.teachers[name] = teacher._replace(model=model)

    def _join(self, weights: dict[str, float]) -> None:
        """A step of one task then trains all that have its sentences, in one pass."""
        known = {head: {head.reading(s): s for s in own} for head, own in self._trained.items()}
        shares = {head: weights[head.name] / head.mean_length for head in known}
        for head in filter(shares.get, known):
            head.companions = [
                (other, known[other], shares[other] / shares[head])
                for other in filter(shares.get, known)
                if other is not head and not known[head].keys().isdisjoint(known[other])
            ]

    @cached_property
    def _spells_words(self) -> bool:
        """Whether word tasks read characters, as beside a segmenter. A run stays as it began."""
        names = described_names(self.output, self.store) if self._segments else None
        return self._segments and (names is None or any(n.endswith(".is_spelt") for n in names))

    def _read_splits(
        self, kind: type[TokenHead], name: str, section: LanguageSection
    ) -> tuple[dict[str, list[Sentence]], str, list[tuple[str, ...]]]:
        """Also returns the unit, and the words that the training data writes as one."""
        fused: list[tuple[str, ...]] = []

        def read(split: str, unit: str) -> list[Sentence]:
            def annotate(block: Block) -> Sentence:
                sentence = kind.annotate(section, unit, block)
                fused.extend(block.fused_words(sentence.tokens) if split == "train" else ())
                return sentence

            uris = getattr(section, split)
            return [
                s
                for uri in uris
                for s in convert(labelled_blocks(kind, self._files_at(section, uri)), annotate, uri)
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
                self,
            )
            splits["train"], splits["valid"] = ([whole[row] for row in rows] for rows in parts)
        return splits, unit, fused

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

    def _head(
        self,
        kind: type[TokenHead],
        name: str,
        section: LanguageSection,
        unit: str,
        train: list[Sentence],
        fused: list[tuple[str, ...]],
    ) -> TokenHead:
        if len(tags := {tag for sentence in train for tag in sentence.tags}) < 2:
            but = f" but {tags.pop()!r}" if tags else ""
            raise DataError(f"tasks.{name}.train has no label{but}; is it labelled?")
        facts = section.model_dump(include={"recipe", "word_column"}, exclude_none=True)
        if unit == "word" and self._spells_words:
            facts["is_spelt"] = True
        if unit == "word" and not self._segments:
            words = [word for sentence in train for word in sentence.tokens]
            facts |= {"punctuated": punctuated(words), "splitting": splitting_of(words, fused)}
        if (
            unit == "character"
            and section.recipe != SEGMENTATION
            and any(" " in s.tokens for s in train)
        ):
            facts["spaces"] = True
        return kind(name, kind.classes_of(train), {**facts, "unit": unit, **kind.facts_of(train)})


def labelled_blocks(kind: type[TokenHead], files: Iterable[TextFile]) -> Iterator[Block]:
    for file in files:
        yield from read_blocks(file, may_be_text=kind.reads_text, labels=set("BMIES"))


def numbered(sentences: list[Sentence], labels: list[str], what: str) -> list[Sentence]:
    numbers = {label: number for number, label in enumerate(labels)}
    if unknown := sorted({tag for sentence in sentences for tag in sentence.tags} - set(labels)):
        say(
            f"{what} has labels that training lacks, and that no model can predict: "
            f"{first_few(unknown)}"
        )
    return [s._replace(labels=[numbers.get(tag, UNKNOWN) for tag in s.tags]) for s in sentences]
