"""Results that tensor cores and online softmax get wrong unless they are taken care of."""

import numpy as np
import pytest

from hlocc.support.tf32 import rounded_to_tf32
from tests.kernels import test_attention as attention
from tests.kernels.harness import REDUCERS, compiled
from tests.kernels.test_hopper import NT, forced
from tests.kernels.test_products import matmul

NN = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
TRANSPOSED = "lhs_contracting_dims={1}, rhs_contracting_dims={1}"


def between_tf32_numbers(shape):
    """Three quarters of the way from each to the next, so that neither rule for ties matters."""
    return (1 + (np.random.default_rng(0).integers(0, 4, shape) + 0.75) * 2.0**-10).astype(np.float32)


@pytest.mark.parametrize(
    ("arch", "engine", "turned", "k"),
    [
        ("sm_80", None, NT, 128),
        ("sm_80", None, (True, False), 128),
        ("sm_80", None, NT, 127),  # Through registers.
        ("sm_90a", None, (False, False), 128),
        ("sm_90a", "wgmma", NT, 128),
        ("sm_90a", "wgmma", NT, 32),  # With no loop.
        ("sm_90a", "wgmma", NT, 127),
        ("sm_90a", "tma", NT, 128),
    ],
)
def test_tf32_operands_are_rounded_on_every_path(arch, engine, turned, k):
    body = matmul("f32", 64, k, 32, turned)
    compilation = compiled(body, arch=arch, **forced(body, engine, 64, 32) if engine else {})
    a, b = (between_tf32_numbers(parameter.shape.dims) for parameter in compilation.module.entry.parameters)
    (got,) = attention.run(compilation, [a, b])
    a, b = (rounded_to_tf32(x).astype(np.float64) for x in (a.T if turned[0] else a, b.T if turned[1] else b))
    np.testing.assert_allclose(got, a @ b, rtol=1e-5)  # Truncation loses 2e-3.
    assert ("format 2" in compilation.emit("program")[:40]) == (arch == "sm_90a")


def test_a_product_that_stays_in_registers_is_rounded_too():
    compilation = compiled(f"""a = f32[32,16] parameter(0)
        b = f32[16,32] parameter(1)
        c = f32[32,32] dot(a, b), {NN}
        scale = f32[32,32] parameter(2)
        d = f32[32,32] multiply(c, scale)
        e = f32[32,16] parameter(3)
        ROOT f = f32[32,16] dot(d, e), {NN}""")
    scale, ones = between_tf32_numbers((32, 32)), np.ones((32, 16), np.float32)
    (got,) = attention.run(compilation, [ones, ones.T.copy(), scale, ones])
    assert compilation.stats["launches"] == 1
    np.testing.assert_allclose(got, 16 * rounded_to_tf32(scale) @ ones, rtol=1e-5)


def softmax(
    logits="scaled = f32[72,300] multiply(raw, scales)", weights="kept = f32[72,300] copy(p)", t="bf16", more=""
):
    return f"""HloModule m\n{REDUCERS}\nENTRY main {{
        q = {t}[72,32] parameter(0)
        k = {t}[300,32] parameter(1)
        v = {t}[300,32] parameter(2)
        raw = f32[72,300] dot(q, k), {TRANSPOSED}
        scale = f32[] constant(0.17)
        scales = f32[72,300] broadcast(scale), dimensions={{}}
        {logits}
        lowest = f32[] constant(-inf)
        zero = f32[] constant(0)
        top = f32[72] reduce(scaled, lowest), dimensions={{1}}, to_apply=maximum_f32
        tops = f32[72,300] broadcast(top), dimensions={{0}}
        shifted = f32[72,300] subtract(scaled, tops)
        e = f32[72,300] exponential(shifted)
        sum = f32[72] reduce(e, zero), dimensions={{1}}, to_apply=add_f32
        sums = f32[72,300] broadcast(sum), dimensions={{0}}
        p = f32[72,300] divide(e, sums)
        {weights}
        narrow = {t}[72,300] convert(kept)
        o = {t}[72,32] dot(narrow, v), {NN}
        {more}
    }}"""


def check(text, arch, change=lambda *arrays: None):
    """The keys and queries are small integers before the change, so that scores are exact at any power of two."""
    compilation = attention.compiled(text, arch, multiprocessors=1)
    arrays = [np.round(x.astype(np.float32)).astype(x.dtype) for x in attention.inputs(compilation)]
    change(*arrays)
    assert attention.attentions(attention.Outcome(compilation, arrays))
    attention.assert_close(attention.run(compilation, arrays), text, arrays)


GRADIENT = """dv = bf16[300,32] dot(narrow, q), lhs_contracting_dims={0}, rhs_contracting_dims={0}
    ROOT both = (bf16[72,32], bf16[300,32]) tuple(o, dv)"""


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("size", [2.0**8, 2.0**20, 2.0**40, -(2.0**40), 2.0**110])
def test_scores_of_any_size_give_the_same_weights_forward_and_backward(arch, size):
    def enlarge(q, k, v):
        if abs(size) <= 2**20:  # Scores are large and near to one another.
            q[:, 0], k[:, 0] = 1, size
        else:
            k *= k.dtype.type(size)

    check(softmax(more=GRADIENT), arch, enlarge)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_keys_that_score_minus_infinity_do_not_spoil_the_row(arch):
    def bury(q, k, v):
        q[:, 0], k[:256, 0] = 1, -np.inf

    check(softmax(), arch, bury)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_an_infinite_value_gives_an_infinity(arch):
    compilation = attention.compiled(softmax(), arch, multiprocessors=1)
    q, k, v = attention.inputs(compilation)
    v[3, 5] = np.inf
    (got,) = attention.run(compilation, [q, k, v])
    assert np.isposinf(got[:, 5].astype(np.float32)).all()


@pytest.mark.parametrize("factors", [(2.0**-24, 2.0**24), (2.0**20, 2.0**-20)])
def test_f16_weights_are_narrowed_after_all_their_factors(factors):
    weights = f"""column = f32[300] parameter(3)
        columns = f32[72,300] broadcast(column), dimensions={{1}}
        small = f32[72,300] multiply(p, columns)
        back = f32[] constant({factors[1]})
        backs = f32[72,300] broadcast(back), dimensions={{}}
        kept = f32[72,300] multiply(small, backs)"""
    check(softmax(weights=weights, t="f16"), "sm_90a", lambda q, k, v, column: column.fill(factors[0]))


def test_a_fill_that_later_factors_shrink_is_no_mask():
    logits = """rows = s32[72,300] iota(), iota_dimension=0
        columns = s32[72,300] iota(), iota_dimension=1
        causal = pred[72,300] compare(columns, rows), direction=LE
        fill = f32[] constant(-1e9)
        fills = f32[72,300] broadcast(fill), dimensions={}
        masked = f32[72,300] select(causal, raw, fills)
        small = f32[] constant(0.0011)
        smalls = f32[72,300] broadcast(small), dimensions={}
        once = f32[72,300] multiply(masked, smalls)
        twice = f32[72,300] multiply(once, smalls)
        scaled = f32[72,300] multiply(twice, smalls)"""
    check(softmax(logits), "sm_80")
