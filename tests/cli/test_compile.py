import json
import re
from pathlib import Path

import pytest

from hlocc.tools.ptxas import find_tool
from tests.support import ROOT

SOFTMAX = ROOT / "samples" / "softmax.hlo"
REDUNDANT = """HloModule m
ENTRY main {
  x = f32[2,3] parameter(0)
  t = f32[3,2] transpose(x), dimensions={1,0}
  u = f32[2,3] transpose(t), dimensions={1,0}
  ROOT y = f32[2,3] exponential(u)
}
"""


@pytest.mark.parametrize("size", ["0", "-1", "40G", "lots", "1e9"])
def test_a_limit_on_memory_must_be_a_size(hlocc, size):
    assert "is not a size such as" in hlocc("compile", SOFTMAX, "--memory-limit", size, status=2).stderr


def test_a_limit_on_memory_that_is_not_met_is_reported(hlocc):
    warning = hlocc("compile", SOFTMAX, "--memory-limit", "1.5kB").stderr
    assert warning.startswith("hlocc: warning: the program needs") and "over the limit of 0.0 MiB" in warning
    assert "over the limit" not in hlocc("compile", SOFTMAX, "--memory-limit", "2 GiB").stderr


@pytest.mark.parametrize(
    ("kind", "sign"),
    [
        ("program", ".entry"),
        ("hlo", "fusion("),
        ("llvm", "define ptx_kernel"),
        ("thunks", "launch"),
        ("buffers", "result"),
    ],
)
def test_each_kind_of_output(hlocc, kind, sign):
    assert sign in hlocc("compile", SOFTMAX, "--emit", kind).stdout


def test_stats_are_json(hlocc):
    stats = json.loads(hlocc("compile", SOFTMAX, "--emit", "stats", "--arch", "sm_80").stdout)
    assert (stats["arch"], stats["launches"], stats["traffic_bytes"]) == ("sm_80", 1, 2 * 64 * 512 * 4)


@pytest.mark.skipif(not (find_tool("ptxas") and find_tool("nvdisasm")), reason="the extra 'sass' is absent")
def test_sass(hlocc):
    assert "MUFU.EX2" in hlocc("compile", SOFTMAX, "--emit", "sass").stdout


def test_sass_without_ptxas_names_the_extra(hlocc, monkeypatch):
    monkeypatch.setattr("hlocc.tools.ptxas.find_tool", lambda name: None)
    assert "extra 'sass'" in hlocc("compile", SOFTMAX, "--emit", "sass", status=2).stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_compiles_to_the_same_program(hlocc, encoding):
    saved = REDUNDANT.replace("\n", "\r\n").encode(encoding)
    assert hlocc("compile", "-", stdin=saved).stdout == hlocc("compile", "-", stdin=REDUNDANT).stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--passes", "dce,simplfy"], "did you mean 'simplify'"),
        (["--disable-pass", "fusoin"], "did you mean 'fusion'"),
        (["--arch", "sm_90"], "did you mean 'sm_90a'"),
        (["-o", "absent/m.ptx"], "there is no folder"),
        (["-o", "."], "it is a folder"),
    ],
)
def test_bad_flags(hlocc, flags, message):
    assert message in hlocc("compile", SOFTMAX, *flags, status=2).stderr


def test_an_error_has_its_place_and_spares_the_old_output(hlocc):
    Path("m.hlo").write_text(REDUNDANT.replace("exponential(u)", "exponential(v)"))
    Path("m.ptx").write_text("old")
    assert hlocc("compile", "m.hlo", "-o", "m.ptx", status=2).stderr.startswith("m.hlo:6:")
    assert Path("m.ptx").read_text() == "old"


def test_a_program_is_not_compiled_again(hlocc):
    program = hlocc("compile", SOFTMAX).stdout
    assert "is a compiled program" in hlocc("compile", "-", stdin=program, status=2).stderr


@pytest.mark.parametrize("damage", [lambda text: text[:-40], lambda text: text.replace("max.", "min.")])
def test_a_damaged_program_is_refused(hlocc, damage):
    program = damage(hlocc("compile", SOFTMAX).stdout)
    assert "truncated or edited" in hlocc("run", "-", stdin=program, status=2).stderr


def test_dump_passes_shows_only_passes_that_changed_the_module(hlocc):
    dump = hlocc("dump-passes", "-", "--passes", "cse,simplify", stdin=REDUNDANT).stdout
    assert "after simplify" in dump
    assert "after cse" not in dump
    assert re.search(r"cse +unchanged +\d", dump)


def test_a_diff_names_the_rules_that_fired(hlocc):
    dump = hlocc("dump-passes", "-", "--diff", stdin=REDUNDANT).stdout
    assert re.search(r"^//   \w*transpose\w* x1$", dump, re.MULTILINE)
    assert re.search(r"^- .*transpose\(", dump, re.MULTILINE)
    assert "\x1b" not in dump


def test_each_dumped_file_compiles(hlocc):
    hlocc("dump-passes", SOFTMAX, "--to", "dumps/new")
    files = sorted(Path("dumps/new").iterdir())
    assert files[0].name == "00-input.hlo"
    assert "fusion(" in files[-1].read_text()
    for file in files:
        hlocc("compile", file, "--emit", "stats")


def test_a_dump_over_an_earlier_one(hlocc):
    hlocc("dump-passes", SOFTMAX, "--to", "dumps")
    before = {file: file.read_text() for file in Path("dumps").iterdir()}
    last = max(before)
    assert "both an input and an output" in hlocc("dump-passes", last, "--to", "dumps", status=2).stderr
    assert {file: file.read_text() for file in Path("dumps").iterdir()} == before
    mine = Path("dumps/01-mine.hlo")
    mine.write_text(Path(SOFTMAX).read_text())
    assert hlocc("dump-passes", mine, "--to", "dumps").stderr == ""
    assert last.name in hlocc("dump-passes", SOFTMAX, "--to", "dumps", "--passes", "").stderr


def test_every_listed_pass_can_be_asked_for(hlocc):
    names = [line.split()[0] for line in hlocc("dump-passes", "--list").stdout.splitlines()[1:]]
    assert {"inline", "simplify", "cse", "dce", "fusion"} <= set(names)
    hlocc("compile", SOFTMAX, "--passes", ",".join(names), "--emit", "hlo")
