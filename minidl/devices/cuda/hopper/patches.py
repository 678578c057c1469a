"""What the host must know of patch.cuh, which Hopper's convolutions share."""

from collections.abc import Mapping
from importlib import resources

from minidl.devices.cuda.hopper import frames
from minidl.devices.cuda.hopper.frames import SIDE
from minidl.devices.gpu.convolution.volume import Volume
from minidl.devices.gpu.sources import definitions
from minidl.devices.gpu.target import Target
from minidl.ir.dtypes import HALVES, DType
from minidl.ir.operation import Problem
from minidl.ops.convolution import Convolve
from minidl.support.sizes import round_up
from minidl.tuning.planar import planar

STRIP, TEAM, PIXEL_BYTES = 8, 128, 2 * SIDE
SHORTEST_TILE, TALLEST_TILE = 8, 16


def dense_images(problem: Problem, target: Target) -> Volume | None:
    """Return the volume of a 16-bit convolution of images in which neighbouring windows are one pixel apart."""
    if target.architecture != frames.ARCHITECTURE or not isinstance(problem.op, Convolve):
        return None
    op, (x, _) = problem = planar(problem)
    assert isinstance(op, Convolve)
    if op.geometry.rank != 2 or op.geometry.groups != 1 or x.dtype not in HALVES or not x.size:
        return None
    volume = Volume.of(problem)
    return volume if all(axis.step == 1 for axis in volume.axes) else None


def tile_of(height: int) -> tuple[int, int, int]:
    return 1, height, STRIP


def patch_bytes(height: int, width: int) -> int:
    return round_up(height * width * PIXEL_BYTES, 1024)


def source(file: str, dtype: DType, volume: Volume, height: int, columns: int, constants: Mapping[str, int]) -> str:
    """Return the source of a kernel whose tiles have this height, and whose products have so many columns."""
    sections = {
        "geometry": definitions(dtype, volume.constants(tile_of(height))),
        "patch": [(resources.files(__package__) / "patch.cuh").read_text(encoding="utf-8")],
        "instruction": frames.instruction(dtype, columns),
    }
    return frames.source(file, dtype, constants, sections)
