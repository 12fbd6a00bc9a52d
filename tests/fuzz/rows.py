"""Operations that keep the first dimension apart, as those under `vmap` do. A loop of them can be one kernel."""

from hlocc.ir import attrs, build
from hlocc.ir.dtypes import DType
from hlocc.ir.ops import Op
from hlocc.ir.term import Term
from tests.fuzz.operations import starts_in
from tests.fuzz.scope import require


def _axis(s, x):
    require(x.shape.rank > 1 and x.shape.size and x.shape.dtype in (DType.F32, DType.S32, DType.U32, DType.F64))
    return s.between(1, x.shape.rank - 1)


def less_its_fold(s, x):
    axis, term = _axis(s, x), Term(x)
    folded = term.sum([axis]) if s.chance(0.5) else term.reduce(Op.MAXIMUM, 0, [axis])
    return (term - folded.repeat(axis, term.dims[axis])).node


def times_a_matrix(s, x):
    axis, last = _axis(s, x), x.shape.rank - 1
    matrix = s.fresh(x.shape.dtype, [x.shape.dims[axis]] * 2)
    product = build.dot(x, matrix, attrs.Dot((), (axis,), (), (0,), operand_precision=("highest", "highest")))
    return build.transpose(product, [*range(axis), last, *range(axis, last)])


def with_a_line_moved(s, x):
    axis, term = _axis(s, x), Term(x)
    source, destination = (Term(start) for start in starts_in(s, [term.dims[axis]] * 2))
    line = term.at(axis, source)
    return (
        term.updated(axis, destination, line + 1) if s.chance(0.5) else term + line.repeat(axis, term.dims[axis])
    ).node


def mirrored(s, x):
    return (Term(x) + Term(x).reverse(_axis(s, x))).node


def scattered_in_rows(s, x):
    axis, (rows, *_) = _axis(s, x), x.shape.dims
    count, others = s.pick(1, 1, 3), [size for d, size in enumerate(x.shape.dims) if d not in (0, axis)]
    places = s.given([[[s.between(-1, x.shape.dims[axis])] for _ in range(count)] for _ in range(rows)], DType.S32)
    numbers = attrs.Scatter(tuple(range(2, x.shape.rank)), (axis,), (axis,), 2, (0,), (0,))
    updates = s.like(x.shape.dtype, [rows, count, *others])
    return build.make(Op.SCATTER, [x, places, updates], numbers, calls=[build.reducer(Op.ADD, x.shape.dtype)])


ROWS = {less_its_fold: 6, times_a_matrix: 3, with_a_line_moved: 6, mirrored: 3, scattered_in_rows: 3}
