"""Masks as image files: which class each value, palette index or colour stands for."""

import colorsys
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minidl.data import images
from minidl.ir.dtypes import INT32, UINT8, Array
from minidl.ir.spec import Shape
from minidl.support.errors import FileError
from minidl.support.files import write_atomically
from minidl.support.text import listed

IGNORED = 255  # In a mask, this marks a pixel that counts for no class.
COLOUR = 1 << 24  # A pixel's code is its value if it is grey, and otherwise this plus its colour as 0xRRGGBB.
WHITE = 255
DARK = 64  # Values below this are class numbers, and not greys that were chosen to be seen.
JPEG_NOISE = 24  # JPEG can move black or white by so many levels.
FEWEST_BLENDS = 8  # So many values that occur only along edges show that a mask was smoothed.


class _Pixels(NamedTuple):
    values: Array  # These are codes, or else indices into a palette of codes.
    palette: Array | None = None
    lossy: bool = False


class Content(NamedTuple):
    """What one mask holds."""

    size: Shape
    codes: frozenset[int]
    solid: frozenset[int]  # These codes fill 3 × 3 pixels somewhere, which a blend along an edge does not.
    palette: dict[int, int] | None  # This gives the code of each index that is used.
    lossy: bool


@dataclass(frozen=True)
class Legend:
    """The classes of a set of masks, and the number of the class that each code, or palette index, stands for."""

    classes: tuple[str, ...]
    numbers: Mapping[int, int]
    by_index: bool = False

    def read(self, path: str) -> Array:
        """Return uint8 (height, width) class numbers."""
        values, palette, _ = _read(path)
        codes = values if palette is None or self.by_index else palette[values]
        known = sorted(self.numbers)
        if not _distinct(codes) <= self.numbers.keys():
            raise FileError(f"{path} has changed since its classes were read. Run the command again.")
        return np.array([self.numbers[code] for code in known], UINT8)[np.searchsorted(known, codes)]


