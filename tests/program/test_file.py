import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

import hlocc
from hlocc.program import thunks
from hlocc.program.file import format_program, parse_program
from hlocc.program.listing import format_thunks
from hlocc.program.thunks import BufferSlice
from tests.program.support import EMPTY_PTX, every_thunk, sealed

EXECUTABLE = every_thunk()
TEXT = format_program(EXECUTABLE)


def test_every_kind_of_thunk_survives_saving():
    assert {type(thunk) for thunk in thunks.walk(EXECUTABLE.thunks)} == set(get_args(thunks.Thunk))
    assert parse_program(TEXT) == EXECUTABLE


def test_all_but_the_kernels_is_short_ascii_comments():
    lines = TEXT.removesuffix(EMPTY_PTX).splitlines()
    assert len(lines) > 3
    assert all(line.startswith("//") and len(line) < 4096 and line.isascii() and line.isprintable() for line in lines)


@pytest.mark.skipif(not shutil.which("ptxas"), reason="ptxas is not installed")
def test_ptxas_accepts_the_file(tmp_path):
    (tmp_path / "m.ptx").write_text(TEXT)
    subprocess.run(["ptxas", "-arch=sm_80", "m.ptx"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("text", [TEXT.replace("\n", "\r\n"), "\ufeff" + TEXT, TEXT.rstrip(), TEXT + "\n\n"])
def test_an_editor_may_save_it_again(text):
    assert parse_program(text) == EXECUTABLE


def test_truncation_and_edits_are_refused():
    for at in range(30, len(TEXT) - 1, 41):
        for text in (TEXT[:at], TEXT[:at] + "é" + TEXT[at:], TEXT[:at] + chr(ord(TEXT[at]) ^ 1) + TEXT[at + 1 :]):
            with pytest.raises(hlocc.InputError, match="truncated or edited"):
                hlocc.load(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TEXT.replace("format 2", "format 3"), "format 3.*upgrade"),
        ("HloModule m", "not a compiled program"),
        (TEXT.encode(), "type bytes"),
        (sealed("[" * 100_000), "malformed"),
        (sealed("{}"), "lacks its field 'name'"),
    ],
    ids=["newer", "hlo", "bytes", "deep", "empty"],
)
def test_a_refusal_names_its_cause(text, cause):
    with pytest.raises(hlocc.InputError, match=cause):
        hlocc.load(text)


@pytest.mark.parametrize(
    ("thunk", "cause"),
    [
        (thunks.Memset("m", BufferSlice(0, 511, 2), 0), "outside its allocation"),
        (thunks.Repeat("r", 1, (thunks.Memset("m", BufferSlice(9, 0, 1), 0),)), "names no allocation"),
        (thunks.Memset("m", BufferSlice(0, -4, 2), 0), "offset cannot be -4"),
        (thunks.Copy("c", BufferSlice(1, 0, 16), BufferSlice(0, 0, 512)), "do not agree"),
        (thunks.Upload("u", BufferSlice(1, 0, 16), bytes(17)), "do not agree"),
        (replace(EXECUTABLE.thunks[8], kind="FFT"), "do not agree"),
    ],
)
def test_no_thunk_reaches_outside_its_slices(thunk, cause):
    with pytest.raises(hlocc.InputError, match=cause):
        parse_program(format_program(replace(EXECUTABLE, thunks=(thunk,))))


def test_a_file_of_format_1_still_runs():
    """Every later version must open this file, so it is never regenerated. It multiplies by {1, 2, 3, -1}, n times."""
    program = hlocc.load(Path(__file__).with_name("format_1.ptx").read_text())
    assert program.run([np.ones(4, np.float32), np.int32(3)], "sim")[0].tolist() == [1, 8, 27, -1]


@pytest.mark.simulator_only
def test_a_file_of_format_2_still_runs():
    """Nor is this. It is `x @ w.T` for sm_90a, as a dependent launch whose tensor maps round to TF32 and write."""
    program = hlocc.load(Path(__file__).with_name("format_2.ptx").read_text())
    x, w = (np.random.default_rng(0).integers(-1, 2, each.shape).astype(np.float32) for each in program.parameters)
    np.testing.assert_array_equal(program.run([x, w], "sim", sanitize=True)[0].astype(np.float32), x @ w.T)


def test_the_listing_indents_what_is_inside_a_thunk():
    lines = format_thunks(replace(EXECUTABLE, parameters=(), thunks=EXECUTABLE.thunks[1:4])).splitlines()
    assert lines == [
        "w: while @0[256:257]",
        "  condition",
        "    k: launch kernel grid 2x1x1 block 32x1x1 shared 64 (@1[0:16]) -> @2[0:16]",
        "  body",
        "    c: copy @1[0:16] -> @2[0:16]",
        "r: repeat 3 times",
        "  m: memset 0xff -> @2[0:16]",
        "if: conditional on @0[256:260]",
        "  branch 0",
        "    c: copy @1[0:16] -> @2[0:16]",
        "  branch 1",
        "x: f32[4] @2[0:16]",
    ]


@pytest.mark.simulator_only
@pytest.mark.parametrize(("instruction", "place"), [("frobnicate;", ":{}:1: error"), ("trap;", "PTX line {}:")])
def test_a_message_about_the_ptx_gives_the_line_of_the_file(instruction, place):
    launch = thunks.Launch("k", "k", (1, 1, 1), (1, 1, 1), (), ())
    ptx = f"{EMPTY_PTX}.entry k() {{\n{instruction}\n}}\n"
    text = format_program(replace(EXECUTABLE, parameters=(), thunks=(launch,), replica_count=1, ptx=ptx))
    with pytest.raises(hlocc.Error, match=place.format(text.splitlines().index(instruction) + 1)):
        hlocc.load(text).run([], "sim")
