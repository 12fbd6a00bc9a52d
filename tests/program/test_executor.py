import sys
from contextlib import nullcontext
from unittest.mock import Mock, call

import numpy as np
import pytest

import hlocc
from hlocc.devices import open_device
from hlocc.ir.dtypes import DType
from hlocc.program import thunks
from hlocc.program.executable import Executable
from hlocc.program.thunks import Allocation, BufferSlice
from hlocc.runtime.device import Access
from hlocc.runtime.executor import Executor
from hlocc.runtime.host import Host
from tests.lowering.support import Interpreter
from tests.program.support import EMPTY_PTX, array

X, Y = array(1, DType.F32, 4), array(2, DType.F32, 4)
ONES = np.ones(4, np.float32)


def executable(*steps, x=X, y=Y, temporary=0):
    sizes = {"temporary": temporary, "parameter": x.buffer.size, "result": y.buffer.size}
    return Executable("m", "sm_80", (x,), (y,), tuple(map(Allocation, sizes, sizes.values())), steps, ptx=EMPTY_PTX)


def launch(reads, writes, label="k"):
    return thunks.Launch(label, "kernel", (1, 1, 1), (1, 1, 1), reads, writes)


def test_a_kernel_is_told_what_it_may_do_with_each_pointer():
    device = Interpreter()
    steps = launch((X.buffer, Y.buffer), (Y.buffer,)), launch((X.buffer,), (Y.buffer,))
    Executor(executable(*steps), device).run([ONES], Host())
    assert [[pointer.access for pointer in made.arguments] for made in device.calls] == [
        [Access.READ, Access.UPDATE, Access.UPDATE],
        [Access.READ, Access.WRITE],
    ]


def test_a_program_too_big_is_refused_before_anything_is_allocated():
    device, huge = Interpreter(), BufferSlice(0, 0, 2**40)
    with pytest.raises(hlocc.InputError, match=r"largest buffers:\n  1,048,576.0 MiB  written by scores"):
        Executor(executable(launch((), (huge,), "scores"), temporary=huge.size), device)
    assert (device.used, device.closed) == (0, True)


def test_a_failed_run_frees_the_device():
    device, program = Interpreter(), executable(thunks.Infeed("in", (Y,)))
    with pytest.raises(hlocc.InputError, match="run out of data"), Executor(program, device) as executor:
        executor.run([ONES], Host.of(0, [], None, None))
    assert device.closed


def test_progress_counts_each_trip():
    seen = []
    program = executable(thunks.Repeat("r", 3, (thunks.Copy("c", Y.buffer, X.buffer),)))
    Executor(program, Interpreter(), lambda *counts: seen.append(counts)).run([ONES], Host())
    assert seen == [(1, 4), (2, 4), (3, 4), (4, 4)]


def test_the_random_state_advances_and_starts_afresh_each_run():
    state = array(2, DType.U64, 2)
    executor = Executor(
        executable(thunks.Repeat("r", 3, (thunks.RngState("s", state.buffer, 5),)), y=state), Interpreter()
    )
    for seed in (7, 2**64 - 1):
        assert executor.run([ONES], Host(seed))[0].tolist() == [10, seed]


@pytest.mark.parametrize(("real", "complex_"), [(DType.F32, DType.C64), (DType.F64, DType.C128)])
def test_an_inverse_fft_is_not_divided_by_the_length(real, complex_):
    signal = np.random.default_rng(0).normal(size=(3, 10, 15))
    x, y = array(1, complex_, 3, 10, 8), array(2, real, 3, 10, 15)
    program = executable(thunks.Fft("f", "IRFFT", 2, x, y), x=x, y=y)
    with Executor(program, open_device("sim", sanitize=True)) as executor:
        (result,) = executor.run([np.fft.rfft2(signal).astype(complex_.numpy)], Host())
    np.testing.assert_allclose(result / 150, signal, atol=1e-6)


class Gpu(Interpreter):
    gpu, context = "a GPU", nullcontext()

    def enqueue(self, label, work):
        work(5)


def real_transform():
    x, y = array(1, DType.F64, 2, 3, 10, 15), array(2, DType.C128, 2, 3, 10, 8)
    return executable(thunks.Fft("f", "RFFT", 2, x, y), x=x, y=y)


def test_a_gpu_plans_an_fft_once_and_destroys_the_plan(monkeypatch):
    cufft = Mock(Type={"D2Z": 106}, **{"create.return_value": 7})
    monkeypatch.setitem(sys.modules, "nvmath.bindings", Mock(cufft=cufft))
    with Executor(real_transform(), Gpu()) as executor:
        for _ in range(2):
            executor.run([np.ones((2, 3, 10, 15))], Host())
    plan, forward = call.make_plan_many64(7, 2, [10, 15], 0, 1, 0, 0, 1, 0, 106, 6), call.xt_exec(7, 0, 7424, -1)
    assert cufft.mock_calls == [call.create(), plan, *[call.set_stream(7, 5), forward] * 2, call.destroy(7)]


def test_a_gpu_without_cufft_says_so_before_running(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvmath.bindings", None)
    with pytest.raises(hlocc.DeviceError, match=r"needs cuFFT.*--no-libraries"):
        Executor(real_transform(), Gpu())
