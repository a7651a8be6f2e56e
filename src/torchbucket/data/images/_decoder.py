"""`ImageDecoder`: decoding only the part of a picture that a crop needs."""

from __future__ import annotations

import contextlib
import io
import math
import os
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from torchbucket import storage
from torchbucket._errors import ConfigError, require_at_least, require_one_of
from torchbucket._util.native_decoder import library
from torchbucket.data._item import Item
from torchbucket.data.images._boxes import (
    MIRRORED_ACROSS,
    MIRRORED_DOWN,
    Box,
    Range,
    Size,
    centre_box,
    random_box,
)
from torchbucket.data.images._fields import picture_and_label
from torchbucket.data.images._jpeg import Jpeg, read_jpeg
from torchbucket.data.images._native import decode_natively
from torchbucket.data.images._opening import open_image
from torchbucket.data.loading._bad_samples import sample_failure

_LARGEST_SIDE = 16384
_LONGEST_ASPECT = 2  # of a picture that is not cropped to a size


class ImageDecoder:
    """A transform that decodes, crops and resizes a picture, and decodes only what the crop needs.

    The image is a uint8 tensor of channels, height and width. Called with an `Item` or a dict, the
    decoder returns `(image, label)`, where -1 stands for no label. Called with a tuple, it replaces
    the first member by its image. Called with anything else that `decode` takes, it returns the
    image alone. Random choices come from torch's generator, which `Loader` seeds for each sample.

    Args:
        size: The side of a square in pixels, or `(height, width)`. A side may have up to 16,384.
        crop: `"center"` scales the shorter side to `resize` and takes the middle. `"random"` draws
            a box as torchvision's `RandomResizedCrop` does. None scales the shorter side to `size`
            and keeps the shape, as for a cache, but cuts the longer side to at most twice `size`.
        flip: Whether to mirror half of the pictures, at random.
        scale: For `"random"`, the least and the greatest share of the picture's area in the box.
        ratio: For `"random"`, the least and the greatest ratio of the box's width to its height.
        resize: For `"center"`, the shorter side in pixels before cropping. It must be at least
            `size`. None means 8/7 of `size`, so 256 for 224.
        mode: `"RGB"`, or `"L"` for one channel of grey.
        field: The key of the picture in a sample that is a dict. With None, the dict must have only
            one picture.
        label: The key of the label in such a sample. None means `"label"` or `"cls"`, or else the
            label of the picture's item.

    Raises:
        ConfigError: An argument is out of range, or is for another kind of `crop`.
    """

    def __init__(
        self,
        size: int | tuple[int, int],
        *,
        crop: Literal["center", "random"] | None = "center",
        flip: bool = False,
        scale: Range = (0.08, 1.0),
        ratio: Range = (3 / 4, 4 / 3),
        resize: int | None = None,
        mode: Literal["RGB", "L"] = "RGB",
        field: str | None = None,
        label: str | None = None,
    ) -> None:
        sides = list(size) if isinstance(size, tuple | list) else [size, size]
        for side in sides:
            require_at_least(1, size=side)
        if len(sides) != 2 or max(sides) > _LARGEST_SIDE:
            raise ConfigError(f"size must be one or two numbers up to {_LARGEST_SIDE}, not {size}")
        require_one_of(("center", "random", None), crop=crop)
        require_one_of(("RGB", "L"), mode=mode)
        if crop is None and sides[0] != sides[1]:
            raise ConfigError("with crop=None, size is one number: that of the shorter side")
        self._scale, self._ratio = _range("scale", scale), _range("ratio", ratio)
        if crop != "random" and (self._scale, self._ratio) != ((0.08, 1.0), (3 / 4, 4 / 3)):
            raise ConfigError('scale and ratio are for crop="random"')
        if resize is not None:
            if crop != "center":
                raise ConfigError('resize is for crop="center"')
            require_at_least(max(sides), resize=resize)
        self._size: Size = int(sides[1]), int(sides[0])
        self._resize = int(resize or max(sides) * 8 // 7)
        self._crop, self._flip, self._mode, self._fields = crop, bool(flip), mode, (field, label)
        # Only for a cache's key, which lacks our version. Raise the number when the pixels change.
        self._pixels = 1, library() is not None

    def __repr__(self) -> str:
        return f"ImageDecoder({self._size[::-1]}, crop={self._crop!r}, flip={self._flip})"

    def __call__(self, sample: Any) -> Any:
        if isinstance(sample, Item):
            return self.decode(sample), -1 if sample.label is None else sample.label
        if isinstance(sample, Mapping):
            picture, label = picture_and_label(sample, *self._fields)
            return self.decode(picture), label
        if isinstance(sample, tuple | list) and sample:
            return self.decode(sample[0]), *sample[1:]
        return self.decode(sample)

    def decode(self, source: Any) -> Tensor:
        """Decode, crop and resize one picture, without its label.

        Args:
            source: An `Item` or another binary file, bytes, a path or a URI, a PIL image, or a
                uint8 tensor with 1 or 3 channels first.

        Returns:
            A uint8 tensor of channels, height and width.

        Raises:
            SampleError: An item, or the file at a path or a URI, is no picture, is damaged or is
                cut off. The error names it.
            OSError: The same, for bytes or another file.
        """
        if isinstance(source, str | os.PathLike):
            with storage.open(source) as file:
                return self.decode(file)
        if isinstance(source, io.IOBase) and source.seekable():
            source.seek(0)  # as Pillow does
        data = source.read() if hasattr(source, "read") else source
        try:
            return torch.from_numpy(self._pixels_of(data))
        except Exception as error:
            if not hasattr(source, "uri"):  # the dataset knows which sample it was
                raise
            raise sample_failure(error, source.uri, None)  # noqa: B904 - it sets the cause

    def _pixels_of(self, source: Any) -> NDArray[np.uint8]:
        if isinstance(source, bytearray | memoryview):
            source = bytes(source)
        if isinstance(source, bytes) and (jpeg := read_jpeg(source)):
            box, size, is_flipped = self._choose(jpeg.size)
            out = np.empty((len(self._mode), size[1], size[0]), np.uint8)
            if decode_natively(jpeg, box, is_flipped, out):
                return out
            return _resized(*_reduced(jpeg, self._mode, box, size), size, is_flipped)
        image = open_image(_as_image(source) if isinstance(source, Tensor) else source, self._mode)
        return _resized(image, *self._choose(image.size))

    def _choose(self, full: Size) -> tuple[Box, Size, bool]:
        size = self._size
        if self._crop == "random":
            box = random_box(full, self._scale, self._ratio)
        elif self._crop == "center":
            box = centre_box(full, self._resize, size)
        else:
            longest = _LONGEST_ASPECT * size[0]
            width, height = (min(size[0] * side // min(full), longest) for side in full)
            box, size = centre_box(full, size[0], (width, height)), (width, height)
        return box, size, self._flip and torch.rand((), device="cpu").item() < 0.5


def _range(name: str, pair: Any) -> Range:
    with contextlib.suppress(TypeError, ValueError):
        least, most = map(float, pair)
        if 0 < least <= most < math.inf:
            return least, most
    raise ConfigError(f"{name} must be two numbers above 0, the smaller first; not {pair!r}")


def _as_image(pixels: Tensor) -> Image.Image:
    if pixels.dtype != torch.uint8 or pixels.ndim != 3 or len(pixels) not in (1, 3):
        found = f"{pixels.dtype} of shape {tuple(pixels.shape)}"
        raise ConfigError(f"a picture must be uint8, with 1 or 3 channels first; not {found}")
    bands = [Image.fromarray(band) for band in pixels.contiguous().numpy()]
    return Image.merge("RGB" if len(bands) == 3 else "L", bands)


def _reduced(jpeg: Jpeg, mode: Any, box: Box, size: Size) -> tuple[Image.Image, Box]:
    """At a scale that leaves the box three times the result's sides, as the native decoder does."""
    share = 3 * max(size[0] / (box.right - box.left), size[1] / (box.bottom - box.top))
    image = open_image(jpeg.without_end(), mode, at_least=math.ceil(min(jpeg.size) * share))
    factor = next(
        n for n in (1, 2, 4, 8) if image.size == tuple(-(-side // n) for side in jpeg.size)
    )
    # The last pixel of a side may be only a part of one, and mirroring makes it the first.
    x = (jpeg.orientation in MIRRORED_ACROSS) * (-jpeg.size[0] % factor)
    y = (jpeg.orientation in MIRRORED_DOWN) * (-jpeg.size[1] % factor)
    edges = (box.left + x, box.top + y, box.right + x, box.bottom + y)
    return image, Box._make([*(edge / factor for edge in edges), -(-box.margin // factor)])


def _resized(image: Image.Image, box: Box, size: Size, is_flipped: bool) -> NDArray[np.uint8]:
    left, top = (max(0, int(edge) - box.margin) for edge in (box.left, box.top))
    right = min(image.width, math.ceil(box.right) + box.margin)
    image = image.crop((left, top, right, min(image.height, math.ceil(box.bottom) + box.margin)))
    inner = box.left - left, box.top - top, box.right - left, box.bottom - top
    image = image.resize(size, Image.Resampling.BILINEAR, inner)
    if is_flipped:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return np.stack([np.asarray(band) for band in image.split()])
