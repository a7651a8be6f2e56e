"""From a config to an Executor."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from torchbucket._errors import ConfigError
from torchbucket._util.seeds import derive, generators_restored, seed_generators
from torchbucket._util.text import require_encoding
from torchbucket.recipes._deployed import load_teacher
from torchbucket.recipes._models import build_model
from torchbucket.recipes._recipe import Recipes
from torchbucket.recipes.config._optimizers import build_optimizer, choose_scheduler
from torchbucket.recipes.config._plugins import call, find, taken_by
from torchbucket.recipes.config._sections import (
    ExecutorSection,
    ImageTaskSection,
    LanguageSection,
    OwnTaskSection,
    TrainingConfig,
)
from torchbucket.recipes.language._recipes import LanguageRecipes
from torchbucket.recipes.vision._classification import ImageRecipes
from torchbucket.storage import StoreConfig, as_folder
from torchbucket.train import SPLITS, Executor, Task, choose_task


class Project:
    """A config's tasks, model and Executor. `store` replaces the config's own [store]."""

    def __init__(
        self,
        config: TrainingConfig,
        store: StoreConfig | None = None,
        allow_changes: Sequence[str] = (),
    ) -> None:
        self._config, self._store = config, store or config.store_config()
        self._recipes = _choose_recipes(config)(config, self._store)
        scheduler = choose_scheduler(config.scheduler)
        with generators_restored():
            tasks = [self._task(name) for name in config.tasks]
            for head in self._recipes.heads.values():
                head.meet(self._recipes.heads.values())
            named = self._recipes.describe_model(tasks)
            seed_generators(derive(config.seed))
            model = build_model(named)
            self._recipes.initialize(model)
        self.executor = Executor(
            model,
            tasks,
            optimizer=build_optimizer(config.optimizer, model),
            scheduler=scheduler,
            warmup=config.scheduler.warmup,
            # `joins` follows from the data, and a run from before it was kept may gain it.
            allow_changes=[*allow_changes, *(f"tasks.{name}.joins" for name in config.tasks)],
            description=self._describe(named),
            config=self._store,
            **config.model_dump(include=set(ExecutorSection.model_fields)),
        )

    def read_inputs(self, uri: str, task: str | None, encoding: str | None = None) -> Any:
        """A task of the user's own reads them as it would its test data."""
        name = choose_task({name: name for name in self._config.tasks}, task)
        section = self._section(name)
        encoding = encoding or getattr(section, "encoding", None) or self._config.encoding
        if isinstance(section, OwnTaskSection):
            return self._own_task(name, section.model_copy(update={"test": uri}), encoding).test
        return self._recipes.heads[name].read_inputs(uri, require_encoding(encoding), self._store)

    def _task(self, name: str) -> Task:
        section = self._section(name)
        if isinstance(section, OwnTaskSection):
            task = self._own_task(name, section, self._config.encoding)
        else:
            if section.valid and section.valid_fraction:
                raise ConfigError(f"tasks.{name}: give valid or valid_fraction, not both")
            for key in sorted({"temperature", "trust"} & section.model_fields_set):
                if not section.teacher:
                    raise ConfigError(f"tasks.{name}.{key} does nothing without a teacher")
            teacher = None
            if section.teacher:
                teacher = load_teacher(section.teacher, name, section.trust, self._store)
            task = self._recipes.task(name, section, teacher)
        weight = task.weight if section.weight is None else section.weight
        return dataclasses.replace(task, name=name, weight=weight)

    def _section(self, name: str) -> Any:
        """The task's table, with its relative splits under the config's `data`."""
        section, folder = self._config.tasks[name], self._config.data

        def place(uri: Any) -> Any:
            if isinstance(uri, list):
                return [place(part) for part in uri]
            is_relative = uri and "://" not in uri and not uri.startswith(("/", "~"))
            return as_folder(folder) + uri.removeprefix("./") if folder and is_relative else uri

        return section.model_copy(update={key: place(getattr(section, key)) for key in SPLITS})

    def _own_task(self, name: str, section: OwnTaskSection, encoding: str) -> Task:
        make = find(f"tasks.{name}.recipe", section.recipe, {})
        offered = taken_by(make, {"name": name, "seed": self._config.seed, "config": self._store})
        if encoding != "utf-8":  # otherwise the function's own default holds
            offered |= taken_by(make, {"encoding": encoding})
        splits = section.model_dump(include={"train", "valid", "test"}, exclude_none=True)
        with generators_restored():
            seed_generators(derive(self._config.seed, 1))  # in case it splits its data at random
            task = call(f"tasks.{name}", make, **offered | splits | section.args)
        if not isinstance(task, Task):
            raise ConfigError(f"tasks.{name}.recipe gave {type(task).__name__}, not a tb.Task")
        return task

    def _describe(self, model: dict[str, Any]) -> dict[str, Any]:
        """Defaults are left out of "training", so that a later release can add keys."""
        keys = {"recipe", "args", "augment", "label_smoothing", "temperature"}
        training = self._config.model_dump(include={"scheduler": {"args"}}, exclude_defaults=True)
        training["tasks"] = {
            name: section.model_dump(include=keys, exclude_defaults=True)
            for name, section in self._config.tasks.items()
        }
        tasks = {name: dict(head.facts) for name, head in self._recipes.heads.items()}
        return {"model": model, "tasks": tasks, "training": training}


def _choose_recipes(config: TrainingConfig) -> type[Recipes]:
    sections = config.tasks.values()
    has_images = any(isinstance(section, ImageTaskSection) for section in sections)
    has_language = any(isinstance(section, LanguageSection) for section in sections)
    if has_images and has_language:
        raise ConfigError("the tasks share a model, so cannot be for both images and language")
    if config.cache and not has_images:
        raise ConfigError(
            "cache is for images. Sentences are kept in memory, and a task of your own can use "
            "tb.CachedDataset"
        )
    return LanguageRecipes if has_language else ImageRecipes
