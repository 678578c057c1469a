"""Convolution layers, and their preference for how much workspace an algorithm may use."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from minidl.core.choice_log import ChoiceLog
from minidl.core.device import Device
from minidl.core.settings import current_scope
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import Array
from minidl.ir.operation import Choice, Problem
from minidl.ir.scope import PREFERENCES, Scope, Settings
from minidl.ir.spec import Shape
from minidl.layers import init
from minidl.layers.layer import Layer
from minidl.layers.state import saved_width
from minidl.ops.conv_functions import convolve, convolve_transposed, transposed_geometry
from minidl.ops.convolution import ConvForward, Convolve
from minidl.ops.spatial import PaddingLike, PerAxis, parse_padding, per_axis, rank_given_by, rank_of, require_rank
from minidl.support.arguments import flag, integer, one_of
from minidl.support.errors import ArgumentError, ShapeError
from minidl.support.sizes import parse_bytes, round_up


class Convolution(Layer):
    """A convolution of signals, images or volumes. It takes its input channels from the first input.

    `kernel_size`, `stride`, `padding` and `dilation` are each one number, or one for each spatial axis, such as
    (height, width). If all are single numbers, it takes images or volumes, as its first input decides. For signals
    give the kernel as `(3,)`. `padding` may be "same" too, or a pair for each axis: ((top, bottom), (left, right)).

    `prefer` and `workspace_byte_limit` govern the algorithms of all three directions, as in `md.settings`: this layer's
    preference wins over the settings', and of two limits the smaller holds.
    """

    _engine: str | None = None
    _rank: int | None = None  # The number of spatial axes, once the class, a setting or an input has fixed it.

    def __init__(
        self,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PaddingLike = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        prefer: str | None = None,
        workspace_byte_limit: int | str | None = None,
    ) -> None:
        super().__init__()
        self.out_channels = integer("out_channels", out_channels)
        self._rank = self._rank or rank_given_by(kernel_size, stride, dilation)
        self.kernel_size: Any = kernel_size
        self.stride: Any = stride
        self.padding: Any = padding
        self.dilation: Any = dilation
        self._parse_settings(self._rank or rank_given_by(padding) or 2)
        self.groups = integer("groups", groups)
        if self.out_channels % self.groups:
            raise ArgumentError(f"out_channels must be a multiple of groups, but got {out_channels} and {groups}.")
        self._has_bias = flag("bias", bias)
        self.prefer = prefer
        self.workspace_byte_limit = workspace_byte_limit
        self._log = ChoiceLog()

    def _parse_settings(self, rank: int) -> None:
        """Check the settings for this many spatial axes. If that number is fixed, give each an entry for every axis."""
        kernel_size, stride = per_axis("kernel_size", self.kernel_size, rank), per_axis("stride", self.stride, rank)
        padding, dilation = parse_padding(self.padding, rank) or "same", per_axis("dilation", self.dilation, rank)
        if self._rank:
            self.kernel_size, self.stride, self.padding, self.dilation = kernel_size, stride, padding, dilation

    def build(self, input_shape: Shape) -> None:
        # Three dimensions are more often grey images without their channel axis than signals, so those are refused.
        self._rank = self._rank or max(rank_of(input_shape), 2)
        require_rank(input_shape, self._rank)
        self._parse_settings(self._rank)
        shape = (*self._filter_channels(input_shape), *self.kernel_size)
        self.weight = self.parameter(shape, init.fan_in_uniform(math.prod(shape[1:])))
        self.bias = self.parameter((self.out_channels,), init.zeros) if self._has_bias else None

    def _filter_channels(self, input_shape: Shape) -> tuple[int, int]:
        """Return the sizes of the filter's first two axes."""
        if input_shape[1] % self.groups:
            raise ShapeError(f"the input channels must be a multiple of groups={self.groups}, but got {input_shape}.")
        return self.out_channels, input_shape[1] // self.groups

    def forward(self, x: Tensor) -> Tensor:
        settings = self.stride, self.padding, self.dilation, self.groups
        return convolve(self.weight.ndim - 2, x, self.weight, self.bias, *settings)

    @property
    def prefer(self) -> str:
        """This layer's preference or, if it has none, that of the current settings."""
        return self._settings(current_scope()).prefer

    @prefer.setter
    def prefer(self, prefer: str | None) -> None:
        self._prefer = None if prefer is None else one_of("prefer", prefer, PREFERENCES)

    @property
    def workspace_byte_limit(self) -> int | None:
        """This layer's limit in bytes or, if it has none, the one that applies to it now. None is no limit."""
        own = self._workspace_byte_limit
        return self._settings(current_scope()).limit if own is None else own

    @workspace_byte_limit.setter
    def workspace_byte_limit(self, limit: int | str | None) -> None:
        self._workspace_byte_limit = None if limit is None else parse_bytes(limit)

    def plans(self) -> dict[str, Choice]:
        """Return the choices for the latest input, by "forward", "backward_data" and "backward_filter".

        Each has a `problem`, `engine`, `algorithm`, `workspace_bytes` and `source`. A direction that has not run gets
        the choice that it would run with. It is empty before any input and after a move to another device.
        """
        if self._log.latest is None:
            return {}
        choices, scope, device = self._log.latest
        op, inputs = first = choices[self._log.first].problem.core
        assert isinstance(op, Convolve)
        forward, (x, weight, _) = ConvForward(op.geometry), op.roles(inputs, first.outputs[0])
        for problem in (Problem(forward, (x, weight)), *forward.backward_problems(x, weight)):
            if problem.op.direction not in choices:
                choices[str(problem.op.direction)] = device.choose(problem, scope)
        return {direction: replace(choice, problem=choice.problem.core) for direction, choice in choices.items()}

    def _settings(self, scope: Scope) -> Settings:
        if self._prefer is None and self._workspace_byte_limit is None:
            return scope.settings
        return scope.settings.for_layer(self._prefer, self._workspace_byte_limit)

    def _scope(self, scope: Scope) -> Scope:
        return Scope(self._settings(scope), scope.layers, self._engine, self._log, *scope[4:])

    def _shapes_for(self, saved: Mapping[str, Array]) -> tuple[Shape, ...]:
        saved_rank = saved["weight"].ndim - 2 if "weight" in saved else 0
        rank = self._rank or (saved_rank if saved_rank > 0 else 2)  # A missing or misshapen weight is refused later.
        return ((1, self._saved_channels(saved), *(1,) * rank),)

    def _saved_channels(self, saved: Mapping[str, Array]) -> int:
        """Return the input channels that a saved filter was made for."""
        return saved_width(saved, 1) * self.groups

    def _moved(self, device: Device) -> None:
        super()._moved(device)
        if self._log.latest is not None and self._log.latest.device is not device:
            self._log.latest = None


