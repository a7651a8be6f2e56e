"""From gradients to new weights: scaling, clipping, the optimizer and its schedule."""

from __future__ import annotations

import contextlib
import copy
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from torchbucket._errors import ConfigError, require_at_least, require_one_of
from torchbucket._util.versions import require_torch_for
from torchbucket.train.step._parallel import Replica, sharded_like

MakeScheduler = Callable[[Optimizer, int], Any]

DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}
_NO_HYPERPARAMETERS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}


class Optimization:
    def __init__(
        self,
        replica: Replica,
        optimizer: Optimizer,
        *,
        total_steps: int,
        scheduler: str | MakeScheduler,
        warmup: float,
        clip_grad_norm: float | None,
        mode: str | None,
    ) -> None:
        """`mode` is that of the score which a scheduler may follow."""
        if not hasattr(optimizer, "param_groups"):
            raise ConfigError(f"optimizer must be a torch optimizer, not {optimizer!r}")
        if clip_grad_norm is not None and not clip_grad_norm > 0:
            raise ConfigError(f"clip_grad_norm must be above 0, not {clip_grad_norm!r}")
        self.optimizer, self._replica, self._clip_grad_norm = optimizer, replica, clip_grad_norm
        self.total_steps = total_steps
        _adopt(optimizer, replica)
        self._groups = [_hyperparameters(group) for group in optimizer.param_groups]
        self._make_scheduler, self._mode = _scheduler_maker(scheduler, warmup), mode
        self.scheduler = self._new_scheduler()
        name = scheduler if isinstance(scheduler, str) else type(self.scheduler).__name__
        self.settings: dict[str, Any] = {
            "optimizer.name": type(optimizer).__name__,
            "optimizer.parameters": self._parameter_names(),
            **{f"optimizer.{key}": self._column(key) for key in self._groups[0]},
            "scheduler.name": name,
            "clip_grad_norm": clip_grad_norm and float(clip_grad_norm),
            "scheduler.warmup": float(warmup),
        }
        self._scaler: Any = None
        if replica.dtype is torch.float16:
            require_torch_for("precision 'fp16'")
            if replica.device.own_step:
                raise ConfigError("precision 'fp16' needs a device with autocast")
            self._scaler = torch.amp.GradScaler(replica.device.place.type)

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    @property
    def follows_scores(self) -> bool:
        return isinstance(self.scheduler, ReduceLROnPlateau)

    def require_same_groups(self) -> None:
        if len(self.optimizer.param_groups) != len(self._groups):
            raise ConfigError(
                "a callback has added a group to the optimizer, which could not be resumed. Give "
                "it all parameters from the start, and freeze or thaw them with requires_grad_()"
            )

    def backward(self, loss: Tensor) -> None:
        (self._scaler.scale(loss) if self._scaler else loss).backward()

    def step(self, factor: float, loss: Tensor | float) -> None:
        """Take a step with the gradients times `factor`."""
        if factor != 1 and (gradients := [p.grad for p in self.parameters if p.grad is not None]):
            torch._foreach_mul_(gradients, factor)
        if self._scaler:
            # A rank without samples has not started its scaler yet.
            self._scaler.scale(torch.zeros((), device=self._replica.device.place))
            self._scaler.unscale_(self.optimizer)
        if self._clip_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.parameters, self._clip_grad_norm)
        if self._scaler:
            self._scaler.step(self.optimizer)
            self._scaler.update()
        elif own_step := self._replica.device.own_step:
            own_step(self._replica.model, self.optimizer, torch.as_tensor(loss))
        else:
            self.optimizer.step()
        if self.scheduler and not self.follows_scores:
            # The schedule is a function of the step, even if the scaler has skipped one.
            with _any_order() if self._scaler else contextlib.nullcontext():
                self.scheduler.step()

    def state_dicts(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What belongs to each parameter, by its number, and may be sharded; and the rest."""
        state = dict(self.optimizer.state_dict())
        moments = {str(number): value for number, value in state.pop("state").items()}
        return moments, {
            "optimizer": _without_numpy(state),
            "scheduler": _without_numpy(self.scheduler.state_dict()) if self.scheduler else None,
            "scaler": self._scaler.state_dict() if self._scaler else None,
            "total_steps": self.total_steps,
        }

    def load(
        self, moments: Mapping[str, Any], rest: Mapping[str, Any], step: int, changed: list[str]
    ) -> None:
        """The settings in `changed` take effect, and so does a new number of steps."""
        is_new = _has(changed, "optimizer.name", "optimizer.parameters")
        if not is_new:
            parameters = self.parameters
            state = {
                int(key) if key.isdecimal() else key: (
                    {name: sharded_like(parameters[int(key)], part) for name, part in value.items()}
                    if key.isdecimal() and self._replica.is_sharded
                    else value
                )
                for key, value in moments.items()
            }
            self.optimizer.load_state_dict({**rest["optimizer"], "state": state})
        if self._scaler and rest["scaler"]:
            self._scaler.load_state_dict(rest["scaler"])
        differs = rest["total_steps"] != self.total_steps or _has(changed, "optimizer", "scheduler")
        is_timed = self.scheduler and not self.follows_scores
        if is_new or _has(changed, "scheduler.name", "scheduler.warmup") or (is_timed and differs):
            self._schedule_again(step)
            return
        # Unless it is changed itself, the rate stays where scores or callbacks have brought it.
        for group, fresh in zip(self.optimizer.param_groups, self._groups, strict=True):
            group |= {k: copy.deepcopy(fresh[k]) for k in fresh if _has(changed, f"optimizer.{k}")}
        is_other_data = any(name.endswith(".valid") for name in changed)
        if self.follows_scores and (is_other_data or _has(changed, "scheduler", "best", "mode")):
            self.scheduler = self._new_scheduler()
        elif self.scheduler:
            self.scheduler.load_state_dict(rest["scheduler"])

    def _new_scheduler(self) -> Any:
        scheduler = self._make_scheduler(self.optimizer, self.total_steps)
        if isinstance(scheduler, ReduceLROnPlateau) and self._mode not in (None, scheduler.mode):
            scheduler.mode, scheduler.best = self._mode, -scheduler.best
            scheduler.mode_worse = scheduler.best
        return scheduler

    def _schedule_again(self, step: int) -> None:
        """A saved scheduler would bring back the old rates and length; so replay the new one."""
        for group, fresh in zip(self.optimizer.param_groups, self._groups, strict=True):
            group.pop("initial_lr", None)
            group.update(copy.deepcopy(fresh))
        self.scheduler = self._new_scheduler()
        if self.scheduler and not self.follows_scores:
            with _any_order():
                for _ in range(min(step, self.total_steps)):
                    self.scheduler.step()

    def _parameter_names(self) -> list[list[str]]:
        names = {id(value): name for name, value in self._replica.model.named_parameters()}
        return [[names[id(p)] for p in group["params"]] for group in self.optimizer.param_groups]

    def _column(self, key: str) -> Any:
        values = [group.get(key) for group in self._groups]
        return values[0] if len(values) == 1 else values


def _has(changed: list[str], *names: str) -> bool:
    return any(f"{each}.".startswith(f"{name}.") for each in changed for name in names)


def _without_numpy(value: Any) -> Any:
    """A rate that came from `np.cos` is a type that no checkpoint may hold."""
    if type(value) in (dict, Counter):
        return type(value)(dict(map(_without_numpy, value.items())))
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    return value.item() if isinstance(value, np.generic) else value


def _hyperparameters(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: copy.deepcopy(group[key]) for key in group if key not in _NO_HYPERPARAMETERS}


def _adopt(optimizer: Optimizer, replica: Replica) -> None:
    """Point the optimizer at the parameters as they are after moving and sharding."""
    known = set(map(id, replica.model.parameters()))
    for group in optimizer.param_groups:
        for at, old in enumerate(group["params"]):
            new = group["params"][at] = replica.replaced.get(id(old), old)
            if id(new) not in known:
                raise ConfigError(
                    "the optimizer has parameters that are not the model's, and so would not be "
                    "saved. Make whatever learns a part of the model"
                )
            if old in optimizer.state:  # a few make their state at once
                optimizer.state[new] = {
                    name: sharded_like(new, value.to(new.device))
                    if _has_shape(value, new)
                    else value
                    for name, value in optimizer.state.pop(old).items()
                }


def _has_shape(value: Any, parameter: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == parameter.shape


def _scheduler_maker(scheduler: str | MakeScheduler, warmup: float) -> MakeScheduler:
    require_at_least(0.0, warmup=warmup)
    if warmup >= 1 and warmup != int(warmup):
        raise ConfigError(f"warmup must be a number of steps, or a share below 1, not {warmup}")
    if isinstance(scheduler, str):
        require_one_of(tuple(DECAYS), scheduler=scheduler)
        return partial(_built_in, DECAYS[scheduler], warmup)
    if not callable(scheduler):
        raise ConfigError("scheduler must be a name, or a function of (optimizer, total_steps)")
    if warmup:
        raise ConfigError(f"warmup works with the schedulers {', '.join(DECAYS)}")
    return scheduler


def _built_in(
    decay: Callable[[float], float], warmup: float, optimizer: Optimizer, total_steps: int
) -> LambdaLR | None:
    rising = round(warmup * total_steps if warmup < 1 else warmup)
    if decay is DECAYS["constant"] and not rising:
        return None  # which leaves the rate to callbacks

    def factor(step: int) -> float:
        if step < rising:
            return (step + 1) / rising
        return decay(min(1, (step - rising) / max(1, total_steps - rising)))

    return LambdaLR(optimizer, factor)


@contextlib.contextmanager
def _any_order() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step", UserWarning)
        yield
