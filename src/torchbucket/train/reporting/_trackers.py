"""The loggers that `logs` can name. Each service takes its address, key and project from its own
environment variables. If the script has started a run of that service, they write to that one."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from torchbucket._errors import ConfigError
from torchbucket.train.reporting._loggers import Ending, Logger

_ID_TAG = "torchbucket_id"


class Wandb:
    def start(self, run_id: str, name: str, settings: Mapping[str, Any]) -> int:
        os.environ.setdefault("WANDB_FINISH_TIMEOUT", "120")  # or an outage holds the job for ever
        wandb = _imported("wandb")
        self._is_ours = wandb.run is None
        name = os.environ.get("WANDB_NAME", name)
        self._run = wandb.run or wandb.init(id=run_id, name=name, resume="allow")
        self._run.config.update(dict(settings), allow_val_change=True)
        return max(0, int(self._run.step) - 1)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log(dict(values), step=step, commit=True)

    def finish(self, state: Ending) -> None:
        if self._is_ours:
            self._run.finish(exit_code=int(state == "failed"))


class Mlflow:
    def start(self, run_id: str, name: str, settings: Mapping[str, Any]) -> int:
        self._mlflow = mlflow = _imported("mlflow")
        self._client = client = mlflow.MlflowClient()
        self._is_ours = (active := mlflow.active_run()) is None
        self._id = (active or self._find_or_create(run_id, name)).info.run_id
        client.update_run(self._id, status="RUNNING")
        known = client.get_run(self._id).data.params
        texts = {_mlflow_name(key): str(value)[:6000] for key, value in settings.items()}
        new = [mlflow.entities.Param(key, v) for key, v in texts.items() if key not in known]
        # A parameter cannot be changed, as `epochs` may be at a resume.
        changed = {key: v for key, v in texts.items() if known.get(key, v) != v}
        tags = [mlflow.entities.RunTag(f"changed.{key}"[:250], v) for key, v in changed.items()]
        client.log_batch(self._id, params=new, tags=tags)
        return max((each.step for each in client.get_metric_history(self._id, "epoch")), default=0)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        now_ms = int(time.time() * 1000)
        # A long row takes several requests. "epoch" marks it as received, so that goes last.
        names = sorted(values, key=lambda name: name == "epoch")
        metrics = [
            self._mlflow.entities.Metric(_mlflow_name(name), values[name], now_ms, step)
            for name in names
        ]
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def finish(self, state: Ending) -> None:
        if self._is_ours:
            status = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[state]
            self._client.set_terminated(self._id, status)

    def _find_or_create(self, run_id: str, name: str) -> Any:
        """MLflow chooses its own ids, so ours is a tag."""
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or self._experiment_by_name()
        found = self._client.search_runs([experiment], f"tags.{_ID_TAG} = '{run_id}'")
        tags = {_ID_TAG: run_id}
        return found[0] if found else self._client.create_run(experiment, tags=tags, run_name=name)

    def _experiment_by_name(self) -> Any:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default")
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)


class Swanlab:
    def start(self, run_id: str, name: str, settings: Mapping[str, Any]) -> int:
        swanlab = _imported("swanlab")
        self._is_ours = not swanlab.has_run()
        if self._is_ours:
            swanlab.init(id=run_id, name=os.environ.get("SWANLAB_EXP_NAME", name), resume="allow")
        self._run = swanlab.get_run()
        self._run.config.update(dict(settings))
        return 0  # it does not tell its last step, but passes over those that it has

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log(dict(values), step=step)

    def finish(self, state: Ending) -> None:
        if self._is_ours and state == "failed":
            self._run.finish("crashed", error="the training failed")
        elif self._is_ours:
            self._run.finish("success" if state == "finished" else "aborted")


TRACKERS: dict[str, Callable[[], Logger]] = {"wandb": Wandb, "mlflow": Mlflow, "swanlab": Swanlab}


def _imported(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise ConfigError(f"logs={name!r} needs a package: pip install {error.name}") from error


def _mlflow_name(name: str) -> str:
    """A score's name may hold a class's. MLflow takes few characters, and nothing like `../`."""

    def escaped(match: re.Match[str]) -> str:
        return f"_{ord(match[0]):x}_"

    return re.sub(r"[^\w/. -]|(?<![^/])[./]|[./ ](?![^/])", escaped, name)[:250]