class CudnnConvolution(Convolution):
    """A Convolution that requires cuDNN, or MIOpen on an AMD GPU. On the CPU it is an ordinary Convolution."""

    _engine = "cudnn"


class Convolution1D(Convolution):
    """A Convolution that takes only (batch, channels, length). `padding` is a number, (before, after) or "same"."""

    _rank = 1


class Convolution3D(Convolution):
    """A Convolution that takes only (batch, channels, depth, height, width)."""

    _rank = 3


class TransposedConvolution(Convolution):
    """The transpose of a Convolution, which enlarges its input by its stride. See `ops.conv_transpose2d`.

    `plans()` names the directions of the convolution that it transposes, so its own forward is "backward_data".
    """

    def __init__(
        self,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PaddingLike = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        *,
        prefer: str | None = None,
        workspace_byte_limit: int | str | None = None,
    ) -> None:
        super().__init__(
            out_channels, kernel_size, stride, padding, dilation, groups, bias, prefer, workspace_byte_limit
        )
        self._rank = self._rank or rank_given_by(output_padding)
        self.output_padding: Any = output_padding
        transposed_geometry(
            self._rank or rank_given_by(padding) or 2, stride, padding, output_padding, dilation, groups
        )
        self._log = ChoiceLog("backward_data")

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self.output_padding = per_axis("output_padding", self.output_padding, len(self.kernel_size), 0)

    def _filter_channels(self, input_shape: Shape) -> tuple[int, int]:
        outputs, inputs_in_group = super()._filter_channels(input_shape)
        return inputs_in_group * self.groups, outputs // self.groups

    def forward(self, x: Tensor) -> Tensor:
        settings = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return convolve_transposed(self.weight.ndim - 2, x, self.weight, self.bias, *settings)

    def _saved_channels(self, saved: Mapping[str, Array]) -> int:
        return round_up(saved_width(saved, 0), self.groups)


class SeparableConvolution(Layer):
    """`depthwise`, with `depth_multiplier` filters for each channel, then `pointwise`, a 1×1 that has the bias.

    Both are Convolutions, which hold the settings and have `plans()`. `prefer` and the limit apply to each.
    """

    def __init__(
        self,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PaddingLike = 0,
        dilation: PerAxis = 1,
        *,
        depth_multiplier: int = 1,
        bias: bool = True,
        prefer: str | None = None,
        workspace_byte_limit: int | str | None = None,
    ) -> None:
        super().__init__()
        multiplier = integer("depth_multiplier", depth_multiplier)
        workspace: dict[str, Any] = {"prefer": prefer, "workspace_byte_limit": workspace_byte_limit}
        self.depthwise = Depthwise(multiplier, kernel_size, stride, padding, dilation, bias=False, **workspace)
        self.pointwise = Convolution(out_channels, 1, bias=bias, **workspace)
        self.pointwise._rank = self.depthwise._rank

    def forward(self, x: Tensor) -> Tensor:
        return self.pointwise(self.depthwise(x))  # type: ignore[no-any-return]


class Depthwise(Convolution):
    """A Convolution with a group for each channel of the first input. Until then, `out_channels` is one group's."""

    def _filter_channels(self, input_shape: Shape) -> tuple[int, int]:
        if not input_shape[1]:
            raise ShapeError(f"a depthwise convolution needs at least one channel, but got shape {input_shape}.")
        self.groups, self.out_channels = input_shape[1], input_shape[1] * self.out_channels
        return super()._filter_channels(input_shape)

    def _saved_channels(self, saved: Mapping[str, Array]) -> int:
        return max(saved_width(saved, 0) // self.out_channels, 1)
