"""The pictures that are to be predicted. One that cannot be read does not stop the others."""

from __future__ import annotations

import os
import secrets
import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from torchbucket import storage
from torchbucket._errors import ConfigError
from torchbucket._util.progress import say
from torchbucket.data import (
    BAD_SAMPLE,
    ObjectDataset,
    index_objects,
    picture_in,
    prefetch,
    sample_failure,
)
from torchbucket.recipes.vision._idx import IMAGES_NAME, parse_idx
from torchbucket.recipes.vision._image_files import ImageShape
from torchbucket.recipes.vision._sources import PictureFinder, is_picture

_IN_MEMORY = Image.Image | np.ndarray | bytes | bytearray | memoryview


class Inputs(Dataset[tuple[Tensor, Any, str]]):
    """(pixels, name, error). A picture with an error is black, and one in memory has its number."""

    def __init__(self, dataset: Any, shape: ImageShape, field: str | None, head: Any) -> None:
        self.dataset, self._shape, self._head = dataset, shape, head
        self._decode = partial(_decoded, shape.decoder(), field)
        self._are_files = isinstance(dataset, ObjectDataset)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Tensor, Any, str]:
        name = self.dataset._root + self.dataset._path(index) if self._are_files else index
        try:
            try:
                return self._decode(self.dataset[index]), name, ""
            except Exception as error:
                raise sample_failure(error, str(name), None)  # noqa: B904 - it sets the cause
        except BAD_SAMPLE as error:
            size = self._shape.size
            return (
                torch.zeros(self._shape.channels, size, size, dtype=torch.uint8),
                name,
                str(error),
            )

    def prefetch(self, indices: Iterable[int]) -> None:
        if self._are_files:
            prefetch(self.dataset, indices)

    def _results_key(self) -> Any:
        """What results depend on. That of pictures in memory is random, so those never resume."""
        if not self._are_files:
            return secrets.token_hex(8)
        manifest = self.dataset._manifest
        return (
            self._head,
            manifest.root,
            manifest.fingerprint,
            zlib.crc32(manifest.columns["etags"]),
        )


def read_inputs(
    source: Any, finder: PictureFinder, shape: ImageShape, head: Mapping[str, Any]
) -> Inputs:
    """`head` is what the results depend on, beside the pictures and the weights."""
    return Inputs(_pictures(source, finder), shape, finder.image_column, head)


def _pictures(source: Any, finder: PictureFinder) -> Any:
    if isinstance(source, str | os.PathLike):
        if IMAGES_NAME.search(uri := os.fspath(source)):
            with storage.open(uri, config=finder.store) as file:
                return parse_idx(file.read(), 3, uri)
        dataset = found = finder.pictures_at(uri)
        if found._manifest.format != "parquet" and not found._manifest.field_names:
            is_kept = list(map(is_picture, found._paths()))
            dataset = found if all(is_kept) else found.select(is_kept)
        if left_out := found.skipped + len(found) - len(dataset):
            say(f"{uri}: objects that are not images: {left_out:,} left out")
        return dataset
    images: Any = (
        [source] if isinstance(source, Image.Image | bytes | bytearray | memoryview) else source
    )
    if isinstance(images, Sequence) and images:
        if all(isinstance(image, _IN_MEMORY) for image in images):
            return [bytes(each) if isinstance(each, memoryview) else each for each in images]
        if all(isinstance(image, str | os.PathLike) for image in images):
            named = index_objects(images, finder.store, pin=True, may_lack=True)
            return ObjectDataset(named, None, finder.store)
    raise ConfigError("inputs must be a URI, or a list of one or more URIs, PIL images or bytes")


def _decoded(decoder: Any, field: str | None, sample: Any) -> Tensor:
    picture = picture_in(sample, field if isinstance(sample, Mapping) and field in sample else None)
    return decoder.decode(Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture)  # type: ignore[no-any-return]
