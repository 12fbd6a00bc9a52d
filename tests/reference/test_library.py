"""The custom calls of optimised dumps."""

import json

import ml_dtypes
import numpy as np
import pytest

from hlocc import CompileError
from hlocc.passes.legalise.custom_calls import READERS
from hlocc.reference.host_routines import HANDLERS
from hlocc.reference.library import CALLS
from tests.legalise.support import assert_legalises
from tests.legalise.test_custom_calls import call as entry_calling
from tests.reference.support import assert_close, normal, reference

NUMBERS = {"lhs_contracting_dimensions": ["1"], "rhs_contracting_dimensions": ["0"]}


def gemm(shape, target, operands, **config):
    config = json.dumps({"gemm_backend_config": {"alpha_real": 1, "dot_dimension_numbers": NUMBERS} | config})
    names = ", ".join(f"p{n}" for n in range(len(operands)))
    body = f'r = {shape} custom-call({names}), custom_call_target="__cublas${target}", backend_config={config}'
    return reference(body, *operands)


def test_gemm_scales_and_adds():
    a, b, c = normal(2, 3), normal(3, 4), normal(2, 4)
    assert_close(gemm("f32[2,4]", "gemm", [a, b, c], alpha_real=2, beta=3), 2 * a @ b + 3 * c)


@pytest.mark.parametrize(("shape", "depth"), [("f32[2,5]", 3), ("f32[2,4]", 2)])
def test_a_call_whose_parts_do_not_agree_is_refused(shape, depth):
    with pytest.raises(CompileError, match="shape of 'r' do not suit"):
        gemm(shape, "gemm", [normal(2, 3), normal(depth, 4)])


def test_a_bias_runs_along_the_minor_dimension():
    a, b, bias = normal(3, 2), normal(2, 3), normal(3)
    got, _ = gemm("(f32[3,3]{0,1}, s8[4])", "lt$matmul", [a, b, bias], epilogue="BIAS_RELU")
    assert_close(got, np.maximum(a @ b + bias[:, None], 0))


def test_gelu_also_gives_its_argument():
    a, b = np.float32([[1], [-1]]), np.float32([[1]])
    got, before = gemm("(f32[2,1], f32[2,1])", "lt$matmul", [a, b], epilogue="GELU_AUX")
    assert_close(got, [[0.841192], [-0.158808]])
    assert_close(before, a)


def test_f8_operands_have_scales():
    a = np.array([[1, 2], [3, 4]], ml_dtypes.float8_e4m3fn)
    assert_close(gemm("f32[2,2]", "lt$matmul$f8", [a, a, np.float32(2), np.float32(3)]), [[42, 60], [90, 132]])


def test_an_unknown_epilogue_is_refused():
    with pytest.raises(CompileError, match="'mish', which is not supported"):
        gemm("f32[2,2]", "lt$matmul", [normal(2, 2)] * 2, epilogue="MISH")


def test_convolution_gradients_are_adjoint():
    how = "window={size=3x2 stride=2x1 pad=1_1x0_1 rhs_dilate=1x2}, dim_labels=b01f_01io->bf01, feature_group_count=2"
    x, weights, gradient = normal(2, 5, 4, 4), normal(3, 2, 2, 6), normal(2, 6, 3, 3)

    def call(target, like, *operands):
        shape = f"(f32[{','.join(map(str, like.shape))}], u8[0])"
        return reference(f'r = {shape} custom-call(p0, p1), {how}, custom_call_target="__cudnn${target}"', *operands)[0]

    forward = reference(f"r = f32[2,6,3,3] convolution(p0, p1), {how}", x, weights)
    assert_close(call("convForward", forward, x, weights), forward)
    product = pytest.approx(np.sum(forward * gradient), rel=1e-4)
    assert np.sum(call("convBackwardInput", x, gradient, weights) * x) == product
    assert np.sum(call("convBackwardFilter", weights, x, gradient) * weights) == product


def test_every_call_that_the_compiler_reads_is_known():
    assert CALLS.keys() == READERS.keys() | HANDLERS.keys()


