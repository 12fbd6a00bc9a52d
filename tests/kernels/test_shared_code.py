"""Parts of a kernel that share their code, and fusions that share a kernel."""

import numpy as np
import pytest

from tests.kernels.harness import check


def side_by_side(shapes, line):
    """Independent results, each from two parameters of its own."""
    lines = ["zero = f32[] constant(0)"]
    for i, shape in enumerate(shapes):
        lines += [f"a{i} = {shape} parameter({2 * i})", f"b{i} = {shape} parameter({2 * i + 1})", line(i)]
    return "\n".join([*lines, f"ROOT all = tuple({', '.join(f'r{i}' for i in range(len(shapes)))})"])


@pytest.mark.parametrize("count", [2, 3, 7])
def test_alike_loops_are_one_piece_of_code(count):
    outcome = check(side_by_side(["f32[3000]"] * count, lambda i: f"r{i} = subtract(a{i}, b{i})"))
    assert outcome.kinds == ["+".join(["loop"] * count)]
    assert outcome.ptx.count("st.global") == 1


@pytest.mark.parametrize("axis", [0, 1])
def test_alike_reductions_are_one_piece_of_code(axis):
    def line(i):
        return f"p{i} = multiply(a{i}, b{i})\nr{i} = reduce(p{i}, zero), dimensions={{{axis}}}, to_apply=add_f32"

    outcome = check(side_by_side(["f32[96,160]"] * 3, line))
    (kinds,) = outcome.kinds
    assert kinds.count("reduction") == 3 and outcome.ptx.count("st.global") == 1


def test_parts_that_differ_in_size_operation_or_sharing_keep_their_own_code():
    operations = ["add(a0, b0)", "add(a1, b1)", "subtract(a2, b2)", "add(a3, a3)", "add(a4, b4)"]
    shapes = ["f32[3000]", "f32[2996]", "f32[3000]", "f32[3000]", "f32[3000]"]
    outcome = check(side_by_side(shapes, lambda i: f"r{i} = {operations[i]}"))
    assert len(outcome.launches) == 1 and outcome.ptx.count("st.global") == 4


def test_parts_that_differ_only_in_the_sign_of_a_zero_keep_their_own_code():
    def line(i):
        zeros = f"c{i} = f32[] constant({('0', '-0')[i]})\nz{i} = f32[300] broadcast(c{i}), dimensions={{}}"
        return f"{zeros}\ns{i} = add(a{i}, b{i})\nr{i} = divide(s{i}, z{i})"

    assert check(side_by_side(["f32[300]"] * 2, line), arrays=[np.ones(300, np.float32)] * 4).kinds == ["loop+loop"]


def test_parts_that_differ_only_in_their_reducer_keep_their_own_code():
    def line(i):
        reducer = ("add_f32", "maximum_f32")[i]
        return f"p{i} = multiply(a{i}, b{i})\nr{i} = reduce(p{i}, zero), dimensions={{1}}, to_apply={reducer}"

    assert check(side_by_side(["f32[30,70]"] * 2, line)).kinds == ["row reduction+row reduction"]


def test_the_parts_of_a_concatenation_go_to_their_own_places():
    check("""
        a = f32[512] parameter(0)
        b = f32[512] parameter(1)
        x = negate(a)
        y = negate(b)
        ROOT joined = concatenate(x, y), dimensions={0}""")


def test_updates_in_place_go_to_their_own_places():
    def line(i):
        update = f"u{i} = slice(b{i}), slice={{[0:8]}}"
        return f"s{i} = s32[] parameter({4 + i})\n{update}\nr{i} = dynamic-update-slice(a{i}, u{i}, s{i})"

    arrays = [np.arange(64, dtype=np.float32) + 100 * i for i in range(4)]
    check(side_by_side(["f32[64]"] * 2, line), arrays=[*arrays, np.int32(3), np.int32(40)])


def test_the_order_of_other_instructions_does_not_make_a_second_kernel():
    outcome = check("""
        a = f32[64] parameter(0)
        b = f32[64] parameter(1)
        c = f32[64] parameter(2)
        first = negate(a)
        second = abs(b)
        x = subtract(first, second)
        held = opt-barrier(x)
        fourth = abs(c)
        third = negate(held)
        ROOT y = subtract(third, fourth)""")
    assert len(outcome.launches) == 2 and outcome.compilation.kernels.distinct == 1
