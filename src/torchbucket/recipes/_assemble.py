"""From a config to an Executor."""

from __future__ import annotations

import inspect
import os
import pkgutil
import sys
from typing import Any

import torch
from torch import nn

from torchbucket._errors import ConfigError
from torchbucket._seeds import derive, generators_restored, seed_generators
from torchbucket.recipes._config import ModelSection, OptimizerSection, TrainingConfig
from torchbucket.recipes._images import ImageShape, image_task
from torchbucket.recipes._lenet import LeNet5
from torchbucket.storage import StoreConfig
from torchbucket.train import Executor


def build_executor(config: TrainingConfig, store: StoreConfig | None = None) -> Executor:
    """`store` replaces the config's own [store]."""
    store = store or config.store_config()
    ((name, section),) = config.tasks.items()
    is_lenet = config.model.name.lower().replace("-", "") == "lenet5"
    make_model = LeNet5 if is_lenet else _imported("model.name", config.model.name)
    size, channels = (28, 1) if is_lenet else (224, 3)
    shape = ImageShape(section.image_size or size, section.channels or channels)
    task, classes = image_task(name, section, shape, config.seed, store, config.cache)
    with generators_restored():
        seed_generators(derive(config.seed))
        model = _build_model(make_model, config.model, shape, len(classes))
    return Executor(
        model,
        [task],
        optimizer=_build_optimizer(config.optimizer, model),
        output=config.output,
        batch_size=config.batch_size,
        epochs=config.epochs,
        seed=config.seed,
        num_workers=config.num_workers,
        checkpoint_every_steps=config.checkpoint_every_steps,
        keep_checkpoints=config.keep_checkpoints,
        device=config.device,
        config=store,
    )


def _build_model(make: Any, section: ModelSection, shape: ImageShape, count: int) -> nn.Module:
    parameters = inspect.signature(make).parameters
    facts = {"num_classes": count, "channels": shape.channels, "image_size": shape.size}
    arguments = {name: value for name, value in facts.items() if name in parameters}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments["num_classes"] = count  # as torchvision's and timm's builders take it
    try:
        model = make(**arguments | section.args)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"cannot build the model {section.name}: {error}") from error
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model.name: {section.name} gave {type(model).__name__}, no nn.Module")
    return model


def _build_optimizer(section: OptimizerSection, model: nn.Module) -> torch.optim.Optimizer:
    built_in = {
        n.lower(): value for n, value in vars(torch.optim).items() if isinstance(value, type)
    }
    make = built_in.get(section.name.lower()) or _imported("optimizer.name", section.name)
    try:
        optimizer: torch.optim.Optimizer = make(model.parameters(), lr=section.lr, **section.args)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"cannot build the optimizer {section.name}: {error}") from error
    return optimizer


def _imported(key: str, path: str) -> Any:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # the user's own modules, as with `python script.py`
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"{key}: cannot import {path!r} ({error}); write it as 'package.module:name'"
        ) from error
    if not callable(found):
        raise ConfigError(f"{key}: {path!r} is not a class or a function")
    return found
