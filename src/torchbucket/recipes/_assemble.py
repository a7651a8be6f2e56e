"""From a config to an Executor."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from torchbucket._errors import ConfigError
from torchbucket._seeds import derive, generators_restored, seed_generators
from torchbucket.recipes._deployed import load_teacher
from torchbucket.recipes._images import ImageHead, image_shape, image_task
from torchbucket.recipes._lenet import LeNet5
from torchbucket.recipes._models import build_model, describe_model, find_model
from torchbucket.recipes._optimizers import build_optimizer, choose_scheduler
from torchbucket.recipes._plugins import call, find, taken_by
from torchbucket.recipes._recipe import Head
from torchbucket.recipes._sections import (
    ExecutorSection,
    ImageTaskSection,
    OwnTaskSection,
    TrainingConfig,
)
from torchbucket.storage import StoreConfig
from torchbucket.train import Executor, Task
from torchbucket.train._task import choose_task


class Project:
    """A config's tasks, model and Executor. `store` replaces the config's own [store]."""

    def __init__(
        self,
        config: TrainingConfig,
        store: StoreConfig | None = None,
        allow_changes: Sequence[str] = (),
    ) -> None:
        self._config, self._store = config, store or config.store_config()
        self._heads: dict[str, Head] = {}
        scheduler = choose_scheduler(config.scheduler)
        with generators_restored():
            tasks = [self._task(name) for name in config.tasks]
            named = describe_model(config.model, self._facts(tasks))
            seed_generators(derive(config.seed))
            model = build_model(named)
        self.executor = Executor(
            model,
            tasks,
            optimizer=build_optimizer(config.optimizer, model),
            scheduler=scheduler,
            warmup=config.scheduler.warmup,
            allow_changes=allow_changes,
            description=self._describe(named),
            config=self._store,
            **config.model_dump(include=set(ExecutorSection.model_fields)),
        )

    def read_inputs(self, uri: str, task: str | None) -> Any:
        """A task of the user's own reads them as it would its test data."""
        name = choose_task({name: name for name in self._config.tasks}, task)
        if isinstance(section := self._config.tasks[name], OwnTaskSection):
            return self._own_task(name, section.model_copy(update={"test": uri})).test
        return self._heads[name].read_inputs(uri, self._store)

    def _task(self, name: str) -> Task:
        section = self._config.tasks[name]
        if isinstance(section, OwnTaskSection):
            task = self._own_task(name, section)
        else:
            assert isinstance(section, ImageTaskSection)
            if section.valid and section.valid_fraction:
                raise ConfigError(f"tasks.{name}: give valid or valid_fraction, not both")
            teacher = load_teacher(section.teacher, name, self._store) if section.teacher else None
            shape = image_shape(name, section, find_model(self._config.model.name) is LeNet5)
            first_output = sum(len(head.labels) for head in self._heads.values())
            task, self._heads[name] = image_task(
                name, section, shape, first_output, teacher, self._config, self._store
            )
        weight = task.weight if section.weight is None else section.weight
        return dataclasses.replace(task, name=name, weight=weight)

    def _own_task(self, name: str, section: OwnTaskSection) -> Task:
        make = find(f"tasks.{name}.recipe", section.recipe, {})
        offered = taken_by(make, {"name": name, "seed": self._config.seed, "config": self._store})
        splits = section.model_dump(include={"train", "valid", "test"}, exclude_none=True)
        with generators_restored():
            seed_generators(derive(self._config.seed, 1))  # in case it splits its data at random
            task = call(f"tasks.{name}", make, **offered | splits | section.args)
        if not isinstance(task, Task):
            raise ConfigError(f"tasks.{name}.recipe gave {type(task).__name__}, not a tb.Task")
        return task

    def _facts(self, tasks: Sequence[Task]) -> dict[str, Any]:
        """What a model may want to know of the data."""
        facts: dict[str, Any] = {"labels": {task.name: task.labels for task in tasks}}
        images = [head for head in self._heads.values() if isinstance(head, ImageHead)]
        if count := sum(len(part.labels or ()) for part in images or tasks):
            facts["num_classes"] = count
        for key in ("channels", "image_size"):
            values = {head.facts[key] for head in images}
            if len(values) > 1 and taken_by(find_model(self._config.model.name), {key: 0}):
                raise ConfigError(
                    f"the tasks share a model, so need one {key}, not {sorted(values)}"
                )
            if values:
                facts[key] = min(values)
        return facts

    def _describe(self, model: dict[str, Any]) -> dict[str, Any]:
        """Defaults are left out of "training", so that a later release can add keys."""
        keys = {"recipe", "args", "augment", "label_smoothing", "temperature"}
        training = self._config.model_dump(include={"scheduler": {"args"}}, exclude_defaults=True)
        training["tasks"] = {
            name: section.model_dump(include=keys, exclude_defaults=True)
            for name, section in self._config.tasks.items()
        }
        tasks = {name: dict(head.facts) for name, head in self._heads.items()}
        return {"model": model, "tasks": tasks, "training": training}
