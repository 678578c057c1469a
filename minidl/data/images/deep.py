"""Images whose values a screen cannot show as they are: 12-bit, 16-bit and float ones, and those of many bands."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from minidl.ir.dtypes import FLOAT32, UINT8, Array
from minidl.support.errors import FileError

if TYPE_CHECKING:
    from PIL.Image import Image

ValueRange = tuple[float, float]  # The values that become black and white.

MOST_PIXELS = 80_000_000
MOST_BANDS = 32
LARGEST_VALUE = 1e30  # Maps mark a lack of data with numbers beyond this.
USUAL_SHARE = 0.98  # So many of the images decide the range, which the others can widen only so far.
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_NO_DATA_TAG, ORIENTATION_TAG = 42113, 274


class Bands(NamedTuple):
    """An image's values as they are stored, (bands, height, width), and each pixel's opacity if it has one."""

    values: Array
    opacity: Array | None = None


def too_large(path: str) -> FileError:
    return FileError(
        f"{path} claims more than {MOST_PIXELS:,} pixels, which is the limit. Scale it down, or remove it."
    )


def is_deep(image: Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def read_bands(path: str) -> Bands | None:
    """Return the values of a deep TIFF, PNG or PGM file, or None for any other image."""
    with open(path, "rb") as file:
        header = file.read(25)
    if header.startswith(_TIFF_SIGNATURES):
        return _read_tiff(path)
    if header.startswith(b"\x89PNG") and header[24:] == b"\x10":  # Pillow would keep 8 of a colour's 16 bits.
        return _read_png(path, pixels=int.from_bytes(header[16:20]) * int.from_bytes(header[20:24]))
    if header.startswith((b"P2", b"P5")):
        from PIL import Image

        with Image.open(path, formats=["PPM"]) as image:
            if image.width * image.height > MOST_PIXELS:
                raise too_large(path)
            return Bands(np.asarray(image)[None]) if is_deep(image) else None
    return None


def _read_png(path: str, pixels: int) -> Bands:
    import imagecodecs

    if pixels > MOST_PIXELS:
        raise too_large(path)
    values = np.atleast_3d(imagecodecs.png_decode(Path(path).read_bytes())).transpose(2, 0, 1)
    return _with_opacity(values) if len(values) in (2, 4) else Bands(values)


def _read_tiff(path: str) -> Bands | None:
    """Return a TIFF's upright values, or None if it is an ordinary picture of 8 bits."""
    import tifffile

    with tifffile.TiffFile(path) as file:
        series = file.series[0]
        page, axes = series.keyframe, series.axes
        has_alpha = bool(page.extrasamples) and page.extrasamples[-1] != tifffile.EXTRASAMPLE.UNSPECIFIED
        colours = page.samplesperpixel - len(page.extrasamples)
        has_bands = "C" in axes or page.samplesperpixel - has_alpha > colours
        if series.dtype in (UINT8, bool) and not has_bands:
            return None
        pixels = page.imagelength * page.imagewidth
        if pixels > MOST_PIXELS or series.size > 4 * MOST_PIXELS:
            raise too_large(path)
        if series.size > MOST_BANDS * pixels or series.dtype.kind not in "uif":
            raise FileError(
                f"{path} holds {series.dtype} of shape {series.shape}, but an image has at most {MOST_BANDS} bands of "
                "real numbers. Save the slices that you want, or their projection."
            )
        values = np.moveaxis(series.asarray(), (axes.index("Y"), axes.index("X")), (-2, -1))
        values = _upright(values.reshape(-1, *values.shape[-2:]), page.tags.valueof(ORIENTATION_TAG, 1))
        with suppress(ValueError):
            if (missing := values == float(page.tags.valueof(_NO_DATA_TAG, "nan"))).any():
                values = np.where(missing, FLOAT32.type(np.nan), values)
        return _with_opacity(values) if has_alpha and len(values) == page.samplesperpixel else Bands(values)


def _with_opacity(values: Array) -> Bands:
    """Take the last band for the opacity, unless it holds measurements: writers call any fourth band alpha."""
    opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    if values[-1].max() != opaque and len(values) == 4:
        return Bands(values)
    return Bands(values[:-1], values[-1] / FLOAT32.type(opaque))


def _upright(values: Array, orientation: int) -> Array:
    """Return (bands, height, width) values turned as an EXIF orientation says."""
    values = values.swapaxes(1, 2) if orientation > 4 else values
    return values[:, :: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def as_eight_bit(bands: Bands, value_range: ValueRange | None) -> Array:
    """Return uint8 values, with white behind whatever is transparent and black where there is no number.

    Without a range, floats run from 0 to 1 and integers from 0 to 65,535. Values of 8 bits stay as they are.
    """
    values = bands.values
    low, high = (0, 255) if values.dtype == UINT8 else value_range or (0, 1 if values.dtype.kind == "f" else 65535)
    values = values.astype(np.promote_types(values.dtype, FLOAT32))
    with np.errstate(over="ignore"):
        levels = np.nan_to_num((values - low) * (255 / (high - low))).clip(0, 255)
    if bands.opacity is not None:
        levels = 255 - (255 - levels) * np.nan_to_num(bands.opacity).clip(0, 1)
    return np.asarray(np.rint(levels), UINT8)


def extremes(values: Array) -> Array:
    """Return an image's least value, the least and the greatest that two neighbours reach, and its greatest value."""
    values = values.astype(np.promote_types(values.dtype, FLOAT32))
    values[~(np.abs(values) < LARGEST_VALUE)] = np.nan
    least, greatest = np.fmin.reduce, np.fmax.reduce  # These pass over NaN.
    neighbours = [(values[:, 1:], values[:, :-1]), (values[:, :, 1:], values[:, :, :-1])]
    darkest = least([least(np.maximum(*both), None, initial=np.nan) for both in neighbours])
    brightest = greatest([greatest(np.minimum(*both), None, initial=np.nan) for both in neighbours])
    return np.array([least(values, None), darkest, brightest, greatest(values, None)], float)


def common_range(all_extremes: Iterable[Array]) -> ValueRange:
    """Return the range that holds the values of images with these `extremes`.

    A few hot pixels or odd images would leave the rest no contrast, so they widen it by at most its own width.
    """
    rows = np.array([row for row in all_extremes if np.isfinite(row).all()]).reshape(-1, 4)
    if not len(rows):
        return 0.0, 1.0
    low, high = rows[:, 0].min(), rows[:, 3].max()
    usual_low = np.quantile(rows[:, 1], 1 - USUAL_SHARE, method="lower")
    usual_high = np.quantile(rows[:, 2], USUAL_SHARE, method="higher")
    if (width := usual_high - usual_low) > 0:
        low, high = max(low, usual_low - width), min(high, usual_high + width)
    return (float(low), float(high)) if low < high else (min(float(low), 0.0), max(float(high), 1.0))


def own_range(values: Array) -> ValueRange | None:
    """Return the range by which to show one image on its own, or None if that of its type suits it."""
    low, high = common_range([extremes(values)])
    if values.dtype.kind == "f" or low < 0 or high > 65535:
        return None if 0 <= low < high <= 1 else (low, high)
    return (0, 4095) if high < 4096 else None
