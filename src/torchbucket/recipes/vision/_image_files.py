"""Decoding images, from files or from memory, to bytes with their channels first."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import Dataset

from torchbucket.data import ImageDecoder, Item


@dataclass(frozen=True)
class ImageShape:
    size: int
    channels: int
    resize: int | None = None

    def decoder(self, size: int | None = None, **options: Any) -> ImageDecoder:
        """By default it scales the shorter side to `resize`, and crops the middle."""
        mode: Any = "L" if self.channels == 1 else "RGB"
        return ImageDecoder(
            size or self.size, mode=mode, **options or {"resize": self.resize or self.size}
        )


def with_label(item: Item) -> tuple[Item, int | None]:
    return item, item.label


class MemoryImages(Dataset[Any]):
    """The pictures and labels of a pair of idx files."""

    def __init__(self, images: NDArray[np.uint8], labels: NDArray[np.uint8], uri: str) -> None:
        self._images, self.labels, self._root = images, labels, f"{uri}:"
        self.classes = [str(n) for n in range(int(labels.max()) + 1)]
        self.transform: ImageDecoder | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Any:
        sample = Image.fromarray(self._images[index]), int(self.labels[index])
        return self.transform(sample) if self.transform else sample

    def _sample_names(self, rows: Iterable[int]) -> Iterator[str]:
        return map(str, rows)

    def fingerprint(self) -> str:
        return hashlib.sha256(self._images.tobytes() + self.labels.tobytes()).hexdigest()[:32]
