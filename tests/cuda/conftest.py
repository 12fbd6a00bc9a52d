import shutil
import sys
from importlib.util import find_spec

import pytest

from tests.cuda import cublas as stand_in
from tests.cuda import cusolver as solver_stand_in
from tests.cuda.driver import Driver
from tests.cuda.library import has_real_driver, plugged_in


@pytest.fixture
def driver():
    """A stand-in H100 behind the real `cuda.bindings`. The test fails if it leaves a handle open."""
    if sys.platform != "linux" or not find_spec("cuda") or not shutil.which("cc"):
        pytest.skip("the stand-in driver needs Linux, cuda-bindings and a C compiler")
    if has_real_driver():
        pytest.skip("a real driver is installed, and a process can hold only one")
    from hlocc.runtime.cuda.context import primary_context

    primary_context.cache_clear()
    with plugged_in(Driver()) as driver:
        yield driver
    assert driver.open_handles() == []


@pytest.fixture
def cublas(driver):
    """A stand-in cuBLASLt on that GPU, behind the real bindings."""
    pytest.importorskip("nvmath")
    with stand_in.plugged_in(stand_in.CublasLt(driver)) as library:
        yield library
    assert not library.handles


@pytest.fixture
def cusolver(driver):
    """A stand-in cuSOLVER on that GPU, behind the real bindings."""
    pytest.importorskip("nvmath")
    pytest.importorskip("scipy")
    with solver_stand_in.plugged_in(solver_stand_in.Cusolver(driver)) as library:
        yield library
    assert not library.handles
