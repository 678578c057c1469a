"""A folder of images beside one of their masks, for segmentation."""

import os
import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minidl.data import images
from minidl.data.dataset import Found, Reading, Samples
from minidl.data.image_files import (
    files_in,
    groups_of,
    image_files,
    is_image,
    kinds_of,
    subfolders,
    warn_of_passed_over,
)
from minidl.data.images import decoders, masks
from minidl.data.lazy import LazyMasks
from minidl.data.parts import Parts
from minidl.ir.dtypes import UINT8
from minidl.support.errors import ArgumentError, FileError
from minidl.support.text import listed, some_of

IMAGES = re.compile("(jpeg|png)?images?|imgs?|frames?|inputs?")
MASKS = re.compile("masks?|labels?|annotations?|segmentations?(class)?|ground ?truths?|gt")
LARGEST_MISMATCH = 0.02  # A mask's proportions may differ by this much from its image's, as rounding can make them.
_ROLE = "masks?|labels?|segmentation|seg|gt|images?|img"
_AFFIX = re.compile(rf"^({_ROLE})[-_. ]?|[-_. ]({_ROLE})$")


class _Pair(NamedTuple):
    image: str
    mask: str
    folders: tuple[str, ...]


def read_folder(folder: Path, reading: Reading) -> Found | None:
    """Return the samples of images/ and masks/, with any parts above or below those, or None if it has no such pair."""
    if reading.version == 1 or reading.task not in (None, "segmentation", "custom"):
        return None
    parts, places = _places(folder)
    if not places[0]:
        return None
    if reading.label is not None and not reading.classes:
        raise ArgumentError(
            f"the labels of {folder} are its masks, so it has no label {reading.label!r}. Leave it out."
        )
    pairs = [_pairs(*place, reading) if place else [] for place in places]
    contents = _survey([pair for part in pairs for pair in part], reading.skip_damaged)
    pairs = [[pair for pair in part if pair.mask in contents] for part in pairs]
    if not pairs[0]:
        raise FileError(f"none of the masks in {places[0][1]} can be used. Leave out --skip-damaged to see why.")
    legend, note = masks.legend_for(contents, reading.classes)
    training, held_out, validation = (_samples(part, legend, reading) if part else None for part in pairs)
    assert training is not None
    origin = str(folder) + f", with its {parts.held_out} part held out" * bool(held_out)
    return Found(training, held_out, origin, validation=validation, notes=(note,) * bool(note))


def _couples(folder: Path) -> dict[str, tuple[Path, Path]]:
    """Return each subfolder of images with that of its masks, by what else their names say: "train" or ""."""
    pictures, drawn = dict[str, Path](), dict[str, Path]()
    for path in subfolders(folder):
        name = re.sub("[-_ .]+", " ", path.name.lower())
        if MASKS.search(name) and any(map(is_image, files_in(path))):
            drawn[IMAGES.sub("", MASKS.sub("", name)).strip()] = path
        elif IMAGES.search(name):
            pictures[IMAGES.sub("", name).strip()] = path
    return {rest: (pictures[rest], drawn[rest]) for rest in pictures if rest in drawn}


def _places(folder: Path) -> tuple[Parts, list[tuple[Path, Path] | None]]:
    """Return the parts, and each one's folders of images and of masks."""
    couples = _couples(folder)
    if not couples:  # The parts may lie above, as in train/images/.
        above = (path for path in subfolders(folder) if any(Parts.among([path.name])))
        couples = {path.name: couple for path in above for couple in _couples(path).values()}
    elif len(couples) == 1:  # Or they may lie below, as in images/train/.
        ((pictures, drawn),) = couples.values()
        below = {path.name: (path, drawn / path.name) for path in subfolders(pictures) if (drawn / path.name).is_dir()}
        if Parts.among(below).training:
            couples, folder = below, pictures
    if not couples:
        return Parts(None, None, None), [None] * 3
    if not (parts := Parts.among(couples)).training:
        if len(couples) > 1:
            raise FileError(f"{folder} has masks for {listed(list(couples))}. Name the parts train, val and test.")
        parts = Parts(next(iter(couples)), None, None)
    places = [None if name is None else couples[name] for name in parts]
    used = {each for couple in places if couple for path in couple for each in (path, path.parent)}
    if unused := [path.name for path in subfolders(folder) if path not in used and any(map(is_image, files_in(path)))]:
        warnings.warn(f"passed over the images in {listed(unused)} of {folder}: they have no masks.", stacklevel=2)
    return parts, places


