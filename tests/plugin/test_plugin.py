"""The JAX back end. JAX chooses its back ends once, so each test starts a process."""

import os
import shutil
import subprocess
import sys
import textwrap
from importlib.util import find_spec

import pytest

from tests.cuda.library import has_real_driver
from tests.support import ROOT, SHARED, needs_shared

pytestmark = [pytest.mark.skipif(not find_spec("jax"), reason="JAX is absent"), pytest.mark.simulator_only]
needs_stand_in = pytest.mark.skipif(
    sys.platform != "linux" or not (find_spec("cuda") and shutil.which("cc")) or has_real_driver(),
    reason="the stand-in driver needs Linux, cuda-bindings, a C compiler and no real driver",
)


def python(*arguments, status=0, **variables):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"JAX_PLATFORMS": "hlocc", "HLOCC_FLAGS": "--device sim", "PYTHONPATH": path} | variables
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == status, done.stdout[-6000:] + done.stderr[-3000:]
    return done


def script(text, **keywords):
    imports = "import signal, sys, jax, jax.numpy as jnp, numpy as np\n"
    handler = "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # A background job inherits it ignored.
    return python("-c", imports + handler + textwrap.dedent(text), **keywords)


def test_ordinary_code_on_four_simulated_devices():
    done = python("-m", "pytest", "-q", "--tb=short", "tests/plugin/cases.py", HLOCC_SIM_DEVICES="4")
    assert "skipped" not in done.stdout


def test_unasked_it_is_not_even_imported():
    script("assert jax.default_backend() != 'hlocc' and 'hlocc' not in sys.modules", JAX_PLATFORMS="")


@pytest.mark.parametrize(
    ("variables", "message"),
    [({"HLOCC_FLAGS": "--no-tf33"}, "HLOCC_FLAGS: No such option"), ({"HLOCC_SIM_DEVICES": "0"}, "from 1 to")],
)
def test_a_wrong_setting_is_named(variables, message):
    assert message in script("jax.devices()", status=1, **variables).stderr


def test_a_jax_that_lacks_something_gets_a_plain_message():
    done = script("del sys.modules['jax._src.interpreters.mlir']._platforms_with_donation; jax.devices()", status=1)
    assert "_platforms_with_donation, which JAX" in done.stderr.splitlines()[-1]


def test_dumps_serve_the_commands_and_the_cache_survives_an_edit(hlocc, tmp_path):
    source = tmp_path / "model.py"
    text = (
        "import jax, numpy as np\nTABLE = np.arange(3000.0)\nassert jax.jit(lambda x: (x * TABLE).max())(2.0) == 5998\n"
    )
    variables = {"HLOCC_FLAGS": f"--device sim --dump '{tmp_path}/a b'", "HLOCC_CACHE_DIR": str(tmp_path / "cache")}
    source.write_text(text)
    assert "running on the PTX simulator" in python(source, **variables).stderr
    dump = next((tmp_path / "a b").glob("*lambda*.hlo"))
    assert "model.py:3" in hlocc("explain", dump).stdout and "{...}" not in dump.read_text()
    hlocc("check", dump)
    hlocc("compile", dump, "--emit", "c")
    source.write_text(f"import sys\n\n{text}assert 'hlocc.syntax.parser' not in sys.modules\n")
    python(source, **variables)


def test_ctrl_c_is_never_lost_in_the_back_end():
    """JAX's tracing has a bare `except` here and there, as in `is_constant_dim`. What that takes is pressed again."""
    script("""
        import os, random, threading, traceback
        step, x = jax.jit(lambda x: x + 1), jnp.zeros(3)
        step(x)
        delays, raised_in = random.Random(0), set()

        def handler(number, frame):
            raised_in.update(x.f_globals.get("__name__", "").split(".")[0] for x, _ in traceback.walk_stack(frame))
            raise KeyboardInterrupt

        signal.signal(signal.SIGINT, handler)
        for attempt in range(100):
            raised_in.clear()
            try:
                threading.Timer(delays.random() / 100, os.kill, (os.getpid(), signal.SIGINT)).start()
                for size in range(1, 10**6):
                    y = step(jax.device_put(np.ones(3, np.float32)) if size % 2 else x)
                    if attempt % 3 == 0:
                        np.asarray(y)
                    if attempt % 20 == 1:
                        jnp.ones((attempt, size))
                        if "jax" in raised_in and "hlocc" not in raised_in:
                            signal.raise_signal(signal.SIGINT)
                    assert size < 50_000, "it was lost"
            except KeyboardInterrupt:
                pass
        assert (np.asarray(step(x)) == 1).all()
    """)


