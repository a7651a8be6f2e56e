"""A classifier's worst mistakes on its validation data."""

from __future__ import annotations

import base64
import heapq
import io
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from torchbucket.data import is_mixture, named_samples
from torchbucket.train import Confusion, Counts, Executor, Task, confusions_of

CLASSIFIER_SCORE = "top5"  # only a classifier with one label for each sample has it
_MOST_MISTAKES, _THUMBNAIL_PIXELS, _MOST_CHARACTERS = 24, 128, 300


class Mistake(NamedTuple):
    """`picture` is a data URI of what the model saw. A text has `text` instead."""

    name: str
    true: str
    predicted: str
    probability: float
    picture: str
    text: str


class _Wrong(NamedTuple):
    loss: float
    position: int
    true: int
    predicted: int
    probability: float


def find_mistakes(executor: Executor) -> tuple[dict[str, Confusion], dict[str, list[Mistake]]]:
    """By task, for the best checkpoint."""
    confusions, mistakes = dict[str, Confusion](), dict[str, list[Mistake]]()
    for task in executor.tasks:
        if task.valid is None or not isinstance(task.metrics.get(CLASSIFIER_SCORE), Counts):
            continue
        metrics: Any = task.metrics
        metrics["mistakes"] = worst = _Worst()
        executor.evaluate(task=task.name, checkpoint="best")
        confusions |= executor.confusion
        mistakes[task.name] = [_described(task, wrong) for wrong in worst.found]
    return confusions, mistakes


class _Worst(Counts):
    """The wrong predictions with the highest loss. It needs one process that reads in order."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[_Wrong] = []
        self._seen = 0

    def update(self, logits: Tensor, labels: Tensor) -> None:
        losses = torch.nn.functional.cross_entropy(logits, labels.long(), reduction="none").tolist()
        probabilities, predicted = (part.tolist() for part in logits.softmax(1).max(1))
        positions = range(self._seen, self._seen + len(losses))
        rows = map(_Wrong, losses, positions, labels.tolist(), predicted, probabilities)
        wrong = [row for row in rows if row.true != row.predicted]
        self.found = heapq.nlargest(_MOST_MISTAKES, self.found + wrong)
        self._seen += len(losses)

    def compute(self) -> dict[str, float]:
        return {}


def _described(task: Task, wrong: _Wrong) -> Mistake:
    classes = confusions_of([task]).get(task.name, {}).get("classes") or task.classes or ()
    true, predicted = (
        classes[n] if n < len(classes) else str(n) for n in (wrong.true, wrong.predicted)
    )
    data, name, sample = task.valid, str(wrong.position), None
    # The positions of a loader or a mixture are no indices, so their samples cannot be shown.
    if hasattr(data, "__getitem__") and not is_mixture(data):
        names = (each for part in named_samples(data, [wrong.position]) for each in part.names())
        name, sample = next(names, name), data[wrong.position]
    return Mistake(name, true, predicted, wrong.probability, _picture_of(sample), _text_of(sample))


def _text_of(sample: Any) -> str:
    parts = (getattr(sample, field, None) for field in ("text", "pair"))
    text = " | ".join(part for part in parts if part and isinstance(part, str))
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"


def _picture_of(sample: Any) -> str:
    pixels = sample[0] if isinstance(sample, tuple | list) else None
    if not isinstance(pixels, Tensor) or pixels.dtype != torch.uint8:
        return ""
    if pixels.ndim != 3 or len(pixels) not in (1, 3):
        return ""
    picture = Image.fromarray(pixels.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())
    picture.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    picture.save(file := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
