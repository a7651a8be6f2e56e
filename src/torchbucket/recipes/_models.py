"""Building the model that a config or a deployment describes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from torchbucket._errors import ConfigError
from torchbucket.recipes._lenet import LeNet5
from torchbucket.recipes._plugins import call, find, taken_by
from torchbucket.recipes._sections import ModelSection

BUILT_IN = {"lenet5": LeNet5}


def find_model(name: str) -> Callable[..., Any]:
    return find("model.name", name, BUILT_IN)


def describe_model(section: ModelSection, facts: Mapping[str, Any]) -> dict[str, Any]:
    """Its name and all its arguments: the config's, and those facts of the data that it takes."""
    make = find_model(section.name)
    arguments = taken_by(make, facts)
    parameters = inspect.signature(make).parameters.values()
    if "num_classes" in facts and any(p.kind is p.VAR_KEYWORD for p in parameters):
        arguments["num_classes"] = facts["num_classes"]  # as torchvision's and timm's builders do
    name = next((name for name, known in BUILT_IN.items() if known is make), section.name)
    return {"name": name, "args": arguments | section.args}


def build_model(description: Mapping[str, Any]) -> nn.Module:
    model = call("model", find_model(description["name"]), **description.get("args", {}))
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"model.name: {description['name']} gave {type(model).__name__}, no nn.Module"
        )
    return model
