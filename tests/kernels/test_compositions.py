"""What fuses with a product, in one kernel: folds of its rows or columns, other products, and columns that meet."""

import ml_dtypes
import numpy as np
import pytest

from hlocc.tiling.products.tiles import ranked_tiles
from tests.kernels.harness import Outcome, check, compiled
from tests.kernels.test_hopper import engine_of, needs_nvdisasm, planned, sass_of, tilings
from tests.support import needs_ptxas

NN = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"


def product(m, k, n, t="bf16"):
    return f"""x = {t}[{m},{k}] parameter(0)
        w = {t}[{k},{n}] parameter(1)
        y = f32[{m},{n}] dot(x, w), {NN}
        zero = f32[] constant(0)
        lowest = f32[] constant(-inf)
        """


def centred(m, n, t="bf16"):
    return f"""{product(m, 72, n, t)}
        top = f32[{m}] reduce(y, lowest), dimensions={{1}}, to_apply=maximum_f32
        tops = f32[{m},{n}] broadcast(top), dimensions={{0}}
        shifted = f32[{m},{n}] subtract(y, tops)
        sum = f32[{m}] reduce(shifted, zero), dimensions={{1}}, to_apply=add_f32
        """


def chain(m, k, n, width, t="bf16"):
    return f"""{product(m, k, n, t)}
        signs = f32[{m},{n}] sign(y)
        narrow = {t}[{m},{n}] convert(signs)
        v = {t}[{n},{width}] parameter(2)
        z = f32[{m},{width}] dot(narrow, v), {NN}
        """


def halves(m, heads, size):
    return f"""{product(m, 264, heads * size)}
        split = f32[{m},{heads},{size}] reshape(y)
        a = f32[{m},{heads},{size // 2}] slice(split), slice={{[0:{m}],[0:{heads}],[0:{size // 2}]}}
        b = f32[{m},{heads},{size // 2}] slice(split), slice={{[0:{m}],[0:{heads}],[{size // 2}:{size}]}}
        negated = f32[{m},{heads},{size // 2}] negate(b)
        turned = f32[{m},{heads},{size}] concatenate(negated, a), dimensions={{2}}
        """


BODIES = {
    "rows, normalised": centred(136, 72)
    + """sums = f32[136,72] broadcast(sum), dimensions={0}
        ROOT out = f32[136,72] add(shifted, sums)""",
    "rows, streamed twice": centred(136, 600),
    "rows in tf32": centred(72, 100, "f32"),
    "each head's row": product(136, 72, 120)
    + """heads = f32[136,5,24] reshape(y)
        top = f32[136,5] reduce(heads, lowest), dimensions={2}, to_apply=maximum_f32
        tops = f32[136,5,24] broadcast(top), dimensions={0,1}
        shifted = f32[136,5,24] subtract(heads, tops)
        ROOT out = bf16[136,5,24] convert(shifted)""",
    "columns, and the product": product(192, 72, 136)
    + """kept = bf16[192,136] convert(y)
        parts = f32[6,32,136] reshape(y)
        sum = f32[6,136] reduce(parts, zero), dimensions={1}, to_apply=add_f32
        ROOT both = (bf16[192,136], f32[6,136]) tuple(kept, sum)""",
    "a streamed chain": chain(136, 40, 600, 72),
    "a chain in tf32": chain(72, 24, 200, 40, "f32"),
    "a chain with a long k": chain(136, 328, 264, 40),
    "a chain of three": chain(136, 64, 64, 48)
    + f"""again = bf16[136,48] convert(z)
        u = bf16[48,24] parameter(3)
        ROOT out = f32[136,24] dot(again, u), {NN}""",
    "a chain that ends in a vector": product(136, 40, 200)
    + f"""v = f32[200] parameter(2)
        ROOT out = f32[136] dot(y, v), {NN}""",
    "a short product before a long one": product(136, 64, 128)
    + f"""p = bf16[136,328] parameter(2)
        q = bf16[328,128] parameter(3)
        other = f32[136,128] dot(p, q), {NN}
        ROOT out = f32[136,128] maximum(y, other)""",
    "products of different depths": product(136, 264, 72)
    + f"""p = bf16[136,328] parameter(2)
        q = bf16[328,72] parameter(3)
        other = f32[136,72] dot(p, q), {NN}
        ROOT out = f32[136,72] maximum(y, other)""",
    "a rotation of halves": halves(136, 5, 64),
    "a rotation beside the product": halves(136, 3, 96) + "ROOT out = f32[136,3,96] add(turned, split)",
    "three sections": product(136, 264, 384)
    + """a = f32[136,128] slice(y), slice={[0:136],[0:128]}
        b = f32[136,128] slice(y), slice={[0:136],[128:256]}
        c = f32[136,128] slice(y), slice={[0:136],[256:384]}
        ab = f32[136,128] multiply(a, b)
        ROOT out = f32[136,128] subtract(ab, c)""",
}


