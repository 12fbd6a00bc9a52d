"""What a page's shell has in place of the network, of minutes of work, and of a GPU.

- `make` only plans, and takes only targets that .ci/run makes in earnest.
- `pip install` takes only this project, with extras that CI has installed as parts of `dev`.
- `cc ... -lcuda` links against the stand-in driver. That lives in Python, so Python calls the program's `main`.
"""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import ROOT

_CALL = f"PYTHONPATH={shlex.quote(str(ROOT))} {shlex.quote(sys.executable)} -m {__spec__.name}"
FUNCTIONS = "".join(f'{name}() {{ {_CALL} {name} "$@"; }}\n' for name in ("make", "pip", "cc"))


def with_a_gpu(folder):
    """The environment for a page that needs one."""
    from tests.cuda.library import child_environment, has_real_driver

    if sys.platform != "linux" or not (find_spec("cuda") and shutil.which("cc")) or has_real_driver():
        pytest.skip("the stand-in driver needs Linux, cuda-bindings, a C compiler and no real driver")
    return child_environment(folder)


def make(target, *variables):
    in_ci = re.findall(r"^[^#\n]*\bmake (?:--silent )?([\w-]+)", (ROOT / ".ci" / "run").read_text(), re.MULTILINE)
    assert target in in_ci, f".ci/run does not make {target}"
    subprocess.run(["make", "--dry-run", "-C", ROOT, target, *variables], check=True)


def pip(verb, requirement):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    in_ci = re.search(r"hlocc\[(.*?)\]", " ".join(extras["dev"]))[1].split(",")
    wanted = re.fullmatch(r"\.\[(.*)\]", requirement)
    assert verb == "install" and wanted and set(wanted[1].split(",")) <= set(in_ci) & set(extras)


def cc(*words):
    from tests.cuda.test_c_export import FORWARDER

    *flags, option, program = words
    assert option == "-o"
    flags.remove("-lcuda")
    Path("forward.c").write_text(FORWARDER)
    library = Path(f"{program}.so").absolute()
    subprocess.run(["cc", "-Wall", "-Werror", "-shared", "-fPIC", "forward.c", *flags, "-o", library], check=True)
    Path(program).write_text(f'#!/bin/sh\n{_CALL} start {shlex.quote(str(library))} "$@"\n')
    Path(program).chmod(0o755)


def start(*words):
    from tests.cuda.library import plug_in_for_good

    plug_in_for_good()
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(words[0]).main(len(words), (ctypes.c_char_p * len(words))(*map(os.fsencode, words)))


if __name__ == "__main__":
    sys.exit({"make": make, "pip": pip, "cc": cc, "start": start}[sys.argv[1]](*sys.argv[2:]))
