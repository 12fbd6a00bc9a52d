"""A counter that the last kernel delivers in place of a copy."""

import pytest

from hlocc.compiler import Compilation
from hlocc.ir.printer import format_module
from hlocc.options import Options
from tests.support import graph_of

COUNTING = """HloModule m, input_output_alias={{0}: (0, {}, may-alias)}
ENTRY main {
  count = s32[DIMS] parameter(0)
  x = s32[8] parameter(1)
  step = s32[] parameter(2)
  old = s32[] reshape(count)
  next = s32[] add(old, step)
  fenced = s32[] opt-barrier(next)
  nexts = s32[8] broadcast(fenced), dimensions={}
  olds = s32[8] broadcast(old), dimensions={}
  product = s32[8] multiply(x, nexts)
  y = s32[8] add(product, olds)
  result = s32[DIMS] reshape(fenced)
  ROOT both = (s32[DIMS], s32[8]) tuple(result, y)
}"""


@pytest.mark.parametrize("dims", ["", "1"])
def test_the_scheduled_module_keeps_the_shape_of_its_counter(dims):
    module = graph_of(COUNTING.replace("DIMS", dims))
    scheduled = graph_of(format_module(Compilation(module, Options()).hlo()))
    assert scheduled.entry.root.shape == module.entry.root.shape