@pytest.mark.parametrize("name", BODIES)
def test_it_is_one_kernel_on_ampere(name):
    outcome = check(BODIES[name], multiprocessors=1)
    assert len(outcome.launches) == len(tilings(outcome)) == 1


@pytest.mark.parametrize("name", BODIES)
def test_it_is_one_kernel_with_each_way_that_hopper_has(name):
    outcome = planned(BODIES[name])
    (tiling,) = tilings(outcome)
    best = {engine_of(x): x for x in reversed(ranked_tiles(tiling.problem, outcome.compilation.options.target))}
    for engine in best.keys() - {"mma"} or best:
        forced = ((str(tiling.problem), str(best[engine])),)
        check(BODIES[name], arch="sm_90a", multiprocessors=1, tiles=forced)
    assert len(outcome.launches) == 1


@pytest.mark.parametrize(
    "body",
    [
        centred(136, 264) + "ROOT both = (f32[136,264], f32[136]) tuple(shifted, sum)",  # No tile has a whole row.
        chain(136, 64, 64, 264),  # The first product would be repeated.
        product(136, 64, 72) + "ROOT all = f32[] reduce(y, zero), dimensions={0,1}, to_apply=add_f32",
    ],
)
def test_near_misses_stay_apart(body):
    assert len(check(body, multiprocessors=1).launches) > 1


@needs_ptxas
@needs_nvdisasm
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(
    "body",
    [
        centred(32768, 256)
        + "s = f32[32768,256] broadcast(sum), dimensions={0}\n ROOT o = f32[32768,256] divide(shifted, s)",
        centred(32768, 4096),
        chain(32768, 128, 4096, 128),
    ],
    ids=["kept", "streamed", "chain"],
)
def test_the_widest_tiles_do_not_spill(body, arch):
    assert sass_of(Outcome(compiled(body, arch=arch), []))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("shift", ["top", "guarded"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_long_logsumexp_takes_one_pass_and_keeps_its_special_values(arch, shift, has_bias):
    body = f"""{product(72, 40, 600)}
        bias = f32[72,600] parameter(2)
        logits = f32[72,600] {"add(y, bias)" if has_bias else "copy(y)"}
        top = f32[72] reduce(logits, lowest), dimensions={{1}}, to_apply=maximum_f32
        finite = pred[72] is-finite(top)
        zeros = f32[72] broadcast(zero), dimensions={{}}
        guarded = f32[72] select(finite, top, zeros)
        shifts = f32[72,600] broadcast({shift}), dimensions={{0}}
        shifted = f32[72,600] subtract(logits, shifts)
        weights = f32[72,600] exponential(shifted)
        sum = f32[72] reduce(weights, zero), dimensions={{1}}, to_apply=add_f32
        ROOT both = (f32[72], f32[72]) tuple(top, sum)"""
    numbers = np.random.default_rng(0)
    x, w = (numbers.integers(-2, 3, dims).astype(ml_dtypes.bfloat16) for dims in ((72, 40), (40, 600)))
    x[0] *= 1024
    x[1, 0] = np.nan
    bias = numbers.normal(size=(72, 600)).astype(np.float32)
    bias[2], bias[3, :590], bias[4], bias[5, 300], bias[6, 599] = -np.inf, -np.inf, -3.4e38, np.inf, np.nan
    bias[7, 1], bias[7, 400] = np.inf, np.nan
    (tiling,) = tilings(check(body, arrays=[x, w, bias], rtol=1e-5, arch=arch, multiprocessors=1))
    assert tiling.problem.passes == 1
