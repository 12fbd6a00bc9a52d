"""`hlocc doctor`"""

import os
import platform
from collections.abc import Iterator
from importlib import metadata

import click

from hlocc.cli.terminal import table
from hlocc.devices import default_arch, usable_gpu
from hlocc.diagnostics import Error
from hlocc.runtime.cuda.gpus import find_gpu
from hlocc.support.store import cache_directory
from hlocc.tools import ptxas
from hlocc.version import VERSION

PACKAGES = ("numpy", "ml_dtypes", "lark", "llvmlite", "cuda-bindings")
OPTIONAL_PACKAGES = {
    "nvmath-python": "calls cuFFT and cuBLASLt; the extra 'libraries'",
    "mpi4py": "runs several ranks; the extra 'distributed'",
    "nccl4py": "calls NCCL; the extra 'distributed'",
    "jax": "makes hlocc a JAX back end, and reads StableHLO; the extra 'jax'",
}
TOOLS = ("ptxas", "nvdisasm")


@click.command()
def doctor() -> None:
    """Show the driver, GPU, tools, libraries and cache that hlocc finds, and what it will use by default."""
    click.echo(table(("hlocc", VERSION), list(_findings()), text_columns=2))


def _findings() -> Iterator[tuple[str, str]]:
    yield "python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    for package in PACKAGES:
        yield package, _installed(package) or "not installed"
    try:
        gpu = find_gpu()
        yield "driver", f"supports CUDA {gpu.cuda_version}"
        yield "GPU", str(gpu)
    except Error as error:
        yield "GPU", f"none: {error}"
    yield "--device auto", "cuda" if usable_gpu() else "sim (the simulator)"
    yield "--arch", default_arch()
    for tool in TOOLS:
        yield tool, _tool(tool)
    for package, use in OPTIONAL_PACKAGES.items():
        yield package, _installed(package) or f"not installed (optional: {use})"
    yield "cache", _cache()


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _tool(name: str) -> str:
    path = ptxas.find_tool(name)
    if path is None:
        return "not found (optional: for --emit sass; the extra 'sass')"
    try:
        return f"{ptxas.version(name)} ({path})"
    except (Error, OSError) as error:
        return f"{path} does not run: {error}"


def _cache() -> str:
    folder = cache_directory()
    size = sum(os.lstat(os.path.join(root, name)).st_size for root, _, names in os.walk(folder) for name in names)
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    return f"{folder} ({size / 2**20:,.1f} MiB{'' if writable else ', cannot be written'})"
