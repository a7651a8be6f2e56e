"""`Task` and `Callback`: what users hand to the Executor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from torchbucket._errors import ConfigError, require_at_least, require_one_of
from torchbucket.data import Loader, has_lanes

if TYPE_CHECKING:
    from torchmetrics import Metric

    from torchbucket.train._executor import Executor
    from torchbucket.train.reporting._metrics import Counts

T = TypeVar("T")
Loss = Tensor | tuple[Tensor, Tensor | float]
SPLITS = ("train", "valid", "test")


def first_field(batch: Any) -> tuple[Any, ...]:
    return (batch[0] if isinstance(batch, list | tuple) else batch,)


@dataclass(frozen=True, eq=False)
class Task:
    """Something for the model to learn: data, a loss, and how to score it.

    All but `name` are given by keyword.

    Attributes:
        name: The task's name, without a slash. The names of its scores start with it.
        train: The training data: a map-style dataset, a mixture, a pack, or a loader of your own.
        loss: A function of the model and a batch. It returns the mean loss over the samples, or a
            sum and a count, as for tokens.
        valid: The data that is scored after each epoch, or None.
        test: The data that is scored once, at the end, or None.
        weight: Multiplies the loss in training.
        collate_fn: A function that makes a batch of a list of samples. None is torch's default.
        lengths: A number for each sample of `train`. Every 32 shuffled batches are then sorted
            together, so that samples of about one length share a batch and need little padding.
        sampler: Gives the indices of `train` for each epoch, in place of a shuffle, as in `Loader`.
        batch_sampler: Gives the indices of each step's batch, which is divided over the ranks.
        block_size: Shuffle `train` in runs of this many neighbours, as `Loader` does.
        lanes: How many open chunks a batch of `train` draws on, as in `Loader`.
        metrics: Metrics of torchmetrics or of `class_metrics`, by name, for `valid` and `test`.
        metric_inputs: A function of the model and a batch, which returns the arguments of each
            metric's `update`.
        classes: The names of the classes in label order. None means `train.classes`.
        model_inputs: A function of a batch, which returns the model's arguments. By default that is
            the batch's first field.
        predict: A function of the model and a batch, which returns a result for each sample. None
            gives the rows of the model's output.
        deployed_files: A function of the model, which returns more files for `deploy` to write, as
            bytes by name.
        teacher: A trained model to learn from. It is frozen and kept in evaluation mode.
        distill: A function of the model, the teacher and a batch, which returns a soft-target loss
            and a label loss. They replace `loss` in training. When a share p of the steps is done,
            the first counts 1 - p and the second p.

    Raises:
        ConfigError: A split is empty or is no dataset, or the arguments do not go together.
    """

    name: str
    _: KW_ONLY
    train: Any
    loss: Callable[[Any, Any], Loss]
    valid: Any = None
    test: Any = None
    weight: float = 1.0
    collate_fn: Callable[[list[Any]], Any] | None = None
    lengths: Sequence[int] | None = None
    sampler: Iterable[int] | None = None
    batch_sampler: Iterable[Iterable[int]] | None = None
    block_size: int | None = None
    lanes: int | None = None
    metrics: Mapping[str, Metric | Counts] = field(default_factory=dict)
    metric_inputs: Callable[[Any, Any], tuple[Any, ...]] | None = None
    classes: Sequence[str] | None = None
    model_inputs: Callable[[Any], tuple[Any, ...]] = first_field
    predict: Callable[[Any, Any], Iterable[Any]] | None = None
    deployed_files: Callable[[Any], Mapping[str, bytes]] | None = None
    teacher: nn.Module | None = None
    distill: Callable[[Any, Any, Any], tuple[Loss, Loss]] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name or "/" in self.name:
            raise ConfigError(f"a task's name must be text without a slash, not {self.name!r}")
        require_at_least(0.0, weight=self.weight)
        for split in SPLITS:
            if split == "train" or getattr(self, split) is not None:
                require_samples(getattr(self, split), f"{split} of task {self.name!r}")
        if self.lengths is not None and (
            is_loader(self.train)
            or not isinstance(self.train, Sized)
            or len(self.lengths) != len(self.train)
        ):
            raise ConfigError(
                f"task {self.name!r}: lengths needs a dataset, and one for each sample"
            )
        require_at_least(1, block_size=1 if self.block_size is None else self.block_size)
        if (self.block_size or 1) > 1 and (is_loader(self.train) or self.lengths is not None):
            raise ConfigError(f"task {self.name!r}: block_size needs a dataset, and no lengths")
        if self.sampler is not None or self.batch_sampler is not None:
            orders = self.sampler, self.batch_sampler, self.lengths, self.block_size, self.lanes
            if is_loader(self.train) or sum(order is not None for order in orders) > 1:
                raise ConfigError(
                    f"task {self.name!r}: a sampler needs a dataset, and goes with no other "
                    "sampler, lengths, block_size or lanes"
                )
        if self.metrics and not self.metric_inputs:
            raise ConfigError(f"task {self.name!r} has metrics, so it needs metric_inputs")
        if "loss" in self.metrics:
            raise ConfigError(f"task {self.name!r}: the name 'loss' is taken; rename that metric")
        if (self.teacher is None) != (self.distill is None):
            raise ConfigError(f"task {self.name!r} needs both teacher and distill, or neither")
        classes = getattr(self.train, "classes", ()) if self.classes is None else self.classes
        object.__setattr__(self, "classes", [str(name) for name in classes])


@dataclass(frozen=True, eq=False)
class Callback:
    """A function that the Executor calls on every rank, every so many steps or epochs.

    Attributes:
        action: The function, which gets the Executor. If it returns a dict of numbers, they are
            logged and shown in the bar. If it has `state_dict` and `load_state_dict`, rank 0's
            state is saved with each checkpoint, and its tensors come back on the CPU.
        every_steps: The steps between two calls.
        every_epochs: The epochs between two calls, in place of `every_steps`.

    Raises:
        ConfigError: Both intervals are given, or neither.
    """

    action: Callable[[Executor], Any]
    _: KW_ONLY
    every_steps: int | None = None
    every_epochs: int | None = None

    def __post_init__(self) -> None:
        if (self.every_steps is None) == (self.every_epochs is None):
            raise ConfigError("a Callback takes either every_steps or every_epochs")
        if not callable(self.action):
            raise ConfigError(f"a Callback's action must be callable, not {self.action!r}")
        name = "every_epochs" if self.every_steps is None else "every_steps"
        require_at_least(1, **{name: getattr(self, name)})


def choose_task(tasks: Mapping[str, T], name: str | None) -> T:
    if name is None and len(tasks) == 1:
        return next(iter(tasks.values()))
    if name is None:
        raise ConfigError(f"name one of the tasks {list(tasks)}, with task= or --task")
    require_one_of(tuple(tasks), task=name)
    return tasks[str(name)]


def is_loader(data: Any) -> bool:
    return isinstance(data, DataLoader | Loader)


def require_samples(data: Any, what: str) -> None:
    if has_lanes(data):
        return
    if isinstance(data, IterableDataset) or not (is_loader(data) or hasattr(data, "__getitem__")):
        raise ConfigError(f"{what} must be a map-style dataset or a DataLoader, not {type(data)}")
    if isinstance(data, str):
        raise ConfigError(f"{what} must be a dataset, such as ObjectDataset.from_prefix({data!r})")
    try:
        is_empty = not len(data)
    except TypeError as error:
        raise ConfigError(f"{what} must have a length: {error}") from error
    if is_empty:
        raise ConfigError(f"{what} is empty")
