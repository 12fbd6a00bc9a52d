import numpy as np
import pytest

from hlocc.ir.dtypes import DType, holds

REAL = [dtype for dtype in DType if dtype.bits and not dtype.is_complex]


@pytest.mark.parametrize("narrow", [dtype for dtype in REAL if dtype.bits <= 16], ids=str)
@np.errstate(all="ignore")
def test_a_type_that_holds_another_has_each_of_its_values(narrow):
    values = np.arange(2**narrow.bits).astype(f"u{narrow.bytes}").view(narrow.numpy).astype(np.float64)
    holders = [wide for wide in REAL if holds(wide, narrow)]
    assert {narrow, DType.F32, DType.F64} <= set(holders)
    for wide in holders:
        back = values.astype(wide.numpy).astype(np.float64)
        np.testing.assert_array_equal(back, values, err_msg=str(wide))
        np.testing.assert_array_equal(np.signbit(back[values == 0]), np.signbit(values[values == 0]))
