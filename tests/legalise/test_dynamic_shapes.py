"""Bounded dynamic shapes. The reference holds arrays at their actual sizes; we hold them at their bounds."""

import numpy as np
import pytest

from hlocc.diagnostics import CompileError
from hlocc.reference.evaluator import evaluate
from tests.legalise.support import assert_close, inputs_for, legalised, module_of

GIVEN = """
whole = f32[3,6] parameter(0)  n = s32[] parameter(1)  s = f32[] parameter(2)  i = s32[6] parameter(3)
x = f32[3,<=6] set-dimension-size(whole, n), dimensions={1}
j = s32[<=6] set-dimension-size(i, n), dimensions={0}
zero = f32[] constant(0)  low = f32[] constant(-inf)  one = s32[] constant(1)  three = s32[] constant(3)
"""
CONTROL = """
shrink { v = f32[3,<=6] parameter(0)  n = s32[] get-dimension-size(v), dimensions={1}  one = s32[] constant(1)
         m = s32[] subtract(n, one)  ROOT r = f32[3,<=6] set-dimension-size(v, m), dimensions={1} }
keep { ROOT v = f32[3,<=6] parameter(0) }
long { v = f32[3,<=6] parameter(0)  n = s32[] get-dimension-size(v), dimensions={1}  two = s32[] constant(2)
       ROOT r = pred[] compare(n, two), direction=GT }
"""


def filled(array, shape):
    return np.pad(array, [(0, bound - size) for bound, size in zip(shape.dims, array.shape)]) if shape.dims else array


@pytest.mark.parametrize(
    "lines",
    [
        "r = f32[3,<=6] exponential(x)",
        "y = f32[3,<=6] add(x, whole)  r = s32[] get-dimension-size(y), dimensions={1}",
        "r = f32[3] reduce(x, low), dimensions={1}, to_apply=max",
        "r = f32[3] reduce(x, s), dimensions={1}, to_apply=add",
        "r = f32[3,<=6] reduce-window(x, s), window={size=1x3 pad=0_0x1_1}, to_apply=add",
        "r = f32[<=6] reduce(x, zero), dimensions={0}, to_apply=add",
        "r = f32[3,<=3] reduce-window(x, zero), window={size=1x3 stride=1x2 pad=0_0x1_1}, to_apply=add",
        "r = f32[<=6,3] transpose(x), dimensions={1,0}",
        "r = f32[3,2,<=6] broadcast(x), dimensions={0,2}",
        "r = f32[3,<=6] reverse(x), dimensions={0,1}",
        "r = f32[2,<=6] slice(x), slice={[1:3], [0:6]}",
        "r = f32[3,<=14] pad(x, s), padding=0_0x1_2_1",
        "r = f32[3,<=18] concatenate(x, whole, x), dimensions={1}",
        "r = f32[<=18] reshape(x)",
        "t = f32[<=6,3] transpose(x), dimensions={1,0}  r = f32[<=18] reshape(t)",
        "r = f32[3,1,<=6] reshape(x)",
        "r = f32[<=6,3] dynamic-reshape(x, n, three)",
        "r = f32[3,3] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}",
        "r = f32[<=6,<=6] dot(x, x), lhs_contracting_dims={0}, rhs_contracting_dims={0}",
        "r = f32[3,<=6] sort(x), dimensions={1}, to_apply=lt",
        "r = f32[3,6] dynamic-update-slice(whole, x, one, one)",
        "r = f64[3,6] dynamic-update-slice(whole, x, one, one)",
        "r = f32[<=6,6] gather(whole, j), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0},"
        " index_vector_dim=1, slice_sizes={1,6}",
        "r = f32[3,6] scatter(whole, j, x), update_window_dims={0}, inserted_window_dims={1},"
        " scatter_dims_to_operand_dims={1}, index_vector_dim=1, to_apply=add",
        "y = f32[1,3,<=6] reshape(x)  k = f32[3,3,2] reshape(whole)"
        " r = f32[1,3,<=7] convolution(y, k), window={size=2 pad=1_1}, dim_labels=bf0_oi0->bf0",
        "r = f32[3,<=6] while(x), condition=long, body=shrink",
        "p = pred[] compare(n, three), direction=GT"
        " r = f32[3,<=6] conditional(p, x, x), true_computation=shrink, false_computation=keep",
    ],
)
def test_sizes_follow_the_values_and_padding_never_shows(lines):
    module = module_of(GIVEN + lines, CONTROL)
    after = legalised(module)
    for size in (1, 4, 6):
        inputs = inputs_for(module, {"n": size, "i": [2, 0, 1, 2, 2, 0]})
        want = list(map(filled, evaluate(module, inputs), module.entry.root.shape.arrays()))
        assert_close(evaluate(after, inputs), want, 1e-5)


