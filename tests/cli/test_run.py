import gzip
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support import ROOT

AXPY, SOFTMAX = ROOT / "samples" / "axpy.hlo", ROOT / "samples" / "softmax.hlo"
A, X, Y = np.array(3, np.float32), np.arange(4096, dtype=np.float32), np.ones(4096, np.float32)
DOT = "dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}"


def saved(path):
    with np.load(path) as file:
        return [file[f"arr_{i}"] for i in range(len(file.files))]


def module(*lines):
    Path("m.hlo").write_text("HloModule m\nENTRY main {\n" + "\n".join(lines) + "\n}\n")
    return "m.hlo"


@pytest.fixture
def arrays(hlocc):
    for name, array in {"a": A, "x": X, "y": Y}.items():
        np.save(name, array)
    np.savez("numbered", A, X, Y)
    np.savez_compressed("named", y=Y, a=A, x=X)
    save_file({"y": Y, "x": X, "unrelated": Y}, "model.safetensors")


@pytest.mark.parametrize(
    "sources",
    [
        ["a.npy", "x.npy", "y.npy"],
        ["numbered.npz"],
        ["named.npz"],
        ["y=y.npy", "a=a.npy", "x=x.npy"],
        ["a.npy", "y.npy", "x=x.npy"],
        ["model.safetensors", "a.npy"],
    ],
)
def test_arrays_go_by_position_or_by_name(hlocc, arrays, sources):
    hlocc("run", AXPY, *[word for source in sources for word in ("-i", source)], "-o", "out.npz")
    np.testing.assert_array_equal(saved("out.npz"), [3 * X + 1])


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (["a.npy", "x.npy"], "'y' f32[4096]"),
        (["numbered.npz", "a.npy"], "4 given, 3 needed"),
        (["x.npy", "x.npy", "y.npy"], "must be f32[], but is float32[4096]"),
        (["named.npz", "x=y.npy"], "'x' is given twice"),
        (["a.npy", "x.npy", "yy=y.npy"], "no parameter named 'yy'; did you mean 'y'?"),
        (["x=numbered.npz"], "holds 3"),
        (["absent.npz"], "cannot read absent.npz"),
        ([AXPY], "is not a whole .npy, .npz or .safetensors file"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(hlocc, arrays, sources, message):
    done = hlocc("run", AXPY, *[word for source in sources for word in ("-i", source)], "-o", "out.npz", status=2)
    assert message in done.stderr
    assert not Path("out.npz").exists()


@pytest.mark.parametrize("name", ["x.npy", "numbered.npz", "named.npz", "model.safetensors"])
@pytest.mark.parametrize("length", [0, 9, 40, -10])
def test_a_truncated_array_file_is_bad_input(hlocc, arrays, name, length):
    Path(name).write_bytes(Path(name).read_bytes()[:length])
    assert name in hlocc("run", AXPY, "-i", name, status=2).stderr


def test_a_gzipped_array_file_is_called_so(hlocc, arrays):
    Path("x.npy.gz").write_bytes(gzip.compress(Path("x.npy").read_bytes()))
    assert "gzipped" in hlocc("run", AXPY, "-i", "x.npy.gz", status=2).stderr


def test_a_pickled_array_is_not_loaded(hlocc):
    np.save("objects", np.array([{}], object))
    assert "objects.npy" in hlocc("run", AXPY, "-i", "objects.npy", status=2).stderr


def test_names_match_as_jax_spells_them(hlocc):
    source = module(
        "params__w__.1 = f32[] parameter(0)", "b.2 = f32[] parameter(1)", "r = f32[] divide(params__w__.1, b.2)"
    )
    np.savez("in", **{"b": np.float32(4), "params.w": np.float32(2)})
    assert "0.5" in hlocc("run", source, "-i", "in.npz").stdout


@pytest.mark.parametrize(("spelling", "dtype"), [("bf16", ml_dtypes.bfloat16), ("f8e5m2", ml_dtypes.float8_e5m2)])
def test_types_that_numpy_lacks_go_in_and_out(hlocc, spelling, dtype):
    source = module(f"x = {spelling}[3] parameter(0)", f"y = {spelling}[3] negate(x)")
    save_file({"x": np.array([1, -2, 0.5], dtype)}, "in.safetensors")
    assert "[-1 2 -0.5]" in hlocc("run", source, "-i", "in.safetensors", "-o", "out.npz").stdout
    hlocc("run", source, "-i", "out.npz", "-o", "back.npy")
    assert np.load("back.npy").view(dtype).tolist() == [1, -2, 0.5]


def test_one_npy_file_cannot_hold_two_results(hlocc):
    source = module("x = f32[] parameter(0)", "t = (f32[], f32[]) tuple(x, x)")
    assert ".npz" in hlocc("run", source, "-o", "out.npy", "--device", "reference", status=2).stderr
    refusal = hlocc("run", source, "-o", "out.npy", status=2).stderr
    assert ".npz" in refusal and "running" not in refusal
    assert not Path("out.npy").exists()


def test_made_up_inputs_follow_the_seed_alone(hlocc):
    hlocc("run", SOFTMAX, "--seed", 5, "--device", "reference", "-o", "want.npz")
    hlocc("compile", SOFTMAX, "-o", "m.ptx")
    assert "seed 5" in hlocc("run", "m.ptx", "--seed", 5, "--expect", "want.npz").stderr
    hlocc("run", "m.ptx", "--seed", 6, "--expect", "want.npz", status=1)


def test_a_mismatch_is_located_and_the_results_are_still_saved(hlocc, arrays):
    want = 3 * X + 1
    want[7] += 1
    np.savez("want", want)
    done = hlocc("run", AXPY, "-i", "numbered.npz", "--expect", "want.npz", "-o", "out.npz", status=1)
    assert "1 of 4,096 values differ" in done.stderr
    assert "[7] is 22, not 23" in done.stderr
    assert saved("out.npz")[0][7] == 22
    hlocc("run", AXPY, "-i", "numbered.npz", "--expect", "want.npz", "--atol", 1)


@pytest.mark.parametrize(
    ("operation", "flags", "status"),
    [("add(x, x)", [], 1), (DOT, ["--no-tf32"], 1), (DOT, [], 0), (DOT, ["--cublas"], 0)],
)
def test_only_tensor_cores_widen_the_tolerance(hlocc, operation, flags, status):
    source = module("x = f32[64,64] parameter(0)", f"gamma = f32[64,64] {operation}")  # The name holds `mma`.
    hlocc("run", source, "--device", "reference", "-o", "want.npy")
    np.save("want.npy", np.load("want.npy") * np.float32(1.002))
    hlocc("run", source, "--expect", "want.npy", *flags, status=status)


def test_the_summary_counts_what_is_not_finite(hlocc):
    source = module("x = f32[8] constant({-1, 0, 0, 1, 1, 1, 1, 1})", "y = f32[8] log(x)")
    assert "min 0, max 0, mean 0, 1 NaN, 2 infinite" in hlocc("run", source, "--device", "reference").stdout


@pytest.mark.parametrize("device", ["sim", "reference"])
def test_feeds(hlocc, device):
    source = module(
        "start = token[] after-all()",
        "fed = (s32[2], token[]) infeed(start)",
        "x = s32[2] get-tuple-element(fed), index=0",
        "next = token[] get-tuple-element(fed), index=1",
        "y = s32[2] multiply(x, x)",
        "done = token[] outfeed(y, next), outfeed_shape=s32[2]",
    )
    np.savez("in", np.array([3, 4], np.int32))
    hlocc("run", source, "--device", device, "--infeed", "in.npz", "--outfeed", "out.npz")
    np.testing.assert_array_equal(saved("out.npz"), [[9, 16]])
    assert "infeed" in hlocc("run", source, "--device", device, status=2).stderr


def test_the_profile_counts_a_kernels_bytes(hlocc):
    done = hlocc("run", module("x = f32[1024] parameter(0)", "y = f32[1024] negate(x)"), "--device", "sim", "--profile")
    assert done.stdout.splitlines()[-1].split().count("4,096") == 2


def test_auto_says_which_device_it_took(hlocc):
    assert "running on" in hlocc("run", AXPY).stderr


def test_compile_flags_cannot_change_a_program(hlocc):
    hlocc("compile", AXPY, "-o", "m.ptx")
    assert "ignoring --fast-math" in hlocc("run", "m.ptx", "--fast-math").stderr
    assert "compiled program" in hlocc("run", "m.ptx", "--device", "reference", status=2).stderr


@pytest.mark.parametrize(
    "flags",
    [
        ["--device", "cuda", "--sanitize"],
        ["--device", "reference", "--profile"],
        ["--device", "reference", "--autotune"],
        ["--rtol", 1],
    ],
)
def test_flags_that_would_do_nothing_are_refused(hlocc, flags):
    hlocc("run", AXPY, *flags, status=2)
