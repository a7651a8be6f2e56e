"""The model that a config's image tasks share, and the pictures that it takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from torchbucket._errors import ConfigError
from torchbucket.checkpoint import summarize_checkpoints
from torchbucket.recipes._recipe import Builder
from torchbucket.recipes.config._sections import ImageTaskSection, TrainingConfig
from torchbucket.recipes.vision._backbones import InputFormat, find_backbone
from torchbucket.storage import StoreConfig
from torchbucket.train import Task


class ImageBuilder(Builder):
    def __init__(self, config: TrainingConfig, store: StoreConfig) -> None:
        super().__init__(config, store)
        self._backbone = find_backbone(config.model, store)
        self._args: dict[str, Any] = {}

    def inputs_for(self, name: str, section: ImageTaskSection) -> InputFormat:
        """The task's own keys come before what the model was trained on."""
        size, channels = (28, 1) if self.model_name == "lenet5" else (224, 3)
        usual = (
            self._backbone.inputs
            if self._backbone
            else InputFormat(size, size, [0.5], [0.5], channels)
        )
        size, channels = section.image_size or usual.size, section.channels or usual.channels
        resize = section.resize or round(usual.resize * size / usual.size)
        mean, std = section.mean or list(usual.mean), section.std or list(usual.std)
        if self._backbone and channels != usual.channels:
            raise ConfigError(
                f"tasks.{name}.channels: {self._backbone.source} takes {usual.channels}, and "
                "pictures are converted to that; leave it out"
            )
        if not {len(mean), len(std)} <= {1, channels}:
            raise ConfigError(
                f"tasks.{name}: mean and std take one number, or one for each channel"
            )
        if resize < size:
            raise ConfigError(f"tasks.{name}.resize must be at least the image_size of {size}")
        return InputFormat(size, resize, mean, std, channels)

    def describe_model(self, tasks: Sequence[Task]) -> dict[str, Any]:
        if not self._backbone:
            return super().describe_model(tasks)
        heads = self.heads.values()
        size = next(head.facts["image_size"] for head in heads if "image_size" in head.facts)
        described = self._backbone.describe(sum(len(head.classes) for head in heads), size)
        self._args = described["args"]
        return described

    def initialize(self, model: nn.Module) -> None:
        """A run that has a checkpoint goes on from that, and so needs no download."""
        if self._backbone and not summarize_checkpoints(f"{self.output}checkpoints", self.store):
            self._backbone.load_into(model, self._args)
