"""Images from class folders, idx files or memory, as bytes with their channels first."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

from torchbucket import storage
from torchbucket._errors import ConfigError, DataError
from torchbucket._util.progress import say
from torchbucket.data import Item, ObjectDataset, open_image
from torchbucket.recipes.vision._idx import IMAGES_NAME, parse_idx, read_idx_pair
from torchbucket.storage import StoreConfig

_EXTENSIONS = ("jpg", "jpeg", "jfif", "png", "bmp", "gif", "webp", "tif", "tiff", "ppm", "pgm")
_LONGEST_ASPECT = 2  # of an image that is not cropped square


@dataclass(frozen=True)
class ImageShape:
    """Unless `is_square`, `size` is that of the shorter side."""

    size: int
    channels: int
    is_square: bool = True

    def decode(self, item: Item) -> tuple[Tensor, int]:
        if item.label is None:
            raise DataError(f"{item.uri} is in no class folder")
        return self.decode_named(item)[0], item.label

    def decode_named(self, item: Item) -> tuple[Tensor, str]:
        return self.pixels(item), item.uri

    def pixels(self, source: Any) -> Tensor:
        """Decode, scale, and crop the middle."""
        image = open_image(source, "L" if self.channels == 1 else "RGB", at_least=self.size)
        longest = 1 if self.is_square else _LONGEST_ASPECT
        width, height = (round(self.size * min(n / min(image.size), longest)) for n in image.size)
        if image.size != (width, height):
            image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
        pixels = np.array(image).reshape(height, width, self.channels)
        return torch.from_numpy(pixels.transpose(2, 0, 1))


class MemoryImages(Dataset[tuple[Tensor, int]]):
    """Arrays, PIL images or files' bytes. Without labels, each has its own number for one."""

    def __init__(
        self, images: Any, labels: NDArray[np.uint8] | None, shape: ImageShape, uri: str = ""
    ) -> None:
        self._images, self.shape, self._root = images, shape, f"{uri}:"
        self.labels = np.arange(len(images)) if labels is None else labels
        self.classes = [] if labels is None else [str(n) for n in range(int(labels.max()) + 1)]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self._images[index]
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        return self.shape.pixels(image), int(self.labels[index])

    def _sample_names(self, rows: Iterable[int]) -> Iterator[str]:
        return map(str, rows)

    def fingerprint(self) -> str:
        if not self.classes:
            return f"{len(self)} images"
        return hashlib.sha256(self._images.tobytes() + self.labels.tobytes()).hexdigest()[:32]


def read_labelled(
    uri: str, shape: ImageShape, classes: list[str] | None, config: StoreConfig | None
) -> ObjectDataset | MemoryImages:
    if IMAGES_NAME.search(uri):
        images = MemoryImages(*read_idx_pair(uri, config), shape, str(storage.parse_uri(uri)))
        if classes and len(images.classes) > len(classes):
            raise DataError(f"{uri} has labels beyond the training set's {len(classes)} classes")
        return images
    patterns = [f"*/*.{extension}" for extension in _EXTENSIONS]
    dataset = ObjectDataset.from_prefix(
        uri, transform=shape.decode, include=patterns, classes=classes, config=config
    )
    if dataset.skipped:
        say(f"{uri}: objects that are not images in class folders: {dataset.skipped:,} left out")
    return dataset


def read_unlabelled(source: Any, shape: ImageShape, config: StoreConfig | None) -> Any:
    """(pixels, name) from a folder, an idx file, or one or a list of images or their URIs."""
    decode = shape.decode_named
    if isinstance(source, str | os.PathLike):
        uri = os.fspath(source)
        if IMAGES_NAME.search(uri):
            with storage.open(uri, config=config) as file:
                return MemoryImages(parse_idx(file.read(), 3, uri), None, shape)
        if uri.lower().rpartition(".")[2] in _EXTENSIONS:
            return ObjectDataset.from_objects(uri, transform=decode, config=config)
        patterns = [f"*.{extension}" for extension in _EXTENSIONS]
        dataset = ObjectDataset.from_prefix(uri, transform=decode, include=patterns, config=config)
        if dataset.skipped:
            say(f"{uri}: objects that are not images: {dataset.skipped:,} left out")
        return dataset
    images: Any = [source] if isinstance(source, Image.Image | bytes) else source
    if isinstance(images, Sequence) and images:
        if all(isinstance(image, Image.Image | np.ndarray | bytes) for image in images):
            return MemoryImages(images, None, shape)
        if all(isinstance(image, str | os.PathLike) for image in images):
            return ObjectDataset.from_objects(images, transform=decode, config=config)
    raise ConfigError("inputs must be a URI, or a list of one or more URIs, PIL images or bytes")
