"""What the tests share."""

from pathlib import Path

import pytest

from hlocc.compiler import verified_module
from hlocc.diagnostics import Source
from hlocc.tools.ptxas import find_tool

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the test data in ../shared is absent")
needs_ptxas = pytest.mark.skipif(not find_tool("ptxas"), reason="ptxas is absent (the extra 'sass')")


def graph_of(text):
    """Verified. `hlocc.parse` keeps it hidden."""
    return verified_module(Source("<input>", text))
