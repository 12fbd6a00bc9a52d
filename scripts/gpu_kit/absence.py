"""Telling what a machine lacks from what is wrong with hlocc."""

from importlib.util import find_spec

from scripts.gpu_kit.cases import NotRun

JAX_WITHOUT_CUDA = "Unknown backend cuda"


def need_packages(*names: str) -> None:
    if absent := [name for name in names if not find_spec(name)]:
        raise NotRun(f"Python lacks {' and '.join(absent)}")


def absence_behind(error: BaseException | None) -> BaseException | None:
    """hlocc reports a vendor library that is not there as a `DeviceError` with a cause.

    An `ImportError` is not an absence: it may mean that the kit left out something that hlocc requires.
    """
    from cuda.pathfinder import DynamicLibNotFoundError

    while error:
        if isinstance(error, NotRun | DynamicLibNotFoundError) or str(error).startswith(JAX_WITHOUT_CUDA):
            return error
        error = error.__cause__
    return None
