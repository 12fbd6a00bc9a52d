"""Puts a stand-in `libcuda.so.1` into this process, and passes its calls to the `Driver` that is plugged in.

A library cannot be taken out of a process again. With no driver plugged in, it answers as a machine without a GPU.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from tests.cuda.abi import Refusal, Status
from tests.cuda.driver import Driver
from tests.cuda.exports import EXPORTS

SOURCE = Path(__file__).with_name("libcuda.c")
Resolver = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)

_plugged = []
_crashes = []  # A callback must not raise: its caller would get a garbage status.


def has_real_driver():
    try:
        return not hasattr(ctypes.CDLL("libcuda.so.1"), "set_resolver")
    except OSError:
        return False


@contextmanager
def plugged_in(driver):
    _install()
    _plugged.append(driver)
    try:
        yield driver
    finally:
        _plugged.pop()
        if _crashes:
            crash, _crashes[:] = _crashes[0], []
            raise crash


def child_environment(folder):
    """An environment in which every Python process finds the stand-in, with a GPU of its own. `folder` is scratch."""
    (folder / "sitecustomize.py").write_text("from tests.cuda.library import plug_in_for_good\nplug_in_for_good()\n")
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(SOURCE.parents[2])])}


def plug_in_for_good(driver=None):
    _install()
    _plugged.append(driver or Driver())
    return _plugged[-1]


def callback(name, parameter_types, receiver):
    """A C function that passes its call on to what `receiver` then gives."""

    def dispatch(*arguments):
        try:
            receiver().call(name, *arguments)
        except Refusal as refusal:
            return refusal.status
        except BaseException as crash:
            print(f"the stand-in driver crashed in {name}: {crash!r}", file=sys.stderr)
            _crashes.append(crash)
            return Status.UNKNOWN
        return Status.SUCCESS

    return ctypes.CFUNCTYPE(ctypes.c_int, *parameter_types)(dispatch)


def load_library(name, source):
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-x", "c", "-", "-o", Path(folder, name)]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(str(Path(folder, name)))


def forwarding_library(soname, prefix, exports, receiver, more_source=""):
    """Each function passes on its arguments, which are all integers or pointers. What is returned must stay alive."""
    source = [more_source]
    for name, types in exports.items():
        words = [f"x{i}" for i in range(len(types))]
        parameters = ", ".join(f"long {word}" for word in words)
        source += [f"int (*to{name})({parameters});"]
        source += [f"int {prefix}{name}({parameters}) {{ return to{name}({', '.join(words)}); }}"]
    library = load_library(soname, "\n".join(source))
    functions = {name: callback(name, types, receiver) for name, types in exports.items()}
    for name, function in functions.items():
        ctypes.c_void_p.in_dll(library, f"to{name}").value = ctypes.cast(function, ctypes.c_void_p).value
    return library, functions


@cache
def _install():
    """What it returns must stay alive, which the cache sees to."""
    library = load_library("libcuda.so.1", SOURCE.read_text())
    functions = {
        name: callback(name, types, lambda: _plugged[-1] if _plugged else Driver(gpus=0))
        for name, types in EXPORTS.items()
    }
    functions["cuGetProcAddress"] = library.cuGetProcAddress_v2
    resolver = Resolver(lambda name: ctypes.cast(functions.get(name.decode()), ctypes.c_void_p).value)
    library.set_resolver(resolver)
    return library, functions, resolver
