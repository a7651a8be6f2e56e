"""Calling a run's callbacks, and keeping the state of those that have one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torchbucket._errors import ConfigError
from torchbucket.train._task import Callback


class Callbacks:
    """`call` gives an action its argument."""

    def __init__(self, callbacks: Sequence[Callback], call: Callable[[Callback], Any]) -> None:
        self.all, self._call = list(callbacks), call

    def due(self, unit: str, count: int) -> Iterator[Callable[[], dict[str, float] | None]]:
        """A call for each whose "every_steps" or "every_epochs" has come."""
        for callback in self.all:
            if (every := getattr(callback, unit)) and not count % every:
                yield partial(self._run, callback)

    def stateful(self) -> dict[str, Any]:
        actions, seen = {}, Counter[str]()
        for action in (callback.action for callback in self.all):
            if hasattr(action, "state_dict") and hasattr(action, "load_state_dict"):
                seen[name := type(action).__name__] += 1
                actions[f"{name} {seen[name]}"] = action
        return actions

    def state_dict(self) -> dict[str, Any]:
        return {name: action.state_dict() for name, action in self.stateful().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, action in self.stateful().items():
            if name in state:
                action.load_state_dict(state[name])

    def _run(self, callback: Callback) -> dict[str, float] | None:
        if not isinstance(values := self._call(callback), Mapping):
            return None
        try:
            return {str(name): float(value) for name, value in values.items()}
        except (TypeError, ValueError, RuntimeError) as error:
            raise ConfigError(
                f"a callback returned {list(values)}, which must each be one number: {error}"
            ) from error
