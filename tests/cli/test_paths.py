"""A mistake in the names of files is refused, and costs no file."""

import shlex
from pathlib import Path

import numpy as np
import pytest

from tests.support import ROOT

BOTH, TWICE = "both an input and an output", "two outputs"


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def files(hlocc):
    Path("bug").mkdir()
    for name in ("m.hlo", "bug/repro.hlo", "bug/00-input.hlo"):
        Path(name).write_text((ROOT / "samples" / "axpy.hlo").read_text())
    np.save("x.npy", np.ones(4096, np.float32))
    Path("k.json").write_text('{"buffers": {}}')
    Path("k.ptx").write_text("// A kernel.")
    Path("link").symlink_to("m.hlo")
    Path("loop").symlink_to("loop")
    return contents()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile m.hlo -o m.hlo", BOTH),
        ("compile -o link ./m.hlo", BOTH),
        ("compile m.hlo --tuning k.json -o k.json", BOTH),
        ("explain m.hlo -o m.hlo", BOTH),
        ("import m.hlo -o m.hlo", BOTH),
        ("run m.hlo -o m.hlo", BOTH),
        ("run m.hlo -i x=x.npy -o x.npy", BOTH),
        ("run m.hlo --expect x.npy -o x.npy", BOTH),
        ("run m.hlo --ranks 2 -i '{rank}.npz' -o '{rank}.npz'", BOTH),
        ("run-ptx k.json -o k.ptx", BOTH),
        ("check bug/repro.hlo --reproducer bug", BOTH),
        ("dump-passes bug/00-input.hlo --to bug", BOTH),
        ("run m.hlo -o out.npz --outfeed ./out.npz", TWICE),
        ("run m.hlo -o - --outfeed -", "standard output"),
        ("run - -i -", "standard input"),
        ("run m.hlo -o ''", "is empty"),
        ("run m.hlo -i x=", "is empty"),
        ("compile m.hlo -o new/", "folder"),
        ("compile m.hlo -o loop", "loop of symbolic links"),
        ("compile m.hlo -o m.ptx.gz", "does not write .gz"),
        ("run m.hlo -o out.safetensors", "does not write .safetensors"),
        ("run-ptx k.json -o out.npy", "name an .npz"),
    ],
)
def test_a_mistaken_name_is_refused(hlocc, files, line, message):
    assert message in hlocc(*shlex.split(line), status=2).stderr
    assert contents() == files


def test_a_file_may_be_read_twice_and_the_null_device_written_twice(hlocc, files):
    np.save("a.npy", np.float32(2))
    done = hlocc(*shlex.split("run m.hlo -i a.npy -i x.npy -i x.npy -o /dev/null --outfeed /dev/null"))
    assert "min 3, max 3" in done.stdout
