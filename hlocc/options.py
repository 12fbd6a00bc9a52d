"""The choices that decide what a module compiles to."""

from importlib.util import find_spec

from hlocc.support.frozen import frozen
from hlocc.target import DEFAULT_ARCH, TARGETS, Target

TIMED = "timed"  # In `Options.tuned`, it goes with the summary of a product, and not with the key of a fusion.


@frozen
class Options:
    target: Target = TARGETS[DEFAULT_ARCH]
    passes: tuple[str, ...] | None = None  # Replaces the optimising pipeline.
    disabled_passes: tuple[str, ...] = ()
    tf32: bool = True
    libraries: bool = True
    cublas: bool = False  # Whether every dot that suits cuBLASLt goes there.
    fast_math: bool = False
    deterministic: bool = False
    cache: bool = True
    tuned: tuple[tuple[str, str], ...] = ()  # Fusions and the choices for them, from a tuning record.
    tiles: tuple[tuple[str, str], ...] = ()  # Problems and the tilings to give them, as `tiling.products` prints both.


def has_cufft() -> bool:
    """The one fact about this machine that a program depends on."""
    return find_spec("nvmath") is not None
