"""A teacher that reads each training sentence once, and labels those that have no labels."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchbucket.recipes._recipe import Teacher
from torchbucket.recipes.language._sentences import SentenceBatch

_MOST_BYTES = 1 << 30
_TOKENS_A_BLOCK = 2048

Reading = tuple[str, ...]


def with_teacher_labels(teacher: Teacher, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` once the teacher has labelled the raw sentences of its last argument.

    That argument is a batch, and only its raw sentences have a text.
    """
    *models, batch = arguments
    raw = SentenceBatch([sentence for sentence in batch.sentences if sentence.text])
    if raw.sentences:
        head: Any = teacher.head
        numbers = {label: number for number, label in enumerate(head.classes)}
        with torch.no_grad():
            found = head.decode(head.forward(teacher.model, raw), raw)
        made = (s._replace(labels=[numbers[tag] for tag in s.tags]) for s in found)
        batch = SentenceBatch([next(made) if s.text else s for s in batch.sentences])
    return function(*models, batch)


class CachingTeacher(nn.Module):
    """Keeps the encoder's states of each training sentence.

    Sentences are read in fixed blocks. In a batch their rounding would depend on the other
    sentences, and so on where the run was resumed.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self._tokens = model, 0
        self._blocks: dict[Reading, list[Reading]] = {}
        self._states: dict[Reading, Tensor] = {}

    def expect(self, readings: Iterable[Reading]) -> None:
        """These will be cached, as many as fit."""
        block: list[Reading] = []
        for reading in sorted(set(readings) - self._blocks.keys(), key=lambda r: (len(r), r)):
            if 4 * self.model.encoder.size * (self._tokens + len(reading)) > _MOST_BYTES:
                return
            block = block if len(block) * len(reading) < _TOKENS_A_BLOCK else []
            block.append(reading)
            self._blocks[reading], self._tokens = block, self._tokens + len(reading)

    def forward(self, sentences: Sequence[Sequence[str]]) -> Tensor:
        readings = list(map(tuple, sentences))
        for reading in readings:
            if reading in self._blocks and reading not in self._states:
                self._states |= self._read(self._blocks[reading])
        others = self._read([reading for reading in readings if reading not in self._states])
        rows = torch.cat([others[r] if r in others else self._states[r] for r in readings])
        return rows.to(next(self.model.parameters()).device)

    def scorer(self, task: str) -> Any:
        return self.model.scorer(task)

    def _read(self, readings: list[Reading]) -> dict[Reading, Tensor]:
        if not readings:
            return {}
        states = self.model(readings).float().cpu().split(list(map(len, readings)))
        return dict(zip(readings, states, strict=True))
