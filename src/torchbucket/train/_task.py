"""`Task`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from torchbucket._errors import ConfigError

if TYPE_CHECKING:
    from torchmetrics import Metric


@dataclass(frozen=True)
class Task:
    """Something for the model to learn: data, a loss, and how to score it.

    Args:
        train: A map-style dataset; so is `valid`.
        loss: From the model and a batch, the mean loss or (sum, count).
        metrics: torchmetrics by name, computed on `valid`.
        metric_inputs: From the model and a batch, the arguments of each metric's `update`.
    """

    name: str
    _: KW_ONLY
    train: Any
    loss: Callable[[nn.Module, Any], Tensor | tuple[Tensor, Tensor | int]]
    valid: Any = None
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    metric_inputs: Callable[[nn.Module, Any], tuple[Any, ...]] | None = None
    collate_fn: Callable[[list[Any]], Any] | None = None

    def __post_init__(self) -> None:
        for split, dataset in {"train": self.train, "valid": self.valid}.items():
            if dataset is not None and not (hasattr(dataset, "__len__") and len(dataset)):
                raise ConfigError(f"{split} of task {self.name!r} must be a dataset with samples")
        if self.metrics and not self.metric_inputs:
            raise ConfigError(f"task {self.name!r} has metrics, so it needs metric_inputs")
