"""Image classification. Several such tasks share one model, and each has a range of its outputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import WeightedRandomSampler

from torchbucket._errors import ConfigError, require_at_least
from torchbucket._util.progress import first_few, say
from torchbucket._util.scores import OF_EACH_CLASS
from torchbucket.recipes._recipe import ReadyRecipe, Recipe, soft_target_loss
from torchbucket.recipes.config._sections import ImageTaskSection
from torchbucket.recipes.vision._builder import ImageBuilder
from torchbucket.recipes.vision._image_files import ImageShape
from torchbucket.recipes.vision._inputs import read_inputs
from torchbucket.recipes.vision._sources import PictureFinder
from torchbucket.recipes.vision._splits import Splits
from torchbucket.storage import StoreConfig
from torchbucket.train import ERROR, Task, class_metrics


class ImageHead(ReadyRecipe):
    Settings, model_facts, builder = ImageTaskSection, ("channels", "image_size"), ImageBuilder
    input_keys = ("image_column", "image_root", "columns")

    @classmethod
    def build(cls, name: str, section: Any, builder: ImageBuilder) -> tuple[Recipe, Task]:
        inputs, config = builder.inputs_for(name, section), builder.config
        _refuse_idle_keys(name, section)
        splits = Splits(name, section, section.classes, config.encoding, builder.store)
        splits.filter.report()
        if section.valid_fraction:
            splits.set_valid_aside(section.valid_fraction, builder)
        classes, count = splits.classes, sum(map(len, splits.sources["train"]))
        listed = first_few(classes)
        say(f"{name}: {count:,} images to train on, in {len(classes)} classes ({listed})")
        for score in config.best:
            task, kind, label, *_ = *score.split("/", 2), "", ""
            if task == name and kind in OF_EACH_CLASS and label not in classes:
                raise ConfigError(f"best: write {name}/{kind}/CLASS, with one of {listed}")
        facts: dict[str, Any] = {
            "recipe": section.recipe,
            "mean": inputs.mean,
            "std": inputs.std,
            "image_size": inputs.size,
            "channels": inputs.channels,
            "first_output": sum(len(head.classes) for head in builder.heads.values()),
        }
        facts |= {"resize": inputs.resize} if inputs.resize != inputs.size else {}
        facts |= {"multi_label": True} if section.multi_label else {}
        head, teacher = cls(name, classes, facts), builder.teachers.get(name)
        other: Any = teacher.head if teacher else head
        if not isinstance(other, cls) or other._interface() != head._interface():
            raise ConfigError(f"tasks.{name}.teacher must have the same classes, size and channels")
        head._smoothing = section.label_smoothing
        head._weights = _class_weights(name, section, splits)
        return head, head._task(
            **splits.datasets(head.shape, config.cache),
            sampler=_balanced_sampler(splits) if section.balance else None,
            teacher=teacher.model if teacher else None,
            distill=partial(head.distill, section.temperature, other) if teacher else None,
        )

    def __init__(self, name: str, classes: Sequence[str], facts: Mapping[str, Any]) -> None:
        super().__init__(name, classes, facts)
        self.shape = ImageShape(facts["image_size"], facts["channels"], facts.get("resize"))
        self._multi_label = bool(facts.get("multi_label"))
        self._columns = slice(facts["first_output"], facts["first_output"] + len(classes))
        self._mean, self._std = (
            255 * torch.tensor(facts[key]).reshape(-1, 1, 1) for key in ("mean", "std")
        )
        self._smoothing = 0.0
        self._weights: Tensor | None = None

    def preprocessing(self) -> dict[str, Any]:
        size, channels = self.shape.size, self.shape.channels
        return {
            "mode": "L" if channels == 1 else "RGB",
            "resize": self.shape.resize or size,
            "interpolation": "bilinear",
            "crop": size,
            "divide_by": 255,
            **{key: (self.facts[key] * channels)[:channels] for key in ("mean", "std")},
            "outputs": [self._columns.start, self._columns.stop],
            "activation": "sigmoid" if self._multi_label else "softmax",
        }

    def example_inputs(self) -> tuple[Any, ...]:
        shape = 4, self.shape.channels, self.shape.size, self.shape.size
        return self.model_inputs([torch.randint(256, shape, generator=torch.Generator())])

    def read_inputs(self, source: Any, encoding: str, config: StoreConfig | None) -> Any:
        keys = {key: self.file_keys[key] for key in self.input_keys if key in self.file_keys}
        finder = PictureFinder(store=config, encoding=encoding, is_for_predicting=True, **keys)
        return read_inputs(
            source, finder, self.shape, {**self.facts, **keys, "classes": self.classes}
        )

    def read_labelled(self, settings: Any, encoding: str, config: StoreConfig | None) -> Task:
        # The settings come from the model's file, and `augment` could name code to run.
        own = {"classes": self.classes, "multi_label": self._multi_label, "augment": []}
        section = settings.model_copy(update=own)
        splits = Splits(self.name, section, self.classes, encoding, config)
        splits.filter.report(is_strict=False)
        return self._task(**splits.datasets(self.shape, None))

    def model_inputs(self, batch: Sequence[Any]) -> tuple[Tensor]:
        """Bytes travel to the device, and become floats there."""
        pixels = batch[0]
        self._mean, self._std = self._mean.to(pixels.device), self._std.to(pixels.device)
        return ((pixels - self._mean) / self._std,)

    def forward(self, model: Any, batch: Sequence[Any]) -> Tensor:
        output = model(*self.model_inputs(batch))
        scores: Tensor = getattr(output, "logits", output)
        if (
            not isinstance(scores, Tensor)
            or scores.ndim != 2
            or scores.shape[1] < self._columns.stop
        ):
            found = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise ConfigError(
                f"the model must give {self._columns.stop} scores an image, not {found}"
            )
        return scores[:, self._columns]

    def predict(self, model: Any, batch: Sequence[Any], top_k: int = 1) -> list[dict[str, Any]]:
        require_at_least(1, top_k=top_k)
        logits = self.forward(model, batch).float()
        chances = logits.sigmoid() if self._multi_label else logits.softmax(1)
        chances, numbers = chances.cpu().sort(dim=1, descending=True, stable=True)
        most = len(self.classes) if self._multi_label else top_k
        names = batch[1].tolist() if isinstance(batch[1], Tensor) else batch[1]
        errors = batch[2] if batch[2:] else [""] * len(names)
        rows = []
        for name, error, *ranked in zip(
            names, errors, numbers[:, :most].tolist(), chances[:, :most].tolist(), strict=True
        ):
            row = self._findings(list(zip(*ranked, strict=True)), top_k)
            rows.append({"input": name} | (dict.fromkeys(row) | {ERROR: error} if error else row))
        return rows

    def metric_inputs(self, model: Any, batch: Sequence[Any]) -> tuple[Tensor, Tensor]:
        return self.outputs(model, batch), batch[1]

    def loss(self, model: Any, batch: Sequence[Any]) -> Any:
        return self._label_loss(*self.metric_inputs(model, batch), model.training)

    def distill(
        self, temperature: float, other: ReadyRecipe, model: Any, teacher: Any, batch: Any
    ) -> tuple[Tensor, Any]:
        sides = [scores := self.forward(model, batch), other.forward(teacher, batch)]
        if self._multi_label:  # each class is a choice between yes and no
            sides = [functional.pad(side[..., None], (0, 1)) for side in sides]
        soft = soft_target_loss(sides[0], sides[1], temperature)
        return soft / len(scores), self._label_loss(scores, batch[1], True)

    def _label_loss(self, scores: Tensor, labels: Tensor, is_training: bool) -> Any:
        """Scores are without weights and smoothing, so that runs with and without compare."""
        smoothing = self._smoothing * is_training
        weights = (
            self._weights.to(scores.device) if is_training and self._weights is not None else None
        )
        if self._multi_label:
            wanted = labels * (1 - smoothing) + smoothing / 2
            losses = functional.binary_cross_entropy_with_logits(
                scores.float(), wanted, pos_weight=weights, reduction="sum"
            )
            return losses / len(scores)
        if weights is None:
            return functional.cross_entropy(scores, labels, label_smoothing=smoothing)
        total = functional.cross_entropy(
            scores.float(), labels, weights, reduction="sum", label_smoothing=smoothing
        )
        return total, weights[labels].sum()  # which adds up rightly over pieces and ranks

    def _findings(self, ranked: list[tuple[int, float]], top_k: int) -> dict[str, Any]:
        row: dict[str, Any] = {}
        if self._multi_label:
            row["labels"] = [self.classes[number] for number, chance in ranked if chance > 0.5]
        for place, (number, chance) in enumerate(ranked[:top_k], 1):
            end = f"_{place}" * (place > 1)
            row |= {f"label{end}": self.classes[number], f"probability{end}": round(chance, 6)}
        return row

    def _interface(self) -> tuple[Any, ...]:
        """What a teacher and its student must agree on."""
        return self.classes, self.shape.size, self.shape.channels, self._multi_label

    def _task(self, **more: Any) -> Task:
        return Task(
            self.name,
            loss=self.loss,
            metrics=class_metrics(self.classes, multi_label=self._multi_label),
            metric_inputs=self.metric_inputs,
            classes=self.classes,
            model_inputs=self.model_inputs,
            predict=self.predict,
            **more,
        )


def _refuse_idle_keys(name: str, section: ImageTaskSection) -> None:
    needs = {
        "stratify": "valid_fraction",
        "groups": "valid_fraction",
        "label_separator": "multi_label",
    }
    for key, needed in needs.items():
        if getattr(section, key) and not getattr(section, needed):
            raise ConfigError(f"tasks.{name}.{key} does nothing without {needed}")


def _class_weights(name: str, section: ImageTaskSection, splits: Splits) -> Tensor | None:
    if (given := section.class_weights) is None:
        return None
    classes = splits.classes
    if isinstance(given, dict):
        if unknown := [label for label in given if label not in classes]:
            raise ConfigError(
                f"tasks.{name}.class_weights: {unknown[0]!r} is not one of {first_few(classes)}"
            )
        return torch.tensor([given.get(label, 1.0) for label in classes])
    counted = Counter(chain.from_iterable(labels := splits.labels("train")))
    counts = torch.tensor([max(1, counted[number]) for number in range(len(classes))])
    if section.multi_label:  # so that a class's yeses weigh as much as its noes
        return (len(labels) - counts).clamp(min=1) / counts
    return len(labels) / (len(classes) * counts)


def _balanced_sampler(splits: Splits) -> WeightedRandomSampler:
    """A picture with several labels is drawn as often as its rarest needs."""
    labels = [label or (-1,) for label in splits.labels("train")]
    counts = Counter(chain.from_iterable(labels))
    return WeightedRandomSampler(
        [1 / min(map(counts.__getitem__, own)) for own in labels], len(labels)
    )
