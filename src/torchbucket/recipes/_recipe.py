"""What every ready task has in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchbucket.storage import StoreConfig


class Head(ABC):
    """How one task uses the model. It is made from plain data, so that it can be deployed.

    Args:
        facts: The task's part of the model's description.
    """

    collate_fn: Callable[[list[Any]], Any] | None = None

    def __init__(self, name: str, labels: Sequence[str], facts: Mapping[str, Any]) -> None:
        self.name, self.labels, self.facts = name, list(labels), facts
        self._last: tuple[Any, Any] | None = None

    @abstractmethod
    def read_inputs(self, source: Any, config: StoreConfig | None) -> Any:
        """A dataset of what is to be predicted."""

    @abstractmethod
    def forward(self, model: Any, batch: Any) -> Any: ...

    @abstractmethod
    def predict(self, model: Any, batch: Any) -> Iterable[Any]: ...

    def outputs(self, model: Any, batch: Any) -> Any:
        """`forward`, run only once when evaluation asks for both the metrics and the loss."""
        last, self._last = self._last, None
        if last and last[0] is batch:
            return last[1]
        outputs = self.forward(model, batch)
        if not torch.is_grad_enabled():
            self._last = batch, outputs
        return outputs


def soft_target_loss(scores: Tensor, teachers: Tensor, temperature: float) -> Tensor:
    """The sum over all rows, scaled so that its gradient does not shrink with the temperature."""
    student, teacher = ((part.float() / temperature).log_softmax(-1) for part in (scores, teachers))
    return functional.kl_div(student, teacher, reduction="sum", log_target=True) * temperature**2
