"""Library calls of optimised dumps, read back into plain HLO."""

import json

import numpy as np
import pytest

from hlocc import CompileError
from hlocc.ir.ops import Op
from hlocc.passes.legalise.custom_calls import READERS
from hlocc.reference.evaluator import evaluate
from tests.legalise.support import assert_close, assert_legalises, inputs_for, legalised, module_of, nodes

NUMBERS = {"lhs_contracting_dimensions": ["1"], "rhs_contracting_dimensions": ["0"]}


def call(target, result, operands, attributes="", config=None):
    parameters = "  ".join(f"p{n} = {shape} parameter({n})" for n, shape in enumerate(operands))
    names = ", ".join(f"p{n}" for n in range(len(operands)))
    entry = f'{parameters}  r = {result} custom-call({names}), custom_call_target="{target}"{attributes}'
    return entry + (f", backend_config={json.dumps(config)}" if config else "")


def gemm(target, result, operands, **config):
    config = {"gemm_backend_config": {"alpha_real": 1, "dot_dimension_numbers": NUMBERS} | config}
    return call(f"__cublas${target}", result, operands, config=config)


def is_plain(module):
    return all(node.op is not Op.CUSTOM_CALL for node in nodes(module))


def assert_read(entry, tolerance=1e-5):
    assert is_plain(assert_legalises(entry, tolerance=tolerance))


def assert_means(entry, plain):
    after = legalised(module_of(entry))
    inputs = inputs_for(after)
    want = plain(*inputs)
    assert is_plain(after)
    assert_close(evaluate(after, inputs)[: len(want)], want, 1e-4)


@pytest.mark.parametrize("epilogue", ["DEFAULT", "RELU", "BIAS", "BIAS_GELU", "BIAS_GELU_AUX", "SILU"])
@pytest.mark.parametrize("beta", [0, 0.5])
def test_matmul(epilogue, beta):
    operands = ["f32[3,4]", "f32[4,5]"] + ["f32[3,5]"] * bool(beta) + ["f32[5]"] * ("BIAS" in epilogue)
    result = f"(f32[3,5], {'f32[3,5], ' * ('AUX' in epilogue)}s8[16])"
    assert_read(gemm("lt$matmul", result, operands, alpha_real=-2, beta=beta, epilogue=epilogue))


def test_complex_and_integer_gemms():
    assert_read(gemm("gemm", "c64[3,5]", ["c64[3,4]", "c64[4,5]"], alpha_imag=3))
    assert_read(gemm("gemm", "(s32[3,5], s8[4])", ["s8[3,4]", "s8[4,5]"]))


def test_a_bias_follows_the_minor_dimension():
    entry = gemm("lt$matmul", "f32[3,3]{0,1}", ["f32[3,4]", "f32[4,3]", "f32[3]"], epilogue="BIAS")
    assert_means(entry, lambda a, b, bias: [a @ b + bias[:, None]])


def test_f8_scales():
    operands = ["f8e4m3fn[3,4]", "f8e5m2[4,5]", "f32[]", "f32[]"]
    assert_read(gemm("lt$matmul$f8", "f32[3,5]", operands))
    assert_read(
        gemm("lt$matmul$f8", "(f8e4m3fn[3,5], f32[], s8[4])", [*operands, "f32[]"], alpha_real=90, damax_output=True)
    )


@pytest.mark.parametrize("mode", ["kNone", "kRelu", "kRelu6", "kElu", "kLeakyRelu"])
def test_fused_convolution(mode):
    config = {"activation_mode": mode, "conv_result_scale": 0.5, "side_input_scale": 2, "leakyrelu_alpha": 0.1}
    operands = ["f32[2,5,3]", "f32[4,3,3]", "f32[4]", "f32[2,5,4]"]
    how = ", window={size=3 pad=1_1}, dim_labels=b0f_o0i->b0f"
    entry = call(
        "__cudnn$convBiasActivationForward", "(f32[2,5,4], u8[0])", operands, how, {"cudnn_conv_backend_config": config}
    )
    assert_read(entry)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(
    ("window", "places"), [("", 6), ("stride=2 pad=1_1", 4), ("rhs_dilate=2 stride=3", 2), ("rhs_reversal=1", 6)]
)
def test_convolution_gradients(window, places, groups):
    x, w, y = "f32[2,4,8]", f"f32[3,{4 // groups},6]", f"f32[2,{places},6]"
    how = f", window={{size=3 {window}}}, dim_labels=bf0_0io->b0f, feature_group_count={groups}"
    assert_read(call("__cudnn$convBackwardInput", f"({x}, u8[0])", [y, w], how))
    assert_read(call("__cudnn$convBackwardFilter", f"({w}, u8[0])", [x, y], how))


def test_annotations_top_k_and_buffers():
    assert_read(call("Sharding", "f32[3]", ["f32[3]"]))
    assert_read(call("TopK", "(f32[2,3], s32[2,3])", ["f32[2,7]"]))
    assert_read(call("AllocateBuffer", "f32[3]", []))


def test_radix_sort():
    entry = call("__cub$DeviceRadixSort", "(f32[9], s32[9], u8[1])", ["f32[9]", "s32[9]"], config={"descending": True})
    assert_means(entry, lambda keys, values: [keys[np.argsort(-keys)], values[np.argsort(-keys)]])