@pytest.mark.parametrize(
    "lines",
    [
        "r = f32[2,2] dynamic-slice(x, one, three), dynamic_slice_sizes={2,2}",
        "r = f32[3,<=6] dynamic-update-slice(x, u, one, three)",
        "r = f32[6,3,2] gather(x, i), offset_dims={1,2}, collapsed_slice_dims={}, start_index_map={1},"
        " index_vector_dim=1, slice_sizes={3,2}",
        "k = s32[2,3] reshape(i)  r = f32[3,2] gather(x, k), offset_dims={1}, collapsed_slice_dims={0},"
        " start_index_map={0,1}, index_vector_dim=0, slice_sizes={1,2}",
        "k = s32[3,2] reshape(i)  r = f32[3,<=6] scatter(x, k, u), update_window_dims={1}, inserted_window_dims={0},"
        " scatter_dims_to_operand_dims={0,1}, index_vector_dim=1, to_apply=add",
        "k = s32[3] slice(i), slice={[0:3]}  r = f32[3,6] scatter(whole, k, x), update_window_dims={1},"
        " inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=add",
    ],
)
def test_windows_stay_inside_the_size_and_not_only_the_bound(lines):
    module = module_of(f"{GIVEN} u = f32[3,2] slice(whole), slice={{[0:3], [1:3]}}  {lines}")
    after = legalised(module)
    for size in (2, 4, 6):
        inputs = inputs_for(module, {"n": size, "i": [0, 3, 1, 1, 2, 4]})
        want = list(map(filled, evaluate(module, inputs), module.entry.root.shape.arrays()))
        assert_close(evaluate(after, inputs), want, 1e-5)


@pytest.mark.parametrize(
    "line",
    [
        "r = f32[3,2] slice(x), slice={[0:3], [0:2]}",
        "r = f32[3,2] dynamic-slice(x, one, three), dynamic_slice_sizes={3,2}",
        "r = f32[3,2] gather(x, one), offset_dims={0,1}, collapsed_slice_dims={}, start_index_map={1},"
        " index_vector_dim=0, slice_sizes={3,2}",
    ],
)
@pytest.mark.parametrize("size", [0, 1])
def test_a_window_longer_than_the_size_holds_zeros(line, size):
    module = module_of(GIVEN + line)
    inputs = inputs_for(module, {"n": size})
    want = np.where(np.arange(2) < size, inputs[0][:, :2], 0)
    for form in (module, legalised(module)):
        np.testing.assert_array_equal(evaluate(form, inputs)[0], want)


def test_a_dynamic_parameter_is_as_large_as_its_bound():
    after = legalised(module_of("x = f32[<=5] parameter(0)  r = s32[] get-dimension-size(x), dimensions={0}"))
    assert evaluate(after, [np.zeros(5, np.float32)]) == [5]


def test_an_operation_that_cannot_be_masked_is_refused():
    with pytest.raises(CompileError, match="'topk' needs static sizes in all but its batch dimensions"):
        legalised(module_of(GIVEN + "r = (f32[3,2], s32[3,2]) topk(x), k=2"))
