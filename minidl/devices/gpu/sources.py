"""The source of kernels: the files in kernels/, and how they are specialised to a problem."""

import functools
import re
from collections.abc import Mapping, Sequence
from importlib import resources

from minidl.devices.gpu.target import Target
from minidl.ir.dtypes import BFLOAT16, BOOL, DType


def c_type(dtype: DType) -> str:
    return "bool" if dtype == BOOL else "bf16" if dtype == BFLOAT16 else f"{dtype.kind}{8 * dtype.itemsize}"


@functools.cache
def kernel_files() -> dict[str, str]:
    """Return the text of each file in kernels/, by its name."""
    folder = resources.files("minidl.devices.gpu") / "kernels"
    return {file.name: file.read_text(encoding="utf-8") for file in sorted(folder.iterdir(), key=lambda f: f.name)}


def headers(target: Target) -> dict[str, str]:
    """Return the text of each header that a kernel may include, by its name."""
    shared = {name: text for name, text in kernel_files().items() if name.endswith(".cuh")}
    return shared | {"intrinsics.cuh": f"#pragma once\nconstexpr int WARP = {target.warp_width};\n{target.intrinsics}"}


def filled(file: str, constants: Mapping[str, int], sections: Mapping[str, Sequence[str]]) -> str:
    """Return a file's source, with the lines of each section, and the constants, in place of its `$name`."""
    return filled_text(kernel_files()[file], constants, sections)


def filled_text(text: str, constants: Mapping[str, int], sections: Mapping[str, Sequence[str]]) -> str:
    """Return what `filled` does, for the text of a vendor's own kernel."""
    lines = {**sections, "constants": [f"constexpr int {name} = {value:d};" for name, value in constants.items()]}
    start, *rest = _split_at_sections(text)
    pieces = [start]
    for indent, name, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        pieces += [*[f"{indent}{line}\n" for line in lines[name]], after]
    return "".join(pieces)


@functools.lru_cache(maxsize=64)
def _split_at_sections(text: str) -> list[str]:
    """Return the text before the first `$name`, and for each its indent, its name and the text after it."""
    return re.split(r"^( *)\$(\w+)\n", text, flags=re.MULTILINE)


def definitions(dtype: DType, constants: Mapping[str, int | tuple[int, ...]]) -> list[str]:
    """Return the lines that define constants. The element type is ELEMENT, and a tuple is an array."""
    lines = [f"#define ELEMENT {c_type(dtype)}"]
    for name, value in constants.items():
        if isinstance(value, tuple):
            lines.append(f"__device__ constexpr int {name}[] = {{{', '.join(map(str, value))}}};")
        else:
            lines.append(f"constexpr int {name} = {value:d};")
    return lines


def specialised(file: str, dtype: DType, constants: Mapping[str, int | tuple[int, ...]]) -> str:
    """Return a hand-written file's source after the `definitions` of its constants."""
    return "\n".join([*definitions(dtype, {"QUICK": False, **constants}), kernel_files()[file]])
