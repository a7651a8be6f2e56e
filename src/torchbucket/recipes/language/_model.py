"""One encoder, and a scorer on top of it for each task."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchbucket._errors import ConfigError
from torchbucket.recipes.language._bilstm import BiLstm
from torchbucket.recipes.language._huggingface import HuggingFaceEncoder
from torchbucket.recipes.language._padding import Group, take

Scorers = Mapping[str, Mapping[str, int]]


class LanguageModel(nn.Module):
    """Called with sentences of one or more tokens, it gives a row of `encoder.size` for each token.

    Args:
        scorers: By task, the number of `labels`; for a parser also `arc_size` and `label_size`.
    """

    def __init__(self, encoder: BiLstm | HuggingFaceEncoder, scorers: Scorers, dropout: float):
        super().__init__()
        self.encoder = encoder
        self.scorers = nn.ModuleDict()
        for task, sizes in scorers.items():
            self.scorers[_key(task)] = (
                Biaffine(encoder.size, dropout, **sizes)
                if "arc_size" in sizes
                else nn.Linear(encoder.size, sizes["labels"])
            )

    def forward(self, sentences: Sequence[Sequence[str]]) -> Tensor:
        if not sentences or any(isinstance(part, str) or not part for part in sentences):
            raise ConfigError("the model takes lists of one or more tokens; for text, use predict")
        return self.encoder(sentences)  # type: ignore[no-any-return]

    def scorer(self, task: str) -> Any:
        return self.scorers[_key(task)]


class Biaffine(nn.Module):
    """Scores arcs and their labels, after Dozat and Manning (2017)."""

    def __init__(
        self, size: int, dropout: float, labels: int, arc_size: int, label_size: int
    ) -> None:
        super().__init__()
        self._sizes = [arc_size, arc_size, label_size, label_size]
        self.root = nn.Parameter(torch.randn(1, size) * 0.1)
        self.roles = nn.Sequential(
            nn.Linear(size, sum(self._sizes)), nn.LeakyReLU(0.1), nn.Dropout(dropout)
        )
        self.arc = nn.Linear(arc_size, arc_size)
        self.label_pairs = nn.Linear(label_size, labels * label_size)
        self.label = nn.Linear(label_size, labels)
        for layer in (self.arc, self.label_pairs):
            nn.init.zeros_(layer.weight)

    def forward(self, states: Tensor, groups: Sequence[Group]) -> tuple[list[Tensor], Tensor]:
        """For each group, the scores of shape (sentence, word, head); and what `labels` needs."""
        roles = self.roles(torch.cat([self.root.to(states.dtype), states]))
        dependents, heads, _, _ = torch.split(roles, self._sizes, 1)
        dependents, arcs = self.arc(dependents), []
        for group in groups:
            candidates = nn.functional.pad(group.rows + 1, (1, 0))
            scores = take(dependents, group.rows + 1) @ take(heads, candidates).transpose(1, 2)
            is_padding = nn.functional.pad(~group.mask, (1, 0))[:, None]
            # Finite, since distillation subtracts two such scores.
            arcs.append(scores.float().masked_fill(is_padding, -1e9))
        return arcs, roles

    def labels(self, roles: Tensor, head_rows: Tensor) -> Tensor:
        """A row of scores for each word. In `head_rows` the batch's words count from 1."""
        _, _, dependents, heads = torch.split(roles, self._sizes, 1)
        dependents, heads = dependents[1:], take(heads, head_rows)
        pairs = self.label_pairs(dependents).unflatten(1, (-1, heads.shape[1]))
        return (pairs * heads[:, None]).sum(2) + self.label(dependents)  # type: ignore[no-any-return]


def bilstm(scorers: Scorers, dropout: float, **encoder: Any) -> LanguageModel:
    return LanguageModel(BiLstm(dropout=dropout, **encoder), scorers, dropout)


def huggingface(scorers: Scorers, dropout: float, **encoder: Any) -> LanguageModel:
    return LanguageModel(HuggingFaceEncoder(dropout=dropout, **encoder), scorers, dropout)


LANGUAGE_MODELS: dict[str, Callable[..., nn.Module]] = {
    "bilstm": bilstm,
    "huggingface": huggingface,
}


def _key(task: str) -> str:
    """A module's name can hold no dot, nor be that of a method. No task's has a slash."""
    return f"for_{task.replace('.', '/')}"
