"""`pytest --on-gpu` sends to the GPU whatever the tests would give the simulator.

A test that is about the simulator's own behaviour, such as a finding of the sanitizer, is marked `simulator_only`.
"""

import os
from functools import cache

import pytest
from click.testing import CliRunner

from hlocc.cli import main
from hlocc.diagnostics import DeviceError
from hlocc.runtime.cuda.gpus import find_gpu

SIMULATOR_ONLY_FOLDERS = ("cli", "cuda", "distributed", "sim")


def pytest_addoption(parser):
    parser.addoption("--on-gpu", action="store_true", help="run the tests' kernels on the GPU, not in the simulator")


def pytest_configure(config):
    config.addinivalue_line("markers", "simulator_only: left out under --on-gpu")
    if not config.getoption("--on-gpu"):
        os.environ.setdefault("JAX_PLATFORMS", "cpu")  # JAX would take the stand-in driver for a GPU.
        return
    try:
        gpu = find_gpu()
    except DeviceError as error:
        raise pytest.UsageError(f"--on-gpu needs a GPU: {error}") from None
    from hlocc.runtime.cuda.device import CudaDevice
    from hlocc.sim import simulator

    def on_gpu(sanitize=False, profile=False, **_):
        if profile:
            pytest.skip("only the simulator has counters")
        return CudaDevice(gpu)

    simulator.Simulator = on_gpu  # Before any test module imports it.


def pytest_ignore_collect(collection_path, config):
    folders = [config.rootpath / "tests" / name for name in SIMULATOR_ONLY_FOLDERS]
    return True if config.getoption("--on-gpu") and collection_path in folders else None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--on-gpu"):
        items[:] = [item for item in items if not item.get_closest_marker("simulator_only")]


@pytest.fixture(autouse=True)
def own_programs(tmp_path_factory, monkeypatch):
    """A test may patch the compiler, so it must neither find programs in the user's cache nor leave any there."""
    monkeypatch.setattr("hlocc.program.cache.cache_directory", cache(lambda: tmp_path_factory.mktemp("cache")))


@pytest.fixture
def hlocc(tmp_path, monkeypatch):
    """Runs a command line in this process, in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0, stdin=None):
        done = CliRunner().invoke(main.hlocc, list(map(str, words)), input=stdin, catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done

    return run
