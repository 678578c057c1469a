"""From an image file to 8-bit pixels of the size that a model takes. Each decoder is imported when it is first used."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import numpy as np

from minidl.data.images import deep
from minidl.data.images.deep import MOST_PIXELS, Bands, ValueRange
from minidl.ir.dtypes import FLOAT32, Array
from minidl.ir.spec import Shape
from minidl.support.arguments import PairLike, flag, pair
from minidl.support.errors import ArgumentError, FileError, MinidlError

if TYPE_CHECKING:
    from PIL.Image import Image

LARGEST_SIDE = 4096  # No model takes a larger image.
SMALLEST_DRAFT = 64  # A draft's size is rounded up, which would shift a smaller one noticeably.
# The first release read only these, so its runs must pass over the others.
FIRST_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
SUFFIXES = (*FIRST_SUFFIXES, ".heic", ".heif", ".hif", ".avif", ".jpe", ".pbm", ".pnm")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")  # Pillow would hand some others to outside programs.

# An image of other proportions is padded with its mean colour, cropped about its centre, or stretched.
Fit = Literal["pad", "crop", "stretch"]


class Decoding(msgspec.Struct, frozen=True):
    """How images become a model's inputs. A run stores it, so that later images are treated as its own were."""

    fit: Fit = "pad"
    value_range: ValueRange | None = None  # Without one, each deep image is scaled by its own.
    pillow_only: bool = False  # Runs of version 1 saw what Pillow reads, scaled by the range of its type.

    def __post_init__(self) -> None:
        if self.value_range and not -math.inf < self.value_range[0] < self.value_range[1] < math.inf:
            raise ValueError("its range of values is empty")

    def eight_bit(self, bands: Bands) -> Array:
        own = not (self.value_range or self.pillow_only)
        return deep.as_eight_bit(bands, deep.own_range(bands.values) if own else self.value_range)


WHOLE = Decoding()
FIRST_RELEASE = Decoding("crop", pillow_only=True)


def read_image(
    path: str | os.PathLike[str],
    size: PairLike | None = None,
    *,
    grey: bool = False,
    crop: bool = False,
    value_range: tuple[float, float] | None = None,
) -> Array:
    """An image as float32 (3, height, width) in [0, 1], upright, with white behind whatever is transparent.

    With `size`, one number or (height, width), it is scaled to fit that and padded, exactly as `minidl predict` does.
    With `crop`, it is scaled to cover it and cropped about its centre. `value_range` gives the values of a 12-bit,
    16-bit or float image that become 0 and 1. An image of 2 bands, or of more than 3, keeps them all. With
    `grey`, the result has one channel, for a model that was trained on grey images.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"read_image takes a file's path, but got {path!r:.80}.")
    sides, name = None if size is None else checked_size(size), os.fspath(path)
    try:
        given = None if value_range is None else msgspec.convert(list(map(float, value_range)), ValueRange)
        decoding = Decoding("crop" if flag("crop", crop) else "pad", given)
    except (TypeError, ValueError):
        raise ArgumentError(f"value_range is a low and a higher number, but got {value_range!r:.80}.") from None
    shape = None
    if flag("grey", grey) or sides:
        bands, *own = shape_of(name)
        shape = (1 if grey else 3 if bands == 1 else bands, *(sides or own))
    pixels = decode(name, shape, decoding)
    return np.ascontiguousarray(pixels, FLOAT32) / 255


def checked_size(size: PairLike) -> tuple[int, int]:
    if max(sides := pair("an image size", size)) > LARGEST_SIDE:
        raise ArgumentError(f"an image size must be at most {LARGEST_SIDE} pixels, but got {size}.")
    return sides


def decode(path: str, shape: Shape | None, decoding: Decoding = WHOLE) -> Array:
    """Return uint8 (channels, height, width): of `shape`, or else in colour at the image's own size."""
    from PIL import ImageOps

    if not decoding.pillow_only and (bands := bands_of(path)) is not None:
        pixels = decoding.eight_bit(bands)
        return rescaled(pixels, shape or (3 if len(pixels) == 1 else len(pixels), *pixels.shape[1:]), decoding, path)
    with opened(path) as image:
        size = image.size
        if shape:  # A large JPEG is then decoded at a half to an eighth of its size.
            image.draft(None, (max(*shape[1:], 1 if decoding.pillow_only else SMALLEST_DRAFT),) * 2)
        drafted = image.size
        ImageOps.exif_transpose(image, in_place=True)
        width, height = size if image.size == drafted else size[::-1]
        if shape and shape[0] not in (1, 3):
            raise FileError(f"{path} is an ordinary picture, but the model takes images of {shape[0]} bands.")
        return _fitted(as_shown(image), shape or (3, height, width), decoding, (height, width))


def bands_of(path: str) -> Bands | None:
    """Return the stored values of a deep image, or None for an ordinary one."""
    with _reading(path):
        return deep.read_bands(path)


