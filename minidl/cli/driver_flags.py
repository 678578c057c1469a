"""A convolution written as AMD's MIOpenDriver takes it, so that a line logged by MIOpen can be pasted in."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from minidl.codegen.contraction import StandardEpilogue
from minidl.ir.dtypes import FLOAT32
from minidl.ir.operation import Problem
from minidl.ir.scope import LOW_PRECISION
from minidl.ir.spec import Spec
from minidl.ops.convolution import ConvForward, Geometry
from minidl.support.errors import ArgumentError, FileError, MinidlError
from minidl.support.text import decoded

PRECISIONS = {"conv": "fp32", "convfp16": "fp16", "convbfp16": "bf16"}
LAYOUTS = ("NCW", "NWC", "NCHW", "NHWC", "NCDHW", "NDHWC")
MOST = 2**31 - 1  # No flag may be larger, and no tensor may have more elements.
MOST_ITERATIONS = 10_000
MOST_FILE_BYTES = 256 * 2**20

_SIZES = [  # Each has a flag, a long name, a default, a least value and a meaning.
    ("-n", "batchsize", 100, 1, "samples in the batch"),
    ("-c", "in_channels", 3, 1, "input channels"),
    ("-!", "in_d", 32, 1, "input depth"),
    ("-H", "in_h", 32, 1, "input height"),
    ("-W", "in_w", 32, 1, "input width"),
    ("-k", "out_channels", 32, 1, "output channels"),
    ("-@", "fil_d", 3, 1, "filter depth"),
    ("-y", "fil_h", 3, 1, "filter height"),
    ("-x", "fil_w", 3, 1, "filter width"),
    ("-$", "pad_d", 0, 0, "padding in front and behind"),
    ("-p", "pad_h", 0, 0, "padding above and below"),
    ("-q", "pad_w", 0, 0, "padding left and right"),
    ("-#", "conv_stride_d", 1, 1, "stride in depth"),
    ("-u", "conv_stride_h", 1, 1, "vertical stride"),
    ("-v", "conv_stride_w", 1, 1, "horizontal stride"),
    ("-^", "dilation_d", 1, 1, "dilation in depth"),
    ("-l", "dilation_h", 1, 1, "vertical dilation"),
    ("-j", "dilation_w", 1, 1, "horizontal dilation"),
    ("-g", "group_count", 1, 1, "groups"),
]
_SWITCHES = [
    ("-b", "bias", 0, "also run the forward convolution fused with a bias"),
    ("-t", "time", 1, "show times"),
    ("-V", "verify", 1, "check every candidate against the reference, not only the winners"),
    ("-s", "search", 0, "keep the results in the tuning database"),
]


def _between(least: int, most: int) -> Callable[[str], int]:
    """Return a type for argparse that takes whole numbers within these bounds."""

    def number(text: str) -> int:
        if not (re.fullmatch("[0-9]{1,10}", text) and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"expected a whole number from {least} to {most}, but got {text!r}")
        return int(text)

    return number


def add_to(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, name: str, default: int, least: int, most: int, meaning: str) -> None:
        text = f"{meaning} (default: {default})"
        parser.add_argument(flag, f"--{name}", type=_between(least, most), default=default, metavar="N", help=text)

    for flag, name, default, least, meaning in _SIZES:
        add(flag, name, default, least, MOST, meaning)
    for flag, name, default, meaning in _SWITCHES:
        add(flag, name, default, 0, 1, f"1 to {meaning}")
    add("-F", "forw", 0, 0, 7, "the sum of 1 for forward, 2 for backward-data and 4 for backward-filter; 0 for all")
    add("-i", "iter", 10, 1, MOST_ITERATIONS, "timed runs of each candidate")
    add("-_", "spatial_dim", 2, 1, 3, "spatial axes: 1 for the width alone, 2 with the height, 3 with the depth too")
    parser.add_argument("-m", "--mode", type=str.lower, choices=["conv", "trans"], default="conv", help="transposed?")
    for flag, name in (("-I", "in"), ("-f", "fil"), ("-O", "out")):
        text = "accepted, but minidl always runs channels-last"
        parser.add_argument(flag, f"--{name}_layout", type=str.upper, choices=LAYOUTS, help=text)


def _per_axis(flags: argparse.Namespace, name: str) -> tuple[int, ...]:
    """Return a setting along each spatial axis."""
    return tuple(getattr(flags, f"{name}_{axis}") for axis in "dhw"[-flags.spatial_dim :])


def _refuse_flags_of_absent_axes(flags: argparse.Namespace) -> None:
    for _, name, default, _, _ in _SIZES:
        needed = {"_d": 3, "_h": 2}.get(name[-2:], 1)
        if needed > flags.spatial_dim and getattr(flags, name) != default:
            raise ArgumentError(f"--{name} sets an axis that this convolution lacks. Add --spatial_dim {needed}.")


def problems(flags: argparse.Namespace, precision: str) -> list[tuple[str, Problem]]:
    """Return the problems that the flags ask for, each under the name of its direction."""
    f, dtype = flags, LOW_PRECISION.get(precision, FLOAT32)
    if f.in_channels % f.group_count or f.out_channels % f.group_count:
        raise ArgumentError(f"-g {f.group_count} must divide -c {f.in_channels} and -k {f.out_channels}.")
    _refuse_flags_of_absent_axes(f)
    size, kernel, padding = _per_axis(f, "in"), _per_axis(f, "fil"), tuple((n, n) for n in _per_axis(f, "pad"))
    geometry = Geometry(_per_axis(f, "conv_stride"), padding, _per_axis(f, "dilation"), f.group_count)
    inputs, outputs = f.in_channels, f.out_channels
    if f.mode == "trans":  # This is the data gradient of the convolution that goes the other way.
        inputs, outputs, size = outputs, inputs, geometry.input_size(size, kernel)
        if min(size) < 1:
            raise ArgumentError("the padding leaves no output. Use a smaller -p, -q or --pad_d.")
    specs = (
        Spec.channels_last((f.batchsize, inputs, *size), dtype),
        Spec.channels_last((outputs, inputs // f.group_count, *kernel), dtype),
    )
    op = ConvForward(geometry)
    padded = inputs * math.prod(n + sum(pads) for n, pads in zip(size, padding, strict=True))
    if (largest := max(padded, *(spec.size for spec in (*specs, *op.infer(*specs))))) > MOST:
        raise ArgumentError(f"a tensor would have {largest:,} elements, but the most is {MOST:,}. Use smaller sizes.")
    forward, by_data, by_filter = Problem(op, specs), *op.backward_problems(*specs)
    ordered = (by_data, forward, by_filter) if f.mode == "trans" else (forward, by_data, by_filter)
    names = ("forward", "backward_data", "backward_filter")
    wanted = [(names[bit], problem) for bit, problem in enumerate(ordered) if (f.forw or 7) >> bit & 1]
    if f.bias and (f.forw or 7) & 1 and f.mode == "conv":
        fused = StandardEpilogue(bias=True).attached_to(forward, folded=True)
        wanted.insert(1, ("fused_forward", fused))
    return wanted


class _LineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{message}.")


def read_lines(path: Path) -> tuple[list[tuple[str, list[tuple[str, Problem]]]], int]:
    """Return each distinct convolution in a file or a log, with its precision, and the number of other lines."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_FILE_BYTES + 1)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}.") from None
    if len(data) > MOST_FILE_BYTES:
        raise FileError(f"{path} is over {MOST_FILE_BYTES >> 20} MiB. Keep only its distinct lines, as `sort -u` does.")
    if (log := decoded(data)) is None:
        raise FileError(f"{path} is not text. Save it as UTF-8.")
    parser, found, others = _LineParser(add_help=False, allow_abbrev=False), {}, 0
    add_to(parser)
    for number, line in enumerate(log.text.splitlines(), 1):
        line = re.split("(?<!-)#", line)[0]  # A comment starts at "#", but "-#" is a flag.
        if not (match := re.search(r"""(?:^|[\s"',;])(conv[a-z0-9]{0,8})\s+(-[^"',;]*)""", line, re.IGNORECASE)):
            others += bool(line.strip())
        elif (words := (match[1].lower(), *match[2].split())) not in found:
            try:
                if words[0] not in PRECISIONS:
                    raise ArgumentError(f"{words[0]} is not supported, only {', '.join(PRECISIONS)}.")
                found[words] = PRECISIONS[words[0]], problems(parser.parse_args(words[1:]), PRECISIONS[words[0]])
            except MinidlError as error:
                raise FileError(f"{path}, line {number}: {error}") from None
    if not found:
        raise FileError(f"{path} has no line such as `conv -n 32 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3`.")
    return list(found.values()), others
