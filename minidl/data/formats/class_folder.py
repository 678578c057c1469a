"""A folder of images whose labels are the names of its subfolders."""

import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from minidl.data import targets
from minidl.data.dataset import Found, Reading, Samples
from minidl.data.image_files import (
    files_in,
    groups_of,
    image_files,
    is_image,
    kinds_of,
    subfolders,
    visible,
    warn_of_passed_over,
)
from minidl.data.parts import HELD_OUT, TRAINING, Parts
from minidl.support.errors import ArgumentError, FileError
from minidl.support.text import listed, tidied

LONGEST_SYMBOL = 2  # In names as short as this, letter case may be what tells classes apart: a and A, or Aa and AA.
_MASK = re.compile(r"[-_. ](mask|seg|segmentation|gt)(_\d+)?\.\w+$", re.IGNORECASE)


class _File(NamedTuple):
    path: str
    folders: tuple[str, ...]  # These lead from the data's folder, or its part's, to the file.


def read_folder(folder: Path, reading: Reading) -> Found | None:
    """Return the images in a folder that has a subfolder for each class, or None if it has no such images."""
    parts = _parts(folder, reading.version)
    files = _images_in(folder / (parts.training or ""), reading.version)
    if not files:
        return None
    if parts.training:
        others = [_images_in(folder / name, reading.version) if name else [] for name in parts[1:]]
        origin = parts._replace(held_out=parts.held_out if others[0] else None).origin(folder)
    else:
        origin, (files, *others) = _parts_inside_classes(folder, files, reading.version)
    level = _level_of_classes(files, reading, origin)
    training, held_out, validation = (_samples(each, level, reading, origin) for each in (files, *others))
    assert training is not None
    notes = (f"the classes are the folders at level {level + 1}",) * (level > 0)
    if reading.group is None and held_out is None and _has_several_folders_a_class(files, level):
        notes += ("if a class's folders are patients or sites, the score is too high without --group folder",)
    return Found(training, held_out, origin, validation=validation, notes=notes)


def _has_several_folders_a_class(files: Sequence[_File], level: int) -> bool:
    folders = {file.folders for file in files}
    return len({chain[level] for chain in folders}) < len(folders) < len(files)


def _parts(folder: Path, version: int) -> Parts:
    """Return the parts that a folder is divided into, with a warning of any images outside them."""
    # A folder called train or test that has no subfolders is a class, or holds images without labels.
    below = subfolders(folder)
    names = [path.name for path in below if path.name.lower() in TRAINING + HELD_OUT and subfolders(path)]
    parts = Parts.among(names, version)
    if not parts.training and parts.held_out:
        if len(below) > len(names):
            raise FileError(f"{folder} has {parts.held_out}/ but no train/. Move the training classes into train/.")
        parts = Parts(parts.held_out, None, None)
    if not parts.training:
        _refuse_parts_by_other_names(folder)
    elif beside := [path.name for path in below if path.name not in parts and any(map(is_image, files_in(path)))]:
        message = (
            f"passed over the images in {listed(beside)}: the classes are the folders in {folder / parts.training}."
        )
        warnings.warn(message, stacklevel=2)
    if parts.training:
        warn_of_passed_over(folder, _loose_images(folder))
    return parts


def _refuse_parts_by_other_names(folder: Path) -> None:
    """Raise at folders such as seg_train/ and seg_test/, which a model would otherwise learn to tell apart."""
    for first in (path for path in subfolders(folder) if "train" in path.name.lower()):
        classes = [path.name for path in subfolders(first)]
        for other in subfolders(folder) if len(classes) > 1 else ():
            if other != first and all((other / name).is_dir() for name in classes):
                raise FileError(
                    f"{first} and {other} have the same subfolders, and so seem to be parts of the data, not classes. "
                    "Rename them train and val."
                )


def _parts_inside_classes(folder: Path, files: list[_File], version: int) -> tuple[str, list[list[_File]]]:
    """Return the origin and each part's files, where the parts may lie as ants/train/ and ants/test/ do."""
    inner = {"".join(file.folders[1:2]).lower() for file in files}
    parts = Parts.among(inner)
    if version == 1 or not parts.training or not inner <= set(parts):
        return str(folder), [files, [], []]
    by_part = defaultdict[str | None, list[_File]](list)
    for path, (first, part, *rest) in files:
        by_part[part.lower()].append(_File(path, (first, *rest)))
    return parts.origin(folder / "*"), [by_part[name] for name in parts]


def _loose_images(folder: Path) -> Counter[str]:
    return Counter({"images outside any class's folder": sum(map(is_image, visible(os.listdir(folder))))})


