"""The rewritten convolutions' kernels, under the sanitizer."""

import pytest

from hlocc.ir.dtypes import DType
from hlocc.ir.ops import Op
from hlocc.ir.printer import format_module
from tests.convolutions.support import inputs_of, module_of, random_convolution
from tests.kernels.harness import Outcome, check, compiled


def check_node(node, seed, special, **options):
    text = format_module(module_of(node.operands, node))
    body = text[text.index("{\n", text.index("ENTRY")) + 1 : text.rindex("}")]
    return check(body, arrays=inputs_of(node.operands, seed, special), **options)


def tilings(outcome):
    return [part.tiling for schedule in outcome.schedules for part in schedule.parts if part.tiling]


@pytest.mark.parametrize("seed", range(10))
def test_random_convolutions_on_tensor_cores(seed):
    node = random_convolution(seed, lengths=12, channels=(3, 8, 16), dtype=DType.BF16)
    check_node(node, seed, special=(0,), arch=("sm_80", "sm_90a")[seed % 2], multiprocessors=2)


@pytest.mark.parametrize("seed", range(10, 20))
def test_random_convolutions_by_fma_skip_padding_and_holes(seed):
    check_node(random_convolution(seed, taps=9, lengths=14), seed, special=(seed % 2,), tf32=False)


def test_an_infinite_weight_meets_no_hole_on_tensor_cores():
    body = """x = bf16[4,5,5,16] parameter(0)
        w = bf16[3,3,16,8] parameter(1)
        ROOT y = f32[4,7,7,8] convolution(x, w), window={size=3x3 lhs_dilate=2x2}, dim_labels=b01f_01io->b01f"""
    assert tilings(check(body, arrays=inputs_of(compiled(body).module.entry.parameters, 0, special=(1,))))


def test_three_channels_are_copied_as_four():
    body = """x = bf16[{0},32,32,3] parameter(0)
        w = bf16[7,7,3,64] parameter(1)
        ROOT y = f32[{0},16,16,64] convolution(x, w), window={{size=7x7 stride=2x2 pad=3_3x3_3}},
            dim_labels=b01f_01io->b01f"""
    (tiling,) = tilings(check(body.format(2), arch="sm_90a", multiprocessors=1))
    assert list(map(str, tiling.problem.feeds)) == ["k4", "mn8"]


def test_a_network_with_channels_first_is_transposed_only_at_its_ends():
    attributes = "window={size=3x3 pad=1_1x1_1}, dim_labels=bf01_oi01->bf01"
    body = f"""x = bf16[2,32,8,8] parameter(0)
        w = bf16[32,32,3,3] parameter(1)
        bias = bf16[32] parameter(2)
        a = bf16[2,32,8,8] convolution(x, w), {attributes}
        wide = bf16[2,32,8,8] broadcast(bias), dimensions={{1}}
        b = minimum(a, wide)
        low = bf16[] constant(-4)
        c = reduce-window(b, low), window={{size=1x1x2x2 stride=1x1x2x2}}, to_apply=maximum_bf16
        d = concatenate(c, c), dimensions={{0}}
        e = f32[4,32,4,4] convolution(d, w), {attributes}
        zero = f32[] constant(0)
        mean = reduce(e, zero), dimensions={{2,3}}, to_apply=add_f32
        ROOT both = tuple(e, mean)"""
    check(body, multiprocessors=1)
    nodes = compiled(body, multiprocessors=1, passes=("convolutions",)).hlo().entry.instructions
    assert [node.shape.dims for node in nodes if node.op is Op.TRANSPOSE] == [
        (2, 8, 8, 32),
        (32, 3, 3, 32),
        (4, 32, 4, 4),
    ]


def filter_gradient(images, side, inputs, outputs):
    return f"""x = bf16[{images},{side},{side},{inputs}] parameter(0)
        g = bf16[{images},{side},{side},{outputs}] parameter(1)
        ROOT y = f32[3,3,{inputs},{outputs}] convolution(x, g), window={{size={side}x{side} pad=1_1x1_1}},
            dim_labels=f01b_i01o->01bf"""


@pytest.mark.parametrize("images", [1, 2, 64])
def test_a_filter_gradient_fills_the_gpu(images):
    (tiling,) = tilings(Outcome(compiled(filter_gradient(images, 112, 64, 64), arch="sm_90a"), []))
    assert tiling.blocks >= (120 if images == 64 else 72)  # With fewer images, the cache is the limit.
    assert tiling.tiles.by_tma or images < 64  # One pixel of many images is a box.


@pytest.mark.parametrize(("images", "side"), [(1, 64), (64, 8)])
def test_a_filter_gradient_is_cut_along_its_window(images, side):
    (tiling,) = tilings(check(filter_gradient(images, side, 8, 8), arch="sm_90a"))
    assert tiling.problem.batch > 1


@pytest.mark.parametrize(("fill", "is_copied"), [("0", True), ("-0", False), ("1", False)])
def test_an_operand_padded_with_zeros_is_copied(fill, is_copied):
    outcome = check(f"""x = bf16[24,40] parameter(0)
        w = bf16[64,16] parameter(1)
        fill = bf16[] constant({fill})
        wide = pad(x, fill), padding=3_5x8_16
        ROOT y = f32[32,16] dot(wide, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}""")
    assert [tiling.problem.feeds[0].direct for tiling in tilings(outcome)] == [is_copied]


@pytest.mark.parametrize(
    "starts", ["s32[5] iota(), iota_dimension=0", "s32[9] iota(), iota_dimension=0", "s8[200] iota(), iota_dimension=0"]
)
def test_starts_from_an_iota_are_still_clamped(starts):
    length = 210 if "s8" in starts else 8
    check(f"""x = f32[{length}] parameter(0)
        i = {starts}
        ROOT y = gather(x, i), offset_dims={{1}}, collapsed_slice_dims={{}}, start_index_map={{0}},
            index_vector_dim=1, slice_sizes={{4}}""")
