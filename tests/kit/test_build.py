import os
import subprocess
import sys
import zipfile
from functools import partial

import pytest
from click.testing import CliRunner

from scripts.gpu_kit import build
from scripts.gpu_kit.wheels import Machine, lacking_wheels, read_packages

PROJECT = {
    "name": "hlocc",
    "dependencies": ["there>=1", "Too_Old>=2", "lacking", "for-macs; sys_platform == 'darwin'"],
    "optional-dependencies": {"outer": ["hlocc[inner]", "nvidia-cublas"], "inner": ["optional"], "dev": ["unused"]},
}
# Each package's versions, the newest first, and what it requires.
INDEX = {
    "too-old": (["3", "2"], []),
    "lacking": (
        ["1"],
        ["indirect", "there", "too-old<3", "unused; extra == 'more'", "unused; python_version < '3.12'"],
    ),
    "optional": (["1"], []),
    "indirect": (["1"], []),
}


def write_wheel(path, files):
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in files.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = (0o755 if "/bin/" in name else 0o644) << 16
            wheel.writestr(member, text)
    return path


def fetch(folder, requirement):
    versions, requires = INDEX[requirement.name]
    stem = f"{requirement.name.replace('-', '_')}-{next(requirement.specifier.filter(versions))}"
    metadata = "".join(f"Requires-Dist: {line}\n" for line in requires)
    return write_wheel(folder / f"{stem}-py3-none-any.whl", {f"{stem}.dist-info/METADATA": metadata})


def test_the_wheels_follow_from_the_project_and_the_machine(tmp_path):
    (tmp_path / "freeze").write_bytes(b"\xef\xbb\xbfthere==1.5\r\n# optional==1\r\ntoo.old==1\r\n")
    machine = Machine("3.12", "x86_64", read_packages(tmp_path / "freeze"))
    wheels = lacking_wheels(PROJECT, ["outer"], machine, partial(fetch, tmp_path))
    assert [wheel.name.partition("-py3")[0] for wheel in wheels] == [
        "indirect-1",
        "lacking-1",
        "optional-1",
        "too_old-2",
    ]


@pytest.fixture
def make_kit(tmp_path, monkeypatch):
    def make(tag="py3-none", status=0):
        # It takes the place of the kit's own program, and shows what that would find.
        probe = "import os; os.system('carried; command -v hlocc; cat $MPI4PY_LIBMPI'); os._exit(0)"
        files = {"click.py": probe, "w-1.data/data/bin/carried": "#!/bin/sh\necho a carried program"}
        files["w-1.data/data/lib/libmpi.so.12"] = "a carried library"
        wheel = write_wheel(tmp_path / f"w-1-{tag}-any.whl", files)
        monkeypatch.setattr(build, "lacking_wheels", lambda *_: [wheel])
        (tmp_path / "freeze").touch()
        done = CliRunner().invoke(
            build.main, [f"{tmp_path}/kit", f"--shared={tmp_path}", f"--machine={tmp_path}/freeze"]
        )
        assert done.exit_code == status, done.output
        return done.output

    return make


def run(kit):
    return subprocess.run([sys.executable, kit / "run.py"], capture_output=True, text=True)


def test_a_kit_unpacks_what_it_carries_and_clears_up(make_kit, tmp_path):
    make_kit()
    printed = run(tmp_path / "kit").stdout
    program, command, library = printed.splitlines()
    assert (program, library) == ("a carried program", "a carried library")
    assert command.startswith(str(tmp_path / "kit"))
    assert sorted(os.listdir(tmp_path / "kit")) == ["project", "run.py", "shared.tar.xz", "wheels"]


def test_a_kit_for_another_python_says_so(make_kit, tmp_path):
    make_kit("cp39-cp39")
    assert "this kit is for Python 3.9" in run(tmp_path / "kit").stderr


def test_a_kit_that_is_too_large_is_not_written_and_no_other_folder_is_replaced(make_kit, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "MOST_MIB", 1)
    assert "over 1" in make_kit(status=1) and not (tmp_path / "kit").exists()
    (tmp_path / "kit").mkdir()
    (tmp_path / "kit" / "notes").touch()
    assert "something other than a kit" in make_kit(status=2)
