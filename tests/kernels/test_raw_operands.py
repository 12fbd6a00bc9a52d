"""Operands that are staged as their input holds them and worked out in registers: quantised weights, and any f32."""

import re

import numpy as np
import pytest

from hlocc.tiling.products.tiles import ranked_tiles
from hlocc.tiling.tuning import fusion_key
from tests.kernels import harness
from tests.kernels.test_hopper import engine_of, needs_nvdisasm, sass_of, tilings
from tests.support import needs_ptxas

DOT = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
ACROSS = "lhs_contracting_dims={1}, rhs_contracting_dims={1}"


def plain(m, n, k, dtype="f32"):
    return f"""
      x = {dtype}[{m},{k}] parameter(0)
      w = {dtype}[{k},{n}] parameter(1)
      ROOT y = {dtype}[{m},{n}] dot(x, w), {DOT}"""


def left_transposed(m, n, k):
    return f"""
      x = f32[{k},{m}] parameter(0)
      w = f32[{n},{k}] parameter(1)
      ROOT y = f32[{m},{n}] dot(x, w), lhs_contracting_dims={{0}}, rhs_contracting_dims={{1}}"""


def widened(m, n, k, dtype="bf16", narrow="s8", k_minor=False):
    dims = f"{n},{k}" if k_minor else f"{k},{n}"
    return f"""
      x = {dtype}[{m},{k}] parameter(0)
      q = {narrow}[{dims}] parameter(1)
      w = {dtype}[{dims}] convert(q)
      ROOT y = f32[{m},{n}] dot(x, w), {ACROSS if k_minor else DOT}"""


def scaled(m, n, k, dtype="bf16"):
    return f"""
      x = {dtype}[{m},{k}] parameter(0)
      q = s8[{k},{n}] parameter(1)
      s = {dtype}[{n}] parameter(2)
      c = {dtype}[{k},{n}] convert(q)
      b = {dtype}[{k},{n}] broadcast(s), dimensions={{1}}
      w = {dtype}[{k},{n}] multiply(c, b)
      ROOT y = f32[{m},{n}] dot(x, w), {DOT}"""


