"""Each rewrite gives what the reference gives, infinities and NaN included."""

from dataclasses import replace

import pytest

from hlocc.ir.graph import post_order
from hlocc.ir.ops import Op
from hlocc.options import TIMED, Options
from hlocc.passes.convolutions.channels import ChannelsLast
from hlocc.passes.convolutions.parts import split_by_features, split_convolution
from hlocc.passes.convolutions.phases import by_phases
from hlocc.tiling.metrics import flops
from hlocc.tiling.tuning import summary
from tests.convolutions.support import assert_same, random_convolution
from tests.kernels.harness import compiled

SEEDS = range(150)


def convolutions(root):
    inside = post_order([root], lambda node: (*node.operands, *(callee.root for callee in node.calls)))
    return [node for node in inside if node.op is Op.CONVOLUTION]


def test_phases_leave_no_holes():
    rewritten = 0
    for seed in SEEDS:
        node = random_convolution(seed)
        if replacement := by_phases(node):
            rewritten += 1
            assert all(dim.base_dilation == 1 for x in convolutions(replacement) for dim in x.attrs.window)
            assert_same(node, replacement, seed)
    assert rewritten > len(SEEDS) // 2


@pytest.mark.parametrize("multiplies_padding", [False, True])
def test_parts_add_up_to_the_whole(multiplies_padding):
    cut_windows = 0
    for seed in SEEDS:
        node = random_convolution(seed, taps=20, lengths=24, channels=(1, 2, 5), holes=(1, 1, 1, 2))
        if found := split_convolution(node, 2 + seed % 9, multiplies_padding):
            cut_windows += found[0].attrs.window != node.attrs.window
            assert_same(node, found[1], seed, special=(0,) if multiplies_padding else (0, 1))
    assert cut_windows >= 10


@pytest.mark.parametrize("tf32", [False, True])
def test_channels_go_last_and_are_padded(monkeypatch, tf32):
    monkeypatch.setattr(ChannelsLast, "_pays", lambda *_: True)
    padded = 0
    for seed in SEEDS:
        node = random_convolution(seed, lengths=20, channels=(1, 3, 7), holes=(1, 1, 2))
        if replacement := ChannelsLast(Options(tf32=tf32)).rewrite(node):
            (new,) = convolutions(replacement)
            padded += new.operands[0].shape.size > node.operands[0].shape.size
            assert new.operands[0].shape.rank - 1 in new.attrs.dim_labels.lhs[:2]
            assert_same(node, replacement, seed, special=(0,) if tf32 else (0, 1))  # Tensor cores multiply padding.
    assert padded >= 10


@pytest.mark.parametrize(
    ("taps", "window", "side", "launches"),
    [
        (4, "size=4x4 pad=3_3x3_3 lhs_dilate=4x4", 64, 2),
        (2, "size=2x2 pad=1_1x1_1 lhs_dilate=2x2", 32, 1),
        (3, "size=3x3 pad=1_2x1_2 lhs_dilate=2x2", 32, 5),
        (1, "size=1x1 pad=0_1x0_1 lhs_dilate=2x2", 32, 2),
    ],
)
def test_each_element_meets_each_tap_once(taps, window, side, launches):
    compilation = compiled(f"""x = bf16[16,16,16,64] parameter(0)
        w = bf16[{taps},{taps},64,64] parameter(1)
        ROOT y = bf16[16,{side},{side},64] convolution(x, w), window={{{window}}}, dim_labels=b01f_01io->b01f""")
    nodes = compilation.optimised.entry.instructions
    assert sum(map(flops, nodes)) == 2 * 16**3 * 64 * 64 * taps**2
    assert sum(node.op is Op.FUSION for node in nodes) <= launches


def test_a_convolution_stays_as_a_tuning_record_has_timed_it():
    compilation = compiled("""x = bf16[64,32,32,3] parameter(0)
        g = bf16[64,32,32,64] parameter(1)
        ROOT y = bf16[3,3,3,64] convolution(x, g), window={size=32x32 pad=1_1x1_1}, dim_labels=f01b_i01o->01bf""")

    def summaries(compilation):
        return [summary(node) for node in convolutions(compilation.optimised.entry.root)]

    whole = compilation.module.entry.root
    for timed in (whole, split_by_features(whole, 16)[0]):
        options = replace(compilation.options, tuned=((summary(timed), TIMED),))
        assert summaries(replace(compilation, options=options)) == [summary(timed)] != summaries(compilation)
