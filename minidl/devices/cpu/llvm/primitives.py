"""The expression table's primitives and casts in LLVM IR, under the names that they have in the table."""

from collections.abc import Callable

from minidl.devices.cpu.llvm import maths
from minidl.devices.cpu.llvm.values import F32, I1, I8, I16, I32, I64, Type, Value
from minidl.ir.dtypes import BFLOAT16, BOOL, FLOAT32, FLOATS, HALVES, DType


def held_as(dtype: DType) -> Type:
    """Return the type that a dtype has in a register, where 16-bit floats never are."""
    return I1 if dtype == BOOL else Type("f" if dtype in FLOATS else "i", 8 * dtype.itemsize)


def stored_as(dtype: DType) -> Type:
    """Return the type that a dtype has in memory."""
    return I8 if dtype == BOOL else I16 if dtype in HALVES else held_as(dtype)


def from_memory(raw: Value, dtype: DType) -> Value:
    """Return a loaded value as registers hold it. 16-bit floats become float32."""
    b = raw.builder
    if dtype not in HALVES:
        return ~raw.equals(0) if dtype == BOOL else raw
    bits = b.cast("zext", raw, I32)
    if dtype == BFLOAT16:
        return b.cast("bitcast", bits << 16, F32)
    # Not every instruction set converts float16, so it is done on the bits.
    size = bits & 0x7FFF
    normal = b.cast("bitcast", (size << 13) + b.select(size < 0x7C00, b.constant(I32, 112 << 23), 224 << 23), F32)
    value = b.select(size < 0x400, b.convert(size, F32) * 2.0**-24, normal)
    return b.intrinsic("copysign", value, b.cast("bitcast", bits << 16, F32))


def to_memory(value: Value, dtype: DType) -> Value:
    """Return a value as it is stored. 16-bit floats are rounded to the nearest, and ties to even."""
    b = value.builder
    if dtype not in HALVES:
        return b.cast("zext", value, I8) if dtype == BOOL else value
    bits, is_number = b.cast("bitcast", value, I32), value.equals(value)
    if dtype == BFLOAT16:
        return b.convert(b.select(is_number, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0), I16)
    size = bits & 0x7FFFFFFF
    normal = b.minimum((size + (0xFFF - (112 << 23)) + ((size >> 13) & 1)) >> 13, 0x7C00)
    subnormal = b.cast("bitcast", b.intrinsic("fabs", value) + 0.5, I32) - (126 << 23)  # The addition rounds.
    rounded = b.select(size < 113 << 23, subnormal, normal) | ((bits >> 16) & 0x8000)
    return b.convert(b.select(is_number, rounded, 0x7E00), I16)


def cast(value: Value, source: DType, target: DType) -> Value:
    b = value.builder
    if target in HALVES:
        return from_memory(to_memory(cast(value, source, FLOAT32), target), target)
    type = held_as(target)
    if target == BOOL:
        return ~value.equals(0)
    if source.kind == "u" and (type.kind == "f" or type.bits > value.type.bits):
        return b.cast("uitofp" if type.kind == "f" else "zext", value, type)
    if source in FLOATS and type.kind == "i":
        wide = I64 if type.bits == 64 or target == "uint32" else I32
        whole = b.cast("fptoui" if target == "uint64" else "fptosi", value, wide)
        return b.convert(b.emit(whole.type, f"freeze {whole}"), type)  # Without this, one out of range is poison.
    return b.convert(value, type)


def _less(dtype: DType, x: Value, y: Value | int, relation: str = "lt") -> Value:
    return x.builder.compare(relation, x, y, unsigned=dtype.kind in "ub")


def _extreme(x: Value, y: Value, y_wins: Value) -> Value:
    """As in NumPy, a NaN wins."""
    best = x.builder.select(y_wins, y, x)
    return x.builder.select(y.equals(y), best, y) if x.type.kind == "f" else best


def _divmod(dtype: DType, x: Value, y: Value) -> tuple[Value, Value]:
    """As in Python, the remainder takes the divisor's sign. As in NumPy, an integer divided by zero is zero."""
    b = x.builder
    if dtype in FLOATS:
        rest = maths.fmod(x, y)
        whole, by_zero = b.intrinsic("floor", (x - rest) / y + 0.5), x / y
    else:
        negated = y.equals(-1) if dtype.kind == "i" else y.equals(0)  # The processor traps on these.
        divisor = b.select(negated | y.equals(0), 1, y)
        whole = b.binary("sdiv" if dtype.kind == "i" else "udiv", x, divisor)
        whole, rest, by_zero = b.select(negated, -x, whole), x - whole * divisor, b.constant(x.type, 0)
    wraps = ~rest.equals(0) & (_less(dtype, rest, 0) ^ _less(dtype, y, 0))
    return b.select(y.equals(0), by_zero, b.select(wraps, whole - 1, whole)), b.select(wraps, rest + y, rest)