def nibbles(m, n, k, along_k=True):
    """Two weights in a byte, and a scale for each 32 positions."""
    rows, columns = (k // 2, n) if along_k else (k, n // 2)
    one, two = (f"{rows},{count},{columns}" if along_k else f"{rows},{columns},{count}" for count in (1, 2))
    return f"""
      x = bf16[{m},{k}] parameter(0)
      q = s8[{rows},{columns}] parameter(1)
      s = bf16[{k // 32},{n}] parameter(2)
      four = s8[] constant(4)
      fours = s8[{rows},{columns}] broadcast(four), dimensions={{}}
      up = s8[{rows},{columns}] shift-left(q, fours)
      low = s8[{rows},{columns}] shift-right-arithmetic(up, fours)
      high = s8[{rows},{columns}] shift-right-arithmetic(q, fours)
      first = s8[{one}] reshape(low)
      second = s8[{one}] reshape(high)
      both = s8[{two}] concatenate(first, second), dimensions={{{1 if along_k else 2}}}
      groups = s8[{k // 32},32,{n}] reshape(both)
      c = bf16[{k // 32},32,{n}] convert(groups)
      b = bf16[{k // 32},32,{n}] broadcast(s), dimensions={{0,2}}
      p = bf16[{k // 32},32,{n}] multiply(c, b)
      w = bf16[{k},{n}] reshape(p)
      ROOT y = f32[{m},{n}] dot(x, w), {DOT}"""


def words(m, n, k):
    """Eight weights in a word, less a zero point, as GPTQ keeps them."""
    return f"""
      x = f16[{m},{k}] parameter(0)
      q = s32[{k // 8},{n}] parameter(1)
      spread = s32[{k // 8},8,{n}] broadcast(q), dimensions={{0,2}}
      i = s32[{k // 8},8,{n}] iota(), iota_dimension=1
      four = s32[] constant(4)
      fours = s32[{k // 8},8,{n}] broadcast(four), dimensions={{}}
      places = s32[{k // 8},8,{n}] multiply(i, fours)
      shifted = s32[{k // 8},8,{n}] shift-right-logical(spread, places)
      mask = s32[] constant(15)
      masks = s32[{k // 8},8,{n}] broadcast(mask), dimensions={{}}
      code = s32[{k // 8},8,{n}] and(shifted, masks)
      centred = s32[{k // 8},8,{n}] subtract(code, fours)
      c = f16[{k // 8},8,{n}] convert(centred)
      w = f16[{k},{n}] reshape(c)
      ROOT y = f32[{m},{n}] dot(x, w), {DOT}"""


def in_registers(body, arch, engine):
    """Options under which the kernel has each tiling of that engine that takes an operand from registers."""
    options = {"arch": arch, "multiprocessors": 2, "disabled_passes": ("split-folds",)}
    outcome = harness.Outcome(harness.compiled(body, **options), [])
    (tiling,), (fusion,) = tilings(outcome), outcome.launches
    key = fusion_key(fusion, outcome.compilation.options)
    ranked = ranked_tiles(tiling.problem, outcome.compilation.options.target)
    return [{"tuned": ((key, str(x)),), **options} for x in ranked if x.in_registers and engine_of(x) == engine]


def bits(compilation):
    generator, arrays = np.random.default_rng(0), harness.small_integers(compilation.module)
    for i, array in enumerate(arrays):
        if array.dtype.name in ("int8", "uint8", "int32"):
            arrays[i] = generator.integers(0, 256, array.nbytes, np.uint8).view(array.dtype).reshape(array.shape)
    return arrays


@pytest.mark.parametrize(
    ("body", "arch", "engine"),
    [
        (plain(200, 136, 100), "sm_90a", "tma"),
        (plain(40, 264, 72), "sm_90a", "relay"),
        (left_transposed(136, 72, 100), "sm_90a", "tma"),
        (widened(20, 272, 328), "sm_90a", "tma"),
        (widened(20, 132, 200), "sm_80", "mma"),
        (widened(8, 130, 336, k_minor=True), "sm_90a", "relay"),
        (widened(8, 130, 332, "f16", "u8", k_minor=True), "sm_86", "mma"),
        (widened(16, 144, 200, narrow="f8e4m3fn"), "sm_90a", "tma"),
        (widened(16, 136, 104, "f32", "bf16"), "sm_90a", "tma"),
        (scaled(16, 144, 200), "sm_90a", "tma"),
        (nibbles(16, 144, 288), "sm_90a", "tma"),
        (nibbles(4, 144, 288), "sm_80", "mma"),
        (nibbles(16, 256, 288, along_k=False), "sm_90a", "tma"),
        (words(16, 136, 264), "sm_90a", "tma"),
    ],
    ids=lambda value: "+".join(re.findall(r"(\S+) parameter", value)) or value,
)
def test_the_best_and_the_worst_tiles_give_exact_values(body, arch, engine):
    best, *_, worst = in_registers(body, arch, engine) * 2
    for options in (best, worst):
        outcome = harness.check(body, arrays=bits(harness.compiled(body, **options)), **options)
        (tiling,) = tilings(outcome)
        assert tiling.tiles.in_registers and "cp.async" in outcome.ptx


def test_f32_in_registers_is_rounded_to_nearest():
    body = plain(64, 64, 64)
    w = np.full((64, 64), 1 + 3 * 2.0**-12, np.float32)
    options = in_registers(body, "sm_90a", "tma")[0]
    outcome = harness.check(body, arrays=[np.eye(64, dtype=np.float32), w], rtol=1e-3, **options)
    assert (outcome.results[0] == 1 + 2.0**-10).all()


@pytest.mark.parametrize(
    ("body", "arch"),
    [
        (widened(16, 512, 512, "f32"), "sm_90a"),
        (widened(16, 512, 512, "f32", k_minor=True), "sm_80"),
        (widened(80, 256, 256, "f32", "f8e4m3fn"), "sm_90a"),
        (scaled(16, 512, 512, "f32"), "sm_90a"),
        (scaled(16, 512, 512, "f32"), "sm_80"),
    ],
    ids=["s8", "s8 along k", "many rows", "scaled", "scaled on Ampere"],
)
def test_f32_activations_keep_all_their_bits(body, arch):
    options = {"arch": arch, "multiprocessors": 1}
    arrays = bits(harness.compiled(body, **options))
    generator = np.random.default_rng(1)
    # With one term in each sum, nothing depends on their order.
    arrays[0] = (np.eye(*arrays[0].shape) * generator.normal(size=arrays[0].shape)).astype(np.float32)
    arrays[0][0, 0], arrays[0][1, 1] = np.inf, np.finfo(np.float32).max / 1024
    arrays[2:] = [generator.normal(size=scale.shape).astype(np.float32) for scale in arrays[2:]]
    if len(arrays) == 3:
        arrays[0][0, 0] = 1
    outcome = harness.check(body, arrays=arrays, rtol=3e-7, **options)
    assert "tf32" not in outcome.ptx and "bf16.bf16" in outcome.ptx
    assert all(array.size != arrays[1].size for launch in outcome.launches for array in launch.shape.arrays())


@needs_ptxas
@needs_nvdisasm
@pytest.mark.parametrize(
    "body",
    [plain(4096, 4096, 4096), widened(16, 8192, 8192), nibbles(16, 8192, 8192), scaled(32, 8192, 8192, "f32")],
    ids=["f32", "s8", "s4", "pieces"],
)
def test_large_products_take_operands_from_registers_without_spills_or_slow_conversions(body):
    outcome = harness.Outcome(harness.compiled(body, arch="sm_90a"), [])
    (tiling,) = tilings(outcome)
    assert tiling.tiles.in_registers == "right"
    assert not any(re.search(r"\b(I2F|F2F)\b", sass) for sass in sass_of(outcome))


def both_transposed(m, n, k):
    return f"""
      x = f32[{k},{m}] parameter(0)
      g = f32[{k},{n}] parameter(1)
      ROOT y = f32[{m},{n}] dot(x, g), lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}}"""


def test_a_large_weight_gradient_in_f32_gets_wgmma_through_a_copy():
    large, thin = (harness.compiled(both_transposed(size, size, 8192), arch="sm_90a") for size in (4096, 256))
    assert "mma.sync" not in large.executable.ptx and large.buffers.temp_bytes == 4 * 4096 * 8192
    assert "transpose" not in harness.Outcome(thin, []).kinds


@pytest.mark.parametrize(("arch", "engine"), [("sm_80", "mma"), ("sm_90a", "tma")])
def test_operands_that_are_the_same_all_along_k(arch, engine):
    repeated = widened(16, 128, 256).replace("x = bf16[16,256] parameter(0)", "v = bf16[16] parameter(0)  x = REPEAT")
    repeated = repeated.replace("REPEAT", "bf16[16,256] broadcast(v), dimensions={0}")
    harness.check(repeated, **in_registers(repeated, arch, engine)[0])
    body = f"""x = bf16[32,256] parameter(0)  q = s32[16] parameter(1)  b = s32[16,256] broadcast(q), dimensions={{0}}
      w = bf16[16,256] convert(b)  ROOT y = f32[32,16] dot(x, w), {ACROSS}"""
    harness.check(body, arch=arch, multiprocessors=2)


@pytest.mark.parametrize(("arch", "engine"), [("sm_80", "mma"), ("sm_90a", "tma")])
def test_a_raw_tile_that_serves_every_step(arch, engine):
    body = f"""x = bf16[16,192] parameter(0)  q = s8[64,128] parameter(1)  c = bf16[64,128] convert(q)
      b = bf16[3,64,128] broadcast(c), dimensions={{1,2}}  w = bf16[192,128] reshape(b)
      ROOT y = f32[16,128] dot(x, w), {DOT}"""
    harness.check(body, **next(x for x in in_registers(body, arch, engine) if "x64 in" in x["tuned"][0][1]))
