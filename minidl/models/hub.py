"""Reading the files of a published model, from the Hugging Face hub or from a folder."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from minidl.core import tensor_file
from minidl.ir.dtypes import FLOATS, Array
from minidl.support.errors import FileError

CONFIG, WEIGHTS = "config.json", "model.safetensors"
INDEX = "model.safetensors.index.json"

Source = str | os.PathLike[str]


class AbsentFileError(FileError):
    """A model has no file of this name."""


def finite_arrays(path: Path) -> dict[str, Array]:
    """Return the arrays of a safetensors file, or raise if one holds NaN or infinity."""
    arrays = dict(tensor_file.read(path).arrays)
    for name, x in arrays.items():
        if x.dtype in FLOATS and not np.isfinite(x).all():
            raise FileError(f"{path} is damaged: {name} holds NaN or infinity. Copy or download it again.")
    return arrays


def is_on_hub(source: Source) -> bool:
    is_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+(?<!\.safetensors)", source)
    return bool(is_name) and not os.path.exists(source)


def located(source: Source, file: str) -> Path:
    """Return the path of a model's file, which lies in a folder or is downloaded from the hub."""
    if not is_on_hub(source):
        if not Path(source, file).is_file():
            raise AbsentFileError(f"there is no {Path(source, file)}. Give a model's folder, or its name on the hub.")
        return Path(source, file)
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(str(source), file))
    except Exception as error:  # The hub's client, and the HTTP library under it, raise many kinds.
        reason = str(error).strip().partition("\n")[0]
        raise (AbsentFileError if isinstance(error, EntryNotFoundError) else FileError)(
            f"cannot get {file} of {source} from the Hugging Face hub ({reason}). Check the name and the "
            "connection, or give the path of a copy."
        ) from error


def read_json(source: Source, file: str) -> dict[str, Any]:
    """Return the object in one of a model's JSON files."""
    path = located(source, file)
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except (OSError, ValueError) as error:
        raise FileError(f"cannot read {path}: {error}. Copy or download it again.") from None


def read_weights(source: Source) -> dict[str, Array]:
    """Return a model's arrays, from its one file or from the shards that its index lists."""
    try:
        return finite_arrays(located(source, WEIGHTS))
    except AbsentFileError as absent:
        try:
            shards = read_json(source, INDEX).get("weight_map")
        except FileError:
            raise FileError(f"{absent} Weights are read only from safetensors files, never from pickles.") from None
    if not isinstance(shards, dict) or not all(isinstance(x, str) and x == Path(x).name for x in shards.values()):
        raise FileError(f"the {INDEX} of {source} is damaged: its weight_map should name files that lie beside it.")
    arrays: dict[str, Array] = {}
    for shard in sorted(set(shards.values())):
        part = finite_arrays(located(source, shard))
        if strays := [name for name in part if shards.get(name) != shard]:
            raise FileError(f"{shard} of {source} holds {strays[0]}, but its index does not say so. Copy them again.")
        arrays |= part
    return arrays
