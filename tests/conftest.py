"""`pytest --on-gpu` sends to the GPU whatever the tests would give the simulator.

A test that is about the simulator's own behaviour, such as a finding of the sanitizer, is marked `simulator_only`.
"""

import os
import re
from contextlib import closing
from functools import cache, partial

import pytest
from click.testing import CliRunner

from hlocc.cli import main
from hlocc.devices import needed_gpu, open_device
from hlocc.diagnostics import DeviceError
from scripts.gpu_kit.absence import absence_behind
from tests.support import SIMULATOR_ONLY_FOLDERS


def pytest_addoption(parser):
    parser.addoption("--on-gpu", action="store_true", help="run the tests' kernels on the GPU, not in the simulator")


def pytest_configure(config):
    config.addinivalue_line("markers", "simulator_only: left out under --on-gpu")
    if not config.getoption("--on-gpu"):
        os.environ.setdefault("JAX_PLATFORMS", "cpu")  # JAX would take the stand-in driver for a GPU.
        return
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or each worker's JAX takes 75% of the memory.
    try:
        gpu = needed_gpu("--on-gpu")
    except DeviceError as error:
        raise pytest.UsageError(str(error)) from None
    from hlocc.sim import simulator

    simulator.Simulator = partial(in_the_simulators_place, gpu)  # Before any test module imports it.


def in_the_simulators_place(gpu, sanitize=False, profile=False, **_):
    if profile:
        pytest.skip("only the simulator has counters")
    device = open_device("cuda")
    load = device.load

    def load_if_it_can_run(ptx):
        for number, specific in re.findall(r"^\.target sm_(\d+)(a?)", ptx, re.MULTILINE):
            if int(number) > gpu.capability or (specific and int(number) != gpu.capability):
                pytest.skip(f"this GPU cannot run code for sm_{number}{specific}")
        return load(ptx)

    device.load = load_if_it_can_run
    return device


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A machine with a GPU may still lack JAX's plug-in for it, or one of NVIDIA's libraries."""
    try:
        return (yield)
    except Exception as error:
        if item.config.getoption("--on-gpu") and (absence := absence_behind(error)):
            pytest.skip(str(absence))
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """After a kernel's fault the process cannot use the GPU again, so it ends. xdist starts another for the rest."""
    result = yield
    if item.config.getoption("--on-gpu"):
        try:
            with closing(open_device("cuda")) as device:
                device.synchronize()
        except DeviceError as error:
            if hasattr(item.config, "workerinput"):
                os._exit(1)
            pytest.exit(f"after {item.nodeid}: {error}; with -n 1 the other tests would still run", returncode=1)
    return result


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
