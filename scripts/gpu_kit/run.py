"""Checks and times hlocc on this machine's GPU: `python3 run.py --report DIR`. `--help` has the other flags.

This is the top of a kit. It unpacks the wheels and the test data into a folder beside itself, which it removes again.
"""

import os
import re
import shlex
import signal
import stat
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

KIT = Path(__file__).resolve().parent


def unpack_wheel(wheel: Path, site: Path) -> None:
    """`pip install --target` would lose the libraries that MPICH's wheel has among its data."""
    if (tag := re.search(r"-cp3(\d+)-cp3", wheel.name)) and int(tag[1]) != sys.version_info.minor:
        sys.exit(f"this kit is for Python 3.{tag[1]}, and {sys.executable} is 3.{sys.version_info.minor}")
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            member.filename = re.sub(r"^[^/]+\.data/(data|purelib|platlib)/(?=.)", "", member.filename)
            path = archive.extract(member, site)
            if member.external_attr >> 16 & stat.S_IXUSR:
                os.chmod(path, 0o755)


def unpack(scratch: Path) -> None:
    (scratch / "site" / "bin").mkdir(parents=True)
    for wheel in (KIT / "wheels").glob("*.whl"):
        unpack_wheel(wheel, scratch / "site")
    launcher = scratch / "site" / "bin" / "hlocc"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m hlocc "$@"\n')
    launcher.chmod(0o755)
    with tarfile.open(KIT / "shared.tar.xz") as archive:
        archive.extractall(scratch / "shared", filter="data")


def environment(site: Path) -> dict[str, str]:
    path = [str(KIT / "project"), str(site), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"PYTHONPATH": os.pathsep.join(path), "PATH": os.pathsep.join([str(site / "bin"), *os.get_exec_path()])}
    for library in site.glob("lib/libmpi.so.??"):  # mpi4py looks for it only beside the machine's Python.
        variables["MPI4PY_LIBMPI"] = str(library)
    return dict(os.environ) | variables


def main() -> int:
    started = time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=KIT, ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        unpack(scratch)
        flags = [f"--shared={scratch / 'shared'}", f"--scratch={scratch}", f"--spent={time.monotonic() - started}"]
        command = [sys.executable, "-P", "-m", "scripts.gpu_kit", *flags, *sys.argv[1:]]
        with subprocess.Popen(command, env=environment(scratch / "site")) as child:
            # It is the child that stops the workers and finishes the report. Ctrl-C reaches it from the terminal.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, lambda *_: child.terminate())
            return child.wait()


if __name__ == "__main__":
    sys.exit(main())
