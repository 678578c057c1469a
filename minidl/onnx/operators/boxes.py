"""The operators of object detectors. They read their boxes on the host, so such a model cannot be compiled."""

import itertools
from typing import Any

import numpy as np

from minidl import ops
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import INT64, Array
from minidl.onnx.operators.table import Operand, among, operator, read, unrolled


def _unsuppressed(corners: Array, candidates: Array, most: int, overlap: float) -> list[int]:
    """Return the candidates, which come best first, that overlap no better one that is kept."""
    low, high = np.minimum(corners[:, :2], corners[:, 2:]), np.maximum(corners[:, :2], corners[:, 2:])
    areas, kept = (high - low).prod(1), list[int]()
    while len(candidates) and len(kept) < most:
        best, rest = candidates[0], candidates[1:]
        shared = (np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest])).clip(0).prod(1)
        union = areas[best] + areas[rest] - shared
        kept.append(best)
        candidates = rest[shared / np.where(union > 0, union, 1) <= overlap]
    return kept


@operator("NonMaxSuppression")
def _suppress(
    *,
    boxes: Operand,
    scores: Operand,
    max_output_boxes_per_class: Any = 0,
    iou_threshold: Any = 0,
    score_threshold: Any = -np.inf,
    center_point_box: int,
) -> Array:
    corners, scores = read(boxes, "boxes"), read(scores, "scores")
    if center_point_box:
        centres, halves = corners[..., :2], corners[..., 2:] / 2
        corners = np.concatenate([centres - halves, centres + halves], -1)
    limits = max_output_boxes_per_class, iou_threshold, score_threshold
    (most, overlap, lowest), found = (np.reshape(each, ()).item() for each in limits), []
    for image, label in np.ndindex(scores.shape[:2]):
        own = scores[image, label]
        candidates = np.argsort(-own, kind="stable")[: np.count_nonzero(own > lowest)]
        found += [(image, label, box) for box in _unsuppressed(corners[image], candidates, most, overlap)]
    return np.array(found, INT64).reshape(-1, 3)


def _taps(starts: Array, lengths: Array, bins: int, size: int, samples: int) -> list[tuple[Array, Array]]:
    """Return the cells and weights, each (boxes, bins), whose sum is the mean of each bin's samples along an axis."""
    starts, widths = starts[:, None], lengths[:, None] / bins
    counts, taps = np.full(widths.shape, samples) if samples else np.ceil(widths), []
    for sample in range(unrolled(int(counts.max(initial=0)), "samples in a bin", 256)):
        at = starts + widths * (np.arange(bins) + (sample + 0.5) / counts.clip(1))
        weights = ((sample < counts) & (at >= -1) & (at <= size)) / counts.clip(1)
        fractions, cells = np.modf(at.clip(0, size - 1))
        taps += [(cells, weights * (1 - fractions)), ((cells + 1).clip(0, size - 1), weights * fractions)]
    return [(cells.astype(INT64), weights) for cells, weights in taps]


@operator("RoiAlign", mode=among("avg"), coordinate_transformation_mode=among("half_pixel", "output_half_pixel"))
def _align_regions(
    x: Tensor,
    images: Tensor,
    *,
    rois: Operand,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:
    is_centred = coordinate_transformation_mode == "half_pixel"
    corners = read(rois, "rois") * spatial_scale - 0.5 * is_centred
    lengths = (corners[:, 2:] - corners[:, :2]).clip(-np.inf if is_centred else 1)
    down = _taps(corners[:, 1], lengths[:, 1], output_height, x.shape[2], sampling_ratio)
    across = _taps(corners[:, 0], lengths[:, 0], output_width, x.shape[3], sampling_ratio)
    pixels = x.transpose(0, 2, 3, 1)
    y = ops.zeros((len(corners), output_height, output_width, x.shape[1]), x.dtype, like=x)
    for (rows, row_weights), (columns, column_weights) in itertools.product(down, across):
        weights = (row_weights[:, :, None, None] * column_weights[:, None, :, None]).astype(x.dtype)
        y = y + pixels[images[:, None, None], rows[:, :, None], columns[:, None]] * weights
    return y.transpose(0, 3, 1, 2)
