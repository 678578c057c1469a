"""Layer, the base of every model."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from types import MemberDescriptorType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from minidl.core.alarms import RingingDict, ring
from minidl.core.assignment import relocate
from minidl.core.device import Device
from minidl.core.device import device as find_device
from minidl.core.dispatch import untraced
from minidl.core.tensor import Tensor, Variable
from minidl.ir.dtypes import FLOAT32, FLOATS, Array, as_dtype, widened
from minidl.ir.graph import Value
from minidl.ir.spec import Shape, Spec
from minidl.layers import calling, state
from minidl.layers.backward import backward
from minidl.layers.base import INTERNAL_NAMES, LayerBase, Outline
from minidl.layers.dry_run import dry_run
from minidl.layers.init import Initialiser, drawn
from minidl.layers.summary import as_text, summary_table
from minidl.support import containers, torch_names, tree
from minidl.support.arguments import flag, is_integer, sizes
from minidl.support.context import holding
from minidl.support.errors import ArgumentError, DeviceMemoryError, DTypeError, ShapeError, StateError, UnbuiltError

_switching: ContextVar[tuple[int, ...]] = ContextVar("switching", default=())  # The layers whose `train` is running.


class Layer(LayerBase):
    """Settings, Variables and child layers. A subclass writes `forward`, and `build` if it has Variables of its own.

    Children and Variables are found among the attributes, inside lists, dicts, dataclasses and the like too.
    """

    if not TYPE_CHECKING:  # A type checker that saw this would no longer check a layer's arguments.

        @functools.wraps(lambda cls: None, assigned=())  # So `help` shows no arguments where there are none.
        def __new__(cls, *args: Any, **kwargs: Any) -> Self:
            if (args or kwargs) and cls.__init__ is object.__init__:  # Python leaves this check to an own `__new__`.
                raise TypeError(f"{cls.__name__}() takes no arguments")
            layer = super().__new__(cls)
            object.__setattr__(layer, "__dict__", RingingDict())
            return layer

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Members are found, and attributes guarded and copied, in the dict that every layer has. So it has no slots.
        for name in [name for name, value in vars(cls).items() if isinstance(value, MemberDescriptorType)]:
            delattr(cls, name)
        cls._built = cls.build is Layer.build
        if "build" in vars(cls) and "_given_shapes" not in vars(cls):  # This `build` may need more than its base's.
            cls._given_shapes = LayerBase._given_shapes  # type: ignore[method-assign]
        if not getattr(cls.forward, "_wrapped", False):
            cls.forward = calling.wrap(cls.forward)  # type: ignore[method-assign]

    def build(self, *input_shapes: Any) -> None:
        """Make the Variables. It is called once, with the shapes of the first inputs, batch axis included.

        One that takes no shapes needs no input, and runs as soon as a Variable is asked for.
        """

    def forward(self, *inputs: Any, **options: Any) -> Any:
        """The outputs for a batch of inputs. Calling the layer is the same."""
        raise StateError("this layer has no forward method. Define one, from ops and other layers.")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.forward(*inputs, **options)

    def backward(self, dy: Any) -> tuple[Any, dict[Variable, Tensor]]:
        """From the gradient of the last `forward`'s outputs, those of its inputs and of each trainable parameter.

        It returns `(dx, grads)`. `dy` mirrors the outputs and `dx` the positional inputs, with None for integers.
        `grads` is a dict from Variables to their gradients.
        """
        return backward(self, dy)

    def parameter(self, shape: int | Sequence[int], initialiser: Initialiser, *, trainable: bool = True) -> Variable:
        """A new Variable in this layer's float type and on its device, for `build` to keep as an attribute."""
        shape = sizes("a parameter's shape", shape)
        dtype = self._dtype or FLOAT32
        spec = Spec(shape, dtype if trainable else widened(dtype))  # A statistic keeps at least 32 bits.
        if spec.size >= 2**31:
            raise ShapeError(
                f"a tensor must have fewer than 2**31 elements, but this parameter would have shape {shape}."
            )
        try:
            values = drawn(initialiser, shape) if self._loaded is None else np.zeros(shape, FLOAT32)
            return Variable(np.asarray(values, spec.dtype), trainable, device=self._device)
        except MemoryError as error:
            raise DeviceMemoryError(f"a parameter of shape {shape} does not fit in memory: {error}") from None

    def setup(self, *sample_shapes: Sequence[int], dtype: Any = None) -> Any:
        """Build for inputs with these shapes, less the batch axis, and return the output's. Nothing is computed.

        `dtype` is the inputs' type, or a list of one for each; by default the layer's float type.
        """
        call = self._outline(sample_shapes, dtype)
        outputs = dry_run(self, call)
        vars(self)["_first_call"] = call
        state.note_unused(self)
        return tree.map_leaves(lambda y: y.shape[1:] if isinstance(y, Tensor) else y, outputs)

    def summary(self, *sample_shapes: Sequence[int], dtype: Any = None) -> None:
        """Print each layer's output shape and parameter count. Nothing is computed.

        The inputs are given as for `setup`, as a batch of two. By default they are those of `setup` or the first call.
        """
        call = self._outline(sample_shapes, dtype) if sample_shapes else self._first_call
        if call is None:
            raise StateError("this model has not seen an input. Give one sample's shape, as in summary((3, 224, 224)).")
        print(summary_table(self, call))

    def __repr__(self) -> str:
        return as_text(self)

    def _outline(self, sample_shapes: Sequence[Sequence[int]], dtype: Any) -> Outline:
        dtypes = dtype if isinstance(dtype, list | tuple) else [dtype] * len(sample_shapes)
        unpacked = len(sample_shapes) > 1 and all(map(is_integer, sample_shapes))
        if not sample_shapes or unpacked or len(dtypes) != len(sample_shapes):
            raise ShapeError("setup takes one sample's shape for each input, such as setup((3, 224, 224)).")
        own_dtype = self._placement()[1] or FLOAT32
        specs = (  # The batch is of two, because batch norm refuses to train on one.
            Spec((2, *sizes("a sample's shape", shape, 1)), as_dtype(each or own_dtype))
            for shape, each in zip(sample_shapes, dtypes, strict=True)
        )
        return tuple(map(Value, specs)), {}

    # The layers below

    def named_layers(self) -> list[tuple[str, Layer]]:
        """This layer, under the name "", and each one below it once, parents first, under its dotted name."""
        first: dict[int, tuple[str, Layer]] = {}
        for name, layer in self._named_layers():
            first.setdefault(id(layer), (name, layer))
        return list(first.values())

    def named_children(self) -> list[tuple[str, Layer]]:
        """The layers that this one holds itself, each under its name."""
        return self._members(Layer)

    def replace(self, old: str | Layer, new: Layer) -> Self:
        """Put `new`, in the old layer's mode, at a dotted name or wherever the layer `old` is held."""
        if not isinstance(new, Layer):
            raise ArgumentError(f"replace takes a name or a layer, and then a layer, but got {type(new).__name__}.")
        places = [
            (parent, name, child)
            for path, parent in self._named_layers()
            for name, child in parent._members(Layer)
            if (containers.joined(path, name) == old if isinstance(old, str) else child is containers.unwrapped(old))
        ]
        if not places:
            raise ArgumentError(f"this model does not hold {old!r:.80}. model.named_layers() lists what it holds.")
        new._switch_to(places[0][2].training)
        for parent, name, _ in places:
            parent._put(name, new)
        return self

    def _put(self, name: str, child: Layer) -> None:
        """Put a child in the place of the one that has this name."""
        attributes = self._attributes().items()
        key, value = next(each for each in attributes if name in dict(containers.members(*each)))
        setattr(self, key, containers.map_members(lambda path, old: child if path == name else old, key, value))

    # Modes and placement

    @property
    def training(self) -> bool:
        """Whether the layer is in training mode, as a new one is. Setting it leaves its children as they are."""
        return self._training

    @training.setter
    def training(self, mode: bool) -> None:
        self._set_mode(flag("training", mode))

    def train(self, mode: bool = True) -> Self:
        """Use batch statistics and dropout, and keep a record for `backward`. Frozen layers stay frozen.

        `train(False)` is `eval()`. Each child's own `train(mode)` is called, so a subclass can override it to keep a
        part in eval mode.
        """
        self._set_mode(mode := flag("mode", mode))
        with holding(_switching, (*_switching.get(), id(vars(self)))):
            for _, child in self.named_children():
                if id(vars(child)) not in _switching.get():  # A child may hold its parent.
                    child._switch_to(mode)
        return self

    def eval(self) -> Self:
        """Use the stored statistics and no dropout."""
        self._switch_to(False)
        return self

    def freeze(self) -> Self:
        """Give the parameters no gradients, and make batch norms use and keep their stored statistics."""
        return self._set_everywhere(_frozen=True)._apply_frozen()

    def unfreeze(self) -> Self:
        """Undo `freeze`."""
        return self._set_everywhere(_frozen=False)._apply_frozen()

    def to_device(self, device: str | Device) -> Self:
        """Move every Variable, with its optimiser state and fp16's loss scale. Those not yet built are made there."""
        target = find_device(device)
        relocate([variable for _, variable in self._named_variables()], target)
        for _, layer in self._named_layers():
            Layer.__setattr__(layer, "_device", target)  # The layer may be a frozen dataclass.
            layer._moved(target)
        return self

    def as_type(self, dtype: Any) -> Self:
        """Convert the parameters. Statistics keep at least 32 bits. For mixed precision, see `md.settings`."""
        if as_dtype(dtype) not in FLOATS:
            raise DTypeError(f"a layer's Variables are floats, but as_type got {dtype!r}.")
        relocate([variable for _, variable in self._named_variables()], dtype=as_dtype(dtype))
        return self._set_everywhere(_dtype=as_dtype(dtype))

    # State

    def named_parameters(self) -> list[tuple[str, Variable]]:
        """Each parameter once, frozen or not, under its first name."""
        parameters = self.parameters()
        first = {variable: name for name, variable in reversed(self._named_variables())}
        return [(first[variable], variable) for variable in parameters]

    def parameters(self) -> list[Variable]:
        """Each parameter once, frozen or not: what an optimiser takes."""
        return [variable for variable in self.variables() if variable._is_parameter]

    def variables(self) -> list[Variable]:
        """The parameters and the statistics."""
        unused = state.require_built(self)
        variables = list(dict.fromkeys(variable for _, variable in self._named_variables()))
        for layer in unused.values():  # An optimiser of these takes the layer's on too, if it is ever built.
            if len(variables) >= len(layer._listed_without):
                layer._listed_without = tuple(variables)
        return variables

    def with_parameters(self, values: Mapping[Variable, Tensor]) -> Self:
        """A copy that computes with these tensors in place of some Variables, and shares the others, statistics too.

        Gradients pass through to whatever the tensors were computed from, as meta-learning and weight norms need.
        """
        own = set(self.variables())
        if not (isinstance(values, Mapping) and all(x in own and isinstance(values[x], Tensor) for x in values)):
            raise ArgumentError(f"with_parameters takes a dict from this model's Variables to tensors: {values!r:.80}.")
        for x, value in values.items():
            if value.shape != x.shape:
                raise ShapeError(
                    f"a Variable of shape {x.shape} cannot be replaced by a tensor of shape {value.shape}."
                )
        twin = copy.deepcopy(containers.unwrapped(self), {id(x): values.get(x, x) for x in own})
        # A copy may have no Variable left to show where arrays should go, and must not convert those that it shares.
        for (_, layer), (_, copied) in zip(self._named_layers(), twin._named_layers(), strict=True):
            vars(copied)["_device"], vars(copied)["_dtype"] = layer._placement()
        return twin  # type: ignore[no-any-return]

    def state_dict(self) -> dict[str, Array]:
        """A copy of every Variable, by name."""
        return state.collect(self)

    def load_state_dict(self, values: Mapping[str, Any], strict: bool = True) -> state.Mismatch:
        """Take over every value or, if a name or a shape does not match, raise and change nothing.

        With `strict=False` only shapes must match, and the result lists the `missing_keys` and the `unexpected_keys`.
        """
        with state.loading(self, values, flag("strict", strict)) as mismatch:
            return mismatch

    # Passing placement and modes down the tree

    def _moved(self, device: Device) -> None:
        """Move the plain tensors among the attributes, after `to_device` has moved the Variables."""

        def moved(path: str, x: Any) -> Any:
            return x.to_device(device) if type(x) is Tensor and x._buffer is not None else x

        with untraced():
            for name, value in vars(self).copy().items():
                if name not in INTERNAL_NAMES and (new := containers.map_members(moved, name, value)) is not value:
                    Layer.__setattr__(self, name, new)

    def _adopt(self, child: Layer, is_assigned: bool = False) -> None:
        """A child that was never told where to be, or which type to have, follows its parent."""
        if (self._device is not None and child._device is None) or (self._dtype is not None and child._dtype is None):
            child._follow_parent(self, is_assigned)

    def _follow_parent(self, parent: Layer, is_assigned: bool) -> None:
        with state.setting_up:
            if parent._device is not None and self._device is None:
                self.to_device(parent._device)
            if parent._dtype is not None and self._dtype is None:
                # Another model that is only called, such as a teacher, must not have its weights rounded for good.
                is_held = is_assigned or any(layer is self for _, layer in parent._named_layers())
                if is_held or not self._unnamed_variables():
                    self.as_type(parent._dtype)

    def _build_child(self, child: Layer, shape: Shape) -> None:
        """Build a child made in `build` along with this layer, so that saved values find its Variables too."""
        child._loaded = None if self._loaded is None else {}
        state.make_variables(child, [shape], self._device, self._dtype)

    def _switch_to(self, mode: bool) -> None:
        """Call `train(mode)`, unless the layer uses that name for something else, such as a training loop."""
        own = self.train
        is_inherited = getattr(own, "__func__", None) is Layer.train or id(vars(self)) in _switching.get()
        if is_inherited or not callable(own) or next(iter(inspect.signature(own).parameters), "") != "mode":
            Layer.train(self, mode)
        else:
            with holding(_switching, (*_switching.get(), id(vars(self)))):
                own(mode)

    def _set_mode(self, mode: bool) -> None:
        Layer.__setattr__(self, "_training", mode)  # The layer may be a frozen dataclass.

    def _set_everywhere(self, **attributes: Any) -> Self:
        for _, layer in self._named_layers():
            for name, value in attributes.items():
                Layer.__setattr__(layer, name, value)
        return self

    def _apply_frozen(self) -> Self:
        for _, variable in self._named_variables():
            variable.trainable = variable._is_parameter and not self._frozen
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if (
            isinstance(vars(self).get(name), Variable)
            and isinstance(value, Tensor | np.ndarray)
            and not isinstance(value, Variable)
        ):
            raise StateError(
                f"{type(self).__name__}.{name} is a Variable, and a plain value in its place would be neither trained "
                f"nor saved. Write layer.{name}.assign(value), or put in an md.Variable."
            )
        if name in ("trainable", "requires_grad") and type(self).__module__.startswith("minidl."):
            raise torch_names.error(f"a layer has no {name}", torch_names.LAYER["requires_grad_"])
        for _, child in containers.search(Layer, [(name, value)]):
            self._adopt(child, is_assigned=True)
        super().__setattr__(name, value)
        ring(vars(self))

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        ring(vars(self))

    if not TYPE_CHECKING:  # A type checker that saw this would take a layer to have every attribute.

        def __getattr__(self, name: str) -> Any:
            if name in torch_names.LAYER:
                raise torch_names.error(f"a layer has no {name}", torch_names.LAYER[name])
            if not (self._built or name.startswith("_") or hasattr(type(self), name)):
                state.build_if_sized(self)
                if not self._built:
                    raise UnbuiltError(
                        f"this {type(self).__name__} has no {name}. Its Variables are made when it sees its first "
                        "input: call model.setup(sample_shape), or run the model once. To tie a weight before that, "
                        "give this layer the other's, as in head.weight = embedding.weight."
                    )
            return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_records"}
