"""The operations that have one right answer, against the reference evaluator, and that nothing is missing."""

import ml_dtypes
import numpy as np
import pytest

from hlocc.codegen.builder import Builder
from hlocc.codegen.scalar.convert import convert
from hlocc.codegen.scalar.elementwise import elementwise, multiply_add
from hlocc.codegen.scalar.minifloats import codes_of, is_minifloat
from hlocc.diagnostics import CompileError
from hlocc.ir.attrs import NO_ATTRS, Comparison, ReducePrecision
from hlocc.ir.dtypes import DTYPES, DType, integer_type
from hlocc.ir.graph import Instruction
from hlocc.ir.inference import infer
from hlocc.ir.inference.elementwise import DIRECTIONS, stored_bits
from hlocc.ir.ops import Kind, Op
from hlocc.ir.shapes import Shape
from hlocc.options import Options
from hlocc.reference.elementwise import elementwise as reference
from tests.scalar.accuracy import COMPLEX_ORACLES, ORACLES
from tests.scalar.harness import TYPES, assemble, assert_same, compile_function, needs_ptxas, operands, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ELEMENTWISE = [op for op in Op if op.kind is Kind.ELEMENTWISE]
CONVERSIONS = (Op.CONVERT, Op.BITCAST_CONVERT, Op.STOCHASTIC_CONVERT)
ATTRIBUTES = {
    Op.COMPARE: [Comparison(direction, total) for direction in DIRECTIONS for total in (False, True)],
    Op.REDUCE_PRECISION: [
        ReducePrecision(*bits) for bits in [(1, 0), (2, 1), (5, 10), (8, 7), (4, 3), (11, 52), (12, 1)]
    ],
}


def instruction(op, types, attrs=NO_ATTRS, result=DType.PRED):
    sources = tuple(Instruction(Op.PARAMETER, (), shape=Shape(dtype, ())) for dtype in types)
    node = Instruction(op, sources, attrs, shape=Shape(result, ()))
    return node.replace(shape=infer(node))


def defined_on(dtype):
    """Every elementwise instruction that the verifier accepts with operands of this one type, but for conversions."""
    nodes = []
    for op in ELEMENTWISE:
        for attrs in ATTRIBUTES.get(op, [] if op in CONVERSIONS else [NO_ATTRS]):
            try:
                nodes.append(instruction(op, [dtype] * op.value.arity, attrs))
            except CompileError:
                continue
    return nodes


def conversions_from(dtype):
    nodes = [instruction(Op.CONVERT, [dtype], result=other) for other in TYPES]
    alike = [other for other in TYPES if stored_bits(other) == stored_bits(dtype)]
    return nodes + [instruction(Op.BITCAST_CONVERT, [dtype], result=other) for other in alike]


def emitter(nodes):
    return lambda *values: [elementwise(node, values[: len(node.operands)]) for node in nodes]


def is_specified(node, x, y=None, *_):
    """Where HLO fixes the result. In the narrowest floats it leaves some open."""
    dtype = node.shape.dtype
    if is_minifloat(dtype) and not codes_of(dtype).has_nan:  # A NaN becomes a zero of either sign.
        if node.op is Op.CONVERT:
            return x == x
        if node.op in (Op.DIVIDE, Op.REMAINDER):
            return y != 0
    if node.op is Op.REDUCE_PRECISION and is_minifloat(dtype):
        facts = ml_dtypes.finfo(dtype.numpy)
        if node.attrs.mantissa_bits < facts.nmant:  # Its codes may be rounded, or its values: they differ at the ends.
            return (abs(x) >= facts.smallest_normal) & (abs(x) <= facts.max / 2) & (node.attrs.mantissa_bits > 0)
    return np.full(len(x), True)


def check(nodes, arrays, **flags):
    for node, got in zip(nodes, run(emitter(nodes), *arrays, **flags)):
        want = arrays[0] if node.op is Op.COPY else reference(node, arrays)
        kept = is_specified(node, *arrays)
        assert_same(got[kept], want[kept], f"{node.op} {node.attrs} to {node.shape}", *(x[kept] for x in arrays))


