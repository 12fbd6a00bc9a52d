"""Ragged dots, and other products whose operands are zero outside some bounds."""

import numpy as np
import pytest

from hlocc.tools.explain.explanation import Explanation
from tests.kernels import harness
from tests.kernels.test_hopper import needs_nvdisasm, sass_of, tilings
from tests.support import needs_ptxas

SIZES = [
    [130, 0, 3, 64, 1, 102],
    [0, 0, 0, 0, 0, 0],
    [0, 0, 300, 0, 0, 0],
    [20, 7, 0, 0, 40, 1],
    [200, 200, 5, 0, 0, 9],
]


def rows(m, k, n, groups=6, dtype="bf16", result="f32", k_minor=False):
    return f"""
      x = {dtype}[{m},{k}] parameter(0)
      w = {dtype}[{groups},{f"{n},{k}" if k_minor else f"{k},{n}"}] parameter(1)
      sizes = s32[{groups}] parameter(2)
      y = {result}[{m},{n}] ragged-dot(x, w, sizes), lhs_contracting_dims={{1}},
        rhs_contracting_dims={{{1 + k_minor}}}, lhs_ragged_dims={{0}}, rhs_group_dims={{0}}"""


def contraction(k, m, n, groups=6, dtype="bf16", result="f32", k_minor=False):
    axis = int(k_minor)
    return f"""
      x = {dtype}[{f"{m},{k}" if k_minor else f"{k},{m}"}] parameter(0)
      g = {dtype}[{k},{n}] parameter(1)
      sizes = s32[{groups}] parameter(2)
      y = {result}[{groups},{m},{n}] ragged-dot(x, g, sizes), lhs_contracting_dims={{{axis}}},
        rhs_contracting_dims={{0}}, lhs_ragged_dims={{{axis}}}"""


def check(body, sizes, spoil=lambda arrays: None, **options):
    arrays = harness.small_integers(harness.compiled(body, **options).module)
    arrays[2] = np.array(sizes, np.int32)
    spoil(arrays)
    return harness.check(body, arrays=arrays, **options)


@pytest.mark.parametrize(
    ("body", "arch", "sizes"),
    [
        *[(rows(300, 264, 72), "sm_90a", sizes) for sizes in SIZES],
        *[(contraction(300, 72, 40), "sm_90a", sizes) for sizes in SIZES],
        (rows(300, 136, 20, k_minor=True), "sm_80", SIZES[0]),
        (rows(300, 136, 64, dtype="f32"), "sm_90a", SIZES[3]),
        (rows(9, 40, 24), "sm_80", [2, 0, 1, 0, 5, 0]),
        (rows(300, 5, 7, dtype="s32", result="s32"), "sm_80", SIZES[0]),
        (contraction(300, 24, 40, k_minor=True), "sm_80", SIZES[0]),
        (contraction(300, 5, 7, dtype="s32", result="s32"), "sm_80", SIZES[3]),
    ],
    ids=lambda value: "-".join(value.split()[2:7:4]) or value if isinstance(value, str) else str(sum(value)),
)
def test_values(body, arch, sizes):
    check(body, sizes, arch=arch, multiprocessors=2)


@pytest.mark.parametrize("body", [rows(300, 264, 72), contraction(300, 72, 40)], ids=["rows", "contraction"])
def test_a_nan_stays_in_its_group(body):
    def spoil(arrays):
        arrays[0][131] = arrays[1][2] = np.nan

    (result,) = check(body, SIZES[0], spoil, arch="sm_90a", multiprocessors=2).results
    assert 0 < np.isnan(result).mean() < 0.4


@pytest.mark.parametrize("body", [rows(1024, 256, 64, 8), contraction(1024, 64, 64, 8)], ids=["rows", "contraction"])
def test_work_follows_the_sizes(body):
    dense = 2 * 1024 * 64 * (256 if "w =" in body else 64)
    full, sparse = (check(body, sizes, arch="sm_90a") for sizes in ([250, 6, 0, 512, 128, 0, 1, 127], [0] * 7 + [100]))
    assert full.total("tensor_flops") < 1.6 * dense and sparse.total("tensor_flops") < 0.3 * dense


def test_a_ragged_dot_in_a_loop_and_without_the_fusion_pass():
    inner = rows(64, 32, 32, dtype="f32").replace("parameter(0)", "get-tuple-element(s), index=0")
    inner = inner.replace("parameter(1)", "get-tuple-element(s), index=1").replace(
        "parameter(2)", "get-tuple-element(s), index=2"
    )
    state = "(f32[64,32], f32[6,32,32], s32[6], s32[])"
    before = f"""body {{ s = {state} parameter(0) {inner}
      i = s32[] get-tuple-element(s), index=3  one = s32[] constant(1)  j = s32[] add(i, one)
      sign = f32[64,32] sign(y)
      ROOT t = {state} tuple(sign, w, sizes, j) }}
    cond {{ s = {state} parameter(0)  i = s32[] get-tuple-element(s), index=3  n = s32[] constant(20)
      ROOT c = pred[] compare(i, n), direction=LT }}"""
    body = f"""x = f32[64,32] parameter(0)  w = f32[6,32,32] parameter(1)  sizes = s32[6] parameter(2)
      zero = s32[] constant(0)  s = {state} tuple(x, w, sizes, zero)
      ROOT r = {state} while(s), condition=cond, body=body"""
    check(body, [9, 0, 30, 1, 2, 20], before=before)
    check(rows(64, 32, 32), [9, 0, 30, 1, 2, 20], disabled_passes=("fusion",))


@needs_ptxas
@needs_nvdisasm
def test_full_size_experts_get_tma_or_asynchronous_copies_and_need_no_temporaries():
    for body, copy in ((rows(16384, 2048, 768, 128), "UTMALDG"), (contraction(16384, 2048, 768, 128), "LDGSTS")):
        outcome = harness.Outcome(harness.compiled(body.replace("f32", "bf16"), arch="sm_90a"), [])
        assert len(tilings(outcome)) == 1 and outcome.compilation.buffers.temp_bytes < 2**16
        assert any("HGMMA" in sass and copy in sass for sass in sass_of(outcome))


def test_explain_counts_the_steps_that_other_groups_take_as_skipped():
    launches = Explanation(harness.compiled(contraction(4096, 256, 256, groups=8), arch="sm_90a")).launches
    assert [launch.skipping for launch in launches if launch.skipping] == ["about 88%"]
