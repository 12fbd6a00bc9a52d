import numpy as np
import pytest

import hlocc
from hlocc.ir.printer import format_module
from tests.kernels.harness import check, compiled
from tests.kernels.test_sorts import shape


def scan(dtype, dims, axis, step="n = {c} add(x, c)", out="n", reverse="false", final=True):
    x, c = shape(dtype, dims), shape(dtype, dims[:axis] + dims[axis + 1 :])
    return {
        "before": f"""step {{
            x = {c} parameter(0)
            c = {c} parameter(1)
            {step.format(c=c)}
            ROOT t = ({c}, {c}) tuple({out}, n) }}""",
        "body": f"""x = {x} parameter(0)
            c = {c} parameter(1)
            s = ({x}, {c}) scan(x, c), dimensions={{{axis}}}, num_carries=1, is_reverse={reverse},
                is_associative=true, to_apply=step
            {"" if final else f"y = {x} get-tuple-element(s), index=0"}
            {"" if final else f"ROOT z = {x} subtract(y, x)"}""",
    }


def recurrence(dims, axis, reverse):
    """h = a * h + b, which does not commute."""
    x, c = shape("s32", dims), shape("s32", dims[:axis] + dims[axis + 1 :])
    return {
        "before": f"""step {{
            a = {c} parameter(0)
            b = {c} parameter(1)
            p = {c} parameter(2)
            h = {c} parameter(3)
            ap = {c} multiply(a, p)
            ah = {c} multiply(a, h)
            n = {c} add(ah, b)
            ROOT t = ({c}, {c}, {c}, {c}) tuple(ap, n, ap, n) }}""",
        "body": f"""x = {x} parameter(0)
            b = {x} parameter(1)
            p = {c} parameter(2)
            one = s32[] constant(1)
            ones = {x} broadcast(one), dimensions={{}}
            odd = {x} or(x, ones)
            ROOT s = ({x}, {x}, {c}, {c}) scan(odd, b, p, p), dimensions={{{axis}}}, num_carries=2,
                is_reverse={reverse}, is_associative=true, to_apply=step""",
    }


@pytest.mark.parametrize("reverse", ["false", "true"])
@pytest.mark.parametrize(
    ("dtype", "dims", "axis"),
    [("f32", (3, 5000), 1), ("s8", (70, 13), 1), ("f64", (2, 301, 5), 1), ("c64", (77, 130), 0), ("s32", (2,), 0)],
)
def test_a_scan_along_any_axis(dtype, dims, axis, reverse):
    assert check(**scan(dtype, dims, axis, reverse=reverse)).kinds[0].startswith("scan")


@pytest.mark.parametrize(
    ("dims", "axis", "reverse"), [((3, 2100), 1, "false"), ((333, 3), 0, "true"), ((4200, 8), 0, "true")]
)
def test_an_operation_that_does_not_commute(dims, axis, reverse):
    check(**recurrence(dims, axis, reverse))


@pytest.mark.parametrize("reverse", ["false", "true"])
def test_rows_move_as_vectors_and_consumers_fuse(reverse):
    outcome = check(**scan("f32", (2, 8192), 1, reverse=reverse, final=False))
    assert outcome.kinds == ["scan"]
    assert "st.global.v4" in outcome.ptx and "st.global.b32" not in outcome.ptx
    assert outcome.total("global_bytes_read") <= 1.1 * 2 * 8192 * 4
    assert outcome.total("bank_conflicts") == 0


@pytest.mark.parametrize(("dims", "reverse"), [((33001,), "false"), ((5000, 9), "true")])
def test_few_long_lines_are_split(dims, reverse):
    outcome = check(**scan("f32", dims, 0, reverse=reverse))
    assert max(schedule.blocks for schedule in outcome.schedules) >= 8
    assert sum("scan" in kind for kind in outcome.kinds) == 2


def test_a_single_step_is_elementwise():
    assert "scan" not in check(**scan("s32", (5, 1), 1)).kinds


def test_outputs_need_not_be_the_carries():
    assert "scan" in check(**scan("s32", (4, 90), 1, out="c", reverse="true")).kinds


def test_a_body_that_is_not_elementwise_becomes_a_loop():
    step = "r = {c} reverse(x), dimensions={{0}}\n n = {c} add(r, c)"
    assert "scan" not in check(**scan("s32", (4, 20), 1, step)).kinds


def test_narrow_floats_are_summed_in_f32():
    program = hlocc.compile(format_module(compiled(**scan("f16", (1000,), 0)).module))
    x = np.random.default_rng(0).integers(0, 64, 1000).astype(np.float16)
    sums, _ = program.run([x, np.array(0, np.float16)], "sim")
    np.testing.assert_array_equal(sums, np.cumsum(x, dtype=np.float32).astype(np.float16))


@pytest.mark.parametrize(
    ("window", "is_scan"),
    [
        ("size=1x70 pad=0_0x69_0", True),
        ("size=1x70 pad=0_0x0_69", True),
        ("size=1x69 pad=0_0x68_0", False),
        ("size=1x70 pad=0_0x68_1", False),
        ("size=2x70 pad=1_0x69_0", False),
    ],
)
def test_only_cumulative_windows_become_scans(window, is_scan):
    body = f"""x = f32[5,70] parameter(0)
        zero = f32[] constant(0)
        ROOT y = f32[5,70] reduce-window(x, zero), window={{{window}}}, to_apply=add_f32"""
    assert (check(body).kinds == ["scan"]) == is_scan
