"""Every collective in a real job of four processes, against the reference."""

import json
import shutil
import sys
from importlib.util import find_spec

import pytest

from hlocc.tools.launcher import python_on_ranks
from tests.cuda.library import has_real_driver
from tests.distributed.cases import cases
from tests.distributed.support import hlocc_run, needs_mpi, run
from tests.support import ROOT

pytestmark = needs_mpi

EXPORTED = ROOT / "tests/distributed/exported"


def assert_all_right(ranks, device):
    done = run(python_on_ranks(ranks, ["-m", "tests.distributed.rank", device]))
    assert done.stdout, done.stderr
    assert json.loads(done.stdout.splitlines()[0]) == {name: [[]] * ranks for name in cases(ranks)}
    assert done.returncode == 0, done.stderr


def test_through_mpi_in_the_simulator():
    assert_all_right(4, "sim")


@pytest.mark.parametrize("ranks", [1, 4])
def test_through_nccl4py_over_the_stand_ins(ranks):
    if sys.platform != "linux" or not (find_spec("nccl") and find_spec("cuda") and shutil.which("cc")):
        pytest.skip("the stand-in for NCCL needs Linux, nccl4py, cuda-bindings and a C compiler")
    if has_real_driver():
        pytest.skip("a real driver is installed, and a process can hold only one")
    assert_all_right(ranks, "stand-in")


@pytest.mark.parametrize(
    "stem",
    [ROOT / "samples/distributed/tensor_parallel", EXPORTED / "data_parallel", EXPORTED / "experts"],
    ids=lambda stem: stem.name,
)
def test_a_program_from_jax_matches_jax(stem):
    arrays = ["-i", f"{stem}.in{{rank}}.npz", "--expect", f"{stem}.out{{rank}}.npz"]
    exact = ["--no-tf32", "--rtol", "1e-5", "--atol", "1e-6"]
    done = hlocc_run(f"{stem}.hlo", "--ranks", 4, "--device", "sim", *arrays, *exact)
    assert (done.returncode, "all 4 ranks match" in done.stderr) == (0, True), done.stderr
