"""The optimizer and scheduler of a config."""

from __future__ import annotations

from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchbucket._errors import ConfigError
from torchbucket.recipes.config._plugins import call, classes_in, find, taken_by
from torchbucket.recipes.config._sections import OptimizerSection, SchedulerSection
from torchbucket.train import DECAYS, MakeScheduler


def build_optimizer(section: OptimizerSection, model: nn.Module) -> Optimizer:
    """A parameter belongs to the first group that matches its name."""
    make = find("optimizer.name", section.name, classes_in(torch.optim))
    tables = {f"optimizer.groups.{n}": group.args for n, group in enumerate(section.groups)}
    for key, arguments in {"optimizer": section.args, **tables}.items():
        if "lr" in arguments:
            raise ConfigError(f"{key}.args.lr: set {key}.lr instead")
    left, groups = dict(model.named_parameters()), []
    for number, group in enumerate(section.groups):
        members = []
        for pattern in group.match:
            if not any(_matches(name, pattern) for name, _ in model.named_parameters()):
                raise ConfigError(
                    f"optimizer.groups.{number}.match: no parameter matches {pattern!r}; the "
                    f"model has {', '.join(list(dict(model.named_parameters()))[:8])}, ..."
                )
            members += [left.pop(name) for name in list(left) if _matches(name, pattern)]
        for member in members if group.freeze else ():
            member.requires_grad_(False)
        rate = {} if group.lr is None else {"lr": group.lr}
        groups.append({"params": members, **rate, **group.args})
    _freeze_statistics(section, model)
    groups = [
        {**group, "params": trained}
        for group in [{"params": left.values()}, *groups]
        if (trained := [member for member in group["params"] if member.requires_grad])
    ]
    optimizer: Optimizer = call("optimizer", make, groups, lr=section.lr, **section.args)
    for number, group in enumerate(section.groups):
        for key in group.args.keys() - optimizer.defaults.keys():
            raise ConfigError(f"optimizer.groups.{number}.args.{key}: {section.name} takes no such")
    return optimizer


def choose_scheduler(section: SchedulerSection) -> str | MakeScheduler:
    if section.name.lower() in DECAYS:
        if section.args:
            raise ConfigError(f"scheduler.args: {section.name} takes none")
        return section.name.lower()
    known = dict.fromkeys(DECAYS) | classes_in(torch.optim.lr_scheduler)
    make = find("scheduler.name", section.name, known)

    def build(optimizer: Optimizer, total_steps: int) -> Any:
        names = ("total_steps", "T_max", "total_iters", "num_training_steps")
        lengths = taken_by(make, dict.fromkeys(names, total_steps))
        return call("scheduler", make, optimizer, **lengths | section.args)

    return build


def _freeze_statistics(section: OptimizerSection, model: nn.Module) -> None:
    """A frozen BatchNorm normalises with the statistics that it has, and leaves them alone."""

    def is_frozen(name: str) -> bool:
        matching = (g for g in section.groups if any(_matches(name, p) for p in g.match))
        return next((group.freeze for group in matching), False)

    for name, module in model.named_modules():
        if getattr(module, "track_running_stats", False):
            own = [key for key, _ in module.named_parameters(name)] or [f"{name}.running_mean"]
            if all(map(is_frozen, own)):
                # Not by its mode, which `model.train()` resets and a checkpoint would keep.
                module.forward = partial(_in_evaluation_mode, module)


def _in_evaluation_mode(module: nn.Module, *inputs: Any, **named: Any) -> Any:
    was_training, module.training = module.training, False
    try:
        return type(module).forward(module, *inputs, **named)
    finally:
        module.training = was_training


def _matches(name: str, pattern: str) -> bool:
    """A shell pattern for a parameter, or for a module that it is in."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
