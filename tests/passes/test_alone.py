"""`--passes` runs a pass on HLO as it is written, which has forms that core HLO lacks."""

import numpy as np
import pytest

from hlocc.reference.evaluator import evaluate
from tests.kernels.harness import compiled, small_integers

DOT = "dot(a, b), lhs_contracting_dims={0}, rhs_contracting_dims={0}"
PRODUCTS = {
    "complex-dots": "a = c64[512,ROWS64] parameter(0)\n b = c64[512,4096] parameter(1)\n ROOT d = c64[ROWS64,4096]",
    "k-minor": "a = f32[4096,ROWS2048] parameter(0)\n b = f32[4096,4096] parameter(1)\n ROOT d = f32[ROWS2048,4096]",
    "bf16-pieces": """a = f32[4096,ROWS64] parameter(0)
        w = s8[4096,4096] parameter(1)
        b = f32[4096,4096] convert(w)
        ROOT d = f32[ROWS64,4096]""",
}


def changes(body, name):
    compilation = compiled(body, arch="sm_90a", passes=(name,))
    return compilation.hlo() is not compilation.module


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_dot_keeps_its_dynamic_dimension(name):
    body = f"{PRODUCTS[name]} {DOT}"
    assert changes(body.replace("ROWS", ""), name)
    assert not changes(body.replace("ROWS", "<="), name)


def test_a_select_by_a_scalar_is_left_to_legalisation():
    body = """flag = pred[] parameter(0)
        x = f32[512,512] parameter(1)
        row = f32[1,512] parameter(2)
        i = s32[] parameter(3)
        updated = f32[512,512] dynamic-update-slice(x, row, i, i)
        ROOT r = f32[512,512] select(flag, updated, x)"""
    assert not changes(body, "in-place")


@pytest.mark.parametrize(("m", "n"), [(1016, 1528), (1528, 1016)])
def test_either_operand_is_made_k_minor_around_a_batch(m, n):
    body = f"""a = f32[1024,3,{m}] parameter(0)
        b = f32[3,1024,{n}] parameter(1)
        ROOT d = dot(a, b), lhs_batch_dims={{1}}, rhs_batch_dims={{0}}, lhs_contracting_dims={{0}},
            rhs_contracting_dims={{1}}"""
    rewritten = compiled(body, arch="sm_90a", passes=("k-minor",)).hlo()
    a, b = small_integers(rewritten)
    assert rewritten.entry.root.operands[m > n].shape.dims == (3, 1016, 1024)
    np.testing.assert_array_equal(evaluate(rewritten, [a, b])[0], a.transpose(1, 2, 0) @ b)