def _images_in(folder: Path, version: int) -> list[_File]:
    """Return the images in a folder's subfolders, with a warning of whatever else is there."""
    files, others = list[_File](), Counter[str]()
    for subfolder in subfolders(folder):
        found = list(files_in(subfolder))
        if paths := [path for path in found if is_image(path, version)]:
            if version > 1 and (drawn := _masks_among(paths)):
                paths = [path for path in paths if path not in drawn]
                others["masks beside their images, which train only from a folder of their own"] += len(drawn)
            start = len(str(subfolder)) + 1
            files += (_File(path, (subfolder.name, *path[start:].split(os.sep)[:-1])) for path in paths)
            others += kinds_of(path for path in found if not is_image(path, version))
        else:
            others[f"{subfolder.name}/, which has no images"] += 1
    if files:
        warn_of_passed_over(folder, others + _loose_images(folder))
    return files


def _masks_among(paths: list[str]) -> set[str]:
    """Return the files such as a_mask.png that lie beside a.png. They would give their class away."""
    stems = {os.path.splitext(path)[0] for path in paths}
    return {path for path in paths if (match := _MASK.search(path)) and path[: match.start()] in stems}


def _level_of_classes(files: Sequence[_File], reading: Reading, origin: str) -> int:
    """Return how many folders lie above those that name the classes."""
    if reading.version == 1:
        return 0
    chains = {tuple(map(_key, folders)) for folders in {file.folders for file in files}}
    levels = [{chain[level] for chain in chains if chain[level:]} for level in range(max(map(len, chains)))]
    known = set(map(_key, reading.classes))
    chosen = next((level for level in range(len(levels)) if reading.label == str(level + 1)), None)
    if known:  # These images are for a trained model, and may be arranged otherwise than its own were.
        matching = [level for level, names in enumerate(levels) if names <= known]
        return matching[0] if matching and chosen not in matching else chosen or 0
    if chosen is not None:
        return chosen

    def choice(level: int) -> str:
        names = sorted({file.folders[level] for file in files if file.folders[level:]})
        return f"--label {level + 1} for {listed(names)}"

    if reading.label is not None:
        raise ArgumentError(
            f"the labels of {origin} are its folders' names, so it has no label {reading.label!r}. Leave that out, or "
            f"give the level of the folders: {'; '.join(map(choice, range(len(levels))))}."
        )
    if len(levels[0]) > 1 and levels[0] <= {*TRAINING, *HELD_OUT}:
        raise FileError(
            f"the folders in {origin} seem to be parts of the data, whose images have no labels. Give each a subfolder "
            f"for each class, or a table such as train.csv. If they are the classes, give {choice(0)}."
        )
    first = next((level for level, names in enumerate(levels) if len(names) > 1), 0)  # As in train/train/ants.
    if doubtful := [level for level in range(first + 1, len(levels)) if _recurs(chains, level)]:
        raise FileError(
            f"folders of the same names recur in {origin}, so it is not clear which are the classes. Choose "
            f"{', or '.join(map(choice, [first, *doubtful]))}. With --group folder, the others are groups."
        )
    return first


def _recurs(chains: set[tuple[str, ...]], level: int) -> bool:
    """Return whether the folders at this level could be classes: there are several, and one has several parents."""
    parents = Counter(chain[-1] for chain in {chain[: level + 1] for chain in chains if chain[level:]})
    return len(parents) > 1 and max(parents.values()) > 1


def _key(name: str) -> str:
    """Return the same text for names that can only mean one class."""
    return tidy.casefold() if len(tidy := tidied(name)) > LONGEST_SYMBOL else tidy


def _class_names(folders: list[str], origin: str) -> list[str]:
    """Return the class of each folder's name, which is the commonest of the spellings that mean the same."""
    spellings = defaultdict[str, list[str]](list)
    for name, _ in Counter(folders).most_common():
        spellings[_key(name)].append(name)
    for names in spellings.values():
        if len(names) > 1:
            warnings.warn(f"the folders {listed(names)} in {origin} are taken for one class.", stacklevel=2)
    classes = {name: tidied(names[0]) or names[0] for names in spellings.values() for name in names}
    return [classes[name] for name in folders]


def _samples(files: Sequence[_File], level: int, reading: Reading, origin: str) -> Samples | None:
    """Return the files as samples, labelled by their folders at `level`, or None if there are none."""
    if not files:
        return None
    if above := next((file.path for file in files if len(file.folders) <= level), None):
        raise FileError(f"{above} lies above the classes' folders, so it has no class. Move it into one.")
    paths, names = [file.path for file in files], [file.folders[level] for file in files]
    names = names if reading.version == 1 else _class_names(names, origin)
    if reading.task in (None, "classification", "custom"):
        samples = targets.classified(image_files(paths), names, origin, exact=True)
    else:
        samples = targets.labelled(image_files(paths), names, origin, reading, exact=True)
    other_folders = [file.folders[:level] + file.folders[level + 1 :] for file in files]
    return replace(samples, groups=groups_of(paths, other_folders, reading))
