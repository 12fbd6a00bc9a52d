import pytest

from hlocc.ir import build
from hlocc.ir.dtypes import DType
from hlocc.ir.queries import UNSCALED, is_marked


@pytest.mark.parametrize(
    ("attributes", "want"),
    [
        ('{unscaled="true"}', True),
        ('{a="1", unscaled="true"}', True),
        ('{unscaled="false"}', False),
        ('{input_unscaled="true"}', False),
    ],
)
def test_a_mark_is_a_whole_key(attributes, want):
    node = build.constant(0, DType.F32).with_extra("frontend_attributes", attributes)
    assert is_marked(node, UNSCALED) is want
