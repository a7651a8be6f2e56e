"""What every ready task has in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchbucket.recipes.config._sections import TrainingConfig
from torchbucket.storage import StoreConfig, as_folder, parse_uri
from torchbucket.train import SampleRecord, Task


class Head(ABC):
    """How one task uses the model. It is made from plain data, so that it can be deployed.

    Args:
        facts: The task's part of the model's description.
    """

    collate_fn: Callable[[list[Any]], Any] | None = None

    def __init__(self, name: str, classes: Sequence[str], facts: Mapping[str, Any]) -> None:
        self.name, self.classes, self.facts = name, list(classes), facts
        self._last: tuple[Any, Any] | None = None

    def meet(self, heads: Iterable[Head]) -> None:  # noqa: B027 - most need no other
        """Called with all the model's heads, once they are made."""

    @abstractmethod
    def read_inputs(self, source: Any, encoding: str, config: StoreConfig | None) -> Any:
        """A dataset of what is to be predicted. `encoding` is that of text files."""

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


class Teacher(NamedTuple):
    model: nn.Module
    head: Head


class Recipes(ABC):
    """Makes one config's ready tasks, and then the model that they share.

    Attributes:
        heads: Those of the tasks made so far.
    """

    def __init__(self, config: TrainingConfig, store: StoreConfig) -> None:
        self.config, self.store = config, store
        self.heads: dict[str, Head] = {}

    @cached_property
    def record(self) -> SampleRecord:
        """The samples of the run that is in the output already, if there is one."""
        return SampleRecord.read(as_folder(str(parse_uri(self.config.output))), self.store)

    @abstractmethod
    def task(self, name: str, section: Any, teacher: Teacher | None) -> Task: ...

    @abstractmethod
    def describe_model(self, tasks: Sequence[Task]) -> dict[str, Any]:
        """Its name and all its arguments, as plain data. `tasks` includes the user's own."""

    def initialize(self, model: nn.Module) -> None:  # noqa: B027 - most have nothing to do
        """Give a new model what its description does not hold."""


def soft_target_loss(scores: Tensor, teachers: Tensor, temperature: float) -> Tensor:
    """The sum over all rows, scaled so that its gradient does not shrink with the temperature."""
    student, teacher = ((part.float() / temperature).log_softmax(-1) for part in (scores, teachers))
    return functional.kl_div(student, teacher, reduction="sum", log_target=True) * temperature**2


def some(classes: Sequence[str]) -> str:
    return ", ".join(classes[:10]) + ", ..." * (len(classes) > 10)
