"""Dots that go to cuBLASLt: in the simulator, and through the real bindings over the stand-in library."""

import math
import random
import sys
from dataclasses import replace

import numpy as np
import pytest

import hlocc
from hlocc.compiler import Compilation
from hlocc.options import Options
from hlocc.program.file import format_program
from hlocc.program.thunks import Gemm, Launch, Matrices
from tests.cuda.cublas import BATCH_COUNT, BF16, COMPUTE_32F, COMPUTE_TF32, F32, NOT_SUPPORTED, TRANSA, TRANSB
from tests.support import graph_of

SCALED = """
HloModule scaled
ENTRY main {
  x = T[5,7] parameter(0)
  w = T[3,7] parameter(1)
  wt = T[7,3] transpose(w), dimensions={1,0}
  product = T[5,3] dot(x, wt), lhs_contracting_dims={1}, rhs_contracting_dims={0}PRECISION
  factor = T[] constant(FACTOR)
  factors = T[5,3] broadcast(factor), dimensions={}
  ROOT y = T[5,3] multiply(product, factors)
}
"""


def scaled(dtype="bf16", factor="0.25", precision=""):
    return SCALED.replace("T[", f"{dtype}[").replace("FACTOR", factor).replace("PRECISION", precision)


def compiled(text, **options):
    return Compilation(graph_of(text), Options(cublas=True, **options))


def small_integers(program):
    generator = np.random.default_rng(0)
    return [generator.integers(-2, 3, spec.shape).astype(spec.dtype) for spec in program.parameters]


def assert_right(text, *devices):
    program = hlocc.compile(text, cublas=True)
    arrays = small_integers(program)
    wanted = program.run(arrays, "reference")
    for device in devices:
        for got, want in zip(hlocc.load(str(program)).run(arrays, device, sanitize=device == "sim"), wanted):
            assert got.dtype == want.dtype and (got == want).all(), (device, text)


def random_dot(rng):
    """Operands and a result whose dimensions stand in any order, behind transposes."""
    names = {kind: [f"{kind}{i}" for i in range(rng.choice((0, 1, 1, 1, 2)))] for kind in "bmnk"}
    size = {name: rng.choice((1, 2, 3, 4, 5)) for group in names.values() for name in group}
    operand, result = rng.choice([("bf16", "f32"), ("f16", "f16"), ("f32", "f32"), ("f64", "f64")])

    def shape(dtype, dims):
        return f"{dtype}[{','.join(str(size[name]) for name in dims)}]"

    def places(wanted, dims):
        return "{" + ",".join(str(dims.index(name)) for name in wanted) + "}"

    lines, numbers, out = [], [], list(names["b"])
    for i, (side, free) in enumerate((("lhs", "m"), ("rhs", "n"))):
        every = names["b"] + names[free] + names["k"]
        stored, used = rng.sample(every, len(every)), rng.sample(every, len(every))
        lines += [f"p{i} = {shape(operand, stored)} parameter({i})"]
        lines += [f"{side} = {shape(operand, used)} transpose(p{i}), dimensions={places(used, stored)}"]
        numbers += [f"{side}_batch_dims={places(names['b'], used)}, {side}_contracting_dims={places(names['k'], used)}"]
        out += [name for name in used if name in names[free]]
    final = rng.sample(out, len(out))
    lines += [f"d = {shape(result, out)} dot(lhs, rhs), {', '.join(numbers)}"]
    lines += [f"t = {shape(result, final)} transpose(d), dimensions={places(final, out)}"]
    lines += [f"c = {result}[] constant(-1.5)", f"cs = {shape(result, final)} broadcast(c), dimensions={{}}"]
    lines += [f"ROOT y = {shape(result, final)} multiply(cs, t)"]
    return "HloModule m\nENTRY main {\n" + "\n".join(lines) + "\n}"


def test_the_library_gets_column_major_descriptors_with_the_factor_and_the_transpose(cublas):
    assert_right(scaled(), "cuda")
    ((operation, (a, b, _, d), alpha, _),) = cublas.products
    assert (operation.values, operation.attributes, alpha) == ((COMPUTE_32F, F32), {TRANSA: 1, TRANSB: 0}, 0.25)
    assert (a.values, b.values, d.values) == ((BF16, 7, 3, 7), (BF16, 7, 5, 7), (BF16, 3, 5, 3))
    assert d.attributes[BATCH_COUNT] == 1 and not cublas.driver.launches


def test_dots_of_any_arrangement(cublas):
    rng = random.Random(0)
    for _ in range(40):
        text = random_dot(rng)
        program = hlocc.compile(text, cublas=True, passes=["cublas"])
        arrays = small_integers(program)
        (want,) = program.run(arrays, "reference")
        for device in ("sim", "cuda"):
            assert (hlocc.load(str(program)).run(arrays, device)[0] == want).all(), (device, text)
    assert len(cublas.products) == 40
    assert len({tuple(operation.attributes.values()) for operation, *_ in cublas.products}) == 4


def test_heads_between_the_rows_and_the_columns_need_no_copy():
    text = """HloModule m
    ENTRY main {
      q = f32[6,2,4] parameter(0)
      scores = f32[2,6,6] dot(q, q), lhs_batch_dims={1}, rhs_batch_dims={1}, lhs_contracting_dims={2}, rhs_contracting_dims={2}
      ROOT y = f32[6,2,6] transpose(scores), dimensions={1,0,2}
    }"""  # noqa: E501
    (gemm,) = compiled(text).plan.thunks
    assert (gemm.batch, gemm.a_layout, gemm.result_layout) == (2, Matrices(4, 6, 8, 4, True), Matrices(6, 6, 12, 6))
    assert_right(text, "sim")


