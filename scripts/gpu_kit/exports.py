"""Builds what `--emit c` writes, under the `main` of samples/run_export.c, and runs it in this process."""

import ctypes
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from hlocc.ir.attrs import Array
from scripts.gpu_kit.cases import ROOT, Failed, NotRun, Setting


def run_export(setting: Setting, source: str, arrays: Sequence[Array], like: Sequence[Array]) -> list[Array]:
    """The results have the types and shapes of `like`."""
    folder = Path(tempfile.mkdtemp(dir=setting.scratch))
    library = _build(source, folder, setting.rehearsal)
    paths = [folder / f"{number}.bin" for number in range(len(arrays) + len(like))]
    for path, array in zip(paths, arrays):
        path.write_bytes(array.tobytes())
    words = [b"model", *map(os.fsencode, paths)]
    if library.main(len(words), (ctypes.c_char_p * len(words))(*words)):
        raise Failed("the exported program failed: see the log")
    return [np.frombuffer(path.read_bytes(), x.dtype).reshape(x.shape) for path, x in zip(paths[len(arrays) :], like)]


def _build(source: str, folder: Path, is_rehearsal: bool) -> ctypes.CDLL:
    if not shutil.which("cc") or not (header := _driver_header()):
        raise NotRun("the C export needs cc and cuda.h")
    (folder / "model.c").write_text(source)
    sources = [ROOT / "samples" / "run_export.c"]
    if is_rehearsal:  # The stand-in exports no function by name.
        from tests.cuda.test_c_export import FORWARDER

        sources.append(folder / "forward.c")
        sources[-1].write_text(FORWARDER)
    flags = ["-shared", "-fPIC", "-Wl,-Bsymbolic", f"-I{folder}", f"-I{header.parent}"]
    subprocess.run(["cc", *flags, *sources, "-o", folder / "model.so"], check=True)
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(folder / "model.so"))


def _driver_header() -> Path | None:
    wheels = find_spec("nvidia")
    folders = (wheels.submodule_search_locations or ()) if wheels else ()
    headers = [header for folder in folders for header in Path(folder).glob("*/include/cuda.h")]
    headers.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include", "cuda.h"))
    return next(filter(Path.exists, headers), None)
