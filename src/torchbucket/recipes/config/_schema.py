"""The keys of a config as a JSON schema, for editors. Descriptions come from the docstrings."""

from __future__ import annotations

import inspect
import re
import typing
from typing import Any

from pydantic import create_model
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from torchbucket.recipes._registry import RECIPES, find_recipe
from torchbucket.recipes.causal_lm._settings import ModelArguments
from torchbucket.recipes.config._reading import STORE_KEYS
from torchbucket.recipes.config._sections import (
    BiLstmArguments,
    ExecutorSection,
    HuggingFaceArguments,
    Listed,
    Named,
    OwnTaskSection,
    Section,
    TextSection,
    TrainingConfig,
)
from torchbucket.storage import StoreConfig
from torchbucket.train import Executor

Schema = dict[str, Any]

_ENTRY = re.compile(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", re.MULTILINE)
_ARGUMENTS: dict[str, type[Section]] = {
    "bilstm": BiLstmArguments,
    "huggingface": HuggingFaceArguments,
}


def config_schema() -> Schema:
    kinds = {name: find_recipe(name).Settings for name in RECIPES}
    store = _store_section()
    sections: list[type[Section]] = [TrainingConfig, store, OwnTaskSection, ModelArguments]
    sections += [*kinds.values(), *_ARGUMENTS.values()]
    tables = models_json_schema(
        [(section, "validation") for section in sections], schema_generator=_ForToml
    )[1]["$defs"]
    top = tables.pop(TrainingConfig.__name__)
    top["properties"]["store"] = top["properties"]["store"] | _reference(store)
    # A recipe of the user's own may have any keys.
    recipe = {"anyOf": [{"enum": list(RECIPES)}, {"type": "string", "pattern": ":"}]}
    top["properties"]["tasks"]["additionalProperties"] = {
        "type": "object",
        "required": ["recipe"],
        "properties": {"recipe": tables["TaskSection"]["properties"]["recipe"] | recipe},
        "allOf": [_when("recipe", name, _reference(kind)) for name, kind in kinds.items()],
    }
    tables["ModelSection"]["allOf"] = [
        _when("name", name, {"properties": {"args": _reference(kind)}})
        for name, kind in _ARGUMENTS.items()
    ]
    on_text = [name for name, kind in kinds.items() if issubclass(kind, TextSection)]
    top["allOf"] = [
        _default_model_of(on_text, BiLstmArguments),
        _default_model_of(["causal-lm"], ModelArguments),
    ]
    return {"$schema": _ForToml.schema_dialect, **top, "$defs": tables}


class _ForToml(GenerateJsonSchema):
    def model_schema(self, schema: Any) -> Schema:
        table, section = super().model_schema(schema), schema["cls"]
        texts = _descriptions(section)
        table["description"] = section.__doc__.partition("\n")[0]
        for key, entry in table["properties"].items():
            entry["description"] = texts[key]
            if entry.get("default", "") in (None, [], {}) or isinstance(entry.get("default"), dict):
                del entry["default"]
        return table

    def nullable_schema(self, schema: Any) -> Schema:
        """TOML has no null."""
        return self.generate_inner(schema["schema"])

    def function_before_schema(self, schema: Any) -> Schema:
        whole, function = self.generate_inner(schema["schema"]), schema["function"]["function"]
        if function is Listed.func:
            return {"anyOf": [whole["items"], whole]}
        return {"anyOf": [{"type": "string"}, whole]} if function is Named.func else whole

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _store_section() -> type[Section]:
    kinds, defaults = typing.get_type_hints(StoreConfig), StoreConfig()
    keys: Any = {key: (kinds[key], getattr(defaults, key)) for key in STORE_KEYS}
    return create_model("StoreSection", __base__=Section, __doc__=StoreConfig.__doc__, **keys)


def _descriptions(section: type) -> dict[str, str]:
    owners = [Executor] * issubclass(section, ExecutorSection) + [*reversed(section.__mro__)]
    texts: dict[str, str] = {}
    for owner in owners:  # of a name that a docstring has twice, the argument counts
        entries = _ENTRY.findall(inspect.cleandoc(owner.__doc__ or ""))
        texts |= {name: " ".join(text.split()) for name, text in reversed(entries)}
    return texts


def _reference(section: type) -> Schema:
    return {"$ref": f"#/$defs/{section.__name__}"}


def _when(key: str, value: str, then: Schema) -> Schema:
    return {"if": {"properties": {key: {"const": value}}, "required": [key]}, "then": then}


def _default_model_of(recipes: list[str], arguments: type) -> Schema:
    """If all tasks have those recipes and the model has no name, it takes these `args`."""
    tasks = {"additionalProperties": {"properties": {"recipe": {"enum": recipes}}}}
    return {
        "if": {"properties": {"tasks": tasks, "model": {"not": {"required": ["name"]}}}},
        "then": {"properties": {"model": {"properties": {"args": _reference(arguments)}}}},
    }
