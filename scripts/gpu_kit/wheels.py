"""The wheels that a machine lacks: what pyproject.toml requires, and what that requires, less what is there."""

import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Mapping
from email import message_from_bytes
from pathlib import Path
from typing import Any

import click
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from hlocc.support.frozen import frozen

VENDOR_LIBRARIES = "nvidia-"  # They are hundreds of MiB each, so they must be the machine's own.
GLIBC_MINORS = range(17, 35)  # pip takes only the platforms that it is told.


@frozen
class Machine:
    """It runs Linux."""

    python: str
    processor: str
    packages: Mapping[str, str]  # Their versions, by canonical name.

    def wants(self, requirement: Requirement, extras: Iterable[str] = ()) -> bool:
        facts = {"python_version": self.python, "python_full_version": f"{self.python}.0"}
        facts |= {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": self.processor}
        marker = requirement.marker
        return not marker or any(marker.evaluate(facts | {"extra": extra}) for extra in ("", *extras))


def read_packages(freeze: Path) -> dict[str, str]:
    """From what `pip freeze` printed."""
    pinned = re.findall(r"^([\w.-]+)==(\S+)", freeze.read_text(encoding="utf-8-sig"), re.MULTILINE)
    return {canonicalize_name(name): version for name, version in pinned}


def lacking_wheels(
    project: Mapping[str, Any], extras: Iterable[str], machine: Machine, fetch: Callable[[Requirement], Path]
) -> list[Path]:
    """`project` is that table of pyproject.toml."""
    pending = [Requirement(f"{project['name']}[{','.join(extras)}]"), *map(Requirement, project["dependencies"])]
    needs: dict[str, Requirement] = {}  # All that has been asked of each package.
    wheels: dict[str, Path] = {}
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        if not machine.wants(requirement) or name.startswith(VENDOR_LIBRARIES):
            continue
        if name == project["name"]:
            pending += [
                Requirement(line) for extra in requirement.extras for line in project["optional-dependencies"][extra]
            ]
            continue
        need = needs.setdefault(name, Requirement(name))
        need.specifier &= requirement.specifier
        version = str(parse_wheel_filename(wheels[name].name)[1]) if name in wheels else machine.packages.get(name)
        if version is None or not need.specifier.contains(version, prereleases=True):
            wheels[name] = fetch(need)
            for inner in _requirements_of(wheels[name]):
                if machine.wants(inner, requirement.extras):
                    inner.marker = None
                    pending.append(inner)
    return sorted(wheels.values())


def download(machine: Machine, folder: Path, requirement: Requirement) -> Path:
    destination = tempfile.mkdtemp(dir=folder)
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--dest", destination]
    command += ["--python-version", machine.python, "--implementation", "cp"]
    for tag in ("manylinux2014", *(f"manylinux_2_{minor}" for minor in GLIBC_MINORS)):
        command += ["--platform", f"{tag}_{machine.processor}"]
    done = subprocess.run([*command, str(requirement)], capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(f"pip found no wheel for {requirement}:\n{done.stderr.strip()}")
    (wheel,) = Path(destination).iterdir()
    return wheel


def _requirements_of(wheel: Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        (name,) = [name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name)]
        return list(map(Requirement, message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])))
