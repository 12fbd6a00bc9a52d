from contextlib import nullcontext

import numpy as np
import pytest

from hlocc.options import Options
from hlocc.tiling.plan import plan
from hlocc.tiling.region import Region
from hlocc.tiling.schedule import Refusal
from tests.kernels.harness import check, compiled

RESULTS = {"bf16": "f32", "f16": "f16", "f32": "f32", "s8": "s32", "f8e4m3fn": "f32", "f64": "f64", "c64": "c64"}


def matmul(dtype, m, k, n, turned=(False, False), more=""):
    a, b = (k, m) if turned[0] else (m, k), (n, k) if turned[1] else (k, n)
    return f"""a = {dtype}[{a[0]},{a[1]}] parameter(0)
        b = {dtype}[{b[0]},{b[1]}] parameter(1)
        c = {RESULTS[dtype]}[{m},{n}] dot(a, b),
            lhs_contracting_dims={{{int(not turned[0])}}}, rhs_contracting_dims={{{int(turned[1])}}}{more}"""


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
@pytest.mark.parametrize("turned", [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("multiprocessors", [1, 100])
def test_aligned_operands_are_copied_asynchronously_without_conflicts(dtype, turned, multiprocessors):
    outcome = check(matmul(dtype, 136, 328, 264, turned), multiprocessors=multiprocessors)
    assert outcome.kinds == ["matmul"]
    assert "cp.async.cg" in outcome.ptx and "ld.global" not in outcome.ptx
    assert outcome.total("tensor_flops") >= 2 * 136 * 328 * 264
    assert outcome.total("bank_conflicts") == 0


@pytest.mark.parametrize("dtype", ["bf16", "f16", "f32", "s8", "f8e4m3fn"])
@pytest.mark.parametrize(("m", "k", "n"), [(97, 131, 75), (2, 9, 8), (130, 70, 6)])
def test_any_shape_runs_on_tensor_cores(dtype, m, k, n):
    assert check(matmul(dtype, m, k, n), multiprocessors=2).kinds == ["matmul"]


@pytest.mark.parametrize(
    ("dtype", "more", "options"),
    [
        ("c64", "", {"tf32": False}),
        ("c64", ", operand_precision={highest,highest}", {}),
        ("f32", ", operand_precision={highest,highest}", {}),
        ("f32", ", algorithm=dot_f32_f32_f32", {}),
        ("f32", "", {"tf32": False}),
    ],
)
def test_full_precision_takes_the_fma_path(dtype, more, options):
    outcome = check(matmul(dtype, 130, 36, 140, more=more), multiprocessors=1, **options)
    assert outcome.kinds == ["FMA matmul"]
    assert outcome.total("tensor_flops") == 0


def test_a_byte_widened_inside_the_fusion_forbids_tf32():
    compilation = compiled("""a = f32[16,64] parameter(0)
        b = s8[64,32] parameter(1)
        wide = f32[64,32] convert(b)
        ROOT c = f32[16,32] dot(a, wide), lhs_contracting_dims={1}, rhs_contracting_dims={0}""")
    a, b, wide, c = compilation.module.entry.instructions
    fused, alone = Region((wide, c), (a, b), (c,)), Region((c,), (a, wide), (c,))
    assert [plan(region, compilation.options).parts[0].title for region in (fused, alone)] == ["FMA matmul", "matmul"]


def test_what_lies_past_the_end_of_k_is_zero_even_after_a_prologue():
    outcome = check("""a = bf16[20,41] parameter(0)
        b = s8[41,48] parameter(1)
        three = bf16[] constant(3)
        threes = bf16[20,41] broadcast(three), dimensions={}
        shifted = bf16[20,41] add(a, threes)
        wide = bf16[41,48] convert(b)
        more = bf16[41,48] broadcast(three), dimensions={}
        raised = bf16[41,48] add(wide, more)
        ROOT c = f32[20,48] dot(shifted, raised), lhs_contracting_dims={1}, rhs_contracting_dims={0}""")
    assert outcome.kinds == ["matmul"]


def test_an_epilogue_can_add_transpose_and_write_twice():
    outcome = check("""a = bf16[3,40,64] parameter(0)
        b = bf16[3,64,24] parameter(1)
        bias = f32[24] parameter(2)
        c = f32[3,40,24] dot(a, b), lhs_batch_dims={0}, rhs_batch_dims={0},
            lhs_contracting_dims={2}, rhs_contracting_dims={1}
        biases = f32[3,40,24] broadcast(bias), dimensions={2}
        y = f32[3,40,24] add(c, biases)
        square = f32[3,40,24] multiply(y, c)
        turned = f32[24,3,40] transpose(square), dimensions={2,0,1}
        ROOT both = (f32[24,3,40], f32[3,40,24]) tuple(turned, y)""")
    assert outcome.kinds == ["matmul"]


@pytest.mark.parametrize("hidden", [36, 64])
def test_gates_of_one_product_meet_in_its_epilogue(hidden):
    outcome = check(f"""x = f32[24,40] parameter(0)
        gate = f32[40,{hidden}] parameter(1)
        up = f32[40,{hidden}] parameter(2)
        a = f32[24,{hidden}] dot(x, gate), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
        b = f32[24,{hidden}] dot(x, up), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
        ROOT y = f32[24,{hidden}] multiply(a, b)""")
    assert outcome.kinds == ["matmul"]


@pytest.mark.parametrize("dtype", ["f16", "f32", "f64"])
@pytest.mark.parametrize("turned", [(False, False), (True, True)])
@pytest.mark.parametrize("product", ["multiply(c, scale)", "multiply(scale, c)"])
def test_a_scaled_dot_is_one_launch(dtype, turned, product):
    outcome = check(f"""{matmul(dtype, 33, 24, 40, turned)}
        alpha = {dtype}[] constant(0.25)
        copied = {dtype}[] copy(alpha)
        scale = {dtype}[33,40] broadcast(copied), dimensions={{}}
        ROOT y = {dtype}[33,40] {product}""")
    assert len(outcome.launches) == 1


@pytest.mark.parametrize(("m", "k", "n"), [(8, 4096, 64), (5, 4099, 33), (1, 8192, 40)])
def test_a_skinny_product_splits_k(m, k, n):
    first, _ = check(matmul("bf16", m, k, n)).schedules
    assert first.blocks >= 8


@pytest.mark.parametrize(("turned", "kind"), [(True, "row reduction"), (False, "column reduction")])
def test_a_matrix_times_a_vector_is_a_reduction(turned, kind):
    assert check(matmul("f32", 1, 200, 72, (False, turned))).kinds == [kind]


@pytest.mark.parametrize(
    ("image", "kernel", "result", "attributes"),
    [
        ("2,9,11,16", "3,3,16,24", "2,5,6,24", "window={size=3x3 stride=2x2 pad=1_1x1_1}, dim_labels=b01f_01io->b01f"),
        ("2,3,9,11", "10,3,3,3", "2,10,9,11", "window={size=3x3 pad=1_1x1_1}, dim_labels=bf01_oi01->bf01"),
        ("2,7,8", "3,8,8", "2,11,8",
         "window={size=3 pad=2_0 lhs_dilate=2 rhs_dilate=2 rhs_reversal=1}, dim_labels=b0f_0io->b0f"),
        ("2,12,16", "3,8,12", "2,10,12", "window={size=3}, dim_labels=b0f_0io->b0f, feature_group_count=2"),
        ("4,12,8", "3,8,12", "2,10,12", "window={size=3}, dim_labels=b0f_0io->b0f, batch_group_count=2"),
    ],
)  # fmt: skip
def test_a_convolution_is_an_implicit_matmul(image, kernel, result, attributes):
    outcome = check(
        f"""x = bf16[{image}] parameter(0)
        w = bf16[{kernel}] parameter(1)
        ROOT y = f32[{result}] convolution(x, w), {attributes}""",
        disabled_passes=("convolutions",),
    )
    assert outcome.kinds == ["matmul"]


def test_an_infinity_in_one_row_stays_there():
    a, b = np.ones((20, 13), np.float32), np.ones((13, 9), np.float32)
    a[3, 12] = b[12, 8] = np.inf
    check(matmul("f32", 20, 13, 9), arrays=[a, b])


@pytest.mark.parametrize(("columns", "is_refused"), [(256, False), (264, True)])
def test_a_fold_in_an_operand_is_refused_if_several_tiles_would_repeat_it(columns, is_refused):
    module = compiled(f"""
        x = f32[64,64,2] parameter(0)
        w = f32[64,{columns}] parameter(1)
        zero = f32[] constant(0)
        pooled = reduce(x, zero), dimensions={{2}}, to_apply=add_f32
        ROOT y = dot(pooled, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}""").module
    region = Region.of_nodes(tuple(x for x in module.entry.instructions if x.name not in ("x", "w")))
    with pytest.raises(Refusal, match="'pooled' would be computed again") if is_refused else nullcontext():
        assert [part.title for part in plan(region, Options()).parts] == ["matmul"]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_a_prologue_too_heavy_for_any_tile_gets_a_kernel_of_its_own(arch):
    wide = [f"p{i} = s64[32,24] parameter({i})" for i in range(4)]
    sums = [f"s{i} = s64[32,24] add({f's{i - 1}' if i > 1 else 'p0'}, p{i})" for i in range(1, 4)]
    last = """a = s8[32,24] convert(s3)
        b = s8[32,16] parameter(4)
        ROOT c = s32[24,16] dot(a, b), lhs_contracting_dims={0}, rhs_contracting_dims={0}"""
    assert check("\n".join([*wide, *sums, last]), arch=arch).kinds == ["loop", "matmul"]
