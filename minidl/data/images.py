"""From an image file to the 8-bit pixels that a viewer would show. Pillow is imported when the first is read."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from minidl.core.arguments import PairLike, pair
from minidl.core.errors import ArgumentError, FileError, MinidlError
from minidl.core.spec import FLOAT32, UINT8, Array, Shape

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 80_000_000
LARGEST_SIDE = 4096  # of an image as a model takes it
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")  # Pillow would hand some others to outside programs


def read_image(path: str | os.PathLike[str], size: PairLike | None = None) -> Array:
    """An image as float32 (3, height, width) in [0, 1], upright, with white behind whatever is transparent.

    With `size`, one number or (height, width), it is scaled to cover that and cropped about its centre, exactly as
    `minidl predict` does.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"read_image takes a file's path, but got {path!r:.80}.")
    pixels = decode(os.fspath(path), None if size is None else (3, *checked_size(size)))
    return np.ascontiguousarray(pixels, FLOAT32) / 255


def checked_size(size: PairLike) -> tuple[int, int]:
    if max(sides := pair("an image size", size)) > LARGEST_SIDE:
        raise ArgumentError(f"an image size must be at most {LARGEST_SIDE} pixels, but got {size}.")
    return sides


def decode(path: str, shape: Shape | None) -> Array:
    """uint8 (channels, height, width): of `shape`, or else in colour at the image's own size."""
    from PIL import ImageOps

    with _opened(path) as image:
        if shape:
            image.draft(None, (max(shape[1:]),) * 2)  # a large JPEG is then decoded at a half to an eighth of its size
        ImageOps.exif_transpose(image, in_place=True)
        return _fitted(as_shown(image), shape or (3, image.height, image.width))


def shape_of(path: str) -> Shape:
    """(1 or 3 channels, height, width), from the header alone."""
    with _opened(path) as image:
        return (1 if image.getbands()[0] in "1LIF" else 3, image.height, image.width)


def rescaled(pixels: Array, shape: Shape) -> Array:
    from PIL import Image

    if len(pixels) == 2:  # which need not be grey and opacity
        return np.concatenate([rescaled(plane[None], (1, *shape[1:])) for plane in pixels])
    return _fitted(Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)), shape)


@contextmanager
def _opened(path: str) -> Iterator[Image]:
    from PIL import Image, UnidentifiedImageError

    too_large = f"{path} claims more than {MOST_PIXELS:,} pixels, which is the limit. Scale it down, or remove it."
    if not os.path.isfile(path):  # opening a pipe would wait for ever
        found = f"{path} is a folder" if os.path.isdir(path) else f"there is no file {path}"
        raise FileError(f"{found}. Give the path of an image.")
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise FileError(too_large)
            yield image
    except (MinidlError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise FileError(too_large) from None
    except Exception as error:  # Pillow's decoders raise many kinds
        unknown = isinstance(error, UnidentifiedImageError)
        reason = f"it is none of {', '.join(_FORMATS)}" if unknown else getattr(error, "strerror", None) or error
        raise FileError(
            f"cannot read the image {path}: {reason}. Replace or remove it; training can also --skip-damaged."
        ) from None


def is_pillows(thing: object) -> bool:
    return hasattr(thing, "getbands")


def as_shown(image: Image) -> Image:
    from PIL import Image

    if image.mode == "F" or image.mode.startswith("I"):  # `convert` would clip these to 255, not scale them
        scale = 255 if image.mode == "F" else 1 / 257
        return Image.fromarray(np.rint(np.nan_to_num(np.asarray(image)) * scale).clip(0, 255).astype(UINT8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        screen = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _fitted(image: Image, shape: Shape) -> Array:
    from PIL import Image, ImageOps

    channels, height, width = shape
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    if len(image.getbands()) != channels:
        image = image.convert("L" if channels == 1 else "RGB")
    return np.asarray(image).reshape(height, width, -1).transpose(2, 0, 1)
