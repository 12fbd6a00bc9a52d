"""Kernels in which a thread takes neighbouring windows. They skip padding, as the reference does."""

import random

import pytest

from hlocc.ir.attrs import WindowDim
from hlocc.reference.windows import window_counts
from tests.convolutions.support import inputs_of
from tests.kernels.harness import Outcome, check, compiled

LAYOUTS = {"b01f_01io->b01f": (0, 2, 3, 1), "bf01_oi01->bf01": (0, 1, 2, 3)}


def check_window(body, seed=0, special=(0, 1), **options):
    arrays = inputs_of(compiled(body).module.entry.parameters, seed, special)
    return check(body, arrays=arrays, multiprocessors=1, tf32=False, **options)


def is_staged(outcome):
    return outcome.schedules[-1].shared_bytes > 0


def random_window(draw, sizes, taps):
    """The text of a window that overlaps along the last of the sizes."""
    while True:
        dims = [
            WindowDim(
                draw.randint(*span),
                stride=draw.choice((1, 1, 1, 2, 3)),
                pad_low=draw.randint(-1, span[1]),
                pad_high=draw.randint(-1, span[1]),
                window_dilation=draw.choice((1, 1, 1, 2)),
                reversed=draw.random() < 0.3,
            )
            for span in taps
        ]
        if all(window_counts(dims, sizes)):
            break
    fields = {
        "size": [dim.size for dim in dims],
        "stride": [dim.stride for dim in dims],
        "pad": [f"{dim.pad_low}_{dim.pad_high}" for dim in dims],
        "rhs_dilate": [dim.window_dilation for dim in dims],
        "rhs_reversal": [int(dim.reversed) for dim in dims],
    }
    return fields["size"], " ".join(f"{key}={'x'.join(map(str, values))}" for key, values in fields.items())


def random_filter(seed, long):
    draw = random.Random(seed)
    labels = "bf01_oi01->bf01" if long else draw.choice(list(LAYOUTS))
    groups, inputs, dtype = draw.choice((1, 2) if long else (6, 8)), draw.choice((1, 1, 2)), draw.choice(("f32", "f64"))
    dtype = "bf16" if seed % 3 == 0 else dtype
    sizes = (draw.randint(1, 2), draw.randint(1200, 1500)) if long else (draw.randint(7, 9), draw.randint(24, 48))
    (height, width), window = random_window(draw, sizes, [(1, 2), (17, 70)] if long else [(1, 4), (4, 20)])
    image = [(2, groups * inputs, *sizes)[d] for d in LAYOUTS[labels]]
    weights = [height, width, inputs, groups] if labels.startswith("b01f") else [groups, inputs, height, width]
    return f"""x = {dtype}{image} parameter(0)
        w = {dtype}{weights} parameter(1)
        y = convolution(x, w), window={{{window}}}, dim_labels={labels}, feature_group_count={groups}
        ROOT z = negate(y)"""


@pytest.mark.parametrize("long", [False, True])
def test_random_filters(long):
    outcomes = [check_window(random_filter(seed, long), seed, special=(seed % 2,)) for seed in range(6)]
    assert sum(x.kinds[-1] == "sliding window" and is_staged(x) == long for x in outcomes) >= 4


def test_a_very_long_filter_is_staged_in_pieces():
    outcome = check_window(
        """x = f64[1,1,900] parameter(0)
        w = f64[1,1,601] parameter(1)
        turned = reverse(w), dimensions={2}
        doubled = add(x, x)
        ROOT y = convolution(doubled, turned), window={size=601 pad=100_101}, dim_labels=bf0_oi0->bf0""",
        special=(),
    )
    assert is_staged(outcome) and outcome.schedules[-1].shared_bytes < 8 * (2 * 601 + 512)


@pytest.mark.parametrize(
    ("dims", "window", "staged"),
    [("3,801", "size=1x40 pad=0_0x39_0", True), ("9,22,8", "size=3x5x1 pad=1_1x2_2x0_0", False)],
)
def test_a_moving_maximum_and_its_place(dims, window, staged):
    first_maximum = """first {
        a = f32[] parameter(0)  i = s32[] parameter(1)  b = f32[] parameter(2)  j = s32[] parameter(3)
        more = compare(a, b), direction=GT  same = compare(a, b), direction=EQ  earlier = compare(i, j), direction=LT
        tie = and(same, earlier)  wins = or(more, tie)
        value = select(wins, a, b)  place = select(wins, i, j)
        ROOT both = tuple(value, place)
    }"""
    body = f"""x = f32[{dims}] parameter(0)
        places = s32[{dims}] iota(), iota_dimension=1
        low = f32[] constant(-inf)
        none = s32[] constant(-1)
        ROOT y = reduce-window(x, places, low, none), window={{{window}}}, to_apply=first"""
    outcome = check(body, before=first_maximum, multiprocessors=1)
    assert (outcome.kinds, is_staged(outcome)) == (["sliding window"], staged)


def test_windows_that_do_not_overlap_are_a_loop():
    body = """x = f32[64,64,64] parameter(0)
        zero = f32[] constant(0)
        ROOT y = reduce-window(x, zero), window={size=2x2x1 stride=2x2x1}, to_apply=add_f32"""
    assert Outcome(compiled(body, multiprocessors=1), []).kinds == ["loop"]


@pytest.mark.parametrize(
    ("image", "gradient", "window", "labels"),
    [
        ("2,21,19,12", "2,21,19,12", "size=21x19 pad=1_1x2_2", "f01b_i01o->01bf"),
        ("3,24,24,8", "3,12,12,8", "size=12x12 pad=1_0x3_2 rhs_dilate=2x2", "f01b_i01o->01bf"),
        ("1,1203,40", "1,1203,40", "size=1203 pad=3_0", "f0b_i0o->0bf"),
    ],
)
def test_a_team_shares_the_window_of_a_depthwise_gradient(image, gradient, window, labels):
    body = f"""x = f32[{image}] parameter(0)
        g = f32[{gradient}] parameter(1)
        ROOT y = convolution(x, g), window={{{window}}}, dim_labels={labels},
            batch_group_count={image.split(",")[-1]}"""
    outcome = check_window(body, special=(1,), disabled_passes=("split-folds",))
    assert outcome.kinds == ["sliding window"] and "bar.sync" in outcome.ptx
    check(body, multiprocessors=16)


@pytest.mark.parametrize("images", [1, 8, 64])
def test_a_depthwise_gradient_reads_its_operands_where_they_lie(images):
    body = f"""x = bf16[{images},112,112,96] parameter(0)
        g = bf16[{images},112,112,96] parameter(1)
        ROOT y = convolution(x, g), window={{size=112x112 pad=1_1x1_1}}, dim_labels=f01b_i01o->01bf,
            batch_group_count=96"""
    outcome = Outcome(compiled(body, arch="sm_90a"), [])
    assert len(outcome.kinds) == 2 and "sliding window" in outcome.kinds[0]
    assert outcome.schedules[0].blocks >= 100


def test_small_groups_stay_off_the_tensor_cores():
    body = """x = bf16[2,9,14,16] parameter(0)
        w = bf16[3,3,4,16] parameter(1)
        ROOT y = f32[2,9,14,16] convolution(x, w), window={size=3x3 pad=1_1x1_1}, dim_labels=b01f_01io->b01f,
            feature_group_count=4"""
    assert check_window(body).kinds == ["sliding window"]
