"""What users hold goes straight into the commands."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hlocc as api
from tests.support import ROOT

W = np.random.default_rng(0).standard_normal((40, 30), np.float32)
X = np.random.default_rng(1).standard_normal((5, 40), np.float32)
Y = np.float32([1, 2, 3, 4, 5])
WANT = np.tanh(X @ W).sum(axis=1) + Y
NEGATE = "HloModule m\nENTRY e { x = f32[2] parameter(0)  ROOT y = f32[2] negate(x) }\n"
STABLEHLO = "module @m { func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> { return %x : tensor<2xf32> } }"
# As JAX 0.12 prints `lambda x: x * w`.
CLOSED_OVER = """HloModule jit_f
ENTRY main.1 { x.1 = f32[300] parameter(1)  Arg_0.1 = f32[300] parameter(0)
  ROOT mul.1 = f32[300] multiply(x.1, Arg_0.1) }"""


@pytest.fixture
def jax(hlocc):
    np.savez("in.npz", x=X, y=Y, w=W)
    np.savez("want.npz", WANT)
    return pytest.importorskip("jax")


def model(x, y, w):
    import jax.numpy as jnp

    return jnp.tanh(x @ w).sum(axis=1) + y


def export(jax, function=model, rows="b", extra=(), **options):
    pytest.importorskip("flatbuffers")
    (size,) = jax.export.symbolic_shape(rows)
    shapes = [jax.ShapeDtypeStruct(dims, np.float32) for dims in ((size, 40), (size,), W.shape)]
    return jax.export.export(function if hasattr(function, "lower") else jax.jit(function), **options)(*shapes, *extra)


def lowered(jax):
    return jax.jit(model).lower(X, Y, W)


FILES = {
    "text": lambda jax: lowered(jax).as_text(debug_info=True).encode(),
    "bytecode": lambda jax: jax.interpreters.mlir.module_to_bytecode(lowered(jax).compiler_ir()),
    "proto": lambda jax: lowered(jax).compiler_ir("hlo").as_serialized_hlo_module_proto(),
    "export": lambda jax: export(jax, rows="5").serialize(),
    "symbolic export": lambda jax: export(jax, platforms=["cuda"]).serialize(),
    "export for two platforms": lambda jax: export(jax, platforms=["cpu", "cuda"]).serialize(),
    "symbolic text": lambda jax: export(jax).mlir_module().encode(),
}


@pytest.mark.parametrize("kind", FILES)
def test_every_command_takes_it(hlocc, jax, kind):
    Path("model").write_bytes(FILES[kind](jax))
    hlocc("run", "model", "-i", "in.npz", "--expect", "want.npz", "--no-tf32")
    hlocc("check", "model", "-i", "in.npz")
    assert "f32[5,30]" in hlocc("dump-passes", "model", "-i", "in.npz").stdout
    assert json.loads(hlocc("compile", "model", "-i", "in.npz", "--emit", "stats").stdout)["flops"] == 2 * X.size * 30
    assert f"{Path(__file__).name}:" in hlocc("explain", "model", "-i", "in.npz").stdout


def test_import_takes_an_export(hlocc, jax):
    Path("model").write_bytes(FILES["export"](jax))
    hlocc("import", "model", "-o", "model.hlo")
    hlocc("run", "model.hlo", "-i", "in.npz", "--expect", "want.npz", "--device", "reference")


def test_sizes_come_from_a_stream_or_by_position(hlocc, jax):
    Path("model").write_bytes(export(jax).serialize())
    np.savez("two.npz", X[:2], Y[:2], W)
    hlocc("run", "model", "-i", "-", "-o", "out.npy", "--device", "reference", stdin=Path("two.npz").read_bytes())
    np.testing.assert_allclose(np.load("out.npy"), WANT[:2], atol=1e-5)


def test_an_export_keeps_unused_arguments_keys_and_donation(hlocc, jax):
    def step(x, unused, w, key):
        return x + jax.random.uniform(key, (40,)), w

    key = jax.random.key(3)
    Path("model").write_bytes(export(jax, jax.jit(step, donate_argnums=2), extra=[key]).serialize())
    np.savez("in.npz", X, Y, W, jax.random.key_data(key))
    np.savez("want.npz", *step(X, Y, W, key))
    hlocc("run", "model", "-i", "in.npz", "--expect", "want.npz", "--device", "reference")
    text = hlocc("compile", "model", "-i", "in.npz", "--passes", "", "--emit", "hlo").stdout
    assert re.search(r"input_output_alias=\{ *\{1\}: \(2,", text)
    hlocc("run", "-", "-i", "in.npz", "--expect", "want.npz", "--device", "reference", stdin=text)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (None, "symbolic sizes, as in 'x' [b,40], and they are taken from the arrays of -i"),
        ((X[:, :7], Y, W), "the array for 'x' [b,40] is [5,7]"),
        ((X, Y[:3], W), "cannot take arrays of these sizes"),
        ((X, Y), "2 given, 3 needed"),
    ],
)
def test_sizes_that_do_not_fit(hlocc, jax, arrays, message):
    Path("model").write_bytes(export(jax).serialize())
    np.savez("in.npz", *arrays or ())
    assert message in hlocc("run", "model", *(["-i", "in.npz"] if arrays else []), status=2).stderr


def test_a_file_that_is_cut_short(hlocc, jax):
    for kind in ("text", "bytecode", "proto", "export"):
        data = FILES[kind](jax)
        Path("model").write_bytes(data[: len(data) // 3])
        assert "model" in hlocc("run", "model", status=2).stderr


def test_without_jax_it_says_what_to_install(hlocc, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    refusal = hlocc("explain", "-", stdin=STABLEHLO, status=2).stderr
    assert "<stdin> is StableHLO" in refusal and "pip install --upgrade jax" in refusal


def test_a_file_named_hlo_must_be_hlo(hlocc):
    Path("m.hlo").write_text(STABLEHLO)
    assert "StableHLO (MLIR), not HLO text" in hlocc("run", "m.hlo", status=2).stderr


def test_a_dump_folder(hlocc):
    Path("dump").mkdir()
    assert "holds no module" in hlocc("run", "dump", status=2).stderr
    Path("dump/module_0000.jit_f.before_optimizations.txt").write_text(NEGATE)
    for other in ("cpu_after_optimizations.txt", "cpu_after_optimizations-buffer-assignment.txt", "ir-with-opt.ll"):
        Path(f"dump/module_0000.jit_f.{other}").write_text("not this one")
    assert "negate(x)" in hlocc("compile", "dump", "--emit", "hlo").stdout.replace(".in", "")
    Path("dump/module_0007.jit_step.sm_9.0a_gpu_after_optimizations.txt").write_text(NEGATE * 2)
    listing = hlocc("explain", "dump", status=2).stderr
    assert re.findall(r"(\d+) bytes +dump/module_(\d+)", listing) == [
        (f"{2 * len(NEGATE)}", "0007"),
        (f"{len(NEGATE)}", "0000"),
    ]


def test_a_folder_that_xla_really_wrote(hlocc, jax):
    code = "import jax, numpy; jax.jit(lambda x: 1 / x)(numpy.ones(3, 'f4'))"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"XLA_FLAGS": "--xla_dump_to=dump"}, check=True)
    np.save("x.npy", np.float32([1, 2, 4]))
    assert "[1 0.5 0.25]" in hlocc("run", "dump", "-i", "x.npy").stdout


@pytest.mark.filterwarnings("default")
def test_closed_over_arrays_are_named_as_the_cause(hlocc):
    np.save("x.npy", np.ones(300, np.float32))
    for words, status in [("run - -i x.npy", 2), ("check - -i x=x.npy", 2), ("run -", 0), ("compile - --emit c", 0)]:
        said = hlocc(*words.split(), stdin=CLOSED_OVER, status=status).stderr
        assert "closes over" in said and "'Arg_0.1'" in said and "jax_embedded_constants_max_bytes" in said
    assert "closes over" not in hlocc("run", "-", "-i", "x.npy", "-i", "x.npy", stdin=CLOSED_OVER).stderr
    assert "closes over" not in hlocc("run", "-", stdin=CLOSED_OVER.replace("x.1", "Arg_1.2")).stderr


def test_the_python_api_names_them_too():
    program = api.compile(CLOSED_OVER)
    with pytest.raises(api.InputError, match=r"1 given, 2 needed: .* closes over .*'Arg_0.1'"):
        program.run([np.ones(300, np.float32)])


def test_the_recipe_keeps_closed_over_arrays(hlocc, jax):
    recipe = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "guide" / "input.md").read_text(), re.DOTALL)[1]
    scope = {"jax": jax, "f": lambda x, y: model(x, y, W), "args": (X, Y)}
    before = jax.config.jax_embedded_constants_max_bytes
    try:
        exec(recipe, scope)
    finally:
        jax.config.update("jax_embedded_constants_max_bytes", before)
    np.savez("in.npz", x=X, y=Y)
    hlocc("run", "-", "-i", "in.npz", "--expect", "want.npz", "--no-tf32", stdin=scope["text"])


@pytest.mark.parametrize("names", [("x.1", "x_1.1"), ("x_1.2", "x.1"), ("x", "x_1"), ("x.1", "x_1")])
def test_x_and_x_1_are_told_apart(hlocc, names):
    x, other = sorted(names, key=lambda name: "_" in name)
    declared = [f"{name} = f32[] parameter({i})" for i, name in enumerate(names)]
    np.savez("in.npz", x=np.float32(7), x_1=np.float32(2))
    text = f"ENTRY e {{ {' '.join(declared)} ROOT d = f32[] subtract({x}, {other}) }}"
    assert hlocc("run", "-", "-i", "in.npz", stdin=text).stdout.split()[-1] == "5"


def test_a_failed_comparison_mentions_tf32_only_where_it_is_used(hlocc):
    text = """ENTRY e { a = f32[64,64] parameter(0)
      ROOT d = f32[64,64] dot(a, a), lhs_contracting_dims={1}, rhs_contracting_dims={0} }"""
    np.savez("want.npz", np.zeros((64, 64), np.float32))
    assert "--no-tf32" in hlocc("run", "-", "--expect", "want.npz", stdin=text, status=1).stderr
    assert "tf32" not in hlocc("run", "-", "--expect", "want.npz", "--no-tf32", stdin=text, status=1).stderr