def is_exact(node):
    dtype = node.operands[0].shape.dtype
    if dtype.is_complex:  # NumPy may fuse a product's steps; `test_complex_product` has it.
        return node.op not in {*COMPLEX_ORACLES, Op.MULTIPLY, Op.FMA}
    return not dtype.is_float or node.op not in ORACLES


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_exact_operations(dtype):
    nodes = list(filter(is_exact, defined_on(dtype)))
    for arity in (1, 2, 3):
        check([node for node in nodes if len(node.operands) == arity], operands(dtype, arity))


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F16], ids=str)
def test_16_bit_arithmetic_on_the_oldest_target(dtype):
    nodes = [node for node in defined_on(dtype) if is_exact(node) and len(node.operands) == 2]
    check(nodes, operands(dtype, 2), arch="sm_80")


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_conversions(dtype):
    check(conversions_from(dtype), operands(dtype, 1))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("dtype", [DType.F32, DType.F64, DType.S32, DType.U64], ids=str)
def test_narrowing_rounds_once_beside_every_tie(dtype, arch):
    ties = np.unique(np.ldexp(np.arange(2049, 4096, 2.0)[::31, None], np.arange(-40, 10)))  # Those of f16.
    every_bf16 = np.arange(0, 2**31, 2**15, np.uint32).view(np.float32)  # With its ties, and all of the f8 types'.
    centres = np.concatenate([ties, every_bf16[(every_bf16 > 2**-20) & (every_bf16 < 2**63)], every_bf16[:600]])
    if dtype.is_float:
        centres = centres.astype(dtype.numpy)
        values = np.concatenate([centres, np.nextafter(centres, 0), -np.nextafter(centres, np.inf)])
    else:
        centres = centres[centres < 2 ** (dtype.bits - 1)].astype(dtype.numpy)
        values = np.concatenate([centres, centres - 1, centres + 1])
    check([node for node in conversions_from(dtype) if node.shape.dtype.is_float], [values], arch=arch)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_minifloat_codes_are_those_of_ml_dtypes(arch):
    [values] = operands(DType.F16, 1)
    targets = [dtype for dtype in TYPES if dtype.is_float and dtype.bits <= 8]
    results = run(lambda x: [convert(x, dtype) for dtype in targets], values.astype(np.float32), arch=arch)
    for dtype, got in zip(targets, results):
        assert_same(got.view(np.uint8), values.astype(np.float32).astype(dtype.numpy).view(np.uint8), dtype, values)


def test_decoding_without_the_hardware():
    check([instruction(Op.CONVERT, [DType.F8E4M3FN], result=DType.F32)], operands(DType.F8E4M3FN, 1), arch="sm_80")


@pytest.mark.parametrize("dtype", [DType.F8E4M3FN, DType.BF16, DType.F16, DType.F32, DType.F64], ids=str)
def test_stochastic_convert(dtype):
    word = integer_type(dtype.bits, signed=False)
    nodes = [instruction(Op.STOCHASTIC_CONVERT, [dtype, word], result=to) for to in (DType.S8, DType.S32, DType.S64)]
    values = operands(dtype, 2)[0]
    check(nodes, [values, np.random.default_rng(0).integers(0, 2**dtype.bits, len(values), word.numpy)])


def test_an_unsigned_nan_sorts_first():
    dtype = DType.F8E4M3FNUZ
    x, y = operands(dtype, 2)
    [got] = run(emitter([instruction(Op.COMPARE, [dtype] * 2, Comparison("LT", True))]), x, y)
    a, b = (np.nan_to_num(v.astype(np.float32), nan=-np.inf) for v in (x, y))
    assert_same(got, a < b, "LT", x, y)


@pytest.mark.parametrize("dtype", [DType.C64, DType.C128], ids=str)
def test_complex_product(dtype):
    z, w = operands(dtype, 2)
    [got] = run(emitter([instruction(Op.MULTIPLY, [dtype] * 2)]), z, w)
    assert_same(got.real.copy(), z.real * w.real - z.imag * w.imag, "real part", z, w)
    assert_same(got.imag.copy(), z.real * w.imag + z.imag * w.real, "imaginary part", z, w)


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [(DType.BF16, DType.F32), (DType.S8, DType.S32), (DType.PRED, DType.PRED), (DType.C64, DType.C64)],
)
def test_multiply_add(narrow, wide):
    parts = np.random.default_rng(0).integers(-2, 3, (2, 3, 500)) * 47
    a, b, total = parts[0] + 1j * parts[1] if wide.is_complex else parts[0]
    a, b, total = a.astype(narrow.numpy), b.astype(narrow.numpy), total.astype(wide.numpy)
    [got] = run(lambda *values: [multiply_add(*values)], a, b, total)
    np.testing.assert_array_equal(got, a.astype(wide.numpy) * b.astype(wide.numpy) + total)


