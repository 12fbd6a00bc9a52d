import io
import json
import re

import pytest

from hlocc.diagnostics import InternalError
from hlocc.tools import ptxas
from hlocc.tools.explain.text import format_text
from tests.explain.support import ALL_REDUCE, AWKWARD, TWO_LAYERS, explain, explained, module, pack
from tests.support import needs_ptxas


def test_the_terminal_report_has_every_part():
    text = explain("-", stdin=TWO_LAYERS).stdout
    for part in ("2 launches", "cost model", "dot, tanh", "first.fusion -> second.fusion", "Peak memory", "model.py:4"):
        assert part in text


def test_metadata_stays_text_in_a_terminal():
    text = explain("-", stdin=TWO_LAYERS).stdout
    assert AWKWARD in text and "?[31m<i>.py:3" in text and "\x1b" not in text


def test_the_limit():
    short, full = (explain("-", "--limit", limit, stdin=TWO_LAYERS).stdout for limit in (1, 0))
    assert (short.count("f32[256,256] <-"), full.count("f32[256,256] <-")) == (1, 2)
    assert "... and 1 more, taking" in short and "... and" not in full
    assert "--limit" in explain("-", "--limit", -1, stdin=TWO_LAYERS, status=2).stderr


def test_a_narrow_terminal_loses_no_figure(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    text = re.sub(r"\x1b\[[\d;]*m", "", format_text(explained(TWO_LAYERS), 10, terminal))
    assert max(map(len, text.splitlines())) <= 80 and "33.6M" in text and "768 KiB" in text and "…" not in text


def test_collectives_show_what_they_send():
    assert "all-reduce: 6 MiB communicated" in explain("-", stdin=ALL_REDUCE).stdout


@needs_ptxas
def test_json(tmp_path):
    explain("-", "--json", "-o", tmp_path / "out.json", stdin=TWO_LAYERS)
    report = json.loads((tmp_path / "out.json").read_text())
    assert list(report) == ["summary", "launches", "not_fused", "memory"]
    assert report["launches"][0]["op_name"] == AWKWARD
    assert all(16 <= launch["kernels"][0]["registers"] <= 255 for launch in report["launches"])
    assert sum(row["bytes"] for row in report["memory"]["by_source"]) == report["memory"]["peak_bytes"] == 1 << 20


def test_without_ptxas_there_are_no_registers(monkeypatch):
    monkeypatch.setattr(ptxas, "find_tool", lambda name: None)
    report = json.loads(explain("-", "--json", stdin=TWO_LAYERS).stdout)
    (kernel,) = report["launches"][0]["kernels"]
    assert kernel["registers"] is kernel["occupancy"] is None


@needs_ptxas
@pytest.mark.filterwarnings("default")
def test_a_failure_of_ptxas_costs_only_the_registers(monkeypatch):
    def fail(ptx):
        raise InternalError("ptxas failed: too old")

    monkeypatch.setattr(ptxas, "assemble", fail)
    done = explain("-", stdin=TWO_LAYERS)
    assert "too old" in done.stderr and "Peak memory" in done.stdout


@pytest.mark.parametrize(
    "entry", ["ROOT x = f32[4] parameter(0)", "ROOT t = () tuple()", "ROOT c = f32[0] constant({})"]
)
def test_a_module_with_next_to_nothing(entry, tmp_path):
    assert "0 kernels" in explain("-", stdin=module(entry)).stdout
    explain("-", "-o", tmp_path / "page.html", stdin=module(entry))
    assert pack((tmp_path / "page.html").read_text(), "report")["not_fused"] == []


def test_bad_input_leaves_an_earlier_report_alone(tmp_path):
    (tmp_path / "page.html").write_text("earlier")
    done = explain("-", "-o", tmp_path / "page.html", stdin=module("ROOT y = f32[4] sine(x)"), status=2)
    assert "<stdin>:" in done.stderr and (tmp_path / "page.html").read_text() == "earlier"


def test_the_page_is_the_same_each_time_and_has_no_text_of_the_module():
    first, second = (explain("-", "-o", "-", stdin=TWO_LAYERS).stdout for _ in range(2))
    assert first == second and "injected" not in first
