"""A tag for each token: parts of speech as they are, and words and entities as spans."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from itertools import accumulate, islice, pairwise
from typing import Any, ClassVar

from torch import Tensor
from torch.nn import functional

from torchbucket.recipes._recipe import soft_target_loss
from torchbucket.recipes.config._sections import EntitySection, TaggingSection
from torchbucket.recipes.language._formats import Block
from torchbucket.recipes.language._head import LanguageHead, label_numbers
from torchbucket.recipes.language._padding import groups_of
from torchbucket.recipes.language._sentences import Sentence, SentenceBatch
from torchbucket.recipes.language._spans import (
    Span,
    all_tags,
    best_tags,
    is_span_tag,
    spans_of,
    tags_of,
)
from torchbucket.recipes.language._tallies import Tallies
from torchbucket.recipes.language._words import characters, offsets

_LEAST_SPACED_SHARE = 0.02  # of words; beyond it, spaces separate syllables, as in Vietnamese
_WORD_TAG = re.compile("[BMIES](?i:-(cws|seg|w|word))?")


class TaggingHead(LanguageHead):
    Settings = TaggingSection
    metrics: ClassVar[tuple[str, ...]] = ("accuracy",)

    @classmethod
    def annotate(cls, section: TaggingSection, unit: str, block: Block) -> Sentence:
        return Sentence(block.words(section.word_column), tags=block.tags(section.tag_column))

    def forward(self, model: Any, batch: SentenceBatch) -> Tensor:
        return model.scorer(self.name)(model(batch.tokens)).float()  # type: ignore[no-any-return]

    def label_loss(self, outputs: Tensor, batch: SentenceBatch) -> Tensor:
        wanted = label_numbers(batch, outputs.device)
        return functional.cross_entropy(outputs, wanted, reduction="sum")

    def soft_loss(
        self, outputs: Tensor, teachers: Tensor, batch: SentenceBatch, temperature: float
    ) -> Tensor:
        return soft_target_loss(outputs, teachers, temperature)

    def decode(self, outputs: Tensor, batch: SentenceBatch) -> list[Sentence]:
        tags = (self.classes[number] for number in outputs.argmax(1).tolist())
        return [s._replace(tags=list(islice(tags, len(s.tokens)))) for s in batch.sentences]

    def tally(self, found: Sequence[Sentence], wanted: Sequence[Sentence]) -> Tallies:
        pairs = zip(found, wanted, strict=True)
        hits = [a == b for f, w in pairs for a, b in zip(f.tags, w.tags, strict=True)]
        return {"accuracy": (sum(hits), len(hits))}

    def result(self, sentence: Sentence) -> dict[str, Any]:
        return {"words": list(sentence.tokens), "tags": list(sentence.tags)}


class _SpanHead(TaggingHead):
    metrics = ("f1", "precision", "recall")

    def decode(self, outputs: Tensor, batch: SentenceBatch) -> list[Sentence]:
        scores, found = outputs.detach().cpu(), list(batch.sentences)
        for group in groups_of([len(tokens) for tokens in batch.tokens], scores.device):
            paths = best_tags(scores[group.rows].numpy(), group.lengths, self.classes)
            for member, path in zip(group.members, paths, strict=True):
                found[member] = found[member]._replace(tags=[self.classes[n] for n in path])
        return found

    def tally(self, found: Sequence[Sentence], wanted: Sequence[Sentence]) -> Tallies:
        ours, theirs = (
            {(number, span) for number, s in enumerate(side) for span in spans_of(s.tags)}
            for side in (found, wanted)
        )
        right = len(ours & theirs)
        return {
            "f1": (2 * right, len(ours) + len(theirs)),
            "precision": (right, len(ours)),
            "recall": (right, len(theirs)),
        }


class EntityHead(_SpanHead):
    Settings = EntitySection

    @classmethod
    def annotate(cls, section: TaggingSection, unit: str, block: Block) -> Sentence:
        words = block.words(section.word_column)
        spans = spans_of(_span_tags(block, section.tag_column, "O or B-PER"))
        if unit == "character":
            return _in_characters(words, spans)
        return Sentence(words, tags=tags_of(spans, len(words)))

    @classmethod
    def classes_of(cls, sentences: Sequence[Sentence]) -> list[str]:
        return ["O", *all_tags({tag[2:] for tag in super().classes_of(sentences) if tag != "O"})]

    def result(self, sentence: Sentence) -> dict[str, Any]:
        text, places, entities = sentence.text, offsets(sentence.text, sentence.tokens), []
        for span in spans_of(sentence.tags):
            start, end = places[span.start][0], places[span.end - 1][1]
            found = {"text": text[start:end], "label": span.label, "start": start, "end": end}
            entities.append(found)
        return {"text": text, "entities": entities}


class SegmentationHead(_SpanHead):
    reads_text = True

    @classmethod
    def annotate(cls, section: TaggingSection, unit: str, block: Block) -> Sentence:
        words = block.words(section.word_column)
        spans = [Span(index, index + 1) for index in range(len(words))]
        if section.tag_column or _has_word_tags(block, words):
            given = _span_tags(block, section.tag_column, "B, M, E or S")
            tags = ["S" if tag == "O" else tag for tag in given]
            spans = [Span(start, end) for start, end, _ in spans_of(tags)]
        spelt = ("".join(words[start:end]) for start, end, _ in spans)
        return _in_characters(words, spans)._replace(spaced=[w for w in spelt if w.split()[1:]])

    @classmethod
    def classes_of(cls, sentences: Sequence[Sentence]) -> list[str]:
        return all_tags([""])

    @classmethod
    def facts_of(cls, sentences: Sequence[Sentence]) -> dict[str, Any]:
        """`joins` says which spaces may lie inside a word: "any", or those between these pairs."""
        spaced = [word for sentence in sentences for word in sentence.spaced]
        words = sum(tag in "BS" for sentence in sentences for tag in sentence.tags)
        if len(spaced) >= _LEAST_SPACED_SHARE * words:
            return {"joins": "any"}
        pairs = {_pair(*pair) for word in spaced for pair in pairwise(word.split())}
        return {"joins": sorted(pairs)} if pairs else {}

    def result(self, sentence: Sentence) -> dict[str, Any]:
        text, places = sentence.text, offsets(sentence.text, sentence.tokens)
        spans = spans_of(sentence.tags)
        return {"words": [text[places[start][0] : places[end - 1][1]] for start, end, _ in spans]}

    def decode(self, outputs: Tensor, batch: SentenceBatch) -> list[Sentence]:
        """The model sees no spaces, so those of raw text are put in here, as rules.

        A word ends at a space, unless training had it go on there. Where most spaces may be inside
        words, they separate syllables, and no word starts between two letters of one.
        """
        joins = self.facts.get("joins", ())
        known, starts, inside, first = frozenset(joins), [], [], 0
        for sentence in batch.sentences:
            pieces, row = sentence.text.split(), first
            for before, piece in pairwise(["", *pieces]):
                if joins == "any":
                    pairs = enumerate(pairwise(piece), start=row + 1)
                    inside += [at for at, (a, b) in pairs if _is_letter(a) and _is_letter(b)]
                elif _pair(before, piece) not in known:
                    starts.append(row)
                row += len(piece)
            first += len(sentence.tokens)
        scores = outputs.clone()
        for rows, tags in [(starts, "IE"), (inside, "BS")]:
            for tag in tags:
                scores[rows, self.classes.index(tag)] = -1e9
        return super().decode(scores, batch)


def _pair(left: str, right: str) -> str:
    """Two pieces of text around a space, without case, outer punctuation or particular digits."""
    return re.sub(r"\d", "0", re.sub(r"^\W+(?=\w)|(?<=\w)\W+$", "", f"{left} {right}".lower()))


def _is_letter(character: str) -> bool:
    """Of an alphabet with case. Chinese words do start between any two characters."""
    return character.lower() != character.upper() or unicodedata.combining(character) > 0


def _has_word_tags(block: Block, words: Sequence[str]) -> bool:
    """Most of the lines are enough, so that a bad one is named and does not decide."""
    pairs = zip(words, block.rows, strict=False)
    tagged = sum(
        len(w) == 1 and len(row) > 1 and bool(_WORD_TAG.fullmatch(row[-1])) for w, row in pairs
    )
    return block.layout == "columns" and 2 * tagged > len(words)


def _span_tags(block: Block, column: int | None, example: str) -> list[str]:
    tags = block.tags(column)
    for row, tag in enumerate(tags):
        if not is_span_tag(tag):
            problem = f"expected a tag such as {example}, found {tag[:20]!r}"
            raise block.error(row, f"{problem}; tag_column chooses the column")
    return tags


def _in_characters(words: Sequence[str], spans: Sequence[Span]) -> Sentence:
    """Spaces are left out, as they are from raw text, unless one is a token by itself."""
    spelt = [characters(word) or [word] for word in words]
    starts = [0, *accumulate(map(len, spelt))]
    moved = [Span(starts[start], starts[end], label) for start, end, label in spans]
    return Sentence([c for word in spelt for c in word], tags=tags_of(moved, starts[-1]))