def _shifted(instruction: str, x: Value, count: Value) -> Value:
    """As in NumPy, a count that is negative or too large shifts every bit out."""
    b, bits = x.builder, x.type.bits
    all_out = x >> bits - 1 if instruction == "ashr" else 0
    return b.select(b.compare("lt", count, bits, unsigned=True), b.binary(instruction, x, count & bits - 1), all_out)


def _philox(seed: Value, draw: Value, position: Value) -> Value:
    """Philox-4x32-10, from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3" (2011).

    Words lie in the low halves of 64-bit lanes, which is where the multiplier takes them from.
    """
    builder, low = seed.builder, 2**32 - 1

    def high(word: Value) -> Value:
        return builder.binary("lshr", word, 32)

    a, c, d = builder.convert(position >> 2, I64), draw, high(draw)
    b = high(a) if position.type.bits == 64 else builder.constant(I64, 0)
    keys = (seed, high(seed))
    for _ in range(10):
        left, right = (a & low) * 0xD2511F53, (c & low) * 0xCD9E8D57
        a, b, c, d = high(right) ^ b ^ keys[0], right, high(left) ^ d ^ keys[1], left
        keys = (keys[0] + 0x9E3779B9, keys[1] + 0xBB67AE85)
    even = (position & 1).equals(0)
    word = builder.select((position & 2).equals(0), builder.select(even, a, b), builder.select(even, c, d))
    return builder.convert(builder.binary("lshr", builder.convert(word, I32), 8), F32) * 2.0**-24


# Each takes the dtype of its last operand, and then the operands.
_RULES: dict[str, Callable[..., Value]] = {
    "add": lambda t, x, y: x | y if t == BOOL else x + y,
    "subtract": lambda t, x, y: x - y,
    "multiply": lambda t, x, y: x & y if t == BOOL else x * y,
    "divide": lambda t, x, y: x / y,
    "floor_divide": lambda t, x, y: _divmod(t, x, y)[0],
    "remainder": lambda t, x, y: _divmod(t, x, y)[1],
    "power": lambda t, x, y: maths.power(x, y),
    "maximum": lambda t, x, y: _extreme(x, y, _less(t, x, y)),
    "minimum": lambda t, x, y: _extreme(x, y, _less(t, y, x)),
    "negative": lambda t, x: -x,
    "abs": lambda t, x: x.builder.intrinsic("fabs", x) if t in FLOATS else x.builder.select(_less(t, x, 0), -x, x),
    "relu": lambda t, x: x.builder.select(_less(t, x, 0), 0, x),
    "floor": lambda t, x: x.builder.intrinsic("floor", x),
    "sqrt": lambda t, x: x.builder.intrinsic("sqrt", x),
    "exp": lambda t, x: maths.exp(x),
    "log": lambda t, x: maths.log(x),
    "expm1": lambda t, x: maths.expm1(x),
    "log1p": lambda t, x: maths.log1p(x),
    "log2": lambda t, x: maths.log_to_base(2, x),
    "log10": lambda t, x: maths.log_to_base(10, x),
    "arctan2": lambda t, y, x: maths.arctan2(y, x),
    "sin": lambda t, x: maths.sin(x),
    "cos": lambda t, x: maths.cos(x),
    "tanh": lambda t, x: maths.tanh(x),
    "sigmoid": lambda t, x: maths.sigmoid(x),
    "less": _less,
    "less_equal": lambda t, x, y: _less(t, x, y, "le"),
    "equal": lambda t, x, y: x.equals(y),
    "logical_and": lambda t, x, y: x & y,
    "logical_or": lambda t, x, y: x | y,
    "logical_not": lambda t, x: ~x,
    "bitwise_and": lambda t, x, y: x & y,
    "bitwise_or": lambda t, x, y: x | y,
    "bitwise_xor": lambda t, x, y: x ^ y,
    "invert": lambda t, x: ~x,
    "left_shift": lambda t, x, y: _shifted("shl", x, y),
    "right_shift": lambda t, x, y: _shifted("lshr" if t.kind == "u" else "ashr", x, y),
    "where": lambda t, condition, x, y: x.builder.select(condition, x, y),
    "philox": lambda t, *operands: _philox(*operands),
}


def primitive(name: str, dtype: DType, *operands: Value) -> Value:
    """Apply a primitive. One that has no rule here is the C library's function of that name."""
    lanes = max(x.type.lanes for x in operands)
    if name != "philox":  # Its keys are best left as scalars.
        operands = tuple(x.builder.splat(x, lanes) for x in operands)
    return _RULES[name](dtype, *operands) if name in _RULES else maths.from_library(name, *operands)
