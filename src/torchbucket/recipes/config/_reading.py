"""Reading a config: TOML, `--set` overrides, and errors that name the key."""

from __future__ import annotations

import dataclasses
import difflib
import sys
import typing
from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic import ValidationError

from torchbucket import storage
from torchbucket._errors import ConfigError
from torchbucket._util.text import decode_text
from torchbucket.recipes._registry import RECIPES, find_recipe
from torchbucket.recipes.config._sections import (
    OwnTaskSection,
    Section,
    TaskSection,
    TrainingConfig,
)
from torchbucket.storage import StoreConfig, Uri

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

S = TypeVar("S", bound=Section)

_LARGEST_FILE = 1 << 20
STORE_KEYS = [f.name for f in dataclasses.fields(StoreConfig) if f.name != "credentials"]


def read_config(uri: Uri, overrides: Iterable[str] = ()) -> TrainingConfig:
    with storage.open(uri) as file:
        if file.size > _LARGEST_FILE:
            raise ConfigError(f"{file.uri} is over 1 MiB, too large to be a config")
        return parse_config(decode_text(file.read(), file.uri, None), file.uri, overrides)


def parse_config(text: str, name: str, overrides: Iterable[str] = ()) -> TrainingConfig:
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = ""
        if any(mark in text for mark in "“”‘’＝\u00a0\u3000"):
            hint = ". It has curly quotes, wide signs or no-break spaces; TOML needs plain ones"
        elif "\\" in text:
            hint = ". A backslash needs single quotes around its text"
        raise ConfigError(f"{name} is not valid TOML: {error}{hint}") from None
    return config_of(document, name, overrides)


def config_of(document: dict[str, Any], name: str, overrides: Iterable[str]) -> TrainingConfig:
    try:
        for text in overrides:
            override(document, text)
        if isinstance(tasks := document.get("tasks"), dict):
            document["tasks"] = {key: _task(key, table) for key, table in tasks.items()}
        config = validated(TrainingConfig, document, [])
        for key in config.store.keys() - STORE_KEYS:
            hint = "keys belong in the vendor's credentials file or variables"
            likely = [name for name in STORE_KEYS if "key" not in name]  # no place for a secret
            raise ConfigError(f"store.{key}: {_unknown(key, likely, hint)}")
        config.store_config()
    except (ValueError, TypeError, RecursionError) as error:
        raise ConfigError(f"{name}: {error}") from None
    return config


def override(document: dict[str, Any], setting: str) -> None:
    """Apply "dotted.key=value". A value that is not TOML is text, and an empty one unsets."""
    key, has_value, text = (part.strip() for part in setting.partition("="))
    *path, last = parts = [part.strip().strip("\"'") for part in key.split(".")]
    if not has_value or not all(parts):
        raise ConfigError(f"--set takes KEY=VALUE, such as optimizer.lr=0.01, not {key!r}")
    table: Any = document
    for part in path:
        if isinstance(table, list) and part.isdecimal() and int(part) < len(table):
            part = int(part)  # type: ignore[assignment]
        elif isinstance(table, dict):
            table.setdefault(part, {})
        else:
            break
        if isinstance(table[part], str) and part in ("model", "optimizer", "scheduler"):
            table[part] = {"name": table[part]}
        table = table[part]
    if not isinstance(table, dict):
        raise ConfigError(f"--set {key}: {'.'.join(path)} is not a table")
    if not text:
        if table.pop(last, None) is None:
            raise ConfigError(f"--set {key}= unsets a key, but the config does not have that one")
        return
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text
    # A folder may well be called 2026.
    is_text = isinstance(table.get(last), str) and not isinstance(value, str | list | dict)
    table[last] = text if is_text else value


def _task(name: str, table: Any) -> TaskSection:
    if not isinstance(table, dict):
        raise ConfigError(f"tasks.{name}: expected a table such as [tasks.NAME]")
    recipe = str(table.get("recipe", "")).strip()
    if recipe.lower() in RECIPES:
        table = {**table, "recipe": (recipe := recipe.lower())}
    if recipe in RECIPES or ":" in recipe:
        kind = find_recipe(recipe, f"tasks.{name}.recipe")
        return validated(kind.Settings if kind else OwnTaskSection, table, ["tasks", name])
    close = difflib.get_close_matches(recipe.lower(), RECIPES, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"expected {', '.join(RECIPES)}"
    problem = f"there is no {recipe!r}" if recipe else "is required"
    raise ConfigError(f"tasks.{name}.recipe: {problem}; {hint} (or 'package.module:name')")


def validated(section: type[S], table: dict[str, Any], above: list[str]) -> S:
    try:
        return section.model_validate(table)
    except ValidationError as error:
        problems = (_explain(problem, section, above) for problem in error.errors())
        raise ConfigError("; ".join(problems)) from None


def _explain(problem: Any, section: type[Section], above: list[str]) -> str:
    path = [*above, *map(str, problem["loc"])]
    message = problem["msg"].removeprefix("Value error, ")
    message = message[0].lower() + message[1:]
    if problem["type"] == "extra_forbidden":
        for key in problem["loc"][:-1]:
            if key in section.model_fields:
                section = _section_in(section.model_fields[key].annotation) or section
        known = list(section.model_fields)
        hint = "give it in the table `args`" if "args" in known else ""
        message = _unknown(path[-1], known, hint)
        if len(path) > 1 and path[-1] in TrainingConfig.model_fields:
            message = "belongs at the top of the file, before the first [section]"
        if path[-1] == "backbone":
            message = "belongs under [model]"
        elif path == ["model", "pretrained"]:
            message = (
                "name a pretrained network as model.backbone, and a run as pretrained at the top"
            )
        elif len(path) == 1 and path[0] in ("lr", "warmup"):
            message = f"belongs under [{'optimizer' if path[0] == 'lr' else 'scheduler'}]"
    elif problem["type"] == "missing":
        message = "is required"
    elif path == ["tasks"]:
        message = "expected one or more tables such as [tasks.NAME]"
    elif problem["type"] == "model_type":
        message = "expected a table"
    return f"{'.'.join(path)}: {message}"


def _section_in(annotation: Any) -> type[Section] | None:
    if inner := typing.get_args(annotation):
        return _section_in(inner[0])
    return annotation if isinstance(annotation, type) and issubclass(annotation, Section) else None


def _unknown(key: str, known: list[str], otherwise: str = "") -> str:
    close = difflib.get_close_matches(key.lower(), known, n=1)
    if close and key != "credentials":
        return f"unknown key; did you mean {close[0]!r}?"
    return f"unknown key; {otherwise or 'expected one of ' + ', '.join(known)}"
