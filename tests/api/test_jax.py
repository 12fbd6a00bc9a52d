"""`hlocc.jit` and `hlocc import`."""

import gc
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import hlocc
from hlocc.cli import main
from hlocc.runtime.executor import Executor

X = np.arange(6, dtype=np.float32).reshape(2, 3)
LARGE = np.arange(3000, dtype=np.float32)


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def imported(data, status=0):
    done = CliRunner().invoke(main.hlocc, ["import", "-"], input=data, catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.stderr if status else done.stdout


@pytest.mark.parametrize("device", ["sim", "reference"])
def test_jit_gives_what_jax_does(jax, device):
    ones = jax.numpy.ones(3000)
    inner = jax.jit(lambda x: x + ones)

    def function(state, unused, *, scale):
        x, (n, flag) = state["x"], state["rest"]
        return {"t": x.T, "sums": (inner(LARGE * scale), None, x.cumsum(1)), "n": n + flag, "b": x.astype("bfloat16")}

    arguments = {"x": X.astype(np.float64), "rest": [3, True]}, np.zeros(5)
    got, want = (jit(*arguments, scale=0.5) for jit in (hlocc.jit(function, device=device), jax.jit(function)))
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        assert isinstance(ours, jax.Array)
        np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs), strict=True)


def test_jit_takes_and_gives_random_keys(jax):
    def draw(key):
        key, used = jax.random.split(key)
        return key, jax.random.bits(used, (4,))

    key, bits = hlocc.jit(draw)(jax.random.key(1))
    want_key, want_bits = draw(jax.random.key(1))
    assert key == want_key and (bits == want_bits).all()


def test_jit_compiles_once_for_each_signature_and_lets_go(jax, monkeypatch):
    loads, closes = [], []
    for name, seen in (("__init__", loads), ("__exit__", closes)):
        real = getattr(Executor, name)
        monkeypatch.setattr(Executor, name, lambda *given, real=real, seen=seen: (seen.append(1), real(*given))[1])
    double = hlocc.jit(lambda x: x + x)
    for x in (X, X + 1, X[0], X.astype(np.int32), X):
        np.testing.assert_array_equal(double(x), x + x)
    assert (len(loads), len(closes)) == (3, 0)
    del double
    gc.collect()
    assert len(closes) == 3


def test_jit_follows_the_settings_of_jax(jax):
    square, x = hlocc.jit(lambda x: x @ x), np.eye(64, dtype=np.float32) * (1 + 2**-12)
    square(x)
    with jax.default_matmul_precision("highest"):
        np.testing.assert_array_equal(square(x), x @ x)
    draw, key = hlocc.jit(lambda key: jax.random.bits(key, (4,))), jax.random.key(0)
    for partitionable in (True, False):
        with jax.threefry_partitionable(partitionable):
            np.testing.assert_array_equal(draw(key), jax.random.bits(key, (4,)))


def test_jit_keeps_weak_types(jax):
    weak, strong = hlocc.jit(lambda x, y: (x * 2, y * 2))(1.5, np.float32(1.5))
    assert (weak, weak.weak_type, strong.weak_type) == (3, True, False)


def test_jit_refusals(jax):
    with pytest.raises(hlocc.InputError, match="outermost"):
        jax.grad(hlocc.jit(lambda x: x * x))(1.0)
    with pytest.raises(hlocc.InputError, match="callback"):
        hlocc.jit(lambda x: jax.debug.print("{}", x))(1.0)
    with pytest.raises(hlocc.InputError, match="needs a function"):
        hlocc.jit(3)
    with pytest.raises(hlocc.InputError, match="partial"):
        hlocc.jit(lambda x, mode: x)(1.0, "fast")
    with pytest.raises(hlocc.InputError, match="sm_1"):
        hlocc.jit(lambda x: x, arch="sm_1")(1.0)


def test_import_reads_every_form(jax):
    function = jax.jit(lambda x: (x.T * 2, x[0, 1] + LARGE))
    exported = jax.export.export(function)(X)
    text, hlo = exported.mlir_module(), imported(exported.mlir_module_serialized)
    proto = pytest.importorskip("jaxlib._hlo").hlo_module_from_text(hlo).as_serialized_hlo_module_proto()
    assert 1 << 7 <= len(proto) < 1 << 14
    dump = bytes([0x0A, len(proto) & 0x7F | 0x80, len(proto) >> 7]) + proto
    saved = [text.replace("\n", "\r\n").encode(encoding) for encoding in ("utf-8-sig", "utf-16")]
    for converted in (hlo, *map(imported, (text, *saved, proto, dump))):
        np.testing.assert_equal(hlocc.compile(converted).run([X], "reference"), [X.T * 2, 1 + LARGE])
    assert "test_jax.py" in hlo
    assert "whole HLO proto" in imported(proto[:100], status=2)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"module {\n foo", "<stdin>:2:"),
        (b"", "cannot convert"),
        (b"ML\xefRjunk", "cannot convert"),
        (b"\x01\x02", "neither"),
        (b"HloModule m\n", "HLO text already"),
    ],
)
def test_import_refusals(jax, data, message):
    assert message in imported(data, status=2)


def test_without_jax_the_message_says_what_to_install(monkeypatch):
    for name in ("jax", "jaxlib._hlo"):
        monkeypatch.setitem(sys.modules, name, None)
    assert "pip install" in imported("module {}", status=2)
    with pytest.raises(hlocc.InputError, match="pip install"):
        hlocc.jit(abs)