def shape_of(path: str) -> Shape:
    """Return (channels, height, width) of the upright image. Of an ordinary one, only the header is read."""
    if (bands := bands_of(path)) is not None:
        return bands.values.shape
    with opened(path) as image:
        # Pillow gives a TIFF's size upright already, and would decode a whole PNG in search of its orientation.
        tagged = image.format != "TIFF" and "exif" in image.info
        turned = tagged and image.getexif().get(deep.ORIENTATION_TAG) in (5, 6, 7, 8)
        return (1 if image.getbands()[0] in "1LIF" else 3, *(image.size if turned else image.size[::-1]))


def rescaled(pixels: Array, shape: Shape, decoding: Decoding = WHOLE, name: str = "an image") -> Array:
    """Return uint8 (channels, height, width) pixels at `shape`. Grey, colour and RGBA can become grey or colour."""
    from PIL import Image

    size = pixels.shape[1:]
    if len(pixels) == shape[0] != 3:  # Such bands need not be colours and opacity.
        return np.concatenate([_fitted(Image.fromarray(band), (1, *shape[1:]), decoding, size) for band in pixels])
    if len(pixels) not in (1, 3, 4) or shape[0] not in (1, 3):
        raise FileError(f"{name} has {len(pixels)} bands, but the model takes {shape[0]}.")
    image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
    return _fitted(image, shape, decoding, size)


def placed(size: Shape, frame: Shape) -> tuple[slice, slice]:
    """Return the rows and columns of an image of (height, width) `size`, scaled to fit the middle of `frame`."""
    scale = min(frame[0] / size[0], frame[1] / size[1])
    height, width = (max(round(side * scale), 1) for side in size)
    top, left = (frame[0] - height) // 2, (frame[1] - width) // 2
    return slice(top, top + height), slice(left, left + width)


@contextmanager
def opened(path: str) -> Iterator[Image]:
    """Open a file with Pillow. Whatever goes wrong with it inside the block becomes a FileError."""
    from PIL import Image

    with _reading(path), open(path, "rb") as file:
        formats: tuple[str, ...] = _FORMATS
        if file.read(8)[4:] == b"ftyp":
            import pillow_heif

            pillow_heif.register_heif_opener()
            formats = ("AVIF", "HEIF")
        with Image.open(file, formats=formats) as image:
            if image.width * image.height > MOST_PIXELS:
                raise deep.too_large(path)
            yield image


@contextmanager
def _reading(path: str) -> Iterator[None]:
    """Turn whatever goes wrong with an image file inside the block into a FileError."""
    from PIL import Image, UnidentifiedImageError

    if not os.path.isfile(path):  # Opening a pipe would wait for ever.
        found = f"{path} is a folder" if os.path.isdir(path) else f"there is no file {path}"
        raise FileError(f"{found}. Give the path of an image.")
    try:
        yield
    except (MinidlError, MemoryError, ImportError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise deep.too_large(path) from None
    except Exception as error:  # The decoders raise many kinds.
        reason = getattr(error, "strerror", None) or error
        if isinstance(error, UnidentifiedImageError):
            reason = f"it is none of {', '.join(_FORMATS)}, HEIC, AVIF"
        raise FileError(
            f"cannot read the image {path}: {reason}. Replace or remove it; training can also --skip-damaged."
        ) from None


def is_pillows(thing: object) -> bool:
    """Return whether something is one of Pillow's images, without importing Pillow."""
    return hasattr(thing, "getbands")


def as_shown(image: Image) -> Image:
    """Return the image in 8-bit grey or colour."""
    from PIL import Image

    if deep.is_deep(image):  # `convert` would clip these to 255, not scale them.
        return Image.fromarray(deep.as_eight_bit(Bands(np.asarray(image)), None))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        screen = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _fitted(image: Image, shape: Shape, decoding: Decoding, size: Shape) -> Array:
    """Return an image as uint8 of `shape`: padded, cropped or stretched.

    `size` is the image's before any draft, whose rounding would otherwise move it against its mask.
    """
    from PIL import Image, ImageOps

    (channels, height, width), smooth = shape, Image.Resampling.BILINEAR
    rows, columns = placed(size, shape[1:]) if decoding.fit == "pad" else (slice(0, height), slice(0, width))
    if image.size != (wanted := (columns.stop - columns.start, rows.stop - rows.start)):
        image = ImageOps.fit(image, wanted, smooth) if decoding.fit == "crop" else image.resize(wanted, smooth)
    if len(image.getbands()) != channels:
        image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (width, height):
        mean_colour: Any = image.resize((1, 1), Image.Resampling.BOX).getpixel((0, 0))
        image, whole = Image.new(image.mode, (width, height), mean_colour), image
        image.paste(whole, (columns.start, rows.start))
    return np.asarray(image).reshape(height, width, -1).transpose(2, 0, 1)
