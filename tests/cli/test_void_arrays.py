"""NumPy saves bf16 as two bytes of no type. They must not be taken for a type that it would have named."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import hlocc as api

BF16 = np.array([1, 2, 3], ml_dtypes.bfloat16)
MISTAKES = [("f16", BF16), ("s16", BF16), ("u8", BF16.astype(ml_dtypes.float8_e4m3fn))]


def doubling(dtype):
    return f"ENTRY e {{ x = {dtype}[3] parameter(0)  ROOT y = {dtype}[3] add(x, x) }}"


@pytest.mark.parametrize("command", ["run", "check"])
@pytest.mark.parametrize(("dtype", "array"), MISTAKES)
def test_an_input_file(hlocc, command, dtype, array):
    np.save("x.npy", array)
    refusal = hlocc(command, "-", "-i", "x.npy", stdin=doubling(dtype), status=2).stderr
    assert f"must be {dtype}[3], but is void" in refusal and "a type that it lacks" in refusal


@pytest.mark.parametrize("device", ["sim", "reference"])
@pytest.mark.parametrize(("dtype", "array"), MISTAKES)
def test_an_input_from_python(device, dtype, array):
    with pytest.raises(api.InputError, match="but is void"):
        api.compile(doubling(dtype)).run([array.view(f"V{array.itemsize}")], device)


def test_an_infeed():
    text = "ENTRY e { t = token[] after-all()  ROOT i = (f16[3], token[]) infeed(t) }"
    with pytest.raises(api.InputError, match="but is void"):
        api.compile(text).run([], "sim", infeed=[BF16.view("V2")])


def test_an_expected_result(hlocc):
    Path("m.hlo").write_text("ENTRY e { ROOT c = f16[3] constant({1.875, 2, 2.125}) }")  # The bits of BF16.
    np.save("want.npy", BF16)
    assert "void16[3] is expected" in hlocc("run", "m.hlo", "--expect", "want.npy", status=1).stderr


@pytest.mark.parametrize(("dtype", "status"), [("f16", 2), ("bf16", 0)])
def test_a_buffer_of_run_ptx(hlocc, dtype, status):
    buffers, params = {"x": {"dtype": dtype, "shape": [3]}}, [{"kind": "buffer", "name": "x"}]
    launch = {"entry": "k", "grid": [1], "block": [1], "buffers": buffers, "params": params}
    Path("k.json").write_text(json.dumps(launch))
    Path("k.ptx").write_text(".version 8.0\n.target sm_80\n.address_size 64\n.entry k(.param .u64 x) { ret; }\n")
    np.savez("in.npz", x=BF16)
    hlocc("run-ptx", "k.json", "-i", "in.npz", "-o", "out.npz", "--device", "sim", status=status)


def test_a_type_that_numpy_lacks_is_still_taken(hlocc):
    np.save("x.npy", BF16)
    np.save("want.npy", BF16 + BF16)
    hlocc("run", "-", "-i", "x.npy", "--expect", "want.npy", stdin=doubling("bf16"))
