"""Sentences in memory, as a dataset."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from torchbucket._errors import ConfigError, DataError, NotFoundError
from torchbucket.recipes.language._files import read_files
from torchbucket.recipes.language._formats import Block, read_blocks
from torchbucket.storage import StoreConfig

UNKNOWN = -100  # a label that training did not have; torch's losses ignore this number
BETWEEN_TEXTS = ""  # the token between the two texts of a pair; no word is empty
_MOST_NAMED = 10  # bad lines


class Sentence(NamedTuple):
    """A sample of any language task. Each task fills only some of the fields.

    Attributes:
        tokens: Words or characters. Raw text has none yet.
        tags: One for each token; in a graph for each arc; for roles, each predicate's in turn.
        heads: The number of each word's head, from 1; the root's is 0. In a graph, each arc's.
        dependents: In a graph, the number of each arc's word.
        predicates: Their places among the words, from 0. None if they are still to be found.
        spaced: For segmentation, the words that have a space in them.
        kept: Where the words of a user's dictionary start and end in `text`.
        pair: A second text, to be classified together with the first.
        labels: The numbers of the tags. `check` counts a sample's last field.
    """

    tokens: Sequence[str] = ()
    text: str = ""
    tags: Sequence[str] = ()
    heads: Sequence[int] = ()
    dependents: Sequence[int] | None = None
    predicates: Sequence[int] | None = None
    spaced: Sequence[str] = ()
    kept: Sequence[tuple[int, int]] = ()
    pair: str = ""
    probability: float = 0.0
    labels: Sequence[int] = ()


@dataclass(frozen=True)
class SentenceBatch:
    """It stays text: a teacher and its student each have their own vocabulary."""

    sentences: list[Sentence]

    @property
    def tokens(self) -> list[Sequence[str]]:
        return [sentence.tokens for sentence in self.sentences]


class Sentences(Dataset[Sentence]):
    """A dataset in which a sample's name is its text.

    With `has_own_files`, a sentence does not count as overlapping the training data even if that
    has the same one, as it will have "Thank you."
    """

    def __init__(self, sentences: Iterable[Sentence], *, has_own_files: bool = False) -> None:
        self._sentences = list(sentences)
        self._root = "another sentence " if has_own_files else "the sentence "

    def __len__(self) -> int:
        return len(self._sentences)

    def __getitem__(self, index: int) -> Sentence:
        return self._sentences[index]

    def fingerprint(self) -> str:
        """Of the content, so that neither the files' names nor their encoding count."""
        return self._digest

    def _sample_names(self, rows: Iterable[int]) -> Iterator[str]:
        """Without spaces, so that tasks on words and on characters split their sentences alike."""
        return ("".join("".join(self._sentences[row].tokens).split()) for row in rows)

    @cached_property
    def _digest(self) -> str:
        rows = [
            (s.tokens, s.text, s.tags, s.heads, *filter(None, [s.dependents, s.predicates]))
            for s in self._sentences
        ]
        return hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:32]


def convert(blocks: Iterable[Block], make: Callable[[Block], Sentence], uri: str) -> list[Sentence]:
    """Raises one error for all bad lines, so that they can be mended in one go."""
    sentences, problems = [], []
    for block in blocks:
        try:
            if block.problem:
                raise block.problem
            sentences.append(make(block))
        except DataError as error:
            problems.append(str(error))
    if problems:
        more = [f"and {len(problems) - _MOST_NAMED:,} more"] * (len(problems) > _MOST_NAMED)
        raise DataError("\n".join(problems[:_MOST_NAMED] + more))
    if not sentences:
        raise DataError(f"{uri} has no sentences")
    return sentences


def read_unlabelled(
    source: Any,
    encoding: str,
    word_column: int | None,
    labels: Collection[str],
    config: StoreConfig | None,
) -> Sentences:
    """From a URI, or from a list in which each sentence is text or a list of words."""
    if not isinstance(source, str | os.PathLike):
        return Sentences(given_sentences(source))
    with reading_inputs(uri := os.fspath(source)):
        files = read_files(uri, encoding, config)
    blocks = (b for file in files for b in read_blocks(file, may_be_text=True, labels=labels))
    return Sentences(convert(blocks, partial(unlabelled, word_column), uri))


def unlabelled(word_column: int | None, block: Block) -> Sentence:
    if block.layout == "text":
        return Sentence(text=block.rows[0][0])
    return Sentence(block.words(word_column))


@contextlib.contextmanager
def reading_inputs(uri: str) -> Iterator[None]:
    try:
        yield
    except NotFoundError as error:
        if "/" in uri:
            raise
        raise NotFoundError(f"{error}. If that is a sentence, put it in a list") from error


def given_sentences(source: Any) -> Iterator[Sentence]:
    if not isinstance(source, Sequence):
        raise ConfigError(f"inputs must be a URI or a list of sentences, not {type(source)}")
    for number, given in enumerate(source):
        if isinstance(given, str):
            yield Sentence(text=given)
        elif isinstance(given, Sequence) and all(isinstance(w, str) and w for w in given):
            yield Sentence(list(given))
        else:
            raise ConfigError(
                f"sentence {number} must be text or a list of words, not {given!r:.80}"
            )
