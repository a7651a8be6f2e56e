"""A causal language model of transformers, built from plain data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from torchbucket.recipes._hub import import_package, safe_config


def causal_lm(config: Mapping[str, Any]) -> nn.Module:
    transformers = import_package("transformers")
    built = transformers.AutoConfig.for_model(**safe_config(config))
    model = transformers.AutoModelForCausalLM.from_config(built, trust_remote_code=False)
    return model.float()  # type: ignore[no-any-return]
