"""`--passes` runs a pass on HLO as it is written, which has forms that core HLO lacks."""

import pytest

from tests.kernels.harness import compiled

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
