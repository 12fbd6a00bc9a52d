"""Random valid modules, with arguments for them."""

import contextlib
import random

import numpy as np

from hlocc.ir import attrs, build
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Module, post_order
from hlocc.ir.ops import Op
from hlocc.ir.rewrite import instantiate
from hlocc.ir.term import Term
from hlocc.tools.check.cases import Case
from tests.fuzz import operations
from tests.fuzz.rows import ROWS
from tests.fuzz.scope import Scope, Unfit, require


@np.errstate(all="ignore")
def generate(seed):
    chooser = random.Random(seed)
    s = Scope(chooser, limit=chooser.choice([200, 3_000, 20_000, 20_000, 70_000]), specials=chooser.random() < 0.25)
    s.pool.append(s.fresh(s.dtype(), s.dims()))
    if seed % 4 == 1:  # Loops that are likely to become kernels.
        s.keeps_rows = True
        s.pool.append(s.fresh(s.pick(DType.F32, DType.S32, DType.S32), s.dims(s.between(1, 3))))
    grow(s, s.between(2, 6 if s.keeps_rows else 16))
    used = {operand for node in post_order(s.pool, lambda node: node.operands) for operand in node.operands}
    results = [x for x in s.pool if x not in used or s.chance(0.1)]
    entry, values = s.close("main", build.one_or_tuple(results), fixed=1)
    return Case(Module("fuzz", entry, donations(s, entry)), [value.low for value in values])


def donations(s, entry):
    aliases, spare = [], s.shuffled(entry.parameters) if s.chance(0.4) else []
    for index, shape in entry.root.shape.leaves():
        if donor := next((parameter for parameter in spare if parameter.shape == shape), None):
            spare.remove(donor)
            aliases.append(attrs.Alias(index, donor.attrs.number, (), "may-alias"))
    return tuple(aliases)


def grow(s, steps):
    """Each computation draws on a few families of operations, so that those meet often."""
    families = [operations.MOVEMENT, operations.INDEXING, operations.REDUCING, operations.CONTRACTING]
    families += [operations.ALGORITHMS, CONTROL] if s.depth < 2 else []
    families = s.subset(families)
    if s.keeps_rows:
        families = [ROWS, *[CONTROL] * (s.depth < 2), *[LOOPS] * (s.depth == 0), *families[: s.chance(0.3)]]
    menu = {operation: weight for family in families for operation, weight in family.items()}
    menu |= {operation: weight * s.pick(0.2, 1) for operation, weight in operations.ELEMENTWISE.items()}
    goal = len(s.pool) + steps
    for operation in s.random.choices(list(menu), list(menu.values()), k=4 * steps):
        if len(s.pool) < goal:
            with contextlib.suppress(Unfit):
                s.adopt(operation(s, s.recent()))


def nested(s, name, arguments, shapes=None):
    """A random computation, and its operands: these arguments, then whatever else it came to need."""
    inner = s.inner()
    inner.pool += [inner.parameter(x.shape, s.value_of(x)) for x in arguments]
    grow(inner, s.between(1, 5))
    shapes = shapes or [inner.pool[-1].shape, inner.recent().shape]
    results = [_derived(inner, shape) for shape in shapes]
    body, values = inner.close(name, build.tuple_(results), fixed=len(arguments))
    extra = [s.parameter(p.shape, value) for p, value in list(zip(body.parameters, values))[len(arguments) :]]
    return body, [*arguments, *extra]


def _derived(s, shape):
    """A value of this shape that depends on the newest work, if that can be had."""
    x = s.recent()
    if x.shape.dims != shape.dims and x.shape.size and shape.size and s.chance(0.7):
        count = min(x.shape.size, shape.size)
        part = build.slice_along(build.reshape(build.convert(x, shape.dtype), [x.shape.size]), 0, 0, count)
        whole = build.reshape(s.like(shape.dtype, shape.dims), [shape.size])
        return build.reshape(build.dynamic_update_slice(whole, part, operations.starts_in(s, [shape.size])), shape.dims)
    return build.convert(x, shape.dtype) if x.shape.dims == shape.dims else s.like(shape.dtype, shape.dims)


