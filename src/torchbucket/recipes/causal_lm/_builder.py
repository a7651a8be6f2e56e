"""The model and the tokenizer that a config's causal-lm tasks share."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import nn

from torchbucket._errors import ConfigError
from torchbucket.recipes._hub import import_package, loading, safe_config
from torchbucket.recipes._recipe import Builder
from torchbucket.recipes.causal_lm._settings import CausalSection, ModelArguments
from torchbucket.recipes.config._reading import validated
from torchbucket.recipes.config._sections import TrainingConfig
from torchbucket.storage import StoreConfig
from torchbucket.train import Task

MODEL = "transformers"


class CausalBuilder(Builder):
    def __init__(self, config: TrainingConfig, store: StoreConfig) -> None:
        super().__init__(config, store)
        self._arguments = given = validated(ModelArguments, config.model.args, ["model", "args"])
        self._sections = [s for s in config.tasks.values() if isinstance(s, CausalSection)]
        if sum(map(bool, [given.pretrained, given.like, given.config.get("model_type")])) != 1:
            raise ConfigError(
                "model.args: give one of pretrained, for a model with its weights; like, for a new "
                'one of the same kind; and config with a model_type, such as "gpt2"'
            )

    @cached_property
    def tokenizer(self) -> Any:
        given = self._arguments
        names = {section.tokenizer or given.pretrained or given.like for section in self._sections}
        if len(names) > 1 or not (name := names.pop()):
            raise ConfigError("the causal-lm tasks need one tokenizer; name it in their tables")
        with loading("tokenizer", name, self.store, weights=False) as place:
            found = import_package("transformers").AutoTokenizer.from_pretrained(
                place, trust_remote_code=False
            )
        if not found.is_fast or len(found) <= len(found.all_special_ids):
            raise ConfigError(f"tokenizer: {name} lacks the files of a fast tokenizer")
        found.name_or_path = name
        return found

    def steps_for(self, tokens: int) -> int:
        if len(lengths := {section.length for section in self._sections}) > 1:
            raise ConfigError("tokens: the tasks have different lengths, so give steps instead")
        return math.ceil(tokens / self.config.batch_size / lengths.pop())

    def describe_model(self, tasks: Sequence[Task]) -> dict[str, Any]:
        transformers, given, tokenizer = (
            import_package("transformers"),
            self._arguments,
            self.tokenizer,
        )
        if source := given.pretrained or given.like:
            with loading("model.args", source, self.store, weights=False) as place:
                config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=False)
                config = safe_config(json.loads(config.to_json_string(use_diff=False)))
        else:
            config = {}
        if not given.pretrained:
            config |= {"vocab_size": len(tokenizer)}
            config |= {
                f"{t}_token_id": getattr(tokenizer, f"{t}_token_id") for t in ("bos", "eos", "pad")
            }
        config |= given.config
        with loading("model.args.config", str(config.get("model_type")), self.store):
            built = transformers.AutoConfig.for_model(**config)
            usual = transformers.AutoConfig.for_model(config["model_type"])
        if unknown := [key for key in given.config if not hasattr(usual, key)]:
            raise ConfigError(f"model.args.config: a {built.model_type} has no {unknown[0]!r}")
        text = built.get_text_config()
        if text.vocab_size < len(tokenizer):
            raise ConfigError(
                f"the tokenizer has {len(tokenizer):,} tokens, but the model {text.vocab_size:,}"
            )
        length = max(section.length for section in self._sections)
        if length > (most := getattr(text, "max_position_embeddings", None) or length):
            raise ConfigError(f"length is {length:,}, and the model takes at most {most:,} tokens")
        return {"name": MODEL, "args": {"config": config}}

    def initialize(self, model: nn.Module) -> None:
        if source := self._arguments.pretrained:
            with loading("model.args.pretrained", source, self.store) as place:
                kind = import_package("transformers").AutoModelForCausalLM
                model.load_state_dict(
                    kind.from_pretrained(place, trust_remote_code=False).state_dict()
                )

    def _model_name(self) -> str:
        if self.config.model.name not in (None, MODEL):
            raise ConfigError(f"model.name: causal-lm tasks need {MODEL}")
        return MODEL
