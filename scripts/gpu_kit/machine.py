"""The surroundings of the workers: the GPU or its stand-in, and the caches."""

import atexit
import os
from collections.abc import Iterator
from contextlib import ExitStack

from hlocc.devices import needed_gpu
from scripts.gpu_kit.cases import ROOT, Figures, Setting

OWN_STAND_INS = "HLOCC_OWN_STAND_INS"  # Set for a process that plugs in other stand-ins itself.


def environment(setting: Setting) -> dict[str, str]:
    """What to add to that of every worker."""
    path = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {
        "HLOCC_TEST_DATA": str(setting.shared),
        "HLOCC_CACHE_DIR": str(setting.scratch / "hlocc"),
        "CUPY_CACHE_DIR": str(setting.scratch / "cupy"),
        "CUDA_CACHE_PATH": str(setting.scratch / "driver"),  # It brings what was assembled ahead to the timed case.
        "CUDA_CACHE_DISABLE": "0",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
    }
    if setting.rehearsal:
        (folder := setting.scratch / "rehearsal").mkdir()
        (folder / "sitecustomize.py").write_text(f"from {__name__} import plug_in_stand_ins\nplug_in_stand_ins()\n")
        path.insert(0, str(folder))
        variables["JAX_PLATFORMS"] = "cpu"
    return variables | {"PYTHONPATH": os.pathsep.join(path)}


def plug_in_stand_ins() -> None:
    """Every Python process of a rehearsal starts with this, and so has a GPU of its own."""
    if OWN_STAND_INS in os.environ:
        return
    from tests.cuda import cublas, cusolver, library
    from tests.cuda.driver import Driver

    stand_ins = ExitStack()
    atexit.register(stand_ins.close)
    driver = stand_ins.enter_context(library.plugged_in(Driver()))
    stand_ins.enter_context(cublas.plugged_in(cublas.CublasLt(driver)))
    stand_ins.enter_context(cusolver.plugged_in(cusolver.Cusolver(driver)))


def identify_gpu() -> Iterator[Figures]:
    yield {"gpu": str(needed_gpu("the GPU kit"))}