def test_solvers():
    config = {"left_side": True, "lower": True, "transpose_a": "TRANSPOSE"}
    entry = call("__cublas$triangularSolve", "(f32[3,2], s8[8])", ["f32[3,3]", "f32[3,2]"], config=config)
    assert_means(entry, lambda a, b: [np.linalg.solve(np.tril(a).T, b)])
    entry = call("__cusolver$cholesky", "(f32[2,2], f32[4], s32[])", ["f32[2,2]"], config={"lower": True})
    factor, _, status = evaluate(legalised(module_of(entry)), [np.array([[4, 2], [2, 10]], np.float32)])
    assert factor.tolist() == [[2, 0], [1, 3]] and status == 0


@pytest.mark.parametrize("lower", [True, False])
def test_jax_cholesky(lower):
    config = f", backend_config={{lower = {str(lower).lower()}}}"
    entry = call("cusolver_potrf_ffi", "(f32[2,2]{0,1}, s32[])", ["f32[2,2]"], config)
    factor, _ = evaluate(legalised(module_of(entry)), [np.array([[4, 2], [2, 10]], np.float32)])
    assert (factor if lower else factor.T).tolist() == [[2, 0], [1, 3]]


@pytest.mark.parametrize(("dtype", "rows", "columns"), [("f32", 6, 6), ("f64", 7, 4), ("c64", 3, 5)])
def test_jax_lu(dtype, rows, columns):
    matrix, steps = f"{dtype}[3,{rows},{columns}]", min(rows, columns)
    factorise = legalised(module_of(call("cusolver_getrf_ffi", f"({matrix}, s32[3,{steps}], s32[3])", [matrix])))
    permute = legalised(module_of(call("cu_lu_pivots_to_permutation", f"s32[3,{rows}]", [f"s32[3,{steps}]"])))
    (a,) = inputs_for(factorise)
    a[0, :, 1] = 0  # A singular matrix has factors too.
    factors, swaps, _ = evaluate(factorise, [a])
    (order,) = evaluate(permute, [swaps - 1])
    lower, upper = np.tril(factors, -1)[..., :steps] + np.eye(rows, steps), np.triu(factors)[:, :steps]
    np.testing.assert_allclose(lower @ upper, np.take_along_axis(a, order[..., None], 1), atol=1e-4)
    assert abs(lower).max() <= (2**0.5 if dtype == "c64" else 1)


@pytest.mark.parametrize(
    "entry",
    [
        call("someones_kernel", "f32[3]", ["f32[3]"]),
        call("SPMDFullToShardShape", "f32[2]", ["f32[4]"]),
        call("__cublas$gemm", "f32[3,3]", ["f32[3,3]", "f32[3,3]"]),
        gemm("gemm", "f32[3,9]", ["f32[3,4]", "f32[4,5]"]),
        gemm("lt$matmul", "f32[3,5]", ["f32[3,4]", "f32[4,5]"], epilogue="D_RELU_BGRAD"),
        gemm("lt$matmul$f8", "f32[3,5]", ["f8e4m3fn[3,4]", "f8e4m3fn[4,5]", "f8e8m0fnu[3,1]", "f8e8m0fnu[1,5]"]),
    ],
    ids=["unknown", "resharding", "no_config", "wrong_shape", "unknown_epilogue", "block_scales"],
)
def test_a_call_that_is_not_understood_stays(entry):
    assert legalised(module_of(entry)).entry.root.op is Op.CUSTOM_CALL


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        (
            gemm("gemm", "f32[3,3]", ["f32[3,3]"] * 2, epilogue=["BIAS"]),
            "'epilogue' in its backend_config must be a name",
        ),
        (gemm("gemm", "f32[3,3]", ["f32[3,3]"] * 2, beta=None), "must be a number, but is null"),
        (gemm("gemm", "f32[3,3]", ["f32[3,3]"] * 2, dot_dimension_numbers=1), "must be an object"),
        (call("__cusolver$cholesky", "f32[3,3]", ["f32[3,3]"], config="[]"), "must be a JSON object"),
        (call("__cudnn$convForward", "f32[3]", ["token[]", "f32[3]"]), "must be arrays"),
        (call("Qr", "(f32[3], f32[3])", ["f32[3]"]), r"operands must be \(T\[...,m,n\]\)"),
        (call("Qr", "(f32[3,2], f32[3])", ["f32[3,2]"]), r"result 1 must be f32\[2\]"),
        (call("Eigh", "(f32[3,3], f32[3])", ["f32[3,3]"]), "0 or 1 for lower"),
        (call("lapack_spotrf_ffi", "(f32[3,3], s32[])", ["f32[3,3]"]), "letters LU for 'uplo'"),
    ],
    ids=range(9),
)
def test_a_malformed_call_is_refused_at_its_place(entry, reason):
    with pytest.raises(CompileError, match=rf":\d+:\d+: error: 'r' is not a valid call of .*{reason}"):
        legalised(module_of(entry))


@pytest.mark.parametrize("fault", [AttributeError, TypeError])
def test_a_fault_in_a_reader_is_not_hidden(fault, monkeypatch):
    def faulty(node):
        raise fault("ours")

    monkeypatch.setitem(READERS, "Sharding", faulty)
    with pytest.raises(Exception, match="ours"):
        legalised(module_of(call("Sharding", "f32[3]", ["f32[3]"])))
