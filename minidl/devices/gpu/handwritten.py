"""Specialising a hand-written kernel file to one problem, by putting constants before it."""

from collections.abc import Mapping

from minidl.devices.gpu.emit import c_type
from minidl.devices.gpu.generate import kernel_files
from minidl.ir.dtypes import DType


def specialised(file: str, dtype: DType, constants: Mapping[str, int | tuple[int, ...]]) -> str:
    """The file's source, which sees the element type as ELEMENT and a tuple as an array."""
    lines = [f"#define ELEMENT {c_type(dtype)}"]
    for name, value in constants.items():
        if isinstance(value, tuple):
            lines.append(f"__device__ constexpr int {name}[] = {{{', '.join(map(str, value))}}};")
        else:
            lines.append(f"constexpr int {name} = {value:d};")
    return "\n".join([*lines, kernel_files()[file]])
