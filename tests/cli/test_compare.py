import numpy as np
import pytest

from hlocc.ir.dtypes import DType, Family
from hlocc.program.signature import ArraySpec
from hlocc.tools.compare import Tolerance, differences, summary
from hlocc.tools.inputs import seeded_inputs

ARRAY_TYPES = [dtype for dtype in DType if dtype.family is not Family.OTHER]


@pytest.mark.parametrize(
    ("got", "want", "dtype", "matches"),
    [
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1 + 1e-6], np.float32, True),
        ([1, 1e-9, 1], [1, 0, 1], np.float32, True),
        ([1.001], [1], np.float32, False),
        ([1.001], [1], np.float16, True),
        ([np.nan], [1], np.float32, False),
        ([1], [np.nan], np.float32, False),
        ([-np.inf], [np.inf], np.float32, False),
        ([1, 1, 2, -1e30], [1, 1, 1, -1e30], np.float32, False),
        ([2**62 + 1], [2**62], np.int64, False),
        ([1 + 1j], [1 - 1j], np.complex64, False),
        (1, 2, np.float32, False),
    ],
)
def test_default_tolerances(got, want, dtype, matches):
    assert (differences([np.array(got, dtype)], [np.array(want, dtype)], Tolerance()) == []) is matches


def test_type_shape_and_count_must_be_as_expected():
    one = np.ones(2, np.float32)
    assert differences([one], [np.ones(2)], Tolerance()) == ["result 0: it is f32[2], but f64[2] is expected"]
    assert differences([one], [one[:1]], Tolerance()) == ["result 0: it is f32[2], but f32[1] is expected"]
    assert differences([one], [one, one], Tolerance()) == ["wrong number of results: 1 computed, 2 expected"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ARRAY_TYPES, ids=str)
def test_every_type_can_be_drawn_summarised_and_compared(dtype):
    specs = [ArraySpec("x", dtype, dims) for dims in [(), (0,), (3, 0), (50,), (4, 5)]]
    arrays = seeded_inputs(specs, seed=1)
    assert [(array.dtype, array.shape) for array in arrays] == [(dtype.numpy, spec.dims) for spec in specs]
    assert not any("NaN" in summary(array) or "infinite" in summary(array) for array in arrays)
    assert differences(arrays, seeded_inputs(specs, seed=1), Tolerance(0)) == []
    assert dtype is DType.S1 or differences(arrays, seeded_inputs(specs, seed=2), Tolerance(0))
