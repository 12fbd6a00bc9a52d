import re
import sys

import numpy as np
import pytest

from hlocc.ir.dtypes import DTYPES
from tests.kernels.harness import check, compiled


@pytest.mark.parametrize("dtype", ["s8", "bf16", "f32", "f64", "c64", "c128"])
@pytest.mark.parametrize("columns", [250, 256])
def test_a_broadcast_and_two_outputs_are_one_loop(dtype, columns):
    t = f"{dtype}[136,{columns}]"
    outcome = check(
        f"""x = {t} parameter(0)
        b = {dtype}[{columns}] parameter(1)
        wide = {t} broadcast(b), dimensions={{1}}
        sum = {t} add(x, wide)
        product = {t} multiply(sum, x)
        ROOT both = ({t}, {t}) tuple(sum, product)""",
        multiprocessors=1,
    )
    assert outcome.kinds == ["loop"]
    assert "ld.global.nc.v4.b32" in outcome.ptx or "ld.global.v4.b32" in outcome.ptx
    assert "st.global.v4.b32" in outcome.ptx


def test_movements_compose_in_one_kernel():
    outcome = check("""x = f32[6,10] parameter(0)
        i = s32[] parameter(1)
        zero = f32[] constant(7)
        padded = f32[12,9] pad(x, zero), padding=2_-1_1x-3_2
        flipped = f32[12,9] reverse(padded), dimensions={0}
        other = f32[12,5] reshape(x)
        joined = f32[12,14] concatenate(flipped, other), dimensions={1}
        patch = f32[3,4] slice(x), slice={[0:6:2], [1:9:2]}
        patched = f32[12,14] dynamic-update-slice(joined, patch, i, i)
        ROOT window = f32[10,11] dynamic-slice(patched, i, i), dynamic_slice_sizes={10,11}""")
    assert len(outcome.launches) == 1


def test_unrelated_arrays_share_a_launch():
    outcome = check("""x = f32[3000] parameter(0)
        y = s32[7,5] parameter(1)
        a = f32[3000] negate(x)
        b = s32[7,5] multiply(y, y)
        ROOT both = (f32[3000], s32[7,5]) tuple(a, b)""")
    assert outcome.kinds == ["loop+loop"]


def test_an_update_in_place_writes_only_the_update():
    outcome = check("""x = f32[64,256] parameter(0)
        row = f32[1,256] parameter(1)
        i = s32[] parameter(2)
        fenced = f32[64,256] negate(x)
        fresh = f32[64,256] opt-barrier(fenced)
        doubled = f32[1,256] add(row, row)
        ROOT updated = f32[64,256] dynamic-update-slice(fresh, doubled, i, i)""")
    assert outcome.profiles[-1].global_bytes_written == 1024


def test_an_update_made_from_elsewhere_in_its_array_reads_old_values():
    check("""x = f32[40,256] parameter(0)
        i = s32[] parameter(1)
        fenced = f32[40,256] negate(x)
        fresh = f32[40,256] opt-barrier(fenced)
        rows = f32[36,256] slice(fresh), slice={[4:40], [0:256]}
        ROOT updated = f32[40,256] dynamic-update-slice(fresh, rows, i, i)""")


def test_indices_are_64_bits_wide_only_where_they_must_be():
    def ptx(size):
        return compiled(f"x = s8[{size}] parameter(0)\nROOT y = s8[{size}] negate(x)").executable.ptx

    wide_comparison = re.compile(r"setp\.\w+\.[su]64")
    assert wide_comparison.search(ptx(2**33 + 16))
    assert not wide_comparison.search(ptx(2**20 + 16))


def chain(first, step, length):
    """In the step, @ is the value before it and # the value after."""
    return first + "".join(step.replace("@", f"x{i}").replace("#", f"x{i + 1}") for i in range(length))


def test_a_long_chain_of_perfect_shuffles():
    step = """
        #t = f32[35,6] transpose(@), dimensions={1,0}
        #r = f32[6,35] reshape(#t)
        # = f32[6,35] negate(#r)"""
    check(chain("x0 = f32[6,35] parameter(0)", step, 150))


