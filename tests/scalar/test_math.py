"""The math functions keep to the bounds that docs/guide/numbers.md gives."""

import math
import re
from fractions import Fraction

import numpy as np
import pytest

import hlocc
from hlocc.codegen.scalar.constants import PI
from hlocc.codegen.scalar.elementwise import apply
from hlocc.ir.dtypes import DType
from hlocc.ir.ops import Op
from tests.scalar.accuracy import COLUMNS, ORACLES, errors_of
from tests.scalar.harness import assert_none, assert_same, compile_function, run, special_values
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
INF, NAN = math.inf, math.nan


def documented_bound(op, dtype):
    [row] = re.findall(rf"^\| `{op}` \|(.*)\|$", (ROOT / "docs/guide/numbers.md").read_text(), re.MULTILINE)
    return float(row.split("|")[COLUMNS.index(dtype)])


def results(op, dtype, *columns, **flags):
    return run(lambda *values: [apply(op, *values)], *(np.array(x, dtype.numpy) for x in columns), **flags)[0]


@pytest.mark.parametrize("dtype", COLUMNS, ids=str)
def test_documented_bounds(dtype):
    if dtype.real is DType.F64 and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("long double is no wider than f64 here")
    for op, arrays, got, want, errors in errors_of(dtype, 8192):
        assert_none(errors > documented_bound(op, dtype), got, want, op, *arrays)


@pytest.mark.parametrize("dtype", [DType.F8E5M2, DType.F8E4M3FN], ids=str)
def test_minifloats_are_within_an_ulp(dtype):
    for op, arrays, got, want, errors in errors_of(dtype, 0):
        assert_none(errors > 1, got, want, op, *arrays)


@pytest.mark.parametrize("dtype", [DType.F32, DType.F64], ids=str)
def test_exact_cases_are_exact(dtype):
    base, exponent = (x.ravel() for x in np.meshgrid(np.arange(-15, 16), np.arange(7)))
    np.testing.assert_array_equal(results(Op.POWER, dtype, base, exponent), base**exponent)
    whole = np.arange(-120, 121)
    np.testing.assert_array_equal(results(Op.CBRT, dtype, whole**3), whole)
    np.testing.assert_array_equal(results(Op.LOG2, dtype, 2.0**whole), whole)
    np.testing.assert_array_equal(results(Op.EXP2, dtype, whole), 2.0**whole)
    assert list(results(Op.EXP, dtype, [0, -0.0, -INF])) == [1, 1, 0]


@pytest.mark.parametrize("dtype", [DType.F32, DType.F64], ids=str)
def test_sine_and_cosine_beside_their_zeros(dtype):
    turns = np.concatenate([np.arange(1, 40000), np.random.default_rng(0).integers(1, 2**32, 10000)])
    hardest = 16367173 * 2.0**72 if dtype is DType.F32 else 6381956970095103 * 2.0**797
    x = np.array([hardest, *(float(int(n) * PI / Fraction(2)) for n in turns)]).astype(dtype.numpy)
    for op in (Op.SIN, Op.COS):
        want = ORACLES[op](x.astype(np.longdouble))
        errors = abs(results(op, dtype, x) - want) / np.spacing(abs(want).astype(dtype.numpy))
        assert errors.max() <= documented_bound(op, dtype)


@pytest.mark.parametrize("op", [Op.EXP, Op.LOG, Op.SQRT, Op.ABS], ids=str)
def test_complex_special_values_are_those_of_c(op):
    z = special_values(DType.C64)
    got, want = results(op, DType.C64, z), ORACLES.get(op, np.abs)(z.astype(np.complex128))
    for part in (np.real, np.imag):
        np.testing.assert_allclose(part(got), part(want).astype(np.float32), rtol=1e-6, atol=1e-44)


def test_complex_division_by_zero_and_infinity():
    got = results(Op.DIVIDE, DType.C64, [1 - 2j, 0, 1 + 1j, complex(INF, INF)], [0, 0, complex(INF, INF), 2])
    assert_same(got, np.array([complex(INF, -INF), complex(NAN, NAN), 0, complex(INF, INF)], np.complex64), "divide")


def test_only_fast_math_contracts():
    def ptx(**flags):
        return compile_function(lambda a, b: [apply(Op.ADD, apply(Op.MULTIPLY, a, b), a)], [DType.F32] * 2, **flags)[0]

    assert "mul.rn.f32" in ptx() and "add.rn.f32" in ptx()
    assert "fma.rn.f32" in ptx(fast_math=True)


@pytest.mark.parametrize("op", [Op.EXP, Op.LOG, Op.LOG2, Op.LOGISTIC, Op.TANH], ids=str)
def test_fast_math_stays_close(op):
    x = np.linspace(-20, 20, 5000, dtype=np.float32)
    got = results(op, DType.F32, x, fast_math=True, perturbed=True)
    np.testing.assert_allclose(got, ORACLES[op](x.astype(np.float64)), rtol=1e-5, atol=5e-7)


def test_the_sanitizer_never_makes_an_exponential_negative():
    program = hlocc.compile(
        "HloModule m\nENTRY e {\n x = f32[4096] parameter(0)\n ROOT y = f32[4096] exponential(x)\n}"
    )
    (y,) = program.run([np.linspace(-104, -101, 4096, dtype=np.float32)], "sim", sanitize=True)
    assert not np.signbit(y).any()
