"""`Recipe`, a kind of task that a config can name, and what the recipes of one config share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchbucket._errors import ConfigError
from torchbucket.recipes._models import describe_model, find_model, plain_name
from torchbucket.recipes.config._plugins import taken_by
from torchbucket.recipes.config._sections import TaskSection, TrainingConfig
from torchbucket.recipes.language._model import LANGUAGE_MODELS
from torchbucket.storage import StoreConfig, as_folder, parse_uri
from torchbucket.train import SampleRecord, Task


class Recipe(ABC):
    """The base class of a kind of task, which a config names as `recipe = "package.module:Class"`.

    The class method `build` makes the task from its table in the config. An instance, also called
    the task's head, knows how the task uses the model. It is made from plain data that is deployed
    with the weights, so `load_model(uri, trust=True)` can make it again and predict raw inputs.

    A subclass must define `build`, `read_inputs` and `predict`. It may define `read_labelled`,
    `example_inputs`, `preprocessing` and `deployed_files`, and set `Settings`, `model_facts`,
    `input_keys` and `collate_fn`. A constructor of its own must take the same three arguments.

    Args:
        name: The task's name, which is that of its table.
        classes: The names of the task's classes in label order, or an empty list.
        facts: All else that the instance needs, as data that JSON can hold. The key "recipe" is
            added for you. A run refuses to resume if the facts have changed.

    Attributes:
        name: The task's name.
        classes: The names of the task's classes.
        facts: The facts that it was made from.
        Settings: The pydantic model that checks the task's table. It has `recipe`, `train`,
            `valid`, `test` and `weight`; subclass it to add keys. A run refuses to resume if a key
            that you added has changed.
        model_facts: The names of the facts that are passed to the model's constructor, if it has
            arguments of those names. Tasks that share the model must then agree on them.
        file_keys: The keys of the table that say how its files are read and are not at their
            default, such as `columns` and any that ends in "_column". It is set after `build` has
            returned, and when a model is loaded.
        input_keys: The names of the `file_keys` that a call of `DeployedModel.predict` may replace.
        collate_fn: A method or class that makes a batch for `DeployedModel.predict` from a list of
            samples. None stacks them as PyTorch does. Give the same one to the `Task`.
        builder: Only for the ready recipes, which choose their model themselves. Leave it None.
    """

    Settings: ClassVar[type[TaskSection]] = TaskSection
    model_facts: ClassVar[tuple[str, ...]] = ()
    input_keys: ClassVar[tuple[str, ...]] = ()
    builder: ClassVar[type[Builder] | None] = None
    collate_fn: Callable[[list[Any]], Any] | None = None

    @classmethod
    @abstractmethod
    def build(cls, name: str, settings: Any, builder: Any) -> tuple[Recipe, Task]:
        """Find the data, and make the instance and the task. It is called before the model exists.

        Args:
            name: The task's name.
            settings: The task's table, as an instance of `Settings`. Relative URIs in `train`,
                `valid` and `test` have been put under the config's `data`.
            builder: What the config's tasks share. `builder.store` is the `StoreConfig` to read
                with, and `builder.config` has the config's keys as attributes, such as `seed`.

        Returns:
            An instance of this class, and the `Task` to train. A task without `classes` or
            `predict` gets those of the instance.
        """

    def __init__(self, name: str, classes: Sequence[str], facts: Mapping[str, Any]) -> None:
        self.name, self.classes, self.facts = name, list(classes), facts
        self.file_keys: Mapping[str, Any] = {}

    @abstractmethod
    def read_inputs(self, source: Any, encoding: str, config: StoreConfig | None) -> Any:
        """Prepare the inputs that are to be predicted.

        Args:
            source: The inputs as the caller gave them. From the command line it is a URI.
            encoding: The encoding of text files that have no byte order mark.
            config: How to reach the store. None means the default settings.

        Returns:
            A map-style dataset, whose batches are passed to `predict`.
        """

    @abstractmethod
    def predict(self, model: Any, batch: Any) -> Iterable[Any]:
        """Predict one batch. Keyword arguments that you add become options of `predict`.

        Args:
            model: The model, in evaluation mode and with gradients turned off.
            batch: A batch of the dataset from `read_inputs`, on the model's device.

        Returns:
            One result for each sample, in order: the rows of a tensor, or numbers, text, lists or
            dicts.
        """

    def read_labelled(self, settings: Any, encoding: str, config: StoreConfig | None) -> Task:
        """Prepare labelled data for `DeployedModel.evaluate`, which needs this to be defined.

        Args:
            settings: An instance of `Settings`, whose `train` is the list of URIs to score. It has
                the `file_keys` too. Other keys have their default, or else None, so take what they
                were in training from `facts`.
            encoding: The encoding of text files that have no byte order mark.
            config: How to reach the store. None means the default settings.

        Returns:
            A task whose `train` is that data. Its loss and its metrics are the scores.
        """
        raise NotImplementedError

    def preprocessing(self) -> dict[str, Any]:
        """Describe how inputs are prepared, for those who run the model without torchbucket.

        Returns:
            Data that JSON can hold, by default an empty dict. It is deployed with the weights, and
            appears in `DeployedModel.preprocessing`.
        """
        return {}

    def example_inputs(self) -> tuple[Any, ...]:
        """Make up a batch, so that `DeployedModel.deploy` can export ONNX without any data.

        Returns:
            The model's positional arguments for one batch.

        Raises:
            ConfigError: The recipe does not define this.
        """
        raise ConfigError(f"ONNX needs the data of the task {self.name!r}; deploy from its config")

    def deployed_files(self, model: Any) -> Mapping[str, bytes]:
        """Make more files for `DeployedModel.deploy` to write beside the weights.

        Deploying from a config calls the `deployed_files` of the `Task` instead, so set that too.

        Args:
            model: The model that is being deployed.

        Returns:
            Each file's content by its name. By default there are none.
        """
        return {}

    def meet(self, heads: Iterable[Recipe]) -> None:  # noqa: B027 - few recipes need the others
        """Look at the model's other tasks, once all are made. By default it does nothing.

        Args:
            heads: The instances of all recipes that share the model, including this one.
        """


class ReadyRecipe(Recipe):
    """One of ours. Its loss, its metrics and its students all start from `forward`."""

    _last: tuple[Any, Any] | None = None  # a batch and its outputs

    @abstractmethod
    def forward(self, model: Any, batch: Any) -> Any: ...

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
    head: Recipe


class Builder:
    """What one config's recipes share. It describes their model, once all tasks are made.

    Attributes:
        heads: Those of the tasks made so far.
        teachers: By the name of the task that learns from each.
        is_for_peeking: Only the training data will be used.
    """

    is_for_peeking = False

    def __init__(self, config: TrainingConfig, store: StoreConfig) -> None:
        self.config, self.store = config, store
        self.output = as_folder(str(parse_uri(config.output)))
        self.heads: dict[str, Recipe] = {}
        self.teachers: dict[str, Teacher] = {}
        self.model_name = self._model_name()

    @cached_property
    def record(self) -> SampleRecord:
        """The samples of the run that is in the output already, if there is one."""
        return SampleRecord.read(self.output, self.store)

    @cached_property
    def inherited(self) -> SampleRecord:
        """The samples of the run that `pretrained` names, if it does."""
        return SampleRecord.of_pretrained(self.config.pretrained, self.store)

    def describe_model(self, tasks: Sequence[Task]) -> dict[str, Any]:
        """Its name and all its arguments, as plain data. `tasks` includes those of functions."""
        facts: dict[str, Any] = {"classes": {task.name: task.classes for task in tasks}}
        heads = list(self.heads.values())
        if count := sum(len(part.classes or ()) for part in heads or tasks):
            facts["num_classes"] = count
        for key in dict.fromkeys(key for head in heads for key in head.model_facts):
            first, *others = [head.facts[key] for head in heads if key in head.model_facts]
            if others != [first] * len(others) and taken_by(find_model(self.model_name), {key: 0}):
                raise ConfigError(
                    f"the tasks share a model, so need one {key}, not {[first, *others]}"
                )
            facts[key] = first
        return describe_model(self.model_name, self.config.model.args, facts)

    def steps_for(self, tokens: int) -> int:
        """How many steps train on that many tokens."""
        raise ConfigError("tokens is for causal-lm tasks; give steps or epochs")

    def initialize(self, model: nn.Module) -> None:
        """Load pretrained weights, if there are any, into the model that was just built."""

    def _model_name(self) -> str:
        if (name := plain_name(self.config.model.name or "lenet5")) in LANGUAGE_MODELS:
            raise ConfigError(f"model.name: {name} needs a task with a language recipe")
        return name


def soft_target_loss(scores: Tensor, teachers: Tensor, temperature: float) -> Tensor:
    """The sum over all rows, scaled so that its gradient does not shrink with the temperature."""
    student, teacher = ((part.float() / temperature).log_softmax(-1) for part in (scores, teachers))
    return functional.kl_div(student, teacher, reduction="sum", log_target=True) * temperature**2
