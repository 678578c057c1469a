"""Specialising a hand-written kernel file to one problem, by putting constants before it."""

from collections.abc import Mapping

from minidl.core.spec import DType
from minidl.devices.cuda.emit import c_type
from minidl.devices.cuda.generate import kernel_files


def specialised(file: str, dtype: DType, constants: Mapping[str, int | tuple[int, ...]]) -> str:
    """The file's source, which sees the element type as ELEMENT and a tuple as an array."""
    lines = [f"#define ELEMENT {c_type(dtype)}"]
    for name, value in constants.items():
        if isinstance(value, tuple):
            lines.append(f"__device__ constexpr int {name}[] = {{{', '.join(map(str, value))}}};")
        else:
            lines.append(f"constexpr int {name} = {value:d};")
    return "\n".join([*lines, kernel_files()[file]])
