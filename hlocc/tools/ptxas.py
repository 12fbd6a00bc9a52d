"""NVIDIA's assembler and disassembler. Both are optional: on a GPU the driver assembles PTX itself."""

import re
import shutil
import subprocess
import tempfile
from dataclasses import field
from functools import cache
from pathlib import Path

from hlocc.diagnostics import InputError, InternalError
from hlocc.support.frozen import frozen


@frozen
class Resources:
    """What ptxas reports of one kernel."""

    registers: int
    spill_bytes: int  # Stores and loads together.
    stack_bytes: int  # Local memory.


@frozen
class Assembly:
    cubin: bytes = field(repr=False)
    kernels: dict[str, Resources]
    warnings: tuple[str, ...]  # Also notes of a "Potential Performance Loss", and of waits added around wgmma.


@cache
def find_tool(name: str) -> str | None:
    """The path of a CUDA tool: from a wheel, a toolkit, or else the PATH."""
    try:
        from cuda.pathfinder import find_nvidia_binary_utility
    except ImportError:
        return shutil.which(name)
    return find_nvidia_binary_utility(name) or shutil.which(name)


def assemble(ptx: str) -> Assembly:
    """Assemble for the architecture that the text's `.target` names."""
    target = re.search(r"^\s*\.target\s+(\w+)", ptx, re.MULTILINE)
    if not target:
        raise InputError("the PTX has no .target directive")
    with tempfile.TemporaryDirectory() as scratch:
        source, cubin = Path(scratch, "program.ptx"), Path(scratch, "program.cubin")
        source.write_text(ptx, encoding="utf-8")
        report = _run("ptxas", "--verbose", f"-arch={target[1]}", source.name, "-o", cubin.name, folder=scratch).stderr
        warnings = (line for line in report.splitlines() if re.search("warning|Performance Loss|is injected", line))
        return Assembly(cubin.read_bytes(), _resources(report), tuple(warnings))


def disassemble(cubin: bytes) -> str:
    """The SASS of every kernel."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "program.cubin").write_bytes(cubin)
        return _run("nvdisasm", "--print-code", "program.cubin", folder=scratch).stdout


def version(tool: str) -> str:
    release = re.search(r"release [\d.]+, V([\d.]+)", _run(tool, "--version").stdout)
    return release[1] if release else "unknown version"


def _run(tool: str, *arguments: str, folder: str | None = None) -> subprocess.CompletedProcess[str]:
    path = find_tool(tool)
    if path is None:
        raise InputError(f"{tool} was not found: install the CUDA toolkit, or hlocc with its extra 'sass'")
    done = subprocess.run([path, *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise InternalError(f"{tool} failed:\n{done.stderr.strip()}")
    return done


def _resources(report: str) -> dict[str, Resources]:
    def total(pattern: str, text: str) -> int:
        return sum(map(int, re.findall(rf"(\d+) {pattern}", text)))

    _, *parts = re.split(r"Compiling entry function '([^']+)'", report)
    return {
        kernel: Resources(
            registers=total("registers", text.partition("Used")[2].partition("\n")[0]),
            spill_bytes=total("bytes spill", text),
            stack_bytes=total("bytes stack frame", text),
        )
        for kernel, text in zip(parts[::2], parts[1::2])
    }
