"""Finding image files, and making the inputs of samples from their paths."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from minidl.data import images
from minidl.data.dataset import Reading, Samples
from minidl.data.images import decoders
from minidl.data.lazy import Lazy, evenly_spaced
from minidl.ir.dtypes import Array
from minidl.ir.spec import Shape
from minidl.support.errors import ArgumentError, FileError
from minidl.support.text import some_of

PHOTOGRAPH = (3, 224, 224)  # Large images are read at this shape until a model asks for another.
SMALL_SIDE = 64  # Images that are no larger keep their size.
SURVEYED = 64  # The size of a set's images is judged by this many.
_GROUPS = "For images, --group is `folder`, or a pattern to find in each file's name, such as 'patient[0-9]+'."
_LITTER = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}


def is_image(name: str, version: int = 2) -> bool:
    return name.lower().endswith(images.FIRST_SUFFIXES if version == 1 else images.SUFFIXES)


def visible(names: Iterable[str]) -> list[str]:
    """Return the names in order, without hidden ones, systems' litter, or the ~$ file of a workbook that is open."""
    return sorted(name for name in names if not name.startswith((".", "~$")) and name.lower() not in _LITTER)


def subfolders(folder: Path) -> list[Path]:
    return [folder / name for name in visible(os.listdir(folder)) if (folder / name).is_dir()]


def _refuse(error: OSError) -> None:
    raise error


def files_in(folder: str | Path) -> Iterator[str]:
    """Yield every file that is `visible` below a folder, in an order that is the same everywhere."""
    seen = set(Path(folder).resolve().parents)  # A link that leads back up is not followed.
    for parent, folders, names in os.walk(folder, onerror=_refuse, followlinks=True):
        seen.add(Path(parent).resolve())
        folders[:] = [name for name in visible(folders) if Path(parent, name).resolve() not in seen]
        yield from (os.path.join(parent, name) for name in visible(names))


def kinds_of(paths: Iterable[str]) -> Counter[str]:
    """Return how many of the paths have each suffix."""
    return Counter(Path(path).suffix.lower() or "no suffix" for path in paths)


def warn_of_passed_over(folder: Path, kinds: Counter[str]) -> None:
    """Warn of the files in a folder that are not used, given how many there are of each kind."""
    counts = [f"{count:,} × {what}" for what, count in kinds.most_common() if count]
    if counts:
        rest = f"; and {len(counts) - 8:,} other kinds" * (len(counts) > 8)
        warnings.warn(f"passed over in {folder}: {'; '.join(counts[:8])}{rest}.", stacklevel=3)


def shapes_of(paths: Sequence[str] | Array) -> list[Shape]:
    """Return (channels, height, width) of some of the images."""
    shapes = []
    for path in evenly_spaced(paths, SURVEYED):
        with suppress(FileError):  # This is reported, or the file is skipped, when it is decoded.
            shapes.append(images.shape_of(path))
    return shapes


def image_files(paths: Sequence[str]) -> Lazy:
    """Return the images at the size of the largest if all are small, judging by some, and else as photographs."""
    largest = tuple(map(max, zip(*shapes_of(paths), strict=True))) or PHOTOGRAPH
    if max(largest) > SMALL_SIDE:
        largest = (3 if largest[0] == 1 else largest[0], *PHOTOGRAPH[1:])
    return Lazy(np.array(paths, object), largest)


def groups_of(paths: Sequence[str], folders: Sequence[Sequence[str]], reading: Reading) -> Array | None:
    """Return each file's group: the first of its `folders`, or what the user's pattern finds in its name."""
    if reading.ignore:
        raise ArgumentError("--ignore names columns of a table, but these images have none. Leave it out.")
    if reading.group is None:
        return None
    if reading.group == "folder":
        groups, lack = [each[0] if each else "" for each in folders], "lies in no folder that could be its group"
    else:
        try:
            pattern = re.compile(reading.group)
        except re.error as error:
            raise ArgumentError(f"{reading.group!r} is no regular expression ({error}). {_GROUPS}") from None
        matches = (pattern.search(os.path.basename(path)) for path in paths)
        groups = [match[min(pattern.groups, 1)] or "" if match else "" for match in matches]
        lack = f"has no {reading.group!r} in its name"
    if "" in groups and not reading.classes:  # New images that a trained model is tried on need not have groups.
        raise FileError(f"{paths[groups.index('')]} {lack}. {_GROUPS}")
    return None if "" in groups else np.array(groups, object)


def without_damaged(samples: Samples, version: int = 2) -> Samples:
    """Decode every image once, and leave out, with a warning, those that fail."""
    if (files := samples.files) is None:
        return samples
    errors = decoders.errors_of(
        files.tolist(), samples.inputs.shape[1], images.FIRST_RELEASE if version == 1 else images.WHOLE
    )
    damaged = np.array([error is not None for error in errors])
    if damaged.all():
        raise FileError(f"none of the {len(files):,} images can be read. For one, {errors[0]}")
    if count := int(damaged.sum()):
        some = some_of(files[damaged].tolist())
        warnings.warn(f"skipped {count:,} of {len(files):,} images as damaged: {some}", stacklevel=2)
    return samples.take(~damaged)
