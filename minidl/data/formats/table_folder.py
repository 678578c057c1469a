"""A folder that holds images and a table of their labels, such as labels.csv beside images/."""

import os
import re
import warnings
from dataclasses import replace
from pathlib import Path

from minidl.data import table
from minidl.data.dataset import Found, Reading
from minidl.data.image_files import files_in, is_image, subfolders, visible
from minidl.data.parts import HELD_OUT, TRAINING, Parts
from minidl.data.table.image_names import IMAGE_FOLDER, LABELS_FILE
from minidl.support.errors import FileError
from minidl.support.text import listed


def read_folder(folder: Path, reading: Reading) -> Found | None:
    """Return the images that the folder's tables name, or None if it has no table or its subfolders are the classes."""
    if reading.version == 1 or not (tables := tables_in(folder)) or not _needs_a_table(folder, reading):
        return None
    parts = Parts.among(tables)
    found = _read(
        _only(tables[parts.training] if parts.training else [t for ts in tables.values() for t in ts]), reading
    )
    training = found.training
    later = replace(reading, columns=found.columns, task=reading.task or training.task, classes=training.class_names)
    usable: dict[str, Found] = {}
    for name in (name for name in tables if parts.training and name in HELD_OUT):
        try:
            usable[name] = _read(_only(tables[name]), later)
        except FileError as error:  # A competition's test part has no labels.
            warnings.warn(f"passed over the {name} part: {error}", stacklevel=2)
    _, held_out, validation = (usable.get(name or "") for name in Parts.among([TRAINING[0], *usable]))
    origin = f"{found.origin}, with {held_out.origin} held out" if held_out else found.origin
    return found._replace(
        held_out=held_out and held_out.training, validation=validation and validation.training, origin=origin
    )


def tables_in(folder: Path) -> dict[str, list[Path]]:
    """Return the tables by the part that their names or folders give, or else under "". Notes in .txt are none."""
    found: dict[str, list[Path]] = {}
    for place in (folder, *(path for path in subfolders(folder) if path.name.lower() in TRAINING + HELD_OUT)):
        for name in filter(table.is_table, visible(os.listdir(place))):
            if not name.lower().endswith(".txt") or LABELS_FILE.search(name):
                words = re.findall("[a-z]+", (name if place == folder else place.name).lower())
                part = next((word for word in words if word in TRAINING + HELD_OUT), "")
                found.setdefault(part, []).append(place / name)
    return found


def _needs_a_table(folder: Path, reading: Reading) -> bool:
    """Return whether there are images, and either no folders that could be their classes or a label to look up."""
    if not any(map(is_image, files_in(folder))):
        return False
    if reading.columns:  # The model was trained on a table.
        return True
    if reading.label is not None:
        return not reading.label.isdecimal()
    places = [folder, *(path for path in subfolders(folder) if path.name.lower() in TRAINING)]
    below = (path for place in places for path in subfolders(place) if not IMAGE_FOLDER.search(path.name))
    return sum(any(map(is_image, files_in(path))) for path in below) < 2


def _only(tables: list[Path]) -> Path:
    if len(likely := [path for path in tables if LABELS_FILE.search(path.name)] or tables) > 1:
        names = listed([path.name for path in likely])
        raise FileError(f"{tables[0].parent} could have its labels in any of {names}. Give that file as the data.")
    return likely[0]


def _read(path: Path, reading: Reading) -> Found:
    if (found := table.read_table(path, reading)).training.files is None:
        raise FileError(
            f"no column of {path} names the images beside it. Add one with their files' names or, to train on the "
            "table's own columns, give the table as the data."
        )
    return found
