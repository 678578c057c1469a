"""Reading an ONNX file and its tensors, trusting neither."""

import graphlib
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from minidl.ir.dtypes import DTYPES, Array, DType
from minidl.onnx.narrow_types import NARROW, held_in, limits_of
from minidl.support.errors import FileError
from minidl.support.sizes import ceil_div

MOST_FILE_BYTES = 2**31  # This is protobuf's own limit.
MOST_WEIGHT_BYTES = 2**36  # It includes external data.
MOST_NODES = 200_000
LEARNT, NOT_LEARNT = "parameter", "not a parameter"  # minidl describes a Variable's initializer by one of these.

TYPES: dict[int, DType] = {onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in DTYPES}
TYPES |= {number: held_in(dtype) for number, dtype in NARROW.items()}


class UnsupportedError(FileError):
    """A sound model that needs something that minidl lacks."""


def damaged(fault: str) -> FileError:
    return FileError(f"the model is damaged: {fault}. Copy or export it again.")


def read_model(path: Path) -> onnx.ModelProto:
    try:
        if not path.is_file():
            raise FileError("there is no such file. Give the path of an ONNX file.")
        if path.stat().st_size > MOST_FILE_BYTES:
            raise FileError("an ONNX file has at most 2 GiB. Save a larger model with external data.")
        return onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise FileError(f"it cannot be read: {error.strerror}. Check its permissions.") from None
    except DecodeError:
        raise FileError("it is damaged, or is not an ONNX file. Copy or export it again.") from None


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield the nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(inner for graph in (attribute.g, *attribute.graphs) for inner in graph.node)


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model with each call of one of its own functions replaced by its body."""
    bodies = {(each.domain, each.name, each.overload): each.node for each in model.functions}
    calls = {key: [(n.domain, n.op_type, n.overload) for n in all_nodes(nodes)] for key, nodes in bodies.items()}
    sizes: dict[Any, int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            sizes[key] = 1 + sum(sizes[called] for called in calls.get(key, ()))
    except graphlib.CycleError:
        raise damaged("one of its functions calls itself") from None
    if sum(sizes.get((n.domain, n.op_type, n.overload), 1) for n in all_nodes(model.graph.node)) > MOST_NODES:
        raise FileError(f"the model has more than {MOST_NODES:,} nodes, which is minidl's limit.")
    # A graph that a function is given could be expanded any number of times. Its operator is about to be refused.
    nodes = all_nodes(node for nodes in (model.graph.node, *bodies.values()) for node in nodes)
    given = (a for n in nodes if (n.domain, n.op_type, n.overload) in bodies for a in n.attribute)
    if not bodies or any(
        a.g.node or a.graphs for a in (*given, *(a for f in model.functions for a in f.attribute_proto))
    ):
        return model
    return onnx.inliner.inline_local_functions(model)


def in_constant_nodes(nodes: Iterable[onnx.NodeProto]) -> dict[str, onnx.TensorProto]:
    """Return the tensors that Constant nodes hold, by the name of the node's output."""
    constants = (node for node in nodes if node.op_type == "Constant" and node.output)
    return {node.output[0]: each.t for node in constants for each in node.attribute if each.type == each.TENSOR}


def read_tensors(tensors: list[onnx.TensorProto], folder: Path | None) -> list[Array]:
    """Return the tensors' values. What they claim is checked before anything is allocated."""
    return [_values(tensor, size, folder) for tensor, size in zip(tensors, claimed_bytes(tensors), strict=True)]


def claimed_bytes(tensors: list[onnx.TensorProto]) -> list[int]:
    """Return the bytes of each tensor, or raise if together they are beyond the limit."""
    if any(min(tensor.dims, default=0) < 0 for tensor in tensors):
        raise damaged("a tensor has a negative size")
    claimed = [math.prod(tensor.dims) * TYPES[tensor.data_type].itemsize for tensor in tensors]
    if sum(claimed) > MOST_WEIGHT_BYTES:
        raise FileError(f"the model claims {sum(claimed):,} bytes of weights, but minidl reads at most 64 GiB.")
    return claimed


def _values(tensor: onnx.TensorProto, size: int, folder: Path | None) -> Array:
    kind = tensor.data_type
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        if kind not in NARROW:
            return _external(tensor, size, folder).view(TYPES[kind]).reshape(tuple(tensor.dims))
        packed = _external(tensor, ceil_div(math.prod(tensor.dims) * limits_of(NARROW[kind]).bits, 8), folder)
        tensor = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=kind, raw_data=packed.tobytes())
    try:
        return onnx.numpy_helper.to_array(tensor).astype(TYPES[kind], copy=False)
    except ValueError:
        raise damaged(f"{tensor.name!r} does not hold the values of its shape, {tuple(tensor.dims)}") from None


def _belongs_to(folder: Path, file: Path) -> bool:
    """Whether a file lies in the model's folder or, if that is in the Hugging Face cache, among the cache's blobs.

    Both paths are free of links. In that cache `<repository>/snapshots/<revision>/` holds links to
    `<repository>/blobs/<hash>`, which may in turn be a link to the blobs that all repositories share.
    """
    repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
    shared = re.fullmatch("[0-9a-f]{64}", file.name) and file.parent.name == file.name[:2]
    return file.is_relative_to(folder) or any(
        file.parent == each / "blobs" or (shared and file.parent.parent == each.parent / "blobs")
        for each in repositories
    )


def _external(tensor: onnx.TensorProto, size: int, folder: Path | None) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), int(entries.get("offset", 0))
    if folder is None:
        raise FileError(f"{tensor.name!r} is in external data. Read the model with onnx.load, which fetches that.")
    relative = Path(location)
    try:
        if relative.anchor or ".." in relative.parts or not _belongs_to(folder, (folder / relative).resolve()):
            raise FileError(
                f"{tensor.name!r} is kept in {location!r}, but external data is read only from the model's own folder, "
                "by a relative path without `..` or a link that leads out. Copy the data beside the model."
            )
        if not (file := folder / relative).is_file():
            raise FileError(f"{tensor.name!r} is kept in {location!r}, which is missing. Put it beside the model.")
        if int(entries.get("length", size)) != size or not 0 <= offset <= file.stat().st_size - size:
            raise damaged(f"{location!r} does not hold the {size:,} bytes of {tensor.name!r} at offset {offset}")
        return np.fromfile(file, np.uint8, size, offset=offset)
    except OSError as error:
        raise FileError(f"{location!r} cannot be read: {error.strerror}. Check its permissions.") from None
