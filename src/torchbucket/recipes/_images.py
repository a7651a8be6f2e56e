"""Image classification from class folders or idx files."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset, random_split
from torchmetrics.classification import MulticlassAccuracy

from torchbucket._errors import ConfigError, DataError
from torchbucket._progress import say
from torchbucket.data import Item, ObjectDataset
from torchbucket.data.cache import CachedDataset
from torchbucket.recipes._config import ImageTaskSection
from torchbucket.recipes._idx import IMAGES_NAME, read_idx_pair
from torchbucket.storage import StoreConfig
from torchbucket.train import Task

_EXTENSIONS = ("jpg", "jpeg", "jfif", "png", "bmp", "gif", "webp", "tif", "tiff", "ppm", "pgm")
_IN_CLASS_FOLDERS = [f"*/*.{extension}" for extension in _EXTENSIONS]


@dataclass(frozen=True)
class ImageShape:
    size: int
    channels: int

    def decode(self, item: Item) -> tuple[Tensor, int]:
        if item.label is None:
            raise DataError(f"{item.uri} is in no class folder")
        image = Image.open(item)  # type: ignore[arg-type]
        image.draft(None, (self.size, self.size))  # JPEG can decode straight to a smaller size
        ImageOps.exif_transpose(image, in_place=True)
        return self.fit(image), item.label

    def fit(self, image: Image.Image) -> Tensor:
        """Scale and crop the middle to a square of bytes, channels first."""
        if image.mode.startswith("I;16"):  # `convert` would clip it to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        mode = "L" if self.channels == 1 else "RGB"
        if image.mode != mode:
            image = (image.convert("RGBA") if image.mode == "P" else image).convert(mode)
        if image.size != (self.size, self.size):
            image = ImageOps.fit(image, (self.size, self.size), Image.Resampling.BILINEAR)
        pixels = np.array(image).reshape(self.size, self.size, self.channels)
        return torch.from_numpy(pixels.transpose(2, 0, 1))


class _IdxImages(Dataset[tuple[Tensor, int]]):
    def __init__(self, images: NDArray[np.uint8], labels: NDArray[np.uint8], shape: ImageShape):
        self._images, self._labels, self._shape = images, labels, shape
        self.classes = [str(label) for label in range(int(labels.max()) + 1)]

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._shape.fit(Image.fromarray(self._images[index])), int(self._labels[index])

    def fingerprint(self) -> str:
        return hashlib.sha256(self._images.tobytes() + self._labels.tobytes()).hexdigest()[:32]


def image_task(
    name: str,
    section: ImageTaskSection,
    shape: ImageShape,
    seed: int,
    config: StoreConfig,
    cache: str | None,
) -> tuple[Task, list[str]]:
    """The task, and the names of its classes."""
    if section.valid and section.valid_fraction:
        raise ConfigError(f"tasks.{name}: give valid or valid_fraction, not both")
    train: Any = _read_split(section.train, shape, None, config)
    classes = train.classes
    if len(classes) < 2:
        raise DataError(f"{section.train} needs two or more class folders, and has {classes}")
    valid: Any = _read_split(section.valid, shape, classes, config) if section.valid else None
    if fraction := section.valid_fraction:
        if isinstance(train, ObjectDataset):
            train, valid = train.split(1 - fraction, fraction, seed=seed)
        else:
            generator = torch.Generator().manual_seed(seed)
            train, valid = random_split(train, [1 - fraction, fraction], generator)
    if cache:  # idx files are in memory already
        train, valid = (
            CachedDataset(split, cache) if isinstance(split, ObjectDataset) else split
            for split in (train, valid)
        )
    shown = ", ".join(classes[:10]) + ", ..." * (len(classes) > 10)
    say(f"{name}: {len(train):,} images to train on, in {len(classes)} classes ({shown})")
    accuracy = MulticlassAccuracy(len(classes), average="micro")
    task = Task(
        name,
        train=train,
        valid=valid,
        loss=lambda model, batch: functional.cross_entropy(*_scores_and_labels(model, batch)),
        metrics={"accuracy": accuracy},
        metric_inputs=_scores_and_labels,
    )
    return task, classes


def _scores_and_labels(model: nn.Module, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    # Bytes travel to the device, and become floats from -1 to 1 there.
    return model(batch[0] / 127.5 - 1), batch[1]


def _read_split(
    uri: str, shape: ImageShape, classes: list[str] | None, config: StoreConfig
) -> ObjectDataset | _IdxImages:
    if IMAGES_NAME.search(uri):
        images = _IdxImages(*read_idx_pair(uri, config), shape)
        if classes and len(images.classes) > len(classes):
            raise DataError(f"{uri} has labels beyond the training set's {len(classes)} classes")
        return images
    dataset = ObjectDataset.from_prefix(
        uri, transform=shape.decode, include=_IN_CLASS_FOLDERS, classes=classes, config=config
    )
    if dataset.skipped:
        say(f"{uri}: left out {dataset.skipped:,} objects that are no images in class folders")
    return dataset
