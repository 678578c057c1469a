"""Winograd's convolution, for dense filters whose planes are square, with a stride of 1 or 2, in every direction.

Transformed, the convolution is one matrix product for each cell of a tile: tiles × source channels by source channels
× target channels, or for the filter's gradient outputs × tiles by tiles × inputs. A task takes a block of tiles
through the transform, the products and the inverse transform in its thread's scratch, so that they stay in cache.

Tiles lie in one plane. The planes of a larger filter count as further source channels, side by side in one product.
In the filter's gradient each of them has tasks of its own. A stride makes the convolution a dense one over its
*phases*, each of which has every second tap and pixel along both axes. They too count as further channels.

The transforms mix all the pixels of a tile, so an infinity or a NaN would spoil outputs whose windows do not hold it.
The kernels therefore add up their results as they store them, and report a sum that is not finite. The solver then
does the whole convolution again by the direct algorithm.
"""

import math
from collections.abc import Iterator

from minidl.devices.cpu.convolution.plan import Conv, Offer, Plan
from minidl.devices.cpu.convolution.winograd import forward, gradient
from minidl.devices.cpu.convolution.winograd.tiling import Tiling
from minidl.devices.cpu.convolution.winograd.transforms import POINTS
from minidl.devices.cpu.isa import Machine
from minidl.support.sizes import ceil_div

FEWEST_CHANNELS = 8


def offers(machine: Machine, conv: Conv) -> Iterator[Offer]:
    (*outer_strides, down, stride), (height, width) = conv.stride, conv.kernel[-2:]
    is_dense = conv.groups == max(*outer_strides, *conv.dilation[-2:]) == 1
    is_square = height == width > stride == down and stride <= 2
    inputs = conv.x.channels * (stride**2 if conv.direction == "forward" else 1)
    if is_dense and is_square and min(inputs, conv.y.channels) >= FEWEST_CHANNELS:
        for side in (n for n in POINTS if n > ceil_div(width, stride)):
            speed = _speedup(machine, conv, Tiling(conv, side))
            for place, block in enumerate((gradient if conv.by_filter else forward).blocks(machine, conv)):
                yield speed * (1 - place / 10), (side, *block)


def plan(machine: Machine, conv: Conv, side: int, *block: int) -> Plan:
    plan: Plan = (gradient if conv.by_filter else forward).plan(machine, conv, Tiling(conv, side), *block)
    return plan._replace(finite_only=True)


def _speedup(machine: Machine, conv: Conv, tiling: Tiling) -> float:
    """Return the gain over the direct algorithm, from the cycles of products, transforms and moving the filter."""
    lanes, sources, targets = machine.isa.lanes(conv.itemsize), conv.source.channels, conv.target.channels
    product, tap_bytes = sources * ceil_div(targets, lanes) / 2, sources * targets * conv.itemsize
    packing, cells = 0 if conv.constant_filter else 0.25 * tap_bytes, tiling.side**2 * len(tiling.phases)
    direct = conv.plane_taps * (1.07 * conv.batch * math.prod(conv.grid) * product + 0.1 * tap_bytes + packing)
    # A tile of the target is transformed once for all planes, but for the filter's gradient once for each.
    target_vectors = tiling.target_step**2 * ceil_div(targets, lanes) / (1 if conv.by_filter else conv.planes)
    source_vectors = 1 if tiling.is_thin(lanes) else tiling.source_step**2 * ceil_div(sources, lanes)
    vectors = conv.batch * tiling.sample_tiles * (source_vectors + target_vectors)
    slowness = 1.1 if tiling.stride == 1 else 1.3  # The scratch of four phases is seldom in a core's own cache.
    products = max(slowness * conv.batch * tiling.sample_products * product, 0.18 * cells * tap_bytes)
    return direct / (products + 7 * tiling.side**2 * vectors + cells * packing)
