"""Each expansion against the reference evaluator's own implementation."""

import itertools

import numpy as np
import pytest

from hlocc.ir.ops import Op
from hlocc.passes.legalise.scans import scan_as_loop
from hlocc.reference.evaluator import evaluate, evaluate_instruction
from tests.legalise.support import (
    assert_close,
    assert_legalises,
    inputs_for,
    legalised,
    module_of,
    nodes,
    shrink_blocks,
)

BOOLEANS = ("true", "false")


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 1e-5), ("bf16", 1e-2)])
@pytest.mark.parametrize(
    "line",
    [
        "T[2,3,5] batch-norm-inference(x, a, b, a, variance)",
        "(T[2,3,5], T[3], T[3]) batch-norm-training(x, a, b)",
        "(T[2,3,5], T[3], T[3]) batch-norm-grad(x, a, b, variance, dy)",
    ],
)
def test_batch_norm(line, dtype, tolerance):
    given = "x = T[2,3,5] parameter(0)  dy = T[2,3,5] parameter(1)  a = T[3] parameter(2)  b = T[3] parameter(3)"
    entry = f"{given}  variance = T[3] abs(b)  r = {line}, epsilon=0.1, feature_index=1"
    assert_legalises(entry.replace("T[", f"{dtype}["), tolerance=tolerance)


@pytest.mark.parametrize("select", ["ge", "lt"])
@pytest.mark.parametrize(
    ("window", "places"),
    [
        ("size=2x2 stride=2x2", "3,4"),
        ("size=3x3 stride=2x2 pad=1_1x0_1", "4,4"),
        ("size=1x2 stride=3x4", "3,2"),
        ("size=2x3 pad=3_0x-1_2", "9,8"),
        ("size=6x7 pad=2_2x3_3", "6,9"),
    ],
)
def test_select_and_scatter(window, places, select):
    entry = f"""x = f32[7,9] parameter(0)  source = f32[{places}] parameter(1)  initial = f32[] constant(0.5)
    r = f32[7,9] select-and-scatter(x, source, initial), window={{{window}}}, select={select}, scatter=add"""
    assert_legalises(entry, tolerance=1e-6, x=np.random.default_rng(1).integers(4, size=(7, 9)))


def test_select_and_scatter_sums_in_its_own_type_from_a_narrower_initial_value():
    entry = """x = f32[3] constant({1, 3, 2})  source = f32[2] constant({0.3, 100})  initial = f8e5m2[] constant(0.5)
    r = f32[3] select-and-scatter(x, source, initial), window={size=2}, select=ge, scatter=add"""
    [result] = evaluate(assert_legalises(entry, tolerance=1e-6), [])
    np.testing.assert_allclose(result, [0.5, 100.8, 0.5], rtol=1e-6)


@pytest.fixture(params=[False, True], ids=["one_block", "several_blocks"])
def block(request, monkeypatch):
    if request.param:
        shrink_blocks(monkeypatch, 32)


def matrices(dtype, dims):
    generator = np.random.default_rng(2)
    return generator.normal(size=dims) + (1j * generator.normal(size=dims) if dtype == "c64" else 0)


@pytest.mark.parametrize("lower", BOOLEANS)
@pytest.mark.parametrize("dtype", ["f32", "c64"])
def test_cholesky_reads_one_triangle_and_fails_with_nan(dtype, lower, block):
    root = matrices(dtype, (3, 7, 7))
    a = root @ root.conj().mT + np.eye(7)
    a[1, 5, 5] = -1
    a = np.where(np.tri(7, dtype=bool) if lower == "true" else np.tri(7, dtype=bool).T, a, np.nan)
    assert_legalises(
        f"a = {dtype}[3,7,7] parameter(0)  r = {dtype}[3,7,7] cholesky(a), lower={lower}", tolerance=1e-4, a=a
    )


def test_triangular_solve(block):
    a = matrices("c64", (2, 5, 5)) / 3 + 2 * np.eye(5)
    for left, lower, unit, transpose in itertools.product(*[BOOLEANS] * 3, ["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"]):
        sides = "c64[2,5,3]" if left == "true" else "c64[2,3,5]"
        entry = f"""a = c64[2,5,5] parameter(0)  b = {sides} parameter(1)  r = {sides} triangular-solve(a, b),
            left_side={left}, lower={lower}, unit_diagonal={unit}, transpose_a={transpose}"""
        assert_legalises(entry, tolerance=1e-4, a=a)


BATCHED = "lhs_batch_dims={0}, lhs_contracting_dims={2}"


@pytest.mark.parametrize(
    ("lhs", "rhs", "result", "numbers", "sizes"),
    [
        (
            "7,4",
            "3,4,5",
            "7,5",
            "lhs_contracting_dims={1}, rhs_contracting_dims={1}, rhs_group_dims={0}, R={0}",
            [2, 0, 4],
        ),
        ("4,7", "7,5", "3,4,5", "lhs_contracting_dims={1}, rhs_contracting_dims={0}, R={1}", [1, 4, 2]),
        (
            *("2,7,4", "3,2,4,5", "2,7,5"),
            BATCHED + ", rhs_batch_dims={1}, rhs_contracting_dims={2}, rhs_group_dims={0}, R={1}",
            [[2, 1, 4], [5, 0, 1]],
        ),
        (
            "2,4,7",
            "2,7,5",
            "3,2,4,5",
            BATCHED + ", rhs_batch_dims={0}, rhs_contracting_dims={1}, R={2}",
            [[2, 1, 4], [5, 0, 1]],
        ),
        ("6,4,7", "6,7,5", "6,4,5", BATCHED + ", rhs_batch_dims={0}, rhs_contracting_dims={1}, R={0}", [2, 4]),
    ],
)
def test_ragged_dot(lhs, rhs, result, numbers, sizes):
    entry = f"""a = f32[{lhs}] parameter(0)  b = f32[{rhs}] parameter(1)
    sizes = s32{list(np.shape(sizes))} parameter(2)
    r = f32[{result}] ragged-dot(a, b, sizes), {numbers.replace("R=", "lhs_ragged_dims=")}"""
    assert_legalises(entry, tolerance=1e-5, sizes=sizes)


