"""A folder with a subfolder of images for each class."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from minidl.core.errors import FileError
from minidl.core.spec import UINT8, Array
from minidl.data import decoders, images
from minidl.data.dataset import Found, Lazy, Samples, labelled, listed

TRAINING = ("train", "training")
HELD_OUT = ("val", "valid", "validation", "dev", "test", "testing")  # the first that is there
PHOTOGRAPH = (3, 224, 224)
SMALL_SIDE = 64  # images no larger keep their size
_LITTER = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}
_SURVEYED = 64


def is_image(name: str) -> bool:
    return name.lower().endswith(images.SUFFIXES)


def _shown(names: Sequence[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith(".") and name.lower() not in _LITTER)


def _refuse(error: OSError) -> None:
    raise error


def files_in(folder: str | Path) -> Iterator[str]:
    """Every file below a folder, in an order that is the same everywhere, but for hidden ones and systems' litter."""
    seen = set(Path(folder).resolve().parents)  # a link that leads back up is not followed
    for parent, folders, names in os.walk(folder, onerror=_refuse, followlinks=True):
        seen.add(Path(parent).resolve())
        folders[:] = [name for name in _shown(folders) if Path(parent, name).resolve() not in seen]
        yield from (os.path.join(parent, name) for name in _shown(names))


def _subfolders(folder: Path) -> list[Path]:
    return [folder / name for name in _shown(os.listdir(folder)) if (folder / name).is_dir()]


def read_folder(folder: Path) -> Found | None:
    # A folder called train or test that has no subfolders is a class, or holds images without labels.
    parts = {path.name.lower(): path for path in _subfolders(folder) if path.name.lower() in TRAINING + HELD_OUT}
    parts = {name: path for name, path in parts.items() if _subfolders(path)}
    training, held_out = (next((parts[n] for n in names if n in parts), None) for names in (TRAINING, HELD_OUT))
    if training is None and held_out is not None:
        training, held_out = held_out, None
        if len(_subfolders(folder)) > len(parts):
            raise FileError(f"{folder} has {training.name}/ but no train/. Move the training classes into train/.")
    if training is None:
        _refuse_parts_by_other_names(folder)
    elif beside := [f.name for f in _subfolders(folder) if f not in parts.values() and any(map(is_image, files_in(f)))]:
        message = f"passed over the images in {listed(beside)}: the classes are the folders in {training}."
        warnings.warn(message, stacklevel=2)
    if (samples := _classes_in(training or folder)) is None:
        return None
    others = _classes_in(held_out) if held_out else None
    return Found(samples, others, f"{training}, with {held_out} held out" if others else str(training or folder))


def _refuse_parts_by_other_names(folder: Path) -> None:
    """Or a model would learn to tell seg_train/ from seg_test/."""
    for first in (path for path in _subfolders(folder) if "train" in path.name.lower()):
        classes = [path.name for path in _subfolders(first)]
        for other in _subfolders(folder) if len(classes) > 1 else ():
            if other != first and all((other / name).is_dir() for name in classes):
                raise FileError(
                    f"{first} and {other} have the same subfolders, and so seem to be parts of the data, not classes. "
                    "Rename them train and val."
                )


def _classes_in(folder: Path) -> Samples | None:
    paths, names, others = [], [], Counter[str]()
    for subfolder in _subfolders(folder):
        found = list(files_in(subfolder))
        pictures = list(filter(is_image, found))
        paths += pictures
        names += [subfolder.name] * len(pictures)
        if pictures:
            others.update(Path(path).suffix.lower() or "no suffix" for path in found if not is_image(path))
        else:
            others[f"{subfolder.name}/, which has no images"] += 1
    if not paths:
        return None
    others.update("images outside any class's folder" for name in _shown(os.listdir(folder)) if is_image(name))
    if others:
        counts = "; ".join(f"{count:,} × {what}" for what, count in others.most_common(5))
        warnings.warn(f"passed over in {folder}: {counts}.", stacklevel=2)
    return labelled(image_files(paths), names, str(folder), exact=True)


def image_files(paths: Sequence[str]) -> Lazy:
    """At the size of the largest if all are small, judging by some of them, and else as photographs."""
    shapes = []
    for path in paths[:: -(-len(paths) // _SURVEYED)]:
        try:
            shapes.append(images.shape_of(path))
        except FileError:  # which is reported, or skipped, when the file is decoded
            continue
    largest = tuple(map(max, zip(*shapes, strict=True))) or PHOTOGRAPH
    return Lazy(np.array(paths, object), largest if max(largest) <= SMALL_SIDE else PHOTOGRAPH)


def without_damaged(samples: Samples) -> Samples:
    """Decode every image once, and leave out, with a warning, those that fail."""
    from concurrent.futures import ThreadPoolExecutor

    if (files := samples.files) is None:
        return samples
    decode = decoders.decode_elsewhere if len(files) >= decoders.FEWEST_FILES else decoders.decode_here

    def check(paths: Array) -> list[str | None]:
        return decode(paths.tolist(), np.empty((len(paths), 1, 1, 1), UINT8))

    with ThreadPoolExecutor(decoders.default_workers()) as pool:
        errors = [error for some in pool.map(check, np.array_split(files, -(-len(files) // 32))) for error in some]
    decoders.release()
    damaged = np.array([error is not None for error in errors])
    if damaged.all():
        raise FileError(f"none of the {len(files):,} images can be read. For one, {errors[0]}")
    if count := int(damaged.sum()):
        some = ", ".join(files[damaged][:10]) + ", …" * (count > 10)
        warnings.warn(f"skipped {count:,} of {len(files):,} images as damaged: {some}", stacklevel=2)
    return samples.take(~damaged)
