"""Pretrained networks of torchvision, timm and transformers: what to build, and their weights."""

from __future__ import annotations

import difflib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchbucket._errors import ConfigError
from torchbucket._util.progress import say
from torchbucket.recipes._hub import import_package, loading, safe_config
from torchbucket.recipes._models import TORCHVISION
from torchbucket.recipes.config._sections import ModelSection
from torchbucket.storage import StoreConfig

_KEY = "model.backbone"
# torchvision builds these differently when it is given weights.
_WITH_WEIGHTS = {"transform_input": True, "aux_logits": False, "init_weights": False}


class InputFormat(NamedTuple):
    """The shorter side is scaled to `resize`, and a square of `size` is cut from the middle."""

    size: int
    resize: int
    mean: list[float]
    std: list[float]
    channels: int = 3


class Backbone(ABC):
    """A pretrained network. `inputs` says how the pictures that it was trained on were prepared."""

    inputs: InputFormat

    def __init__(self, source: str, args: Mapping[str, Any], store: StoreConfig) -> None:
        self.source, self._args, self._store = source, dict(args), store

    @abstractmethod
    def describe(self, num_classes: int, size: int) -> dict[str, Any]:
        """A model's name and arguments, which need no download."""

    @abstractmethod
    def _weights(self, args: Mapping[str, Any]) -> Mapping[str, Tensor]: ...

    def load_into(self, model: nn.Module, args: Mapping[str, Any]) -> None:
        """All but the last layer, which stays new even if the old one has as many classes."""
        present, found = model.state_dict(), self._weights(args)
        by_class = [n for n, own in present.items() if own.shape[:1] == (args["num_classes"],)]
        layer = by_class[-1].rpartition(".")[0]
        wanted = {name: own for name, own in present.items() if name.rpartition(".")[0] != layer}
        fitting = {n: found[n] for n in wanted if n in found and found[n].shape == wanted[n].shape}
        if lacking := [name for name in wanted if name not in fitting]:
            raise ConfigError(
                f"{_KEY}: {self.source} has no weights that fit {lacking[0]}; check image_size and "
                "model.args"
            )
        model.load_state_dict(fitting, strict=False)
        say(f"Starting from {self.source}, with a new {layer} for {args['num_classes']:,} classes")


def find_backbone(section: ModelSection, store: StoreConfig) -> Backbone | None:
    source, args = section.backbone, dict(section.args)
    if source and section.name:
        raise ConfigError("model.backbone says what to build; leave model.name out")
    if (match := TORCHVISION.fullmatch(section.name or "")) and "num_classes" not in args:
        weights = args.pop("weights", None) or "DEFAULT" * bool(args.pop("pretrained", False))
        source = weights and f"torchvision/{match[1]}.{weights.rpartition('.')[2]}"
    if not source:
        return None
    if "://" in source or os.path.isdir(os.path.expanduser(source)):
        with loading(_KEY, source, store, weights=False) as place:
            config = json.loads(Path(place, "config.json").read_bytes())
        if "model_type" not in config and "architecture" in config:
            return _Timm(source, args, store, config)
    elif source.startswith("torchvision/"):
        return _Torchvision(source, args, store)
    elif source.startswith("timm/"):
        return _Timm(source, args, store, None)
    elif "/" not in source:
        raise ConfigError(
            f"{_KEY}: say whose {source!r} it is, as in 'torchvision/resnet18', "
            "'timm/resnet18.a1_in1k' or, from Hugging Face, 'microsoft/resnet-50'"
        )
    return _Transformers(source, args, store)


class _Torchvision(Backbone):
    def __init__(self, source: str, args: Mapping[str, Any], store: StoreConfig) -> None:
        super().__init__(source, args, store)
        self._models = models = import_package("torchvision").models
        self._name, _, tag = source.removeprefix("torchvision/").partition(".")
        _require_among(self._name, models.list_models(models), "torchvision")
        choices = models.get_model_weights(self._name)
        _require_among(tag := tag.upper() or "DEFAULT", list(choices.__members__), self._name)
        self._choice = choices[tag]
        own = self._choice.transforms()
        self.inputs = InputFormat(own.crop_size[0], own.resize_size[0], own.mean, own.std)

    def describe(self, num_classes: int, size: int) -> dict[str, Any]:
        args: dict[str, Any] = _WITH_WEIGHTS if self._name in ("googlenet", "inception_v3") else {}
        args = {"image_size": size} if self._name.startswith("vit_") else args
        args = {**args, **self._args, "num_classes": num_classes}
        return {"name": f"torchvision.models:{self._name}", "args": args}

    def _weights(self, args: Mapping[str, Any]) -> Mapping[str, Tensor]:
        with loading(_KEY, self.source, self._store):
            return self._models.get_model(self._name, weights=self._choice).state_dict()  # type: ignore[no-any-return]