@pytest.mark.parametrize("operands", ["table, @", "@, table"])
def test_a_long_chain_of_gathers(operands):
    step = f"""
        # = s32[64] gather({operands}), offset_dims={{}}, collapsed_slice_dims={{0}}, start_index_map={{0}},
            index_vector_dim=1, slice_sizes={{1}}"""
    check(chain("table = s32[64] parameter(0)\nx0 = s32[64] parameter(1)", step, 120))


def test_a_long_chain_of_views():
    step = """
        #b = f32[30,2,7] broadcast(@), dimensions={0,2}
        #r = f32[420] reshape(#b)
        #s = f32[210] slice(#r), slice={[3:213]}
        # = f32[30,7] reshape(#s)"""
    check(chain("x0 = f32[30,7] parameter(0)", step, 80))


@pytest.mark.parametrize("order", ["place, last, table, updated", "updated, last, table, place"])
def test_an_update_finds_its_place_before_that_is_overwritten(order):
    shapes = {"place": "s32[]", "last": "s32[]", "table": "s32[8]", "updated": "s32[8]"}
    names = order.split(", ")
    state = f"({', '.join(shapes[name] for name in names)})"
    unpacked = f"s = {state} parameter(0)\n" + "".join(
        f"old_{name} = {shapes[name]} get-tuple-element(s), index={i}\n" for i, name in enumerate(names)
    )
    check(
        f"""table = s32[8] parameter(0)
        updated = s32[8] parameter(1)
        place = s32[] constant(6)
        last = s32[] constant(0)
        start = {state} tuple({order})
        ROOT end = {state} while(start), condition=unfinished, body=step""",
        before=f"""unfinished {{
            {unpacked}
            limit = s32[] constant(5)
            ROOT more = pred[] compare(old_last, limit), direction=LT
        }}
        step {{
            {unpacked}
            one = s32[] constant(1)
            last = s32[] add(old_last, one)
            table = s32[8] copy(old_table)
            next = s32[1] dynamic-slice(table, old_last), dynamic_slice_sizes={{1}}
            negated = s32[1] negate(next)
            place = s32[] reshape(negated)
            updated = s32[8] dynamic-update-slice(old_updated, next, old_place)
            ROOT new = {state} tuple({order})
        }}""",
        disabled_passes=("unroll", "pair-trips"),
    )


def test_a_long_fusion_leaves_the_recursion_limit_as_it_was():
    lines = [f"x{i + 1} = s32[8] {('not', 'popcnt')[i % 2]}(x{i})" for i in range(400)]
    limit = sys.getrecursionlimit()
    assert len(check("\n".join(["x0 = s32[8] parameter(0)", *lines])).launches) == 1
    assert sys.getrecursionlimit() == limit


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_pairs_of_narrow_floats_stay_packed_and_round_as_written(dtype, arch):
    body = f"""
        x = {dtype}[4096] parameter(0)
        y = {dtype}[4096] parameter(1)
        k = {dtype}[] constant(0.3)
        scale = {dtype}[4096] broadcast(k), dimensions={{}}
        product = multiply(x, y)
        difference = subtract(scale, product)
        high = maximum(difference, y)
        ROOT low = minimum(high, x)"""
    values = np.random.default_rng(0).normal(size=(2, 4096))
    values[:, :36] = np.reshape(np.meshgrid(*[[np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-7]] * 2), (2, 36))
    arrays = list(values.astype(DTYPES[dtype].numpy))
    outcome = check(body, arrays=arrays, arch=arch, multiprocessors=1)
    assert f"max.NaN.{dtype}x2" in outcome.ptx and f"max.NaN.{dtype} " not in outcome.ptx


def test_operands_at_different_places_in_their_pairs_are_not_packed():
    check(
        """
        x = bf16[2048,2] parameter(0)
        swapped = reverse(x), dimensions={1}
        row = bf16[2048] parameter(1)
        spread = bf16[2048,2] broadcast(row), dimensions={0}
        difference = subtract(x, swapped)
        ROOT scaled = multiply(difference, spread)""",
        multiprocessors=1,
    )