@pytest.mark.parametrize("place", ["gc.collect()", "Finalised()", "weakref.finalize(set(), press)"])
def test_ctrl_c_outlives_the_places_where_python_drops_exceptions(place):
    done = script(f"""
        import gc, signal, weakref
        step, x = jax.jit(lambda x: x + 1), jnp.zeros(3)
        step(x)
        presses = [signal.SIGINT]
        press = lambda *_: presses and signal.raise_signal(presses.pop())
        Finalised = type("Finalised", (), dict(__del__=press))
        Faulty = type("Faulty", (), dict(__del__=lambda self: 1 / 0))
        Faulty()
        try:
            gc.callbacks.append(press)
            {place}
            for _ in range(20_000):
                np.asarray(step(x))
        except KeyboardInterrupt:
            print("interrupted")
    """)
    assert done.stdout == "interrupted\n" and "KeyboardInterrupt" not in done.stderr
    assert "ZeroDivisionError" in done.stderr


def test_ctrl_c_ends_a_process_whose_program_never_does():
    done = script(
        """
        import os, signal, threading
        endless = jax.jit(lambda x: jax.lax.while_loop(lambda x: x.sum() > 0, lambda x: x * x, x))
        result = endless(jnp.ones(4))
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        np.asarray(result)
        """,
        status=-2,
    )
    assert done.stderr.rstrip().endswith("KeyboardInterrupt")


def test_the_client_is_not_destroyed_at_exit():
    """jaxlib's destructor would now and then wait for ever."""
    text = """if True:
        import atexit, gc, weakref
        atexit.register(lambda: (gc.collect(), print(client() is not None)))  # It runs after JAX has cleaned up.
        import jax.extend
        client = weakref.ref(jax.extend.backend.get_backend())
    """
    assert python("-c", text).stdout == "True\n"


def test_arrays_die_quietly_in_an_exception_and_at_exit():
    done = script(
        """
        kept = jnp.ones(3)
        jax.jit(lambda x: jax.debug.print("last {}", x.sum()))(kept)
        [jnp.ones(3) + 1, 1 / 0]
        """,
        status=1,
    )
    assert done.stdout == "last 3.0\n" and done.stderr.rstrip().endswith("division by zero")


@needs_stand_in
def test_on_a_gpu_a_training_step_is_a_graph_and_neither_waits_nor_moves_an_array():
    script(
        """
        from tests.cuda.driver import Driver
        from tests.cuda.library import plug_in_for_good
        driver = plug_in_for_good(Driver())

        def loss_of(weights, x):
            return jnp.mean((jnp.tanh(x @ weights[0]) @ weights[1] - x) ** 2)

        @jax.jit(donate_argnums=0)
        def step(weights, x):
            loss, gradients = jax.value_and_grad(loss_of)(weights, x)
            return [w - 0.1 * g for w, g in zip(weights, gradients)], loss

        x, *weights = map(jax.device_put, np.random.default_rng(0).normal(size=(3, 8, 8)).astype(np.float32))
        before = float(step(jax.tree.map(jnp.copy, weights), x)[1]) + 1
        for i in range(20):
            if i == 10:
                driver.calls.clear()
            weights, loss = step(weights, x)
        assert driver.calls == ["cuGraphLaunch"] * 10, driver.calls

        losses = []
        for i in range(30):  # Each loss now has an address of its own.
            if i == 20:
                driver.calls.clear()
            weights, loss = step(weights, x)
            losses.append(loss)
        assert set(driver.calls) == {"cuMemGetInfo", "cuMemAlloc", "cuGraphLaunch", "cuMemcpyDtoDAsync"}, driver.calls
        assert (np.diff([before, *map(float, losses)]) < 0).all() and x.device.device_kind == "Stand-in GPU"
        """,
        HLOCC_FLAGS="",
    )


@needs_stand_in
def test_on_four_gpus_collectives_go_through_nccl():
    pytest.importorskip("nccl")
    script(
        """
        import pytest
        from tests.cuda.library import plug_in_for_good
        from tests.distributed.nccl import ThreadsWithNccl, install
        driver = plug_in_for_good(install(ThreadsWithNccl(gpus=4)))
        chosen = "sharded or pmap or devices or donation or callback"
        assert pytest.main(["-q", "--tb=short", "tests/plugin/cases.py", "-k", chosen]) == 0
        assert jax.device_count() == 4 and driver.groups_run > 10 and driver.aborted
        """,
        HLOCC_FLAGS="",
    )


@needs_shared
def test_a_sample_of_the_tests_of_jax():
    if not find_spec("absl"):
        pytest.skip("those tests need absl-py")
    python(SHARED / "jax-tests" / "sample.py", "--count", 25, "--seed", 0, HLOCC_FLAGS="--device sim --no-tf32")
