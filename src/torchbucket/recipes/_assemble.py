"""From a config to an Executor."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Sequence
from typing import Any

from torchbucket._errors import ConfigError
from torchbucket._util.seeds import derive, generators_restored, seed_generators
from torchbucket._util.text import require_encoding
from torchbucket.data import Origin
from torchbucket.recipes._deployed import load_model, load_teacher
from torchbucket.recipes._models import build_model
from torchbucket.recipes._recipe import Builder
from torchbucket.recipes._registry import find_recipe
from torchbucket.recipes.config._optimizers import build_optimizer, choose_scheduler
from torchbucket.recipes.config._plugins import call, find, taken_by
from torchbucket.recipes.config._recorded import hide_secrets, resolved
from torchbucket.recipes.config._sections import (
    OF_THESE_FILES,
    ExecutorSection,
    ImageTaskSection,
    LanguageSection,
    OwnTaskSection,
    RecipeSection,
    TextSection,
    TrainingConfig,
)
from torchbucket.storage import StoreConfig
from torchbucket.train import Executor, Task, choose_task, peek


class _Tasks:
    """A config's tasks. `store` replaces the config's own [store]."""

    def __init__(
        self, config: TrainingConfig, store: StoreConfig | None, is_for_peeking: bool
    ) -> None:
        self._config, self._store = config, store or config.store_config()
        self._builder = _choose_builder(config)(config, self._store)
        self._builder.is_for_peeking = is_for_peeking
        self.settings = config.model_dump(include=set(ExecutorSection.model_fields))
        if config.tokens:
            if config.steps or config.epochs != 1:
                raise ConfigError("give only one of epochs, steps and tokens")
            self.settings["steps"] = self._builder.steps_for(config.tokens)
        with generators_restored():
            self.tasks = [self._task(name) for name in config.tasks]
            for head in self._builder.heads.values():
                head.meet(self._builder.heads.values())

    def _task(self, name: str) -> Task:
        section = self._section(name)
        if isinstance(section, OwnTaskSection):
            task = self._own_task(name, section, self._config.encoding)
        else:
            if isinstance(section, RecipeSection):
                self._check_ready_task(name, section)
            head, task = find_recipe(section.recipe).build(name, section, self._builder)
            head.facts = {"recipe": section.recipe, **head.facts}  # so that it can be made again
            head.file_keys = section.file_keys()
            self._builder.heads[name] = head
            task = dataclasses.replace(
                task,
                classes=task.classes or head.classes or None,
                predict=task.predict or head.predict,
            )
        weight = task.weight if section.weight is None else section.weight
        return dataclasses.replace(task, name=name, weight=weight)

    def _check_ready_task(self, name: str, section: RecipeSection) -> None:
        """Also loads its teacher."""
        if section.valid and section.valid_fraction:
            raise ConfigError(f"tasks.{name}: give valid or valid_fraction, not both")
        if section.teacher:
            teacher = load_teacher(section.teacher, name, section.trust, self._store)
            self._builder.teachers[name] = teacher
        elif unused := sorted({"temperature", "trust", "unlabelled"} & section.model_fields_set):
            raise ConfigError(f"tasks.{name}.{unused[0]} does nothing without a teacher")

    def _section(self, name: str) -> Any:
        """The task's table, with its relative splits under the config's `data`."""
        return self._config.placed_task(name)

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


def peek_at(config: TrainingConfig, step: int) -> tuple[str, list[list[Origin]]]:
    """That step's task, and the documents of each of its samples."""
    own = _Tasks(config, None, is_for_peeking=True)
    settings: Any = own.settings | {"is_in_steps": bool(own.settings["steps"])}
    return peek(own.tasks, step, config=own._store, **settings)


