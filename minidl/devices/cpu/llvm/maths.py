"""Transcendental functions on vectors, within a few units in the last place.

Each reduces its argument to a small range and sums a Taylor series there, as long as the type needs. A lane's result
depends on neither its neighbours nor their number, so a value that two kernels compute is the same in both.
"""

import math
from collections.abc import Callable, Sequence

from minidl.devices.cpu.llvm.values import F32, F64, I16, I32, Type, Value

# Each constant is in parts. All but the last are short enough for their product with a whole number to be exact.
_LN2 = (0.693145751953125, 1.4286068203094172321e-06)
_HALF_PI = (1.57079632673412561417, 6.07710050650619224932e-11)
_LONG_HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32)
LARGEST_ANGLE = 2.0**20  # Beyond it, that product is no longer exact.


def from_library(name: str, *operands: Value) -> Value:
    """Call the C library's function, a lane at a time."""
    b, type = operands[0].builder, operands[0].type
    function = name + "f" * (type.bits == 32)
    return b.pack([b.call(function, type.vector(1), *(b.lane(x, n) for x in operands)) for n in range(type.lanes)])


def unless_rare(rare: Value, usual: Value, exact: Callable[[], Value]) -> Value:
    """Return `usual`, but `exact()` in the lanes that are rare. That is only computed if there is one."""
    b = rare.builder
    with b.when(b.any(rare), [usual]) as result:
        result[0] = b.select(rare, exact(), usual)
    return result[0]


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.builder.constant(x.type, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = x.builder.fmuladd(total, x, coefficient)
    return total


def _format(x: Value) -> tuple[int, int]:
    """Return the number of bits in the fraction, and the exponent's bias."""
    return (23, 127) if x.type.bits == 32 else (52, 1023)


def _bits(x: Value) -> Value:
    return x.builder.cast("bitcast", x, Type("i", x.type.bits))


def _from_bits(bits: Value) -> Value:
    return bits.builder.cast("bitcast", bits, Type("f", bits.type.bits))


def _reduced(x: Value, period: Sequence[float]) -> tuple[Value, Value]:
    """Return the nearest whole number of periods, as an integer, and what is left over."""
    b = x.builder
    shifter = b.constant(x.type, 1.5 * 2 ** _format(x)[0])  # Adding it pushes the fraction out.
    shifted = b.fmuladd(x, 1 / sum(period), shifter)
    whole = shifted - shifter
    count = _bits(shifted) - _bits(shifter)
    for part in period:
        x = b.fmuladd(whole, -part, x)
    return count, x


def _power_of_two(exponent: Value) -> Value:
    fraction, bias = _format(exponent)
    return _from_bits((exponent + bias) << fraction)


def _scaled(x: Value, exponent: Value) -> Value:
    """Return `x * 2 ** exponent`, rounded once, so that it can be subnormal or infinite."""
    b = x.builder
    if b.isa.name == "avx512" and x.type == F32.vector(16):
        operands = x, b.convert(exponent, F32), x, b.constant(I16, -1), b.constant(I32, 4)  # No mask, usual rounding.
        return b.call("llvm.x86.avx512.mask.scalef.ps.512", x.type, *operands)
    half = exponent >> 1
    return x * _power_of_two(half) * _power_of_two(exponent - half)


def _small_expm1(x: Value) -> Value:
    series = [1 / math.factorial(n) for n in range(2, 8 if x.type.bits == 32 else 14)]
    return x.builder.fmuladd(_polynomial(x, series), x * x, x)


def exp(x: Value) -> Value:
    b, limit = x.builder, 105 if x.type.bits == 32 else 750
    whole, rest = _reduced(b.minimum(b.maximum(x, -limit), limit), _LN2)
    return _scaled(_small_expm1(rest) + 1, whole)


def exp_or_zero(x: Value) -> Value:
    """Return `exp(x)` where that cannot overflow, or 0 if its products would be subnormal, and so slow."""
    is_tiny = x < (-70 if x.type.bits == 32 else -600)
    whole, rest = _reduced(x.builder.select(is_tiny, 0, x), _LN2)
    scale = _power_of_two(whole)
    return x.builder.select(is_tiny, 0, x.builder.fmuladd(_small_expm1(rest), scale, scale))


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def _moderate_expm1(x: Value) -> Value:
    whole, rest = _reduced(x, _LN2)
    scale = _power_of_two(whole)
    return x.builder.fmuladd(_small_expm1(rest), scale, scale - 1)


def expm1(x: Value) -> Value:
    b = x.builder
    usual = b.intrinsic("copysign", _moderate_expm1(b.minimum(b.maximum(x, -40), 40)), x)
    return unless_rare(x > 40, usual, lambda: exp(x))


def tanh(x: Value) -> Value:
    b = x.builder
    growth = _moderate_expm1(b.minimum(b.intrinsic("fabs", x), 20) * 2)
    return b.intrinsic("copysign", growth / (growth + 2), x)


def log(x: Value) -> Value:
    """With x = 2ⁿ(1 + f) and s = f / (2 + f), it is n ln 2 + 2 atanh s."""
    b, (fraction, bias) = x.builder, _format(x)
    subnormal = x < 2.0 ** (1 - bias)
    bits = _bits(b.select(subnormal, x * 2.0**fraction, x))
    whole = (bits - _bits(b.constant(x.type, math.sqrt(0.5)))) >> fraction
    f = _from_bits(bits - (whole << fraction)) - 1
    n = b.convert(b.select(subnormal, whole - fraction, whole), x.type)
    s = f / (f + 2)
    square = s * s
    series = square * _polynomial(square, [2 / (2 * k + 3) for k in range(4 if x.type.bits == 32 else 10)])
    result = b.fmuladd(n, _LN2[0], b.fmuladd(n, _LN2[1], b.fmuladd(s, series - f, f)))
    special = b.select(x < 0, math.nan, b.select(x.equals(0), -math.inf, x))
    return b.select((x > 0) & (x < math.inf), result, special)


def log1p(x: Value) -> Value:
    """Return the logarithm of the rounded sum, plus its slope times what the rounding lost."""
    b, rounded = x.builder, x + 1
    lost = b.select((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)
    return b.intrinsic("copysign", log(rounded) + lost, x)


def log_to_base(base: int, x: Value) -> Value:
    """The logarithm of a power of the base must be whole. Float32 gets that from rounding, and float64 from C."""
    b = x.builder
    wide = log(b.convert(x, F64)) * (1 / math.log(base))
    if x.type.bits == 32:
        return b.convert(wide, F32)
    is_nearly_whole = b.intrinsic("fabs", wide - b.intrinsic("floor", wide + 0.5)) < 1e-12
    return unless_rare(is_nearly_whole, wide, lambda: from_library(f"log{base}", x))


def arctan2(y: Value, x: Value) -> Value:
    """The point is mirrored into the first eighth of a turn, and its angle taken from the nearer end of that."""
    b = x.builder
    rise, run = b.intrinsic("fabs", y), b.intrinsic("fabs", x)
    is_steep = rise > run
    slope = b.select(is_steep, run, rise) / b.select(is_steep, rise, run)
    slope = b.select(rise.equals(run), b.convert(rise > 0, x.type.vector(1)), slope)  # Both may be 0, or infinite.
    is_upper = slope > math.tan(math.pi / 8)
    t = b.select(is_upper, (slope - 1) / (slope + 1), slope)
    angle = t * _polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in range(9 if x.type.bits == 32 else 20)])
    angle = b.select(is_upper, angle + math.pi / 4, angle)
    angle = b.select(is_steep, math.pi / 2 - angle, angle)
    return b.intrinsic("copysign", b.select(_bits(x) < 0, math.pi - angle, angle), y)


