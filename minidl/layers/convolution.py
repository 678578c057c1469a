"""Convolution layers, and their preference for how much workspace an algorithm may use."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from minidl import ops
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
from minidl.ops.convolution import (
    ConvForward,
    Convolve,
    PaddingLike,
    padding_of_row,
    parse_padding,
    require_images,
    require_signals,
    transposed_geometry,
)
from minidl.support.arguments import PairLike, flag, integer, one_of, pair
from minidl.support.errors import ArgumentError, ShapeError
from minidl.support.sizes import parse_bytes, round_up


class Convolution(Layer):
    """A two-dimensional convolution. It takes its input channels from the first input.

    Pairs are (height, width). `padding` may also be "same" or ((top, bottom), (left, right)). `prefer` and
    `workspace_byte_limit` govern the algorithms of all three directions, as in `md.settings`: this layer's preference
    wins over the settings', and of two limits the smaller holds.
    """

    _engine: str | None = None

    def __init__(
        self,
        out_channels: int,
        kernel_size: PairLike,
        stride: PairLike = 1,
        padding: PaddingLike = 0,
        dilation: PairLike = 1,
        groups: int = 1,
        bias: bool = True,
        prefer: str | None = None,
        workspace_byte_limit: int | str | None = None,
    ) -> None:
        super().__init__()
        self.out_channels = integer("out_channels", out_channels)
        self.kernel_size: Any = pair("kernel_size", kernel_size)
        self.stride: Any = pair("stride", stride)
        self.padding: Any = parse_padding(padding) or "same"
        self.dilation: Any = pair("dilation", dilation)
        self.groups = integer("groups", groups)
        if self.out_channels % self.groups:
            raise ArgumentError(f"out_channels must be a multiple of groups, but got {out_channels} and {groups}.")
        self._has_bias = flag("bias", bias)
        self.prefer = prefer
        self.workspace_byte_limit = workspace_byte_limit
        self._log = ChoiceLog()

    def build(self, input_shape: Shape) -> None:
        require_images(input_shape)
        self._make((self.out_channels, self._per_group(input_shape), *self.kernel_size))

    def _per_group(self, input_shape: Shape) -> int:
        if input_shape[1] % self.groups:
            raise ShapeError(f"the input channels must be a multiple of groups={self.groups}, but got {input_shape}.")
        return input_shape[1] // self.groups

    def _make(self, shape: Shape) -> None:
        self.weight = self.parameter(shape, init.fan_in_uniform(math.prod(shape[1:])))
        self.bias = self.parameter((self.out_channels,), init.zeros) if self._has_bias else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)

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
        """The choices for the latest input, by "forward", "backward_data" and "backward_filter".

        Each has a `problem`, `engine`, `algorithm`, `workspace_bytes` and `source`. A direction that has not run gets
        the choice that it would run with. It is empty before any input and after a move to another device.
        """
        if self._log.latest is None:
            return {}
        choices, scope, device = self._log.latest
        op, inputs = first = choices[self._log.first].problem
        assert isinstance(op, Convolve)
        forward, (x, weight, _) = ConvForward(op.geometry), op.roles(inputs, first.outputs[0])
        for problem in (Problem(forward, (x, weight)), *forward.backward_problems(x, weight)):
            if problem.op.direction not in choices:
                choices[str(problem.op.direction)] = device.choose(problem, scope)
        return dict(choices)

    def _settings(self, scope: Scope) -> Settings:
        return scope.settings.for_layer(self._prefer, self._workspace_byte_limit)

    def _scope(self, scope: Scope) -> Scope:
        return scope._replace(settings=self._settings(scope), engine=self._engine, log=self._log)

    def _shapes_for(self, saved: Mapping[str, Array]) -> tuple[Shape, ...]:
        return ((1, saved_width(saved, 1) * self.groups, 1, 1),)

    def _moved(self, device: Device) -> None:
        super()._moved(device)
        if self._log.latest is not None and self._log.latest.device is not device:
            self._log.latest = None


class CudnnConvolution(Convolution):
    """A Convolution that requires cuDNN while it is on a GPU. On the CPU its preference governs the CPU's solvers."""

    _engine = "cudnn"


class Convolution1D(Convolution):
    """A Convolution along (batch, channels, length). `padding` is a number, (before, after) or "same"."""

    def __init__(
        self,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: PairLike | str = 0,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        prefer: str | None = None,
        workspace_byte_limit: int | str | None = None,
    ) -> None:
        super().__init__(out_channels, 1, 1, padding_of_row(padding), 1, groups, bias, prefer, workspace_byte_limit)
        self.kernel_size, self.stride = integer("kernel_size", kernel_size), integer("stride", stride)
        self.padding, self.dilation = padding, integer("dilation", dilation)

    def build(self, input_shape: Shape) -> None:
        require_signals(input_shape)
        self._make((self.out_channels, self._per_group(input_shape), self.kernel_size))

    def forward(self, x: Tensor) -> Tensor:
        return ops.conv1d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)

    def _shapes_for(self, saved: Mapping[str, Array]) -> tuple[Shape, ...]:
        return ((1, saved_width(saved, 1) * self.groups, 1),)


class TransposedConvolution(Convolution):
    """The transpose of a Convolution, which enlarges images by its stride. See `ops.conv_transpose2d`.

    `plans()` names the directions of the convolution that it transposes, so its own forward is "backward_data".
    """

    def __init__(
        self,
        out_channels: int,
        kernel_size: PairLike,
        stride: PairLike = 1,
        padding: PaddingLike = 0,
        output_padding: PairLike = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PairLike = 1,
        *,
        prefer: str | None = None,
        workspace_byte_limit: int | str | None = None,
    ) -> None:
        super().__init__(
            out_channels, kernel_size, stride, padding, dilation, groups, bias, prefer, workspace_byte_limit
        )
        _, self.output_padding = transposed_geometry(stride, padding, output_padding, dilation, groups)
        self._log = ChoiceLog("backward_data")

    def build(self, input_shape: Shape) -> None:
        require_images(input_shape)
        self._make((self._per_group(input_shape) * self.groups, self.out_channels // self.groups, *self.kernel_size))

    def forward(self, x: Tensor) -> Tensor:
        settings = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return ops.conv_transpose2d(x, self.weight, self.bias, *settings)

    def _shapes_for(self, saved: Mapping[str, Array]) -> tuple[Shape, ...]:
        return ((1, round_up(saved_width(saved, 0), self.groups), 1, 1),)


class SeparableConvolution(Layer):
    """`depthwise`, with `depth_multiplier` filters for each channel, then `pointwise`, a 1×1 that has the bias.

    Both are Convolutions, which hold the settings and have `plans()`. `prefer` and the limit apply to each.
    """

    def __init__(
        self,
        out_channels: int,
        kernel_size: PairLike,
        stride: PairLike = 1,
        padding: PaddingLike = 0,
        dilation: PairLike = 1,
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

    def forward(self, x: Tensor) -> Tensor:
        return self.pointwise(self.depthwise(x))  # type: ignore[no-any-return]


class Depthwise(Convolution):
    """A group for each channel of the first input. Until then, `out_channels` is that of one group."""

    def build(self, input_shape: Shape) -> None:
        require_images(input_shape)
        self.groups, self.out_channels = input_shape[1], input_shape[1] * self.out_channels
        super().build(input_shape)

    def _shapes_for(self, saved: Mapping[str, Array]) -> tuple[Shape, ...]:
        return ((1, max(saved_width(saved, 0) // self.out_channels, 1), 1, 1),)
