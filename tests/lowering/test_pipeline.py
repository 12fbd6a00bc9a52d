"""Lowering with the real passes and kernels."""

import json

import numpy as np
import pytest

import hlocc
from hlocc.compiler import Compilation
from hlocc.ir.printer import format_module
from hlocc.options import Options
from hlocc.program import thunks
from tests.lowering.test_random import random_module
from tests.support import graph_of

LOOP = """
HloModule m, input_output_alias={ {}: (0, {}, may-alias) }
unfinished {
  state = (s32[], c64[256]) parameter(0)
  i = s32[] get-tuple-element(state), index=0
  n = s32[] constant(100)
  ROOT more = pred[] compare(i, n), direction=LT
}
step {
  state = (s32[], c64[256]) parameter(0)
  i = s32[] get-tuple-element(state), index=0
  x = c64[256] get-tuple-element(state), index=1
  one = s32[] constant(1)
  next = s32[] add(i, one)
  spectrum = c64[256] fft(x), fft_type=FFT, fft_length={256}
  y = c64[256] fft(spectrum), fft_type=IFFT, fft_length={256}, frontend_attributes={launches="9",mine="kept"}
  ROOT result = (s32[], c64[256]) tuple(next, y)
}
ENTRY main {
  x = c64[256] parameter(0)
  zero = s32[] constant(0)
  start = (s32[], c64[256]) tuple(zero, x)
  end = (s32[], c64[256]) while(start), condition=unfinished, body=step
  ROOT y = c64[256] get-tuple-element(end), index=1
}
"""


@pytest.mark.parametrize("passes", [None, ()], ids=["optimised", "as written"])
def test_random_programs_in_the_simulator(passes):
    for seed in range(12):
        module = random_module(seed)
        arrays = [np.arange(128, dtype=np.int32) * (i + 3) - seed for i in range(len(module.entry.parameters))]
        program = hlocc.compile(format_module(module), arch="sm_80", passes=passes)
        np.testing.assert_equal(program.run(arrays, "sim", sanitize=True), program.run(arrays, "reference"))


def test_an_inverse_real_fft_leaves_its_operand_intact(monkeypatch):
    monkeypatch.setattr("hlocc.passes.algorithms.ffts.has_cufft", lambda: True)
    text = """
    x = c64[9] parameter(0)
    y = c64[9] reverse(x), dimensions={0}
    z = f32[17] fft(y), fft_type=IRFFT, fft_length={17}
    ROOT all = (f32[17], c64[9]) tuple(z, y)"""
    signal = np.arange(17.0)
    spectrum = np.fft.rfft(signal).astype(np.complex64)
    z, y = hlocc.compile(text).run([spectrum[::-1].copy()], "sim", sanitize=True)
    np.testing.assert_allclose(z, signal, atol=1e-5)
    np.testing.assert_array_equal(y, spectrum)


def test_the_statistics_the_hlo_and_the_thunks_count_the_same_launches():
    compilation = Compilation(graph_of(LOOP), Options())
    stats, text = json.loads(compilation.emit("stats")), compilation.emit("hlo")
    steps = [thunk for thunk in thunks.walk(compilation.plan.thunks) if not thunks.blocks(thunk)]
    assert stats["launches"] == len(steps)
    assert "launches=" not in text  # The count that the input claims is dropped.
    outside = len(compilation.plan.thunks) - 1
    assert stats["executed"]["launches"] == outside + 100 * (stats["launches"] - outside)
    assert "is_scheduled=true" in text
    assert all(f"{thunk.label} = " in text for thunk in steps)


def test_xla_parses_the_scheduled_module():
    xla = pytest.importorskip("jaxlib._hlo")
    for module in [graph_of(LOOP), *map(random_module, range(10))]:
        printed = xla.hlo_module_from_text(Compilation(module, Options()).emit("hlo")).to_string()
        assert "is_scheduled=true" in printed
