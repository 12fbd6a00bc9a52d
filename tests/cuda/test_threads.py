"""Any thread may run a program, and several may share one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hlocc
from tests.cuda.test_cublas import scaled, small_integers
from tests.cuda.test_dlpack import ADD, X
from tests.cuda.test_graphs import AROUND_THE_HOST


def on_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def test_another_thread_runs_an_open_program_and_downloads_its_result(driver):
    with hlocc.compile(ADD).open("cuda", device_results=True) as run:
        for scale in range(3):
            (total,) = on_another_thread(run, [X, scale * X])
            assert (on_another_thread(np.asarray, total) == (1 + scale) * X).all()
    del total


def test_another_thread_calls_the_library(cublas):
    program = hlocc.compile(scaled(), cublas=True)
    arrays = small_integers(program)
    with program.open("cuda") as run:
        np.testing.assert_equal(on_another_thread(run, arrays), program.run(arrays, "reference"))


@pytest.mark.parametrize("device", ["sim", "cuda"])
def test_threads_that_share_a_program_get_their_own_results(driver, device):
    with hlocc.compile(ADD).open(device) as run, ThreadPoolExecutor(4) as threads:
        totals = list(threads.map(lambda scale: run([X, scale * X])[0], range(200)))
    np.testing.assert_equal(totals, [(1 + scale) * X for scale in range(200)])


def test_one_threads_wait_does_not_spoil_anothers_capture(driver):
    program = hlocc.compile(ADD)
    str(program)

    def replay(scale):
        with program.open("cuda") as run:
            return [run([X, scale * X])[0] for _ in range(3)][-1]

    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_equal(list(threads.map(replay, range(24))), [(1 + scale) * X for scale in range(24)])


def test_a_callback_cannot_run_the_program_that_called_it():
    x = np.arange(8, dtype=np.int32)
    with hlocc.compile(AROUND_THE_HOST).open("sim") as run, pytest.raises(hlocc.InputError, match="that called it"):
        run([x], custom_calls={"roll": lambda y: run([y])})
