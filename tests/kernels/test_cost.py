"""The cost model, where its answer can be known without a GPU."""

from dataclasses import replace
from itertools import pairwise, product

import pytest

from hlocc.compiler import Compilation
from hlocc.lowering.launches import kernel_fusions, launch_totals
from hlocc.options import Options
from hlocc.target import TARGETS
from hlocc.tiling.plan import plan_alike
from hlocc.tiling.products.tiles import best_tiles, ranked_tiles
from hlocc.tiling.tuning import products_of
from tests.fuzz.products import generate
from tests.kernels.harness import check, compiled

SIZES = (8, 64, 200, 512, 768, 1024, 1920, 2048, 3072, 4096, 8192)


def price(m, n, k, arch="sm_90a", dtype="bf16", prologue="copy(x)"):
    body = f"""x = {dtype}[{m},{k}] parameter(0)
        y = {dtype}[{m},{k}] parameter(2)
        a = {dtype}[{m},{k}] {prologue}
        b = {dtype}[{k},{n}] parameter(1)
        ROOT c = {dtype}[{m},{n}] dot(a, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"""
    compilation = compiled(body, arch=arch)
    return launch_totals(compilation.schedule, compilation.options)["cost_model_us"]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("growing", range(3))
def test_no_product_is_priced_above_a_larger_one(arch, growing):
    for others in product((64, 2048), (512, 4096)):
        shapes = [(*others[:growing], size, *others[growing:]) for size in SIZES]
        prices = [(price(*shape, arch), shape) for shape in shapes]
        assert [pair for pair in pairwise(prices) if pair[0][0] > pair[1][0]] == []


@pytest.mark.parametrize(("size", "published_us"), [(4096, 190), (6144, 626), (8192, 1378)])
def test_large_products_are_priced_near_cublas(size, published_us):
    """docs/internals/cost-model.md has the sources."""
    assert 0.95 < price(size, size, size) / published_us < 1.1


def test_a_prologue_that_loses_tma_is_not_fused_into_a_large_product():
    assert price(4096, 4096, 4096, prologue="add(x, y)") > price(4096, 4096, 4096) + 20


@pytest.mark.parametrize("multiprocessors", [1, 132])
def test_the_quick_search_finds_the_first_of_the_ranking(multiprocessors):
    options = Options(TARGETS["sm_90a"].with_multiprocessors(multiprocessors))
    fusions = [x for seed in range(30) for x in kernel_fusions(Compilation(generate(seed).module, options).schedule)]
    problems = [tiling.problem for fusion in fusions for tiling in products_of(plan_alike(fusion, options).schedule)]
    for problem in [*problems, *(replace(problem, batch=7, m=4096) for problem in problems)]:
        assert best_tiles(problem, options.target)[0] == ranked_tiles(problem, options.target)[0]
    assert len(problems) >= 20


@pytest.mark.parametrize("width", [8, 12, 16])
def test_a_deep_chain_of_narrow_products_is_not_nested_without_end(width):
    """A thread that folds alone computes the layer before once for each trip of its loop."""

    def instructions(depth):
        lines = [f"x0 = s32[64,{width}] parameter(0)", f"w = s32[{width},{width}] parameter(1)"]
        for i in range(depth):
            lines.append(f"y{i} = s32[64,{width}] dot(x{i}, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}")
            lines.append(f"x{i + 1} = s32[64,{width}] abs(y{i})")
        return check("\n".join(lines)).total("instructions")

    assert instructions(9) < 6 * instructions(3)


@pytest.mark.parametrize(("tokens", "model", "hidden"), [(8192, 2048, 8192), (4096, 5120, 13824)])
def test_a_large_gated_pair_is_one_launch(tokens, model, hidden):
    """Apart, the two products are priced almost the same, and need a temporary of the result's size."""
    body = f"""x = bf16[{tokens},{model}] parameter(0)
        up = bf16[{model},{hidden}] parameter(1)
        gate = bf16[{model},{hidden}] parameter(2)
        a = dot(x, up), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
        b = dot(x, gate), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
        opening = logistic(b)
        silu = multiply(b, opening)
        ROOT y = multiply(a, silu)"""
    assert compiled(body, arch="sm_90a").stats["launches"] == 1