def _wave(name: str, x: Value, quarter_turns: int) -> Value:
    b, (half_pi, terms) = x.builder, (_HALF_PI, range(6)) if x.type.bits == 32 else (_LONG_HALF_PI, range(9))
    whole, rest = _reduced(b.convert(x, F64), half_pi)
    quadrant, rest = b.convert(whole, Type("i", x.type.bits)) + quarter_turns, b.convert(rest, x.type.vector(1))
    cosine, sine = (_polynomial(rest * rest, [(-1) ** k / math.factorial(2 * k + n) for k in terms]) for n in (0, 1))
    value = b.select((quadrant & 1).equals(0), sine * rest, cosine)
    value = b.select((quadrant & 2).equals(0), value, -value)
    return unless_rare(b.intrinsic("fabs", x) > LARGEST_ANGLE, value, lambda: from_library(name, x))


def sin(x: Value) -> Value:
    return _wave("sin", x, 0)


def cos(x: Value) -> Value:
    return _wave("cos", x, 1)


def power(x: Value, y: Value) -> Value:
    """Float32 goes by way of float64's logarithm, whose error the exponent multiplies."""
    if x.type.bits == 64:
        return from_library("pow", x, y)
    b = x.builder
    size = b.intrinsic("fabs", x)
    result = b.convert(exp(log(b.convert(size, F64)) * b.convert(y, F64)), F32)
    result = b.select(size.equals(1) & y.equals(y), 1, result)
    whole, even = (b.intrinsic("floor", each).equals(each) for each in (y, y * 0.5))
    result = b.select(whole & ~even, b.intrinsic("copysign", result, x), result)
    result = b.select((x < 0) & (x > -math.inf) & ~whole, math.nan, result)
    return b.select(y.equals(0) | x.equals(1), 1, result)


def fmod(x: Value, y: Value) -> Value:
    """For float32, float64 holds the product of the divisor and any moderate quotient exactly."""
    if x.type.bits == 64:
        return from_library("fmod", x, y)
    b = x.builder
    dividend, divisor = b.convert(x, F64), b.convert(y, F64)
    quotient = b.intrinsic("trunc", dividend / divisor)
    rest = b.convert(dividend - quotient * divisor, F32)
    moderate = (b.intrinsic("fabs", quotient) < 2.0**28) & rest.equals(rest)
    return unless_rare(~moderate, rest, lambda: from_library("fmod", x, y))