def _read(path: str) -> _Pixels:
    """Return a mask's upright pixels, as codes or as indices into a palette."""
    from PIL import ImageOps

    if (bands := images.bands_of(path)) is not None:
        values = bands.values[0]
        if (bands.values != values).any() or not ((values >= 0) & (values < COLOUR) & (values == values // 1)).all():
            raise FileError(f"{path} is no mask, which has one whole number from 0 for each pixel. Save it as one.")
        return _Pixels(values.astype(INT32))
    with images.opened(path) as image:
        lossy = image.format == "JPEG"
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode in ("1", "L"):
            return _Pixels(np.asarray(image.convert("L")), lossy=lossy)
        if image.mode == "P":
            colours = np.array([*(image.getpalette() or ()), *[0] * 768][:768]).reshape(256, 3)
            return _Pixels(np.asarray(image), _codes(colours))
        pixels = np.asarray(image.convert("RGBA"))
    codes, opaque = _codes(pixels[..., :3]), pixels[..., 3] > 127
    if not opaque.all():  # What is painted on a transparent ground is an object, even if it is black.
        codes = np.where(opaque, np.where(codes == 0, WHITE, codes), 0)
    return _Pixels(codes, lossy=lossy)


def _codes(colours: Array) -> Array:
    red, green, blue = np.moveaxis(colours.astype(INT32), -1, 0)
    return np.asarray(np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue))


def _distinct(values: Array) -> frozenset[int]:
    """Return the different values. Masks are mostly long runs, so only the start of each is sorted."""
    flat = values.ravel()
    return frozenset([*flat[:1].tolist(), *np.unique(flat[1:][flat[1:] != flat[:-1]]).tolist()])


def content_of(path: str) -> Content:
    """Return what a mask's file holds."""
    values, palette, lossy = _read(path)
    codes = values if palette is None else palette[values]
    across = (codes[:, :-2] == codes[:, 1:-1]) & (codes[:, 1:-1] == codes[:, 2:])
    middle = codes[1:-1, 1:-1]
    solid = across[:-2] & across[1:-1] & across[2:] & (codes[:-2, 1:-1] == middle) & (codes[2:, 1:-1] == middle)
    used = None if palette is None else {index: int(palette[index]) for index in _distinct(values)}
    if len(found := _distinct(codes)) > 256:
        raise _blended(path)
    return Content(codes.shape, found, _distinct(middle[solid]), used, lossy)


def _blended(path: str) -> FileError:
    return FileError(
        f"{path} has colours that are blends of its classes', or the masks have more than {IGNORED} classes. "
        "Save masks as PNG, and resize them without smoothing."
    )


def _name(code: int) -> str:
    return str(code) if code < COLOUR else f"#{code - COLOUR:06x}"


def _union(sets: Iterable[Iterable[int]]) -> set[int]:
    return set[int]().union(*sets)


def legend_for(contents: Mapping[str, Content], known: tuple[str, ...] = ()) -> tuple[Legend, str]:
    """Return the legend of these masks, and a note of anything decided. `known` are a trained model's classes."""
    masks = list(contents.values())
    codes, solid = _union(mask.codes for mask in masks), _union(mask.solid for mask in masks)
    blended = len(codes - solid) >= max(FEWEST_BLENDS, len(solid)) or any(mask.lossy for mask in masks)
    greys = [code for code in solid if JPEG_NOISE <= code <= WHITE - JPEG_NOISE]
    if blended and WHITE - JPEG_NOISE < max(codes) <= WHITE and not greys:
        return _two_classes(codes, 128, known), "in the masks, whatever is lighter than mid-grey is the object"
    if blended or len(codes) > IGNORED:
        raise _blended(max(contents, key=lambda path: (contents[path].lossy, len(contents[path].codes))))
    by_index = _indices_agree(masks, known)
    each = [set(mask.palette or ()) if by_index else set(mask.codes) for mask in masks]
    codes = _union(each)
    # Some programs write an object as 1 and others as 255, even within one set.
    binary = codes <= {0, 1, WHITE} and not any({1, WHITE} <= one for one in each)
    if binary and (known in (("0", "1"), ("0", "255")) if known else WHITE in codes and len(codes) > 1):
        return _two_classes(codes, 1, known, by_index), ""
    numbered = by_index or max(codes - {WHITE}, default=0) < DARK
    ignores = WHITE in codes and (str(WHITE) not in known if known else numbered)
    counted = sorted(codes - {WHITE} if ignores else codes)
    classes = known or tuple(map(_name, counted))
    if (unknown := next((code for code in counted if _name(code) not in classes), None)) is not None:
        path = next(path for path, one in zip(contents, each, strict=True) if unknown in one)
        raise FileError(f"{path} has the class {_name(unknown)}, but the model has only {listed(known)}. Correct it.")
    if len(classes) < 2:
        raise FileError(f"every pixel of the masks, such as {next(iter(contents))}, is of one class. Two are needed.")
    numbers = {WHITE: IGNORED} | {code: classes.index(_name(code)) for code in counted}
    return Legend(classes, numbers, by_index), "in the masks, pixels of 255 count for no class" * ignores


def _two_classes(codes: set[int], least: int, known: tuple[str, ...], by_index: bool = False) -> Legend:
    """Return the legend of masks in which every code from `least` up is the object."""
    if len(known) > 2:
        raise FileError(f"the masks are black and white, but the model has the classes {listed(known)}. Correct them.")
    return Legend(known or ("0", str(WHITE)), {code: int(code >= least) for code in codes}, by_index)


def _indices_agree(masks: Sequence[Content], known: tuple[str, ...]) -> bool:
    """Return whether palette indices are class numbers. Programs that shrink files renumber them in each one."""
    entries = {entry for mask in masks for entry in (mask.palette or {}).items()}
    indices = {index for index, _ in entries}
    if not entries or len(indices) < len(entries) or (known and not set(map(str, indices - {WHITE})) <= set(known)):
        return False
    # One colour may stand at several indices only if a single mask shows that they are meant to differ.
    shared = len({code for _, code in entries}) < len(entries)
    meant = any(len(mask.palette or ()) > len(mask.codes) for mask in masks)
    return all(mask.palette for mask in masks) and (meant or not shared)


def write_mask(path: Path, mask: Array, classes: Sequence[str]) -> None:
    """Write a PNG file of class numbers, in the values or the colours of the masks that were trained on."""
    from PIL import Image

    if all(name.isdecimal() for name in classes):
        values = np.array(list(map(int, classes)))
        image = Image.fromarray(values.astype(UINT8 if values.max() <= WHITE else np.uint16)[mask])
        if values.max() < DARK:  # A palette shows small numbers without changing them.
            hues = (colorsys.hsv_to_rgb(number * 0.382 % 1, 0.8, 255 * bool(number)) for number in range(DARK))
            image.putpalette([round(level) for colour in hues for level in colour])
    else:
        colours = [[int(name)] * 3 if name.isdecimal() else list(bytes.fromhex(name[1:])) for name in classes]
        image = Image.fromarray(np.array(colours, UINT8)[mask])
    image.save(file := io.BytesIO(), "PNG")
    write_atomically(path, file.getvalue(), durable=False)
