"""The choices that decide what a module compiles to."""

import os
from importlib.util import find_spec
from pathlib import Path

from hlocc.support.frozen import frozen
from hlocc.target import DEFAULT_ARCH, TARGETS, Target

TIMED = "timed"  # In `Options.tuned`, it goes with the summary of a product, and not with the key of a fusion.
CUSOLVER_FILES = ("libcusolver.so.12", "cusolver64_12.dll")  # Of CUDA 13.


@frozen
class Options:
    target: Target = TARGETS[DEFAULT_ARCH]
    passes: tuple[str, ...] | None = None  # Replaces the optimising pipeline.
    disabled_passes: tuple[str, ...] = ()
    tf32: bool = True
    libraries: bool = True
    cublas: bool = False  # Whether every dot that suits cuBLASLt goes there.
    cusolver: bool | None = None  # Whether factorisations go there. None if it is installed, and by their cost.
    fast_math: bool = False
    deterministic: bool = False
    dependent_launch: bool = True  # Where the target has it. The GPU kit times programs without.
    memory_limit: int | None = None  # In bytes, for all buffers. Kernels run again to keep a program within it.
    cache: bool = True
    tuned: tuple[tuple[str, str], ...] = ()  # Fusions and the choices for them, from a tuning record.
    tiles: tuple[tuple[str, str], ...] = ()  # Problems and the tilings to give them, as `tiling.products` prints both.

    @property
    def kernels_overlap(self) -> bool:
        """Whether each may start before the last has ended, and so must wait for it."""
        return self.dependent_launch and self.target.has_dependent_launch


def has_cufft() -> bool:
    """This and the next are the only facts about this machine that a program depends on."""
    return find_spec("nvmath") is not None


def has_cusolver() -> bool:
    """The bindings, and the library in a wheel or in a toolkit that the environment names. Loading it would be slow."""
    if find_spec("nvmath") is None:
        return False
    wheels = find_spec("nvidia")
    roots = [Path(folder, "cu13") for folder in (wheels and wheels.submodule_search_locations) or ()]
    roots += [Path(root) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX") if (root := os.environ.get(name))]
    folders = [root / inner for root in roots for inner in ("lib", "lib64", "bin/x86_64", "bin/x64")]
    folders += map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)))
    return any(os.path.isfile(folder / name) for folder in folders for name in CUSOLVER_FILES)
