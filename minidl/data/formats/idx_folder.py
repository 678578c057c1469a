"""A folder of IDX files as a data set: which file is which, and whether they agree."""

import re
from pathlib import Path

from minidl.data.arrays import MOST_CHANNELS, channels_first
from minidl.data.dataset import MOST_CLASSES, Found, Samples
from minidl.data.formats.idx import read_idx
from minidl.ir.dtypes import INT64, INTEGERS, UINT8, Array
from minidl.support.errors import FileError

# The prefix admits EMNIST's names, such as emnist-digits-train-images-idx3-ubyte.gz, and no hidden file.
_NAME = re.compile(
    r"(?P<prefix>\w[\w-]*[-_])?(?P<part>train|t10k|test)[-_.](?P<kind>images|labels)"
    r"([-_.]idx[0-9]?([-_.][a-z]+?)?)?(?P<packed>\.gz)?"
)


def read_folder(folder: Path) -> Found | None:
    """Return the samples in a folder of IDX files, or None if it has none."""
    if not (found := _find(folder)):
        return None
    training = _samples(folder, found, "train")
    classes = len(training.class_names)
    if training.labels.min() == classes - 1:
        raise FileError(f"every label in {found['train', 'labels']} is {classes - 1}. Training needs two classes.")
    if not any(part == "test" for part, _ in found):
        return Found(training, None, str(folder))
    held_out = _samples(folder, found, "test")
    if held_out.images.shape[1:] != training.images.shape[1:]:
        raise FileError(
            f"{found['test', 'images']} holds images of shape {held_out.images.shape[1:]}, but the training images "
            f"are {training.images.shape[1:]}. Use files from one data set."
        )
    _require_below(classes, held_out.labels, found["test", "labels"], "the training labels")
    return Found(training, held_out, str(folder))


def _find(folder: Path) -> dict[tuple[str, str], Path]:
    """Return the files by ("train" or "test", "images" or "labels"). A plain file is preferred to its packed copy."""
    named = [(path, _NAME.fullmatch(path.name.lower())) for path in sorted(folder.iterdir())]
    matches = [(path, match) for path, match in named if match and path.is_file()]
    found: dict[tuple[str, str], tuple[Path, re.Match[str]]] = {}
    for path, match in sorted(matches, key=lambda item: bool(item[1]["packed"])):
        role = ("train" if match["part"] == "train" else "test", match["kind"])
        first, first_match = found.setdefault(role, (path, match))
        if first_match.group("prefix", "part") != match.group("prefix", "part"):
            raise FileError(
                f"{folder} has both {first.name} and {path.name} as its {' '.join(role)}. Keep one data set a folder."
            )
    return {role: path for role, (path, _) in found.items()}


def _samples(folder: Path, found: dict[tuple[str, str], Path], part: str) -> Samples:
    for kind, rank in (("images", 3), ("labels", 1)):
        if (part, kind) not in found:
            names = ", ".join(path.name for path in found.values())
            raise FileError(f"{folder} has {names}, but no {part} {kind}. Add {part}-{kind}-idx{rank}-ubyte.")
    images, labels = _images(found[part, "images"]), _labels(found[part, "labels"])
    if len(images) != len(labels):
        raise FileError(
            f"{found[part, 'images']} holds {len(images):,} images, but {found[part, 'labels']} holds "
            f"{len(labels):,} labels. Use files from one data set."
        )
    return Samples(images, labels, tuple(map(str, range(labels.max() + 1))))


def _images(path: Path) -> Array:
    array = read_idx(path)
    if array.dtype == UINT8 and array.size and (images := channels_first(array)) is not None:
        return images
    raise FileError(
        f"{path} should hold images: unsigned bytes of shape (count, height, width), or with up to {MOST_CHANNELS} "
        f"channels before or after those two, and no size 0. It holds {array.dtype} of shape {array.shape}."
    )


def _labels(path: Path) -> Array:
    array = read_idx(path)
    if array.dtype not in INTEGERS or array.ndim != 1:
        raise FileError(
            f"{path} should hold one whole number for each image, but holds {array.dtype} of shape {array.shape}."
        )
    labels = array.astype(INT64)
    _require_below(MOST_CLASSES, labels, path, "class numbers")
    return labels


def _require_below(classes: int, labels: Array, path: Path, what: str) -> None:
    bad = (labels < 0) | (labels >= classes)
    if bad.any():
        row = int(bad.argmax())
        raise FileError(
            f"{path} gives sample {row} the label {labels[row]}, but {what} run from 0 to {classes - 1}. "
            "Correct the label, or remove the sample."
        )