@pytest.mark.parametrize(("data", "scale"), [("f8e4m3fn", "f8e8m0fnu"), ("f4e2m1fn", "f8e4m3fn"), ("f32", "f32")])
def test_scaled_dot(data, scale):
    entry = f"""a = {data}[3,8] parameter(0)  b = {data}[8,5] parameter(1)
    s = {scale}[3,2] parameter(2)  t = {scale}[4,1] parameter(3)
    r = f32[3,5] scaled-dot(a, b, s, t), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"""
    assert_legalises(entry, tolerance=1e-5, s=[[1, 2], [4, 0.5], [8, 1]], t=[[1], [2], [0.25], [4]])


@pytest.mark.parametrize("shape", ["u32[]", "u32[3,4]", "u32[3,7,5]", "u8[5]", "u64[3,3]", "s32[0]"])
@pytest.mark.parametrize(("algorithm", "words"), [("three_fry", 2), ("philox", 3), ("default", 2)])
def test_rng_bit_generator(algorithm, words, shape):
    entry = f"""s = u64[{words}] parameter(0)
    r = (u64[{words}], {shape}) rng-bit-generator(s), algorithm=rng_{algorithm}"""
    assert_legalises(entry, s=np.array([0x0123456789ABCDEF, 2**64 - 2, 7][:words], np.uint64))


@pytest.mark.parametrize(
    ("dtype", "distribution", "mean", "deviation"),
    [
        ("f32", "uniform", 2, 10 / 12**0.5),
        ("f64", "normal", -3, 7),
        ("f32", "normal", -3, 7),
        ("s32", "uniform", 1.5, 2.87),
    ],
)
def test_rng_draws_fresh_numbers_of_its_distribution(dtype, distribution, mean, deviation):
    draw = f"{dtype}[40,50] rng(a, b), distribution=rng_{distribution}"
    entry = f"""a = {dtype}[] constant(-3)  b = {dtype}[] constant(7)  x = {draw}  y = {draw}
    r = ({dtype}[40,50], {dtype}[40,50]) tuple(x, y)"""
    x, y = evaluate(assert_legalises(entry, tolerance=1e-4), [])
    assert abs(x.mean() - mean) < deviation / 10 and abs(x.std() / deviation - 1) < 0.1
    assert abs(np.corrcoef(x.ravel(), y.ravel())[0, 1]) < 0.1


RECURRENCE = """step { x = f32[3] parameter(0)  c = f32[3] parameter(1)  p = f32[3] multiply(x, c)  n = f32[3] add(p, x)
                       ROOT r = (f32[3], f32[3]) tuple(p, n) }"""
SCAN = """x = f32[3,N] parameter(0)  c = f32[3] parameter(1)
          r = (f32[3,N], f32[3]) scan(x, c), dimensions={1}, num_carries=1, to_apply=step"""


@pytest.mark.parametrize("length", ["0", "5"])
@pytest.mark.parametrize("reverse", BOOLEANS)
def test_a_general_scan_is_a_loop(length, reverse):
    assert_legalises(f"{SCAN.replace('N', length)}, is_reverse={reverse}", RECURRENCE)


def test_a_scan_may_narrow_its_outputs():
    assert_legalises(SCAN.replace("(f32[3,N]", "(bf16[3,N]").replace("N", "5"), RECURRENCE)


def test_an_associative_scan_is_left_but_can_be_a_loop():
    module = module_of(f"{SCAN.replace('N', '5')}, is_associative=true", RECURRENCE)
    assert Op.SCAN in {node.op for node in nodes(legalised(module))}
    entry, inputs = module.entry, inputs_for(module)
    looped = module.replace(entry=entry.of("main", entry.parameters, scan_as_loop(entry.root)))
    sequential = module_of(SCAN.replace("N", "5"), RECURRENCE).entry.root
    assert_close(evaluate(looped, inputs), evaluate_instruction(sequential, inputs))


def test_an_associative_scan_with_an_empty_array_is_a_loop():
    body = """step { x = f32[0] parameter(0)  y = f32[3] parameter(1)  c = f32[0] parameter(2)  d = f32[3] parameter(3)
                     s = f32[0] add(x, c)  t = f32[3] add(y, d)  ROOT r = (f32[3], f32[0], f32[3]) tuple(t, s, t) }"""
    after = assert_legalises(
        """x = f32[5,0] parameter(0)  y = f32[5,3] parameter(1)  c = f32[0] parameter(2)  d = f32[3] parameter(3)
           r = (f32[5,3], f32[0], f32[3]) scan(x, y, c, d), dimensions={0}, num_carries=2, is_associative=true,
               to_apply=step""",
        body,
        tolerance=1e-6,
    )
    assert Op.SCAN not in {node.op for node in nodes(after)}


def test_a_scan_keeps_the_effects_of_its_body():
    body = RECURRENCE.replace("ROOT", "t = token[] after-all()  o = token[] outfeed(n, t), outfeed_shape=f32[3]  ROOT")
    module, fed = module_of(SCAN.replace("N", "5"), body), []
    *_, carry = evaluate(legalised(module), inputs_for(module), outfeed=fed.append)
    assert len(fed) == 5
    assert_close(fed[-1], [carry])
