import base64
import gzip
import json
import re

from click.testing import CliRunner

from hlocc.cli import main
from hlocc.compiler import Compilation
from hlocc.options import Options
from hlocc.tools.explain.explanation import Explanation
from tests.support import graph_of

ADD = "add {\n a = f32[] parameter(0)\n b = f32[] parameter(1)\n ROOT s = f32[] add(a, b)\n}\n"
MATMUL = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"

# What a name from the user's program might hold, and the same as HLO writes it.
AWKWARD = """</script><b id="injected">'&amp; [bold]$style</b><!--"""
AWKWARD_IN_HLO = AWKWARD.replace('"', '\\"')


def module(entry, before="", header=""):
    return f"HloModule m{header}\n{ADD}{before}\nENTRY main {{\n{entry}\n}}\n"


def explained(text, **options):
    return Explanation(Compilation(graph_of(text), Options(**options)))


def explain(*words, stdin=None, status=0):
    done = CliRunner().invoke(main.hlocc, ["explain", *map(str, words)], input=stdin, catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def pack(page, name):
    return json.loads(gzip.decompress(base64.b64decode(re.search(f'id="pack-{name}">([^<]*)', page)[1])))


TWO_LAYERS = module(f"""
  x = f32[256,256] parameter(0)
  constructor = f32[256,256] parameter(1)
  first = f32[256,256] dot(x, constructor), {MATMUL},
      metadata={{op_name="{AWKWARD_IN_HLO}" source_file="\\033[31m<i>.py" source_line=3}}
  bent = f32[256,256] tanh(first), metadata={{source_file="/home/model.py" source_line=4}}
  ROOT second = f32[256,256] dot(bent, constructor), {MATMUL}, metadata={{source_file="model.py" source_line=5}}""")

LOOP = module(
    """x = f32[4096] parameter(0)
  start = f32[4096] exponential(x)
  zero = s32[] constant(0)
  state = (s32[], f32[4096]) tuple(zero, start)
  loop = (s32[], f32[4096]) while(state), condition=more, body=trip
  ROOT y = f32[4096] get-tuple-element(loop), index=1""",
    before="""more {
  s = (s32[], f32[4096]) parameter(0)
  i = s32[] get-tuple-element(s), index=0
  n = s32[] constant(101)
  ROOT less = pred[] compare(i, n), direction=LT
}
trip {
  s = (s32[], f32[4096]) parameter(0)
  i = s32[] get-tuple-element(s), index=0
  v = f32[4096] get-tuple-element(s), index=1
  one = s32[] constant(1)
  j = s32[] add(i, one)
  w = f32[4096] sine(v)
  ROOT t = (s32[], f32[4096]) tuple(j, w)
}""",
)

ALL_REDUCE = module(
    """x = f32[1024,1024] parameter(0)
  local = f32[1024,1024] exponential(x)
  total = f32[1024,1024] all-reduce(local), replica_groups={}, to_apply=add
  ROOT y = f32[1024,1024] log(total)""",
    header=", replica_count=4",
)
