"""The table of elementwise operations."""

import operator
from collections.abc import Callable, Sequence
from functools import partial

from hlocc.codegen.builder import Value
from hlocc.codegen.scalar import algebraic, complexes, exponential, floats, integers, logarithm, trigonometric
from hlocc.codegen.scalar.complexes import Complex
from hlocc.codegen.scalar.convert import (
    bitcast_convert,
    convert,
    pack,
    reduce_precision,
    stochastic_convert,
    total_order_key,
    unpack,
)
from hlocc.codegen.scalar.floats import intrinsic
from hlocc.codegen.scalar.minifloats import is_minifloat
from hlocc.codegen.scalar.pairs import in_pairs
from hlocc.diagnostics import InternalError
from hlocc.ir.attrs import Comparison, ReducePrecision
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.support.frozen import frozen

Routine = Callable[..., Value]
RELATIONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}


@frozen
class Lowering:
    """An operation's routine for each family of types that it is defined on."""

    real: Routine | None = None
    complex: Callable[..., Complex | Value] | None = None
    integer: Routine | None = None  # Also for pred.
    coarse: Routine | None = None  # A shorter f32 routine, for results of 16 bits or fewer and under fast math.
    native: bool = False  # Whether `real` takes f16 and bf16 as they are, and not by way of f32.


def _arithmetic(instruction: str) -> Routine:
    def emit(x: Value, y: Value) -> Value:
        opcode = f"{instruction} contract" if x.builder.options.fast_math else instruction
        packed = in_pairs(lambda kind, a, b: f"{opcode} {kind} {a}, {b}", x, y)
        return packed or x.builder.emit(f"{opcode} {x}, {y.ref}", x.dtype)

    return emit


def _extremum(name: str) -> Routine:
    def emit(x: Value, y: Value) -> Value:
        packed = in_pairs(lambda kind, a, b: f"call {kind} @llvm.{name}.v2{x.dtype}({kind} {a}, {kind} {b})", x, y)
        return packed or intrinsic(name, x, y)

    return emit


def _divide(x: Value, y: Value) -> Value:
    if x.builder.options.fast_math and x.dtype is DType.F32:
        return x.builder.asm("div.full.f32 $0, $1, $2;", [x.dtype], x, y)[0]
    return x / y


LOWERINGS = {
    Op.ADD: Lowering(_arithmetic("fadd"), operator.add, integers.add, native=True),
    Op.SUBTRACT: Lowering(_arithmetic("fsub"), operator.sub, operator.sub, native=True),
    Op.MULTIPLY: Lowering(_arithmetic("fmul"), operator.mul, operator.mul, native=True),
    Op.FMA: Lowering(floats.fma, complexes.multiply_add, lambda a, b, c: integers.add(a * b, c), native=True),
    Op.NEGATE: Lowering(operator.neg, operator.neg, operator.neg, native=True),
    Op.ABS: Lowering(floats.absolute, complexes.modulus, integers.absolute, native=True),
    Op.MAXIMUM: Lowering(_extremum("maximum"), complexes.maximum, integers.maximum, native=True),
    Op.MINIMUM: Lowering(_extremum("minimum"), complexes.minimum, integers.minimum, native=True),
    Op.DIVIDE: Lowering(_divide, complexes.divide, integers.divide),
    Op.REMAINDER: Lowering(algebraic.remainder, integer=integers.remainder),
    Op.POWER: Lowering(logarithm.power, complexes.power, integers.power),
    Op.SIGN: Lowering(algebraic.sign, complexes.sign, integers.sign),
    Op.AND: Lowering(integer=operator.and_),
    Op.OR: Lowering(integer=operator.or_),
    Op.XOR: Lowering(integer=operator.xor),
    Op.NOT: Lowering(integer=operator.invert),
    Op.SHIFT_LEFT: Lowering(integer=integers.shift_left),
    Op.SHIFT_RIGHT_ARITHMETIC: Lowering(integer=integers.shift_right_arithmetic),
    Op.SHIFT_RIGHT_LOGICAL: Lowering(integer=integers.shift_right_logical),
    Op.CLZ: Lowering(integer=integers.count_leading_zeros),
    Op.POPCNT: Lowering(integer=integers.population_count),
    Op.MULHI: Lowering(integer=integers.multiply_high),
    Op.IS_FINITE: Lowering(floats.is_finite),
    Op.CEIL: Lowering(partial(intrinsic, "ceil")),
    Op.FLOOR: Lowering(partial(intrinsic, "floor")),
    Op.ROUND_NEAREST_EVEN: Lowering(partial(intrinsic, "rint")),
    Op.ROUND_NEAREST_AFZ: Lowering(algebraic.round_half_away),
    Op.SQRT: Lowering(floats.sqrt, complexes.sqrt),
    Op.RSQRT: Lowering(algebraic.rsqrt, complexes.rsqrt),
    Op.CBRT: Lowering(algebraic.cbrt, complexes.cbrt),
    Op.EXP: Lowering(exponential.exp, complexes.exp, coarse=exponential.coarse_exp),
    Op.EXP2: Lowering(exponential.exp2, complexes.exp2),
    Op.EXPM1: Lowering(exponential.expm1, complexes.expm1),
    Op.LOGISTIC: Lowering(exponential.logistic, complexes.logistic, coarse=exponential.coarse_logistic),
    Op.ERF: Lowering(exponential.erf),
    Op.SINH: Lowering(exponential.sinh, complexes.sinh),
    Op.COSH: Lowering(exponential.cosh, complexes.cosh),
    Op.TANH: Lowering(exponential.tanh, complexes.tanh, coarse=exponential.coarse_tanh),
    Op.LOG: Lowering(logarithm.log, complexes.log, coarse=logarithm.coarse_log),
    Op.LOG2: Lowering(logarithm.log2, complexes.log2, coarse=logarithm.coarse_log2),
    Op.LOG1P: Lowering(logarithm.log1p, complexes.log1p),
    Op.ASINH: Lowering(logarithm.asinh, complexes.asinh),
    Op.ACOSH: Lowering(logarithm.acosh, complexes.acosh),
    Op.ATANH: Lowering(logarithm.atanh, complexes.atanh),
    Op.SIN: Lowering(trigonometric.sin, complexes.sin),
    Op.COS: Lowering(trigonometric.cos, complexes.cos),
    Op.TAN: Lowering(trigonometric.tan, complexes.tan),
    Op.ASIN: Lowering(trigonometric.asin, complexes.asin),
    Op.ACOS: Lowering(trigonometric.acos, complexes.acos),
    Op.ATAN2: Lowering(trigonometric.atan2, complexes.atan2),
}
FOR_ANY_TYPE: dict[Op, Routine] = {
    Op.COPY: lambda x: x,
    Op.SELECT: Value.select,
    Op.CLAMP: lambda low, x, high: apply(Op.MINIMUM, apply(Op.MAXIMUM, x, low), high),
    Op.COMPLEX: pack,
    Op.REAL: lambda z: unpack(z)[0],
    Op.IMAG: lambda z: unpack(z)[1],
}