@pytest.mark.parametrize(
    ("dtype", "factor", "fast_math", "alpha"),
    [
        *[("f32", "0.3", False, float(np.float32(0.3))), ("bf16", "-0.5", False, -0.5), ("bf16", "3", True, 3)],
        *[("bf16", "3", False, 1), ("f16", "0.5", False, 1), ("f32", "0", False, 1), ("f32", "inf", False, 1)],
    ],
)
def test_a_factor_is_folded_only_where_the_numbers_allow(dtype, factor, fast_math, alpha):
    thunks = compiled(scaled(dtype, factor), fast_math=fast_math).plan.thunks
    assert [type(thunk) for thunk in thunks] == [Gemm] + [Launch] * (alpha == 1)
    assert float(thunks[0].alpha) == alpha


def test_a_product_that_is_also_used_unscaled_is_computed_once():
    text = (
        scaled()
        .replace("ROOT y", "y")
        .replace("factors)\n", "factors)\nROOT t = (bf16[5,3], bf16[5,3]) tuple(y, product)")
    )
    assert [type(thunk) for thunk in compiled(text).plan.thunks] == [Gemm, Launch]
    assert_right(text, "sim")


@pytest.mark.parametrize(
    ("precision", "tf32", "compute"),
    [("", True, COMPUTE_TF32), ("", False, COMPUTE_32F), (", operand_precision={highest,highest}", True, COMPUTE_32F)],
)
def test_tf32_only_where_it_is_allowed(cublas, precision, tf32, compute):
    program = hlocc.compile(scaled("f32", "1", precision), cublas=True, tf32=tf32)
    arrays = [np.full((5, 7), 1 + 2**-12, np.float32), np.ones((3, 7), np.float32)]
    program.run(arrays, "cuda")
    assert cublas.products[0][0].values[0] == compute
    assert (program.run(arrays, "sim")[0] == 7).all() == (compute == COMPUTE_TF32)


def test_generated_kernels_stay_the_default_and_serve_what_the_library_lacks():
    for compilation in (
        Compilation(graph_of(scaled()), Options()),
        compiled(scaled(), libraries=False),
        compiled(scaled("s32", "2")),
    ):
        assert {type(thunk) for thunk in compilation.plan.thunks} == {Launch}


def test_it_is_one_instruction_that_compiles_again():
    compilation = compiled(scaled())
    text = compilation.emit("hlo")
    assert text.count(" fusion(") == 1 and 'cublas="true"' in text
    assert (compilation.stats["launches"], compilation.stats["flops"]) == (1, 2 * 5 * 3 * 7)
    assert "cublaslt TN batch 1 m 3 n 5 k 7 alpha 0.25" in compilation.emit("thunks")
    assert_right(text, "sim")


def test_xla_parses_it():
    parser = pytest.importorskip("jaxlib._hlo")
    assert "kCustom" in parser.hlo_module_from_text(compiled(scaled()).emit("hlo")).to_string()


def test_calls_are_captured_in_the_graph(cublas):
    program = hlocc.compile(scaled(), cublas=True)
    x, w = small_integers(program)
    with program.open("cuda") as run:
        for scale in (1, 2, -1):
            arrays = [x, (scale * w).astype(w.dtype)]
            assert (run(arrays)[0] == program.run(arrays, "reference")[0]).all()
    assert (len(cublas.products), cublas.driver.calls.count("cuGraphLaunch")) == (3, 2)


def test_what_is_missing_is_named_before_anything_runs(cublas, monkeypatch):
    cublas.has_algorithms = False
    with pytest.raises(hlocc.DeviceError, match=r"no algorithm for '.*--no-libraries"):
        assert_right(scaled(), "cuda")
    monkeypatch.setitem(sys.modules, "nvmath.bindings", None)
    with pytest.raises(hlocc.DeviceError, match=r"needs cuBLASLt.*'libraries'"):
        assert_right(scaled(), "cuda")


@pytest.mark.parametrize(
    "change",
    [
        *[{"batch": 2}, {"alpha": "much"}, {"alpha": str(math.inf)}, {"tf32": True}],
        *[{"a_layout": Matrices(7, 3, 8, 21, True)}, {"a_layout": Matrices(7, 3, 7, 21)}],
    ],
)
def test_a_program_file_cannot_make_the_library_stray(change):
    executable = compiled(scaled()).executable
    edited = replace(executable, thunks=(replace(executable.thunks[0], **change),))
    with pytest.raises(hlocc.InputError, match="malformed"):
        hlocc.load(format_program(edited))


def test_an_algorithm_with_a_bad_status_is_not_used(cublas):
    cublas.algorithm_status = NOT_SUPPORTED
    with pytest.raises(hlocc.DeviceError, match="no algorithm"):
        assert_right(scaled(), "cuda")


def test_tf32_operands_are_rounded_to_nearest():
    x, w = np.full((5, 7), 1 + 0.75 * 2**-10, np.float32), np.eye(3, 7, dtype=np.float32)
    (y,) = hlocc.compile(scaled("f32", "1"), cublas=True).run([x, w], "sim")
    assert (y == 1 + 2**-10).all()
