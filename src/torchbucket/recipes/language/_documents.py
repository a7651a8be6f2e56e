"""Raw text in, and every task's results out, sentence by sentence.

Files are read, predicted and written a part at a time, so memory does not grow with their size.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import torch

from torchbucket import storage
from torchbucket._errors import ConfigError, DataError
from torchbucket._util.progress import Progress
from torchbucket.recipes._recipe import Recipe
from torchbucket.recipes.language._boundaries import sentence_spans
from torchbucket.recipes.language._conllu import Conllu
from torchbucket.recipes.language._dictionary import Dictionary
from torchbucket.recipes.language._files import TextFile, stream_files
from torchbucket.recipes.language._formats import read_blocks
from torchbucket.recipes.language._head import Encoder, LanguageHead
from torchbucket.recipes.language._sentences import (
    Sentence,
    convert,
    given_sentences,
    reading_inputs,
    unlabelled,
)
from torchbucket.recipes.language._text_rows import kind_of, read_texts
from torchbucket.recipes.language._token_head import TokenHead
from torchbucket.recipes.language._words import offsets, written
from torchbucket.storage import StoreConfig, Uri
from torchbucket.train import Table

_POOL = 32  # batches whose sentences are sorted by length together
_CHARACTERS_A_SENTENCE = 128  # a batch of longer ones has fewer
_LONGEST_PARAGRAPH, _LONGEST_BLOCK = 32_000, 16 << 20  # in characters
_MOST_WORDS = 5000  # of a given sentence


class _Found(NamedTuple):
    input: int | str  # its place in the list, its file, or its row of a table
    start: int
    sentence: Sentence


class Documents:
    """Predicts with several heads of one model."""

    def __init__(
        self, model: Any, heads: Sequence[LanguageHead], dictionary: Dictionary, batch_size: int
    ) -> None:
        self._model, self._heads, self._dictionary = model, heads, dictionary
        self._lead, self._batch_size = heads[0].lead or heads[0], batch_size
        self._known = self._lead.splitter.known if isinstance(self._lead, TokenHead) else ()

    def predict(
        self, inputs: Any, output: Uri | None, encoding: str, config: StoreConfig | None
    ) -> list[list[dict[str, Any]]]:
        """The sentences of each text or file. With `output`, they are its rows instead."""
        each: Iterable[tuple[int | str, Iterator[tuple[int, Sentence]]]]
        results: dict[int | str, list[dict[str, Any]]] = {}
        with contextlib.ExitStack() as stack:
            if isinstance(inputs, str | os.PathLike):
                stack.enter_context(reading_inputs(uri := os.fspath(inputs)))
                each = self._in_files(uri, encoding, config)
            else:
                each = enumerate(map(self._in_given, given_sentences(inputs)))

            def found() -> Iterator[_Found]:
                for name, sentences in each:
                    if output is None:
                        results.setdefault(name, [])
                    yield from (_Found(name, *placed) for placed in sentences)

            if output is not None:
                table = Conllu(self._heads) if _is_conllu(output) else Table(os.fspath(output))
                file = stack.enter_context(storage.open(output, "wb", config=config))
            waiting, bar = found(), stack.enter_context(Progress("Predicting sentences"))
            while pool := list(islice(waiting, _POOL * self._batch_size)):
                rows = self._rows(pool)
                if output is not None:
                    file.write(table.encode(rows))
                for row in rows if output is None else ():
                    results[row["input"]].append(row)
                bar.advance(len(rows))
        return list(results.values())

    def _in_given(self, given: Sentence) -> Iterator[tuple[int, Sentence]]:
        return iter([(0, self._written(given))]) if given.tokens else self._in_text([given.text])

    def _written(self, given: Sentence) -> Sentence:
        if len(given.tokens) > _MOST_WORDS:
            start = " ".join(given.tokens[:5])
            raise DataError(f"the sentence {start!r}... has over {_MOST_WORDS:,} words; divide it")
        return given._replace(text=written(given.tokens))

    def _in_files(
        self, uri: str, encoding: str, config: StoreConfig | None
    ) -> Iterator[tuple[str, Iterator[tuple[int, Sentence]]]]:
        """Each row of a table is a text by itself."""
        own = (head.facts for head in self._heads if "text_column" in head.facts)
        facts = next(own, {"text_column": "text"})
        for name, pieces in stream_files(uri, encoding, config):
            is_table = bool(kind_of(name))
            if name.lower().endswith(".tsv"):  # which may also have a word on each line
                pieces = chain([first := next(pieces, "")], pieces)
                header = facts.get("columns") or first.partition("\n")[0].split("\t")
                is_table = facts["text_column"].lower() in (c.strip(' "').lower() for c in header)
            if is_table:
                rows = enumerate(read_texts(name, facts, encoding, config), start=1)
                yield from ((f"{name}, row {n}", self._in_given(row)) for n, row in rows)
            else:
                yield name, self._in_file(name, pieces)

    def _in_file(self, uri: str, pieces: Iterator[str]) -> Iterator[tuple[int, Sentence]]:
        """A file with a word on each line has its sentences and words already."""
        first = TextFile(uri, next(pieces, ""))
        block = next(read_blocks(first, may_be_text=True, labels=self._lead.classes), None)
        if block is None or block.layout == "text":
            yield from self._in_text(chain([first.text], pieces))
            return
        make = partial(unlabelled, self._lead.facts.get("word_column"))
        for part in _whole_blocks(first, pieces):
            if blocks := list(read_blocks(part, may_be_text=False)):
                yield from ((0, self._written(s)) for s in convert(blocks, make, uri))

    def _in_text(self, pieces: Iterable[str]) -> Iterator[tuple[int, Sentence]]:
        text, shift = "", 0
        for piece in chain(pieces, [None]):
            if text:
                spans = list(sentence_spans(text, self._known, self._dictionary.find(text)))
                done = len(text) if piece is None else _settled(text, spans)
                for start, end in (span for span in spans if span[0] < done):
                    kept = self._dictionary.find(own := text[start:end])
                    yield shift + start, Sentence(text=own, kept=kept)
                text, shift = text[done:], shift + done
            text += piece or ""

    @torch.no_grad()
    def _rows(self, pool: Sequence[_Found]) -> list[dict[str, Any]]:
        rows: dict[int, dict[str, Any]] = {}
        order = sorted(range(len(pool)), key=lambda n: -len(pool[n].sentence.text))
        while order:
            longest = max(_CHARACTERS_A_SENTENCE, len(pool[order[0]].sentence.text))
            size = max(1, self._batch_size * _CHARACTERS_A_SENTENCE // longest)
            batch, order = order[:size], order[size:]
            rows.update(zip(batch, self._batch_rows([pool[n] for n in batch]), strict=True))
        return [rows[n] for n in range(len(pool))]

    def _batch_rows(self, batch: Sequence[_Found]) -> Iterator[dict[str, Any]]:
        encoder, starts = Encoder(self._model), [found.start for found in batch]
        sentences = self._lead.as_words(encoder, [found.sentence for found in batch])
        reports = {head.name: head.report(encoder, sentences, starts) for head in self._heads}
        for number, ((name, start, _), (words, text, *_)) in enumerate(
            zip(batch, sentences, strict=True)
        ):
            yield {
                "input": name,
                "start": start,
                "end": start + len(text),
                "text": text,
                "words": list(words),
                "offsets": [[start + a, start + b] for a, b in offsets(text, words)],
                "tasks": {task: report[number] for task, report in reports.items()},
            }


def heads_for_documents(
    heads: Mapping[str, Recipe | None], task: str | None, output: Uri | None
) -> list[LanguageHead]:
    """Those that this call of `predict` asks for, or none if it is for one task's plain results."""
    own = {
        name: head
        for name, head in heads.items()
        if isinstance(head, LanguageHead) and "pair_column" not in head.facts
    }
    if task == "all" and task not in heads:
        chosen = list(own.values())
    elif _is_conllu(output):
        chosen = [head for name, head in own.items() if task in (None, name)]
    else:
        return [head for head in own.values() if task is None and len(heads) > 1 and head.lead]
    if not chosen:
        raise ConfigError(
            f'CoNLL-U and the task "all" need tasks on sentences, not {task or list(heads)}'
        )
    return chosen


def _settled(text: str, spans: Sequence[tuple[int, int]]) -> int:
    """Where the text ends that no later text can divide differently.

    That is the start of the last paragraph, or near the end of a very long one.
    """
    if len(text) - (paragraph := text.rfind("\n\n") + 1) <= _LONGEST_PARAGRAPH:
        return paragraph
    tail = len(text) - _LONGEST_PARAGRAPH // 8
    return next((start for start, end in spans if end > tail), tail)


def _is_conllu(output: Uri | None) -> bool:
    return output is not None and os.fspath(output).lower().endswith(".conllu")


def _whole_blocks(part: TextFile, pieces: Iterable[str]) -> Iterator[TextFile]:
    """The file in parts that end at a blank line."""
    for piece in pieces:
        done, _, rest = part.text.rpartition("\n\n")
        if len(rest) > _LONGEST_BLOCK:
            raise DataError(f"{part.uri} has no blank line after line {part.first_line:,}")
        yield part._replace(text=done)
        lines = part.text.count("\n", 0, len(part.text) - len(rest))
        part = TextFile(part.uri, rest + piece, part.first_line + lines)
    yield part
