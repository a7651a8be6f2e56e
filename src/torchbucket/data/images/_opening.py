"""From an image file to the picture that a viewer shows.

Caches hold these pixels and do not know torchbucket's version. If a change here alters them, it
must alter the cache's key too, as `ImageDecoder` does.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import zlib
from typing import IO, Any, Literal

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from torchbucket import storage
from torchbucket._errors import ConfigError, StoreError, require_one_of
from torchbucket.storage import StoreConfig, Uri

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG, JPEG_START = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
_JPEG_NOTE = re.compile(rb"\xff[\xe1-\xed\xef\xfe]")  # not APP0 or APP14, which say how to decode


def open_image(
    source: Uri | bytes | IO[bytes] | io.BufferedIOBase | Image.Image,
    mode: Literal["RGB", "L"] = "RGB",
    *,
    at_least: int | None = None,
    config: StoreConfig | None = None,
) -> Image.Image:
    """Decode an image as a viewer shows it: upright, in 8 bits, and on white where transparent.

    Damaged metadata is passed over, and colour profiles are not applied.

    Args:
        source: An `Item` or another binary file, bytes, a path or a URI. It may also be a PIL
            image, which is not changed.
        mode: `"RGB"`, or `"L"` for grey.
        at_least: Lets a JPEG be decoded at a reduced scale, which is faster, as long as both sides
            keep this many pixels. With None it has its full size.
        config: The settings for the store, if `source` is a URI. With None they come from the
            environment.

    Returns:
        A new PIL image in that mode, without metadata.

    Raises:
        OSError: It is no image, or its pixels are damaged.
        PIL.Image.DecompressionBombError: It has more than twice `PIL.Image.MAX_IMAGE_PIXELS`
            pixels.
        ConfigError: `source` or `mode` is of another kind.
    """
    require_one_of(("RGB", "L"), mode=mode)
    if isinstance(source, str | os.PathLike):
        with storage.open(source, config=config) as file:
            return open_image(file, mode, at_least=at_least)
    if isinstance(source, Image.Image):
        source.load()
        image = source
    elif isinstance(source, bytes | bytearray | memoryview):
        image = _decode(io.BytesIO(source), at_least)
    elif hasattr(source, "read"):
        image = _decode(source, at_least)
    else:
        raise ConfigError(f"expected a file, bytes, a URI or a PIL image, not {type(source)}")
    orientation, flat = orientation_of(image), _in_mode(image, mode)
    if orientation in _TURNS:
        flat = flat.transpose(_TURNS[orientation])
    # A copy, and without metadata, so that nothing turns the picture a second time.
    flat = flat.copy() if flat is source else flat._new(flat.im)
    flat.info = {}
    return flat


def orientation_of(image: Image.Image) -> int:
    with contextlib.suppress(Exception):  # Pillow answers broken EXIF with errors of many types
        if (found := image.getexif().get(ExifTags.Base.Orientation)) in _TURNS:
            return int(found)
    return 1


def _decode(file: Any, at_least: int | None) -> Image.Image:
    def load(file: Any) -> Image.Image:
        image = Image.open(file)
        if at_least:
            image.draft(None, (at_least, at_least))
        bits = {"L;2": 2, "L;4": 4}.get(str(image.tile[0][3])) if image.format == "PNG" else None
        image.load()
        if bits and image.info.get("transparency", 255) < 1 << bits:  # Pillow scales only pixels
            image.info["transparency"] *= 255 // ((1 << bits) - 1)
        return image

    try:
        return load(file)
    except (StoreError, MemoryError, Image.DecompressionBombError):
        raise
    except Exception as error:
        file.seek(0)
        strip = {_PNG[:2]: _png_without_notes, JPEG_START: _jpeg_without_notes}.get(
            start := file.read(2)
        )
        if strip:
            with contextlib.suppress(OSError, SyntaxError, ValueError):
                return load(io.BytesIO(strip(start + file.read())))
        if isinstance(error, UnidentifiedImageError):  # its message would hold an address
            raise UnidentifiedImageError("this is no image that Pillow can open") from error
        raise


def _png_without_notes(data: bytes) -> bytes:
    """Keep the chunks that are critical, and sound ones for transparency and orientation."""
    kept, at = [data[: len(_PNG)]], len(_PNG)
    while at + 12 <= len(data):
        chunk = data[at : (at := at + 12 + int.from_bytes(data[at : at + 4], "big"))]
        is_sound = zlib.crc32(chunk[4:-4]).to_bytes(4, "big") == chunk[-4:]
        if chunk[4:5].isupper() or (chunk[4:8] in (b"tRNS", b"eXIf") and is_sound):
            kept.append(chunk)
    return b"".join(kept)


def _jpeg_without_notes(data: bytes) -> bytes:
    """Drop comments and metadata before the first scan, except for EXIF that can be parsed."""
    kept, at = [JPEG_START], len(JPEG_START)
    while data[at : at + 1] == b"\xff" and data[at + 1 : at + 2] != b"\xda":
        segment = data[at : (at := at + 2 + int.from_bytes(data[at + 2 : at + 4], "big"))]
        if not _JPEG_NOTE.match(segment):
            kept.append(segment)
        elif segment[4:10] == b"Exif\0\0":
            with contextlib.suppress(Exception):
                (old := Image.Exif()).load(segment[4:])
                tag = ExifTags.Base.Orientation
                (new := Image.Exif())[tag] = old[tag]
                note = new.tobytes()
                kept.append(b"\xff\xe1" + (2 + len(note)).to_bytes(2, "big") + note)
    return b"".join([*kept, data[at:]])


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    if image.mode[0] in "IF":
        image = _in_eight_bits(image)
    elif image.mode == "La":
        image = image.convert("LA")
    elif image.mode in ("LAB", "HSV"):  # which Pillow converts to nothing else
        image = image.convert("RGB")
    if image.mode == "P" or image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """`convert` would clip every value above 255 to white.

    32-bit numbers do not say what white is. It is taken to be the first of 1 (for floats), 255 and
    65,535 that no value exceeds. Otherwise the values are stretched from the least to the most.
    """
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        (bits,) = tags.get(ExifTags.Base.BitsPerSample, (16,))
        grey = values >> (bits - 8)
        if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # 0 is white
            grey = 255 - grey
    else:
        finite = values[np.isfinite(values)]
        least, most = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
        whites = [white for white in (1, 255, 65535)[image.mode == "I" :] if most <= white]
        if least >= 0 and whites:
            least, most = 0, whites[0]
        scaled = (values.astype(np.float64) - least) * (255 / (most - least or 1))
        grey = np.nan_to_num(scaled).clip(0, 255).round()
    if isinstance(transparent := image.info.get("transparency"), int):
        grey = np.where(values == transparent, 255, grey)
    return Image.fromarray(grey.astype(np.uint8))