def test_no_operation_or_type_is_missing():
    builder, tried = Builder(Options()), set()
    for dtype in TYPES:
        for node in defined_on(dtype) + conversions_from(dtype):
            assert elementwise(node, [builder.constant(1, dtype)] * len(node.operands)).dtype is node.shape.dtype
            tried.add(node.op)
    assert set(ELEMENTWISE) - tried == {Op.STOCHASTIC_CONVERT}


@needs_ptxas
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("name", ["pred", "s4", "u16", "s64", "f8e4m3fn", "bf16", "f16", "f32", "f64", "c64"])
def test_operations_assemble(name, arch):
    dtype = DTYPES[name]
    # The other types' math functions are made of these two's.
    nodes = [node for node in defined_on(dtype) if dtype in (DType.F32, DType.F64) or node.op not in ORACLES]
    ptx, _ = compile_function(emitter(nodes + conversions_from(dtype)), [dtype] * 3, arch)
    assert ".local" not in ptx and "call" not in ptx
    assemble(ptx, arch)


@pytest.mark.simulator_only  # No other GPU runs sm_120a.
@pytest.mark.parametrize("dtype", [DType.BF16, DType.F16], ids=str)
def test_mixed_precision_on_the_newest_target(dtype):
    """There LLVM folds a widening into the arithmetic that follows it."""
    a, b = operands(dtype, 2)
    c = operands(DType.F32, 2, len(a))[0][-len(a) :]
    total, fused = run(lambda x, y, z: [convert(x, DType.F32) + z, multiply_add(x, y, z)], a, b, c, arch="sm_120a")
    wide = [a.astype(np.float32), b.astype(np.float32), c]
    assert_same(total, wide[0] + c, "add", a, c)
    assert_same(fused, reference(instruction(Op.FMA, [DType.F32] * 3), wide), "fma", a, b, c)


@pytest.mark.parametrize("dtype", [DType.F32, DType.F64], ids=str)
def test_remainder_beside_multiples_of_the_divisor(dtype):
    """Where an estimate of the quotient is most easily off by one, on both sides of the longest that is estimated."""
    facts, generator, count = np.finfo(dtype.numpy), np.random.default_rng(0), 8192
    exponents = generator.choice([facts.minexp - 9, facts.minexp, -1, 0, facts.maxexp - 60, facts.maxexp - 3], count)
    divisors = np.ldexp(generator.uniform(1, 2, count), exponents).astype(dtype.numpy)
    quotients = np.floor(2 ** generator.uniform(0, np.minimum(facts.nmant + 1, facts.maxexp - 1 - exponents)))
    multiples = (quotients * divisors).astype(dtype.numpy)
    dividends = np.concatenate([np.nextafter(multiples, 0), multiples, -np.nextafter(multiples, np.inf)])
    check([instruction(Op.REMAINDER, [dtype] * 2)], [dividends, np.tile(divisors, 3)])


@pytest.mark.parametrize("dtype", [DType.F32, DType.F64], ids=str)
@pytest.mark.parametrize("divisor", [20.8, -3.0, 1e-29, 1e-37, 4e-45, 9e29, 3e38, 0.0, np.inf, np.nan])
def test_a_remainder_by_a_constant_is_exact(dtype, divisor):
    """Also just beside whole multiples, where a rough quotient is on the wrong side."""
    y, node = dtype.numpy.type(divisor), instruction(Op.REMAINDER, [dtype] * 2)
    with np.errstate(all="ignore"):
        multiples = (np.round(1.07 ** np.arange(400)) * y).astype(dtype.numpy)
        x = np.concatenate(
            [*operands(dtype, 1), multiples, np.nextafter(multiples, 0), -np.nextafter(multiples, np.inf)]
        )
        want = np.fmod(x, y)
    (got,) = run(lambda x: [elementwise(node, [x, x.like(y)])], x, perturbed=True)
    assert_same(got, want, "remainder", x)


@pytest.mark.parametrize("dtype", [DType.F32, DType.F64], ids=str)
def test_a_remainder_is_exact_between_any_two_exponents(dtype):
    generator, node = np.random.default_rng(0), instruction(Op.REMAINDER, [dtype] * 2)
    bits = generator.integers(0, 2 ** (dtype.bits - 1), (2, 8192)) >> generator.choice([0, 0, 6, 9, 20], (2, 8192))
    x, y = bits.astype(f"u{dtype.bytes}").view(dtype.numpy)
    (got,) = run(lambda x, y: [elementwise(node, [x, y])], x, y, perturbed=True)
    with np.errstate(all="ignore"):
        assert_same(got, np.fmod(x, y), "remainder", x, y)
