"""Classifiers of timm and transformers, built from plain data and without a download."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from torchbucket._errors import ConfigError
from torchbucket.recipes._hub import import_package, safe_config


def timm_model(architecture: str, num_classes: int, **args: Any) -> nn.Module:
    timm = import_package("timm")
    if not timm.is_model(architecture) or ":" in architecture:
        raise ConfigError(f"timm {timm.__version__} has no architecture {architecture!r}")
    if loading := [name for name in args if name.startswith(("pretrained", "checkpoint_path"))]:
        raise ConfigError(f"model.args.{loading[0]}: name the weights as model.backbone")
    return timm.create_model(architecture, num_classes=num_classes, **args)  # type: ignore[no-any-return]


class TransformersClassifier(nn.Module):
    """Takes pixels and gives logits, as other classifiers do."""

    def __init__(self, config: Mapping[str, Any], num_classes: int) -> None:
        super().__init__()
        transformers = import_package("transformers")
        built = transformers.AutoConfig.for_model(**safe_config(config))
        built.num_labels = num_classes
        kind = transformers.AutoModelForImageClassification
        self.model = kind.from_config(built, trust_remote_code=False).float()

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model(pixel_values=pixels).logits  # type: ignore[no-any-return]