def elementwise(node: Instruction, operands: Sequence[Value]) -> Value:
    """One element of an elementwise instruction, from those of its operands."""
    match node.op, operands:
        case Op.CONVERT, [x]:
            return convert(x, node.shape.dtype)
        case Op.BITCAST_CONVERT, [x]:
            return bitcast_convert(x, node.shape.dtype)
        case Op.STOCHASTIC_CONVERT, [x, random]:
            return stochastic_convert(x, random, node.shape.dtype)
        case Op.REDUCE_PRECISION, [x]:
            return reduce_precision(x, node.attrs_as(ReducePrecision))
        case Op.COMPARE, [x, y]:
            return compare(x, y, node.attrs_as(Comparison))
    return apply(node.op, *operands)


def apply(op: Op, *operands: Value) -> Value:
    """An operation that needs neither attributes nor a result type."""
    if op in FOR_ANY_TYPE:
        return FOR_ANY_TYPE[op](*operands)
    lowering, dtype = LOWERINGS[op], operands[0].dtype
    if dtype.is_complex and lowering.complex:
        result = lowering.complex(*(Complex(*unpack(z)) for z in operands))
        return pack(result.re, result.im) if isinstance(result, Complex) else result
    if dtype.is_float and lowering.real:
        coarse = dtype.bits < 32 or (dtype is DType.F32 and operands[0].builder.options.fast_math)
        routine = lowering.coarse if coarse and lowering.coarse else lowering.real
        result = routine(*(convert(x, _working_type(op, dtype)) for x in operands))
        return convert(result, dtype) if result.dtype.is_float else result
    if (dtype.is_integer or dtype is DType.PRED) and lowering.integer:
        return lowering.integer(*operands)
    raise InternalError(f"'{op}' is not defined on {dtype}")


def _working_type(op: Op, dtype: DType) -> DType:
    """Rounding first to f32 never changes the narrow result of a sum, product, quotient or root. An fma needs f64."""
    if is_minifloat(dtype):
        return DType.F64 if op is Op.FMA else DType.F32
    return dtype if dtype.bits >= 32 or LOWERINGS[op].native else DType.F32


def compare(x: Value, y: Value, comparison: Comparison) -> Value:
    relation = RELATIONS[comparison.direction]
    if x.dtype.is_complex:
        return complexes.compare(Complex(*unpack(x)), relation, Complex(*unpack(y)))
    if x.dtype.is_float and comparison.total_order:
        x, y = total_order_key(x), total_order_key(y)
    elif is_minifloat(x.dtype):
        x, y = convert(x, DType.F32), convert(y, DType.F32)
    return x.compare(relation, y)


def multiply_add(a: Value, b: Value, total: Value) -> Value:
    """A step of a dot product, in the type of the total."""
    return apply(Op.FMA, convert(a, total.dtype), convert(b, total.dtype), total)
