"""Which of a model's constants are weights, and which of those are learnt. ONNX itself does not say."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from minidl.ir.dtypes import Array
from minidl.onnx.importer.steps import Step

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum")
_CELLS = ("RNN", "GRU", "LSTM")
_NORMS = tuple(f"{kind}Normalization" for kind in ("Batch", "Instance", "Group", "Layer", "RMS"))
# These pass a weight on with its values as they were.
_CARRIERS = ("Identity", "Cast", "CastLike", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
# What these read at these positions is a fixed figure, such as the mean of the pixels, and not something learnt.
_FIXED = {"BatchNormalization": (3, 4), "Sub": (1,), "Div": (1,), "Pow": (1,), "RotaryEmbedding": (1, 2)}
_FIXED |= dict.fromkeys(_CELLS, (5, 6))


def carried_from(steps: Sequence[Step]) -> Callable[[str], str]:
    """Return a function from a value's name to that of the value which it only rearranges or converts, if any."""
    sources: dict[str, str] = {}
    for step in steps:
        if step.op_type in _CARRIERS:
            sources[step.outputs[0]] = sources.get(step.operands[0], step.operands[0])
    return lambda name: sources.get(name, name)


def placed_as_weights(steps: Sequence[Step], floats: Mapping[str, Array]) -> Iterator[str]:
    """Yield the arrays that lie where a layer has its weights, in the order of their use.

    Those are the operands of a product, a norm, a recurrent cell or PRelu, a table of embeddings, and a vector that
    shifts or scales the result of one of those.
    """
    source, results = carried_from(steps), set[str]()
    for step in steps:
        operands = [source(name) for name in step.operands]
        found = [name for name in operands if name in floats]
        if step.op_type == "Gather":
            found = [name for name in found if floats[name].ndim > 1]
        elif step.op_type in ("Add", "Mul"):
            found = [
                name for name in found if not results.isdisjoint(operands) and _shifts_or_scales(step, floats[name])
            ]
        elif step.op_type not in (*_PRODUCTS, *_CELLS, *_NORMS, "PRelu"):
            continue
        yield from found
        if found and step.op_type not in ("Add", "PRelu"):
            results.add(step.outputs[0])


def _shifts_or_scales(step: Step, array: Array) -> bool:
    """Whether it is a vector and no mask. A mask adds zeros and huge negative values, or multiplies by 0 and 1."""
    if max(array.shape, default=1) != array.size:
        return False
    if step.op_type == "Add":
        return not (array.any() and ((array == 0) | (array <= -1e4)).all())
    return array.size > 1 and set(array.flat) != {0, 1}


def vectors_after_weights(steps: Sequence[Step], floats: Mapping[str, Array], weights: Iterable[str]) -> Iterator[str]:
    """Yield the vectors that shift or scale a value which depends on these weights, as a spelt-out norm's do."""
    dependent = set(weights)
    for step in steps:
        if not dependent.isdisjoint(step.values_read):
            dependent.update(step.outputs)
            if step.op_type in ("Add", "Mul"):
                yield from (name for name in step.operands if name in floats and _shifts_or_scales(step, floats[name]))


def neutral_affines(steps: Sequence[Step], floats: Mapping[str, Array]) -> set[str]:
    """Return the ones and zeros that an exporter gives a norm which has no scale and shift of its own."""
    found = set[str]()
    for step in steps:
        if step.op_type in _NORMS:
            affine = {name: neutral for name, neutral in zip(step.operands[1:], (1, 0), strict=False) if name}
            if all(name in floats and (floats[name] == neutral).all() for name, neutral in affine.items()):
                found.update(affine)
    return found


def used_as_parameters(steps: Sequence[Step], weights: Mapping[str, Array]) -> set[str]:
    """Return the weights that are no statistic, first state, fixed figure or mask."""
    source = carried_from(steps)
    used = {
        name
        for step in steps
        for position, name in enumerate(map(source, step.operands))
        if name in weights
        and step.op_type not in _CARRIERS
        and position not in _FIXED.get(step.op_type, ())
        and not (step.op_type == "Mul" and weights[name].size == 1)  # The scale of attention is such a value.
    }
    certain = set(placed_as_weights(steps, weights))
    return {name for name in used if not _holds_beyond(weights[name], 1e30 if name in certain else 1e4)}


def _holds_beyond(array: Array, size: float) -> bool:
    """Whether it holds a stand-in for infinity, which weight decay or an average would turn into NaN."""
    return bool(array.size) and not max(float(array.max()), -float(array.min())) < size
