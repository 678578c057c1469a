"""The images that a table's rows name: by path or by name, with or without the suffix."""

import functools
import itertools
import os
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from minidl.data.dataset import Reading
from minidl.data.image_files import files_in, image_files, is_image, subfolders, visible
from minidl.data.lazy import Lazy
from minidl.data.parts import HELD_OUT, TRAINING
from minidl.ir.dtypes import Array
from minidl.support.errors import FileError
from minidl.support.text import some_of

# The images are looked for beside the table, and below the folders there that have such a word in their names.
IMAGE_FOLDER = re.compile(
    rf"image|img|photo|picture|(?<![a-z])({'|'.join(('pics', *TRAINING, *HELD_OUT))})(?![a-z])", re.IGNORECASE
)
LABELS_FILE = re.compile("label|annotation|truth|target|class|metadata", re.IGNORECASE)
PROBED_FILES = 1000
USUAL_SHARE = 0.8  # So many of a column's cells must name images.


class _Index:
    """The images near a table, by their names."""

    def __init__(self, table: Path, everywhere: bool) -> None:
        self._table, self._paths = table, defaultdict[str, list[str]](list)
        found = []
        with suppress(OSError):  # The table may lie in a folder that the user cannot list.
            found += [str(table.parent / name) for name in visible(os.listdir(table.parent))]
            for folder in subfolders(table.parent):
                if IMAGE_FOLDER.search(folder.name) or folder.name == table.stem:
                    # A guess must not search all of a large folder, such as ~/dev, that only has such a name.
                    if everywhere or any(map(is_image, itertools.islice(files_in(folder), PROBED_FILES))):
                        found += files_in(folder)
                elif everywhere:
                    found += [str(folder / name) for name in visible(os.listdir(folder))]
        self.files = list(filter(is_image, found))
        for path in self.files:
            self._paths[_key(os.path.basename(path))].append(path)

    def matches(self, cell: str) -> list[str]:
        """Return the files that a cell may mean, narrowed down by whatever tells them apart."""
        given = PurePosixPath(cell.strip().replace("\\", "/"))
        if not given.name:
            return []
        if is_image(given.name) and os.path.isfile(path := self._table.parent / given):
            return [str(path)]
        paths = self._paths.get(_key(given.name), [])
        if len(given.parts) > 1:
            paths = [path for path in paths if Path(path).parent.name.casefold() == given.parent.name.casefold()]
        paths = [path for path in paths if given.name in (Path(path).name, Path(path).stem)] or paths
        part = next((word for word in ("test", "val") if word in self._table.stem.lower()), "train")
        return [path for path in paths if part in os.path.relpath(path, self._table.parent).lower()] or paths


def _key(name: str) -> str:
    """Return a name without its suffix, and without the leading zeros that a spreadsheet drops."""
    stem = os.path.splitext(name)[0] if is_image(name) else name
    return unicodedata.normalize("NFC", stem.casefold()).lstrip("0")


def _mostly(answers: Iterable[object]) -> bool:
    truths = list(map(bool, answers))
    return bool(truths) and sum(truths) >= USUAL_SHARE * len(truths)


def image_column(path: Path, columns: Mapping[str, list[str]]) -> str | None:
    """Return which of a table's columns names images, if any does, given the first cells of each."""
    filled = {name: [cell.strip() for cell in cells if cell.strip()] for name, cells in columns.items()}
    if suffixed := next((name for name, cells in filled.items() if _mostly(map(is_image, cells))), None):
        return suffixed
    # A column of small numbers can match files called 1.png and 2.png by chance, but it repeats them.
    varied = {name: cells for name, cells in filled.items() if len(set(cells)) >= USUAL_SHARE * len(cells)}
    if not varied or not (index := _Index(path, everywhere=bool(LABELS_FILE.search(path.stem)))).files:
        return None
    named = [name for name, cells in varied.items() if _mostly(map(index.matches, cells))]
    if len(named) > 1:
        raise FileError(f"the columns {some_of(named)} of {path} could each name its images. --ignore all but one.")
    return named[0] if named else None


def images_named(path: Path, names: list[str], rows: Array, reading: Reading) -> Lazy:
    """Return the images that a table's cells name. `rows` are the cells' row numbers, for messages."""
    paths = [str(path.parent / name.strip().replace("\\", "/")) for name in names]
    if reading.version == 1:
        return image_files(paths)
    index = functools.cache(lambda: _Index(path, everywhere=True))
    for number in [number for number, each in enumerate(paths) if not os.path.isfile(each)]:
        matches, cell = (
            index().matches(names[number]),
            f"row {rows[number]} of {path} names the image {names[number]!r}",
        )
        if len(matches) > 1:
            raise FileError(f"{cell}, which may be any of {some_of(matches)}. Give its path from the table's folder.")
        if matches:
            paths[number] = matches[0]
        elif reading.labelled and not reading.skip_damaged:
            raise FileError(
                f"{cell}, but there is no such file beside the table or in images/. Correct it, leave such rows out "
                "with --skip-damaged, or --ignore the column to train on the others."
            )
    _warn_of_unnamed(path, paths)
    return image_files(paths)


def _warn_of_unnamed(table: Path, paths: list[str]) -> None:
    folders = sorted(filter(os.path.isdir, set(map(os.path.dirname, paths))))
    beside = (os.path.join(folder, name) for folder in folders for name in visible(os.listdir(folder)))
    if unnamed := sorted(set(filter(is_image, beside)) - set(paths)):
        warnings.warn(
            f"passed over {len(unnamed):,} images that {table} does not name: {some_of(unnamed)}.", stacklevel=3
        )
