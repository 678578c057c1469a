"""What Hopper's kernels share on the host: their sources, and the copy engine's descriptions of tensors."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from importlib import resources

from cuda.bindings import driver

from minidl.core.device import Launch
from minidl.core.relocation import Relocatable, as_words, from_words
from minidl.devices.gpu.sources import c_type, filled_text
from minidl.ir.dtypes import DType
from minidl.support.errors import DeviceError

ARCHITECTURE = "sm_90"
SIDE, LANES = 64, 8  # The side of a box, and the elements in 16 bytes.
TENSOR_MAP_BYTES, JOB_ALIGNMENT = 128, 64


def source(file: str, dtype: DType, constants: Mapping[str, int], sections: Mapping[str, Sequence[str]]) -> str:
    """Return the source of one of this package's kernels, for operands of a 16-bit type."""
    common, frame = ((resources.files(__package__) / name).read_text(encoding="utf-8") for name in ("common.cuh", file))
    return filled_text(
        frame, {**constants, "QUICK": True}, {**sections, "common": [f"#define ELEMENT {c_type(dtype)}", common]}
    )


def instruction(dtype: DType, columns: int, a_in_registers: bool = False) -> list[str]:
    """Return the statement that starts to multiply 64 rows, 16 steps of the inner axis and some columns.

    It names each register of the sums, so no template could write it.
    """
    sums, element = range(columns // 2), c_type(dtype)
    b, adds, b_transposed, *rest = (f"%{len(sums) + n}" for n in range(7))
    a, a_transposed = (f"{{{', '.join(rest)}}}", "") if a_in_registers else (rest[0], f"{rest[1]}, ")
    a_operands = [f'"r"(a[{n}])' for n in range(4)] if a_in_registers else ['"l"(a)', '"n"(int(A_TRANSPOSED))']
    return [
        f'asm volatile("{{.reg .pred adds; setp.ne.b32 adds, {adds}, 0;"',
        f'"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{element}.{element} "',
        f'"{{{", ".join(f"%{n}" for n in sums)}}}, {a}, {b}, adds, 1, 1, {a_transposed}{b_transposed};}}"',
        ": " + ", ".join(f'"+f"(sums[{n}])' for n in sums),
        f': "l"(b), "r"(adds), "n"(int(B_TRANSPOSED)), {", ".join(a_operands)});',
    ]


def tensor_map(address: int, sizes: Sequence[int], strides: Sequence[int]) -> bytes:
    """Return the description of matrices of 16-bit elements that are fetched in boxes.

    The innermost axis comes first, and is left out of the strides, which count elements.
    """
    box = [SIDE, SIDE, *[1] * (len(sizes) - 2)]
    status, found = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        len(sizes),
        address,
        [driver.cuuint64_t(size) for size in sizes],
        [driver.cuuint64_t(2 * stride) for stride in strides],
        [driver.cuuint32_t(side) for side in box],
        [driver.cuuint32_t(1)] * len(sizes),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status:
        raise DeviceError(f"the CUDA driver reported {status.name}.")
    return ctypes.string_at(found.getPtr(), TENSOR_MAP_BYTES)


def with_tensor_maps(
    launcher: Callable[[bytes], Launch], job: Callable[[list[int]], bytes], addresses: Sequence[int]
) -> Launch:
    """Return a launch whose argument is `job(addresses)`, made at each start.

    The driver encodes the address in a tensor map, so a launch that is moved to other buffers must ask it again.
    """

    def padded(addresses: list[int]) -> bytes:
        argument = job(addresses)
        return argument + bytes(-len(argument) % JOB_ALIGNMENT)

    kernel = launcher(padded([TENSOR_MAP_BYTES] * len(addresses)))
    assert isinstance(kernel, Relocatable)
    return Relocatable(lambda words: kernel.start(padded(from_words(words))), as_words(addresses))
