"""`make gpu-kit`: one folder with all that a GPU machine without a network lacks."""

import shutil
import tarfile
import tempfile
import tomllib
from functools import partial
from pathlib import Path

import click

from scripts.gpu_kit.cases import ROOT
from scripts.gpu_kit.wheels import Machine, download, lacking_wheels, read_packages

MOST_MIB = 50
EXTRAS = ("distributed", "jax-tests", "libraries", "torchax")
DATA = (
    "score.py",
    "workloads",
    "programs",
    "cliffs",
    "ptx-calibration",
    "pitfalls",
    "forms",
    "conformance",
    "jax-tests",
)
NOT_PROJECT = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")


@click.command()
@click.argument("kit", type=click.Path(file_okay=False, path_type=Path))
@click.option("--shared", type=click.Path(path_type=Path), required=True, help="The shared test data, if it is there.")
@click.option(
    "--machine",
    "freeze",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    required=True,
    help="What `pip freeze` prints on the GPU machine.",
)
@click.option("--python", default="3.12", show_default=True, help="That machine's.")
@click.option("--processor", default="x86_64", show_default=True, help="That machine's.")
def main(kit: Path, shared: Path, freeze: Path, python: str, processor: str) -> None:
    """Write the folder KIT, or replace the kit that is there."""
    if kit.exists() and any(kit.iterdir()) and not (kit / "project" / "scripts" / "gpu_kit").is_dir():
        raise click.UsageError(f"{kit} holds something other than a kit")
    machine = Machine(python, processor, read_packages(freeze))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "kit")
        shutil.copytree(ROOT, draft / "project", ignore=NOT_PROJECT)
        shutil.copy(Path(__file__).with_name("run.py"), draft)
        (draft / "wheels").mkdir()
        for wheel in lacking_wheels(project, EXTRAS, machine, partial(download, machine, Path(scratch))):
            click.echo(f"{wheel.stat().st_size / 2**20:5.1f} MiB  {wheel.name}")
            shutil.move(wheel, draft / "wheels")
        _pack_data(shared, draft / "shared.tar.xz")

        mib = sum(path.stat().st_size for path in draft.rglob("*")) / 2**20
        if mib > MOST_MIB:
            raise click.ClickException(f"the kit would take {mib:.1f} MiB, over {MOST_MIB}")
        if kit.exists():
            shutil.rmtree(kit)
        shutil.copytree(draft, kit)
    click.echo(f"{mib:5.1f} MiB  {kit}. Copy it to the GPU machine, and run there: python3 run.py --report DIR")


def _pack_data(shared: Path, archive: Path) -> None:
    """As files, its thousands of small cases would take three times the room."""
    with tarfile.open(archive, "w:xz", preset=3, dereference=True) as packed:
        for name in DATA:
            if (shared / name).exists():
                packed.add(shared / name, name, filter=lambda entry: None if "__pycache__" in entry.name else entry)
            else:
                click.echo(f"{shared / name} is absent, so the steps that use it will not be run", err=True)


if __name__ == "__main__":
    main()