def _by_name(folder: Path) -> dict[tuple[str, ...], list[str]]:
    """Return the images by their folders and their names, less the suffix."""
    files, found = list(files_in(folder)), defaultdict[tuple[str, ...], list[str]](list)
    warn_of_passed_over(folder, kinds_of(path for path in files if not is_image(path)))
    for path in filter(is_image, files):
        found[tuple(os.path.splitext(path)[0][len(str(folder)) + 1 :].split(os.sep))].append(path)
    return found


def _pairs(image_folder: Path, mask_folder: Path, reading: Reading) -> list[_Pair]:
    """Return each image with the mask of its name, and warn of any that have no partner."""

    def bare(name: tuple[str, ...]) -> tuple[str, ...]:
        stem = os.path.splitext(name[-1])[0] if is_image(name[-1]) else name[-1]  # A mask may be a.jpg.png.
        return (*name[:-1], _AFFIX.sub("", stem.casefold()))

    pictures, drawn = _by_name(image_folder), _by_name(mask_folder)
    by_bare_name = defaultdict[tuple[str, ...], list[str]](list)
    for name in sorted(drawn.keys() - pictures.keys()):
        by_bare_name[bare(name)] += drawn[name]
    pairs, alone, owners = [], [], dict[str, str]()
    for name, paths in pictures.items():
        found = drawn.get(name) or by_bare_name[bare(name)]
        if not found:
            alone += paths
            continue
        if len(paths) > 1 or len(found) > 1 or owners.setdefault(found[0], paths[0]) != paths[0]:
            rivals = some_of(list(dict.fromkeys([owners.get(found[0], paths[0]), *paths, *found])))
            raise FileError(f"it is not clear which is whose mask among {rivals}. Give each pair a name of its own.")
        pairs.append(_Pair(paths[0], found[0], name[:-1]))
    if not pairs:
        raise FileError(f"no image in {image_folder} has a mask of its name in {mask_folder}. Name them alike.")
    unused = [path for paths in drawn.values() for path in paths if path not in owners]
    for lone, what in ((alone, "images that have no mask"), (unused, "masks that have no image")):
        if lone:
            warnings.warn(f"passed over {len(lone):,} {what}: {some_of(lone)}.", stacklevel=2)
    return pairs


def _survey(pairs: list[_Pair], skip_damaged: bool) -> dict[str, masks.Content]:
    """Return what each mask holds, having checked that it fits its image."""
    from concurrent.futures import ThreadPoolExecutor

    def content(pair: _Pair) -> masks.Content | None:
        try:
            found, size = masks.content_of(pair.mask), images.shape_of(pair.image)[1:]
            if abs(found.size[0] * size[1] / (found.size[1] * size[0]) - 1) > LARGEST_MISMATCH:
                raise FileError(
                    f"{pair.mask} has the height and width {found.size}, but {pair.image} has {size}. "
                    "Give each mask its image's proportions."
                )
        except FileError:
            if skip_damaged:
                return None
            raise
        return found

    with ThreadPoolExecutor(decoders.default_workers()) as pool:
        contents = {pair.mask: found for pair, found in zip(pairs, pool.map(content, pairs), strict=True) if found}
    if damaged := [pair.image for pair in pairs if pair.mask not in contents]:
        message = f"skipped {len(damaged):,} of {len(pairs):,} images, as they or their masks are damaged"
        warnings.warn(f"{message}: {some_of(damaged)}", stacklevel=2)
    return contents


def _samples(pairs: list[_Pair], legend: masks.Legend, reading: Reading) -> Samples:
    paths, mask_paths, folders = zip(*pairs, strict=True)
    inputs = image_files(paths)
    labels = LazyMasks(np.array(mask_paths, object), inputs.sample[1:], UINT8, legend.read)
    return Samples(inputs, labels, legend.classes, "segmentation", groups_of(paths, folders, reading))
