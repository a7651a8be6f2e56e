"""Building the model that a config or a deployment describes."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from torchbucket._errors import ConfigError
from torchbucket.recipes._hub import import_package
from torchbucket.recipes.causal_lm._model import causal_lm
from torchbucket.recipes.config._plugins import call, find, taken_by
from torchbucket.recipes.language._model import LANGUAGE_MODELS
from torchbucket.recipes.vision._lenet import LeNet5
from torchbucket.recipes.vision._networks import TransformersClassifier, timm_model

BUILT_IN: dict[str, Callable[..., nn.Module]] = {
    "lenet5": LeNet5,
    "timm": timm_model,
    "transformers": causal_lm,
    "transformers-image": TransformersClassifier,
    **LANGUAGE_MODELS,
}
TORCHVISION = re.compile(r"torchvision\.models[:.]([a-z0-9_]+)")


def is_known_model(name: str) -> bool:
    """Whether it is ours or torchvision's, so that a stranger's file may name it."""
    if match := TORCHVISION.fullmatch(name):
        return match[1] in import_package("torchvision").models.list_models()
    return name.lower() in BUILT_IN


def find_model(name: str) -> Callable[..., Any]:
    return find("model.name", name, BUILT_IN)


def plain_name(name: str) -> str:
    """A built-in model's name as we spell it."""
    make = find_model(name)
    return next((known for known, model in BUILT_IN.items() if model is make), name)


def describe_model(name: str, args: Mapping[str, Any], facts: Mapping[str, Any]) -> dict[str, Any]:
    """Its name and all its arguments: `args`, and those facts of the data that it takes."""
    make = find_model(name)
    arguments = taken_by(make, facts)
    parameters = inspect.signature(make).parameters.values()
    if "num_classes" in facts and any(p.kind is p.VAR_KEYWORD for p in parameters):
        arguments["num_classes"] = facts["num_classes"]  # as torchvision's and timm's builders do
    return {"name": name, "args": {**arguments, **args}}


def build_model(description: Mapping[str, Any]) -> nn.Module:
    model = call("model", find_model(description["name"]), **description.get("args", {}))
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"model.name: {description['name']} gave {type(model).__name__}, no nn.Module"
        )
    return model