def test_an_f8_result_saturates():
    a = np.array([[256], [-256]], ml_dtypes.float8_e4m3fn)
    assert gemm("f8e4m3fn[2,1]", "lt$matmul$f8", [a, a[:1]]).tolist() == [[448], [-448]]


def test_an_algorithm_rounds_the_operands():
    a = np.float32([[1 + 2**-10]])
    assert gemm("f32[1,1]", "gemm", [a, a], precision_config={"algorithm": "ALG_DOT_BF16_BF16_F32"}) == 1


def test_a_bias_may_span_several_dimensions():
    a, b, bias = normal(2, 3), normal(3, 4, 5), normal(4, 5)
    assert_close(gemm("f32[2,4,5]", "lt$matmul", [a, b, bias], epilogue="BIAS"), np.tensordot(a, b, 1) + bias)


def test_an_annotation_that_changes_the_shape_is_refused():
    with pytest.raises(CompileError, match="do not suit 'SPMDFullToShardShape'"):
        reference('r = f32[2] custom-call(p0), custom_call_target="SPMDFullToShardShape"', normal(4))


def test_lu_takes_the_largest_pivot():
    body = 'r = (f32[2,2], s32[2], s32[]) custom-call(p0), custom_call_target="cusolver_getrf_ffi"'
    factors, swaps, status = reference(body, np.float32([[1, 2], [-4, 2]]))
    assert (factors.tolist(), swaps.tolist(), status) == ([[-4, 2], [-0.25, 2.5]], [2, 2], 0)


def test_swaps_become_a_permutation():
    body = 'r = s32[2,3] custom-call(p0), custom_call_target="cu_lu_pivots_to_permutation"'
    assert reference(body, np.int32([[2, 2], [0, 1]])).tolist() == [[2, 0, 1], [0, 1, 2]]


@pytest.mark.parametrize(
    ("target", "config", "want"),
    [
        ("__cusolver$cholesky", '{"lower":true}', [[2, 0], [1, 3]]),
        ("__cusolver$cholesky", r'"{\"lower\":true}"', [[2, 0], [1, 3]]),
        ("cusolver_potrf_ffi", "{lower = true}", [[2, 0], [1, 3]]),
        ("cusolver_potrf_ffi", "{lower = false}", [[2, 1], [0, 3]]),
    ],
)
def test_cholesky(target, config, want):
    body = f'r = (f32[2,2], s32[]) custom-call(p0), custom_call_target="{target}", backend_config={config}'
    assert reference(body, np.float32([[4, 2], [2, 10]]))[0].tolist() == want


@pytest.mark.parametrize(
    ("target", "result", "operands", "config"),
    [
        ("cusolver_getrf_ffi", "(f64[2,7,4], s32[2,4], s32[2])", ["f64[2,7,4]"], None),
        ("cusolver_getrf_ffi", "(c128[3,5], s32[3], s32[])", ["c128[3,5]"], None),
        ("__cublas$triangularSolve", "(f64[2,3], s8[8])", ["f64[3,3]", "f64[2,3]"], {"transpose_a": "TRANSPOSE"}),
        ("__cub$DeviceRadixSort", "(s8[2,99], f32[2,99], u8[1])", ["s8[2,99]", "f32[2,99]"], {"descending": True}),
        ("xla.gpu.ext.cub_sort_keys", "(f32[9], u8[1])", ["f32[9]"], None),
        ("PadToStatic", "(f32[2,4], s32[], s32[])", ["f32[2,<=4]"], None),
    ],
)
def test_the_compiler_reads_a_call_alike(target, result, operands, config):
    assert_legalises(entry_calling(target, result, operands, config=config), tolerance=1e-9)


@pytest.mark.parametrize(("size", "kept"), [(2, 2), (-1, 0), (9, 4)])
def test_dynamic_sizes_are_set_and_read(size, kept):
    body = """d = f32[<=4] custom-call(p0, p1), custom_call_target="SliceToDynamic"
        r = (f32[4], s32[]) custom-call(d), custom_call_target="PadToStatic" """
    padded, found = reference(body, np.ones(4, np.float32), np.int32(size))
    assert (padded.sum(), found) == (kept, kept)
