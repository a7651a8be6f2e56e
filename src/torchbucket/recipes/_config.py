"""The TOML file of `torchbucket train`. Its keys are described in docs/training.md."""

from __future__ import annotations

import dataclasses
import difflib
import sys
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, StringConstraints, ValidationError

from torchbucket import storage
from torchbucket._errors import ConfigError
from torchbucket._text import decode_text
from torchbucket.storage import StoreConfig, Uri

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_LARGEST_FILE = 1 << 20
_STORE_KEYS = [f.name for f in dataclasses.fields(StoreConfig) if f.name != "credentials"]

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class ModelSection(_Section):
    name: Text = "lenet5"
    args: dict[str, Any] = {}


class OptimizerSection(_Section):
    name: Text = "AdamW"
    lr: float = Field(default=1e-3, gt=0)
    args: dict[str, Any] = {}


class ImageTaskSection(_Section):
    recipe: Literal["image-classification"]
    train: Text
    valid: Text | None = None
    valid_fraction: float | None = Field(None, gt=0, lt=1)
    image_size: PositiveInt | None = None
    channels: Literal[1, 3] | None = None


class TrainingConfig(_Section):
    output: Text
    epochs: PositiveInt = 1
    batch_size: PositiveInt = 64
    seed: int = Field(0, ge=0)
    num_workers: int = Field(2, ge=0)
    checkpoint_every_steps: PositiveInt = 500
    keep_checkpoints: PositiveInt = 3
    device: Text = "auto"
    cache: Text | None = None
    store: dict[str, Any] = Field({}, repr=False)
    model: ModelSection = ModelSection()
    optimizer: OptimizerSection = OptimizerSection()
    tasks: dict[str, ImageTaskSection] = Field(min_length=1, max_length=1)

    def store_config(self) -> StoreConfig:
        return StoreConfig(**self.store)


_SECTIONS: dict[str, type[_Section]] = {
    "model": ModelSection,
    "optimizer": OptimizerSection,
    "tasks": ImageTaskSection,
}


def read_config(uri: Uri) -> TrainingConfig:
    with storage.open(uri) as file:
        if file.size > _LARGEST_FILE:
            raise ConfigError(f"{file.uri} is over 1 MiB, too large to be a config")
        return parse_config(decode_text(file.read(), file.uri), file.uri)


def parse_config(text: str, name: str) -> TrainingConfig:
    try:
        config = TrainingConfig.model_validate(tomllib.loads(text))
        for key in config.store.keys() - _STORE_KEYS:
            hint = "keys belong in the vendor's credentials file or variables"
            raise ConfigError(f"store.{key}: {_unknown(key, _STORE_KEYS, hint)}")
        config.store_config()
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = ""
        if any(mark in text for mark in "“”‘’＝\u00a0\u3000"):
            hint = ". It has curly quotes, wide signs or no-break spaces; TOML needs plain ones"
        raise ConfigError(f"{name} is not valid TOML: {error}{hint}") from None
    except ValidationError as error:
        problems = "; ".join(_explain(problem) for problem in error.errors())
        raise ConfigError(f"{name}: {problems}") from None
    except (ConfigError, TypeError) as error:
        raise ConfigError(f"{name}: {error}") from None
    return config


def _explain(problem: Any) -> str:
    path = [str(part) for part in problem["loc"]]
    message = problem["msg"][0].lower() + problem["msg"][1:]
    if problem["type"] == "extra_forbidden":
        section = _SECTIONS[path[0]] if len(path) > 1 else TrainingConfig
        is_misplaced = len(path) > 1 and path[-1] in TrainingConfig.model_fields
        message = _unknown(path[-1], list(section.model_fields))
        if is_misplaced:
            message = "belongs at the top of the file, before the first [section]"
    elif problem["type"] == "missing":
        message = "is required"
    elif path[0] == "tasks" and problem["type"] in ("model_type", "too_long", "too_short"):
        message = "expected exactly one table such as [tasks.NAME]"
    return f"{'.'.join(path)}: {message}"


def _unknown(key: str, known: list[str], otherwise: str = "") -> str:
    close = difflib.get_close_matches(key.lower(), known, n=1)
    if close and key != "credentials":
        return f"unknown key; did you mean {close[0]!r}?"
    return f"unknown key; {otherwise or 'expected one of ' + ', '.join(known)}"
