"""What the tests share."""

import os
from pathlib import Path

import pytest

from hlocc.compiler import verified_module
from hlocc.diagnostics import Source
from hlocc.tools.ptxas import find_tool

ROOT = Path(__file__).parent.parent
SHARED = Path(os.environ.get("HLOCC_TEST_DATA") or ROOT.parent / "shared")
SIMULATOR_ONLY_FOLDERS = ("cli", "cuda", "distributed", "kit", "sim")  # `pytest --on-gpu` leaves them out.

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the test data in ../shared is absent")
needs_ptxas = pytest.mark.skipif(not find_tool("ptxas"), reason="ptxas is absent (the extra 'sass')")


def graph_of(text):
    """Verified. `hlocc.parse` keeps it hidden."""
    return verified_module(Source("<input>", text))