class Project(_Tasks):
    """A config's tasks, model and Executor."""

    def __init__(
        self,
        config: TrainingConfig,
        store: StoreConfig | None = None,
        allow_changes: Sequence[str] = (),
    ) -> None:
        scheduler = choose_scheduler(config.scheduler)
        super().__init__(config, store, is_for_peeking=False)
        with generators_restored():
            named = self._builder.describe_model(self.tasks)
            seed_generators(derive(config.seed))
            model = build_model(named)
            self._builder.initialize(model)
        # Only `predict` uses these, so they may change during a run.
        keys = "joins", "splitting", "max_new_tokens"
        free = [f"tasks.{name}.{key}" for name in config.tasks for key in keys]
        description, secrets = self._describe(named)
        self.executor = Executor(
            model,
            self.tasks,
            optimizer=build_optimizer(config.optimizer, model),
            scheduler=scheduler,
            warmup=config.scheduler.warmup,
            allow_changes=[*allow_changes, *free, *secrets],
            description=description,
            notes=self._notes(),
            config=self._store,
            **self.settings,
        )

    def predict(
        self,
        uri: str,
        output: str,
        task: str | None,
        checkpoint: Any,
        encoding: str | None,
        dictionary: str | None,
        **options: Any,
    ) -> list[Any]:
        """Returns the rows of the inputs that failed."""
        from torchbucket.recipes.language._documents import heads_for_documents

        heads = {name: self._builder.heads.get(name) for name in self._config.tasks}
        if not dictionary and not heads_for_documents(heads, task, output):
            dataset = self.read_inputs(uri, task, encoding)
            return self.executor.predict(
                dataset, output, task=task, checkpoint=checkpoint, **options
            )
        with tempfile.TemporaryDirectory() as folder:  # those two are a deployed model's work
            self.executor.deploy(folder, checkpoint=checkpoint)
            if self.executor.rank == 0:
                device, encoding = self.executor.device, encoding or self._config.encoding
                model = load_model(folder, trust=True, device=device, config=self._store)
                model.predict(
                    uri, output, task=task, encoding=encoding, dictionary=dictionary, **options
                )
        return []

    def read_inputs(self, uri: str, task: str | None, encoding: str | None = None) -> Any:
        """A task of the user's own reads them as it would its test data."""
        name = choose_task({name: name for name in self._config.tasks}, task)
        section = self._section(name)
        encoding = encoding or getattr(section, "encoding", None) or self._config.encoding
        if isinstance(section, OwnTaskSection):
            return self._own_task(name, section.model_copy(update={"test": uri}), encoding).test
        return self._builder.heads[name].read_inputs(uri, require_encoding(encoding), self._store)

    def _notes(self) -> dict[str, Any]:
        heads, notes = self._builder.heads, {"config": resolved(self._config)}
        notes["preprocessing"] = {
            n: own for n, head in heads.items() if (own := head.preprocessing())
        }
        notes["reading"] = {
            name: own
            for name, head in heads.items()
            if (own := {k: v for k, v in head.file_keys.items() if k not in OF_THESE_FILES})
        }
        return notes

    def _describe(self, model: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Defaults are left out of "training", so that a later release can add keys.

        Also returns the names of the secrets, which are not stored and so may change.
        """
        keys: Any = {"scheduler": {"args"}, "joint": True, "model": {"backbone"}}
        training = self._config.model_dump(include=keys, exclude_defaults=True)
        training["tasks"] = {
            name: section.training_settings() for name, section in self._config.tasks.items()
        }
        tasks = {name: dict(head.facts) for name, head in self._builder.heads.items()}
        hidden, names = hide_secrets(training)
        # Only the given arguments: those from the data may hold any text, such as a vocabulary.
        given = hide_secrets(self._config.model.args)[0]
        secret = [key for key, value in self._config.model.args.items() if given[key] != value]
        args = {key: value for key, value in model["args"].items() if key not in secret}
        names += [f"model.args.{key}" for key in secret]
        return {"model": model | {"args": args}, "tasks": tasks, "training": hidden}, names


def _choose_builder(config: TrainingConfig) -> type[Builder]:
    kinds = {section.recipe: find_recipe(section.recipe) for section in config.tasks.values()}
    builders = {kind.builder: name for name, kind in kinds.items() if kind and kind.builder}
    if len(builders) > 1:
        names = " and ".join(builders.values())
        raise ConfigError(f"the tasks share a model, so cannot be for both {names}")
    sections = config.tasks.values()
    if config.cache and all(isinstance(s, TextSection | OwnTaskSection) for s in sections):
        raise ConfigError(
            "cache is for images. Text needs none, and a task of your own can use tb.CachedDataset"
        )
    if config.model.backbone and not any(isinstance(s, ImageTaskSection) for s in sections):
        raise ConfigError("model.backbone is for image-classification tasks")
    if config.joint and sum(isinstance(s, LanguageSection) for s in sections) < 2:
        raise ConfigError("joint is for two or more language tasks that share their sentences")
    return next(iter(builders), Builder)
