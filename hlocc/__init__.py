"""hlocc compiles XLA HLO text to PTX and runs it."""

from typing import TYPE_CHECKING

from hlocc.diagnostics import CheckError, CompileError, DeviceError, Error, InputError, InternalError, SanitizerError

if TYPE_CHECKING:
    from hlocc.api import Program, compile, load, parse
    from hlocc.bridge import jit

__all__ = [
    "CheckError",
    "CompileError",
    "DeviceError",
    "Error",
    "InputError",
    "InternalError",
    "Program",
    "SanitizerError",
    "compile",
    "jit",
    "load",
    "parse",
]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> object:
    """The API loads NumPy, so it is imported on first use: `hlocc --help` must start at once."""
    if name not in __all__:
        raise AttributeError(f"module 'hlocc' has no attribute '{name}'")
    from hlocc import api, bridge

    return getattr(bridge if name == "jit" else api, name)