class _Timm(Backbone):
    """`config` is that of a folder with a copy from the hub."""

    def __init__(
        self, source: str, args: Mapping[str, Any], store: StoreConfig, config: Any
    ) -> None:
        super().__init__(source, (config or {}).get("model_args", {}) | args, store)
        self._timm, self._is_folder = (timm := import_package("timm")), config is not None
        if config is None:
            name = source.removeprefix("timm/")
            tags = timm.list_pretrained()
            _require_among(name, [*tags, *(tag.partition(".")[0] for tag in tags)], "timm")
            config = {"architecture": name.partition(".")[0]}
            config["pretrained_cfg"] = timm.get_pretrained_cfg(name).to_dict()
        self._architecture, own = config["architecture"], config.get("pretrained_cfg", config)
        channels, size, _ = own["input_size"]
        self._has_fixed_size = own.get("fixed_input_size")
        resize = int(size / own.get("crop_pct", 1))
        self.inputs = InputFormat(
            size, max(size, resize), list(own["mean"]), list(own["std"]), channels
        )

    def describe(self, num_classes: int, size: int) -> dict[str, Any]:
        args = {"img_size": size} if self._has_fixed_size and size != self.inputs.size else {}
        args |= {"architecture": self._architecture, **self._args, "num_classes": num_classes}
        return {"name": "timm", "args": args}

    def _weights(self, args: Mapping[str, Any]) -> Mapping[str, Tensor]:
        options = {name: value for name, value in args.items() if name != "architecture"}
        with loading(_KEY, self.source, self._store) as place:
            name = f"local-dir:{place}" if self._is_folder else place.removeprefix("timm/")
            return self._timm.create_model(name, pretrained=True, **options).state_dict()  # type: ignore[no-any-return]


class _Transformers(Backbone):
    def __init__(self, source: str, args: Mapping[str, Any], store: StoreConfig) -> None:
        super().__init__(source, args, store)
        self._library = library = import_package("transformers")
        with loading(_KEY, source, store, weights=False) as place:
            config = library.AutoConfig.from_pretrained(place, trust_remote_code=False)
            if type(config) not in library.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
                raise ValueError(f"a {config.model_type} does not classify images")
            own = library.AutoImageProcessor.from_pretrained(place, trust_remote_code=False)
            self.inputs = _inputs_of(own.to_dict(), getattr(config, "num_channels", 3))
        self._config = safe_config(json.loads(config.to_json_string(use_diff=False)))
        if unknown := args.keys() - self._config.keys():
            raise ConfigError(f"model.args: a {config.model_type} has no {min(unknown)!r}")

    def describe(self, num_classes: int, size: int) -> dict[str, Any]:
        old = "id2label", "label2id", "problem_type", "architectures", "dtype", "torch_dtype"
        config = {name: value for name, value in self._config.items() if name not in old}
        args = {"config": config | self._args, "num_classes": num_classes}
        return {"name": "transformers-image", "args": args}

    def _weights(self, args: Mapping[str, Any]) -> Mapping[str, Tensor]:
        options = {"num_labels": args["num_classes"], "ignore_mismatched_sizes": True}
        level = self._library.logging.get_verbosity()
        self._library.logging.set_verbosity_error()  # it would report the new layer as a fault
        try:
            with loading(_KEY, self.source, self._store) as place:
                kind = self._library.AutoModelForImageClassification
                model = kind.from_pretrained(place, trust_remote_code=False, **options)
        finally:
            self._library.logging.set_verbosity(level)
        return model.state_dict(prefix="model.")  # type: ignore[no-any-return]


def _inputs_of(processor: Mapping[str, Any], channels: int) -> InputFormat:
    def side(size: Any) -> int:
        return int(size if isinstance(size, int) else size.get("shortest_edge") or size["height"])

    size = resize = side(processor["size"])
    if share := processor.get("crop_pct"):  # ConvNeXt's, which crops nothing from 384 up
        resize = int(size / share) if size < 384 else size
    elif processor.get("do_center_crop"):
        size = side(processor["crop_size"])
    is_normalized = processor.get("do_normalize", True)
    mean, std = (
        (processor["image_mean"], processor["image_std"]) if is_normalized else ([0.0], [1.0])
    )
    return InputFormat(size, max(size, resize), list(mean), list(std), channels)


def _require_among(name: str, known: list[str], whose: str) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, set(known), 4, 0.3)
        raise ConfigError(
            f"{_KEY}: {whose} has no {name!r}; did you mean {' or '.join(close) or known[0]}?"
        )
