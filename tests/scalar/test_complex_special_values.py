"""Kernels and the reference, which also folds constants, agree on complex zeros, infinities, NaNs and huge numbers."""

import math

import numpy as np
import pytest

from hlocc.codegen.scalar.elementwise import apply
from hlocc.ir import build
from hlocc.ir.dtypes import DType
from hlocc.ir.ops import Op
from hlocc.ir.shapes import Shape
from hlocc.reference.evaluator import evaluate_instruction
from tests.scalar.accuracy import COMPLEX_ORACLES
from tests.scalar.harness import assert_none, assert_same, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
INF, NAN = math.inf, math.nan
OPS = [*COMPLEX_ORACLES, Op.MULTIPLY, Op.MAXIMUM, Op.MINIMUM]


def grid(dtype, arity):
    largest = float(np.finfo(dtype.numpy).max)
    sizes = [0.0, 0.75, 1, 3, largest**0.6, largest, INF] if arity == 1 else [0.0, 1, 2.5, INF]
    parts = [*sizes, *(-size for size in sizes), NAN]
    z = np.array([complex(re, im) for re in parts for im in parts], dtype.numpy)
    return [x.ravel() for x in np.meshgrid(*[z] * arity)]


def by_reference(op, dtype, operands):
    node = build.elementwise(op, *(build.parameter(n, Shape(dtype, x.shape)) for n, x in enumerate(operands)))
    return evaluate_instruction(node, operands)


def disagreements(got, want, operands):
    """C leaves open the sign of a zero or an infinity that comes of a NaN, or stands beside one."""
    has_signs = ~np.isnan([want, *operands]).any(axis=0)
    size = np.maximum(*(np.nan_to_num(abs(part), posinf=0) for part in (want.real, want.imag)))
    wrong = np.zeros(want.shape, bool)
    for ours, theirs in ((got.real, want.real), (got.imag, want.imag)):
        is_exact = (abs(ours) == abs(theirs)) & ((theirs == 0) | np.isinf(theirs))
        same_sign = (np.signbit(ours) == np.signbit(theirs)) | ~has_signs
        is_close = abs(ours - theirs) <= 1e-5 * size + np.finfo(size.dtype).smallest_subnormal
        wrong |= ~np.where(is_exact, same_sign, is_close | (np.isnan(ours) & np.isnan(theirs)))
    return wrong


@pytest.mark.parametrize("dtype", [DType.C64, DType.C128], ids=str)
@pytest.mark.parametrize("arity", [1, 2])
def test_kernels_agree_with_the_reference(dtype, arity):
    ops, operands = [op for op in OPS if op.value.arity == arity], grid(dtype, arity)
    results = run(lambda *values: [apply(op, *values) for op in ops], *operands)
    for op, got in zip(ops, results):
        want = by_reference(op, dtype, operands)
        assert_none(disagreements(got, want, operands), got, want, op, *operands)


# From Annex G of C99, and for expm1 from JAX's test on the complex plane.
@pytest.mark.parametrize(
    ("op", "operand", "result"),
    [
        (Op.TAN, (-INF, 1e23), (NAN, NAN)),
        (Op.TAN, (INF, 0), (NAN, NAN)),
        (Op.TANH, (INF, -INF), (1, -0.0)),
        (Op.EXPM1, (-INF, INF), (NAN, NAN)),
        (Op.EXPM1, (1e23, -0.0), (INF, -0.0)),
        (Op.COSH, (-INF, INF), (INF, NAN)),
        (Op.ACOS, (0, NAN), (math.pi / 2, NAN)),
        (Op.ASINH, (NAN, 0), (NAN, 0)),
        (Op.ATANH, (0, NAN), (0, NAN)),
    ],
    ids=str,
)
def test_the_standard_values(op, operand, result):
    z, want = (np.array([complex(*parts)], np.complex64) for parts in (operand, result))
    assert_same(run(lambda z: [apply(op, z)], z)[0], want, op)
    assert_same(by_reference(op, DType.C64, [z]), want, op)