def _on_tuple(name, shape, body):
    return build.computation(name, [shape], lambda state: body(*build.elements(state)))


def call(s, x):
    body, operands = nested(s, "callee", [x, s.recent()])
    return build.make(Op.CALL, operands, calls=[body])


def loop(s, x):
    """The state is a counter, the carried values, what the body reads besides, and the number of trips."""
    carried = [x, *(s.recent() for _ in range(s.between(0, 2)))]
    body, operands = nested(s, "body", [build.constant(0, DType.S32), *carried], [x.shape for x in carried])
    trips = s.pick(0, 1, 2, 3, 3, 5)
    start = build.tuple_([*operands, s.given(trips, DType.S32)])

    def unfinished(counter, *rest):
        return build.compare("LT", counter, s.pick(rest[-1], build.constant(trips, DType.S32)))

    def advance(*state):
        results = build.elements(instantiate(body, state[:-1])[body.root])
        counter = build.elementwise(Op.ADD, state[0], build.constant(1, DType.S32))
        return build.tuple_([counter, *results, *state[1 + len(carried) :]])

    done = build.while_(start, _on_tuple("condition", start.shape, unfinished), _on_tuple("body", start.shape, advance))
    return build.tuple_(build.elements(done)[1 : 1 + len(carried)])


def scan(s, x):
    """Each trip takes a slice of one stack and adds its result to another, which it may not fill."""
    length, backwards = s.pick(2, 3, 5), s.chance(0.3)
    given = s.fresh(x.shape.dtype, (length, *x.shape.dims))
    body, operands = nested(s, "step", [build.constant(0, DType.S32), x, x], [x.shape])

    def step(i, carried, stack, given, *rest):
        place = length - 1 - Term(i) if backwards else Term(i)
        (result,) = build.elements(instantiate(body, [i, Term(given).at(0, place).node, carried, *rest])[body.root])
        return [result, Term(stack).updated(0, place, Term(result)).node, given, *rest]

    state = [x, s.like(x.shape.dtype, given.shape.dims), given, *operands[3:]]
    return build.tuple_(build.for_loop("scan", length - s.chance(0.2), state, step)[:2])


def vmapped_while(s, x):
    """Each row has its own number of trips. Sometimes a finished row still changes, or the trips are counted."""
    require(x.shape.rank and x.shape.size)
    body, operands = nested(s, "body", [build.constant(0, DType.S32), x], [x.shape])
    left = s.given([s.between(0, 3) for _ in range(x.shape.dims[0])], DType.S32)
    start, is_masked = build.tuple_([left, *operands]), s.chance(0.85)

    def unfinished(left, *_):
        return (Term(left) > 0).reduce(Op.OR, False, [0]).node

    def advance(left, counter, old, *rest):
        (new,), going = build.elements(instantiate(body, [counter, old, *rest])[body.root]), Term(left) > 0
        new = build.select(going.broadcast(old.shape.dims, [0]).node, new, old) if is_masked else new
        return build.tuple_([(Term(left) - 1).where(going, Term(left)).node, (Term(counter) + 1).node, new, *rest])

    done = build.while_(start, _on_tuple("condition", start.shape, unfinished), _on_tuple("body", start.shape, advance))
    return build.tuple_(build.elements(done)[1 if s.chance(0.15) else 2 : 3])


def conditional(s, x):
    shapes, count = [x.shape, s.recent().shape], s.pick(2, 2, 3)
    arguments, branches = [], []
    for _ in range(count):
        body, operands = nested(s, "branch", [x, s.recent()], shapes)
        arguments.append(build.tuple_(operands))
        branches.append(_on_tuple("branch", arguments[-1].shape, lambda *xs, b=body: instantiate(b, xs)[b.root]))
    selector = s.like(DType.PRED, ()) if count == 2 and s.chance(0.6) else s.given(s.between(-1, count), DType.S32)
    return build.conditional(selector, arguments, branches)


def barrier(s, x):
    return build.make(Op.OPT_BARRIER, [build.tuple_([x, s.recent()])])


CONTROL = {loop: 4, conditional: 2, call: 1, barrier: 1}
LOOPS = {scan: 12, vmapped_while: 12}
