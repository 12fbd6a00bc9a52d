"""Whole programs that must not copy their large arrays, run under the sanitizer against the reference."""

import numpy as np
import pytest

from hlocc.compiler import Compilation
from hlocc.ir import attrs, build
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Module
from hlocc.ir.ops import Op
from hlocc.ir.shapes import Shape
from hlocc.ir.term import Term, stack
from hlocc.lowering.launches import launching
from hlocc.options import Options
from hlocc.reference.evaluator import evaluate
from hlocc.runtime.executor import Executor
from hlocc.runtime.host import Host
from hlocc.sim.simulator import Simulator
from tests.kernels.harness import small_integers

LAYERS = 3
LAYER = (2, 16, 32)
LAYER_BYTES = 4 * 2 * 16 * 32
OUTSIDE = Options(disabled_passes=("fuse-loops", "unroll"))  # As the loops of full size are.
SET = build.computation("set", [Shape(DType.S32)] * 2, lambda old, new: new)


def compiled(shapes, body, donated=(), options=OUTSIDE):
    """`body` takes and gives terms. The first results take the buffers of the parameters in `donated`."""
    shapes = [shape if isinstance(shape, Shape) else Shape(DType.S32, shape) for shape in shapes]
    entry = build.computation("main", shapes, lambda *nodes: build.tuple_(x.node for x in body(*map(Term, nodes))))
    aliases = tuple(attrs.Alias((result,), parameter) for result, parameter in enumerate(donated))
    return Compilation(Module("m", entry, aliases), options, verify_each=True)


def checked(*arguments, **keywords):
    compilation = compiled(*arguments, **keywords)
    arrays = small_integers(compilation.module)
    expected = evaluate(compilation.module, arrays)
    with Executor(compilation.executable, Simulator(sanitize=True)) as executor:
        for got, want in zip(executor.run(arrays, Host()), expected, strict=True):
            np.testing.assert_array_equal(got, want)
    return compilation


def loop(trips, state, step):
    def nodes(*values):
        return [x.node for x in step(*map(Term, values))]

    return list(map(Term, build.for_loop("loop", trips, [x.node for x in state], nodes)))


def zeros(dims):
    return Term.constant(0, DType.S32).broadcast(dims)


def one_position(layer, position, row):
    return layer.updated(1, position, row)


def a_position_each(layer, position, row):
    sequences = Term.iota([LAYER[0]], 0)
    numbers = attrs.Scatter((1,), (0, 1), (0, 1), 1, unique_indices=True)
    places = stack([sequences, sequences * 5 + position], 1)
    return Term(build.scatter([layer.node], places.node, [row.node], numbers, SET))


def stored(compilation):
    """The bytes that the kernels store. Nothing else may move any."""
    assert all(
        node.op is Op.FUSION or node.shape.bytes <= 256 for node, _ in launching(compilation.schedule.module.entry)
    )
    with Executor(compilation.executable, simulator := Simulator(profile=True)) as executor:
        executor.run(small_integers(compilation.module), Host())
    return sum(profile.global_bytes_written for profile in simulator.profiles)


@pytest.mark.parametrize(
    ("axis", "write", "backwards"), [(0, one_position, False), (0, a_position_each, True), (1, one_position, True)]
)
def test_a_cache_is_updated_where_it_lies(axis, write, backwards):
    order = (1, 0, 2, 3) if axis else (0, 1, 2, 3)

    def decode(cache, x, position):
        def layer(i, x, old, new, position):
            i = LAYERS - 1 - i if backwards else i
            keys = write(old.at(0, i), position, x)
            return x + keys.sum([1]), old, new.updated(0, i, keys), position

        x, _, cache, _ = loop(LAYERS, [x, cache.transpose(order), zeros((LAYERS, *LAYER)), position], layer)
        return cache.transpose(order), x

    compilation = checked([tuple((LAYERS, *LAYER)[d] for d in order), (2, 32), ()], decode, donated=[0])
    assert compilation.stats["temp_bytes"] < LAYER_BYTES
    assert stored(compilation) < LAYER_BYTES


def test_layers_that_are_written_out_are_updated_where_they_lie():
    def decode(cache, x, position):
        for i in range(LAYERS):
            keys = one_position(cache.at(0, i), position, x)
            cache, x = cache.updated(0, x.lift(i), keys), x + keys.sum([1])
        return cache, x

    checked([(LAYERS, 2, 128, 32), (2, 32), ()], decode, donated=[0])
    stats = compiled([(LAYERS, 2, 2**16, 32), (2, 32), ()], decode, donated=[0]).stats
    assert stats["temp_bytes"] < 2**20 and stats["traffic_bytes"] < 1.1 * LAYERS * 2**24  # Each layer is summed.


@pytest.mark.parametrize("reads", [lambda i: i, lambda i: LAYERS - 1 - i, lambda i: i - 1], ids=["same", "far", "last"])
def test_an_output_takes_its_inputs_buffer_only_if_the_trips_keep_step(reads):
    def mapped(xs):
        def step(i, xs, ys):
            return xs, ys.updated(0, i, xs.at(0, reads(i)) * 3 + i)

        return loop(LAYERS, [xs, zeros(xs.dims)], step)[1:]

    compilation = checked([(LAYERS, *LAYER)], mapped, donated=[0])
    assert (compilation.stats["temp_bytes"] < LAYER_BYTES) == (reads(0) == 0)


def test_a_loop_that_skips_a_slice_keeps_its_fill():
    def mapped(xs):
        return loop(LAYERS - 1, [xs, zeros(xs.dims)], lambda i, xs, ys: (xs, ys.updated(0, i, -xs.at(0, i))))[1:]

    checked([(LAYERS, *LAYER)], mapped, donated=[0])


def test_a_slice_that_is_used_after_the_update_is_taken_before_it():
    def swaps(xs, total):
        def step(i, xs, total):
            old, xs = xs.at(0, i), xs.updated(0, i + 1, total)
            return xs, old * xs.at(0, i + 2).sum([0]) + total

        return loop(4, [xs, total], step)

    assert stored(checked([(8192, 64), (64,)], swaps, donated=[0])) < 8192


def test_weights_are_scaled_and_transposed_slice_by_slice():
    def network(weights, scales, x):
        stacked = (weights.to(DType.S32) * scales.broadcast(weights.dims, [1, 2])).transpose([1, 0, 2])
        return loop(LAYERS, [x, stacked], lambda i, x, w: ((w.at(0, i) * x.repeat(0, 128)).sum([0]), w))[:1]

    compilation = checked([Shape(DType.S8, (128, LAYERS, 128)), (LAYERS, 128), (128,)], network)
    assert compilation.stats["temp_bytes"] < 128 * 128


def test_a_basis_that_grows_by_columns_is_kept_by_rows(monkeypatch):
    monkeypatch.setattr("hlocc.passes.in_place.layouts.SMALLEST_STATE_BYTES", 0)

    def krylov(x):
        def project(_, basis, v):
            return basis, v - (basis * v.broadcast(basis.dims, [0])).sum([1])

        def extend(i, basis):
            return [basis.updated(1, i + 1, loop(2, [basis, basis.at(1, i)], project)[1])]

        return [loop(4, [x.reshape([64, 1]).pad(1, 0, 4)], extend)[0].sum([1])]

    loops = [node for c in checked([(64,)], krylov).optimised.computations for node in c.callers if node.op is Op.WHILE]
    assert [[x.dims for x in node.shape.arrays() if x.rank == 2] for node in loops] == [[(5, 64)]] * 2


@pytest.mark.parametrize("width", [1, 512])
def test_a_chain_of_updates_is_a_few_launches(width):
    def recurrence(x):
        numbers = attrs.Scatter((0,), (0,), (0,), 0, unique_indices=True)
        for i in range(1, 12):
            row = x.at(0, i) - x.at(0, i - 1)
            x = Term(build.scatter([x.node], build.constant([i], DType.S32), [row.node], numbers, SET))
        return [x]

    assert checked([(12, width)], recurrence, donated=[0]).stats["launches"] <= 3


def test_a_large_fill_is_not_made_long_before_its_loop():
    def twice(x):
        for turn in range(2):
            filled = x.lift(turn).broadcast((32, *x.dims))
            _, stacked = loop(32, [x, filled], lambda i, x, ys: (x * 3 + i, ys.updated(0, i, x)))
            x = stacked.sum([0])
        return [x]

    assert compiled([(2**20,)], twice).stats["temp_bytes"] < 1.2 * 2**27


def by_lane(x, row, i):
    """As `vmap` of `cond(row[0] > 0, x.at[i].set(row), x)`."""
    numbers = attrs.Scatter((1,), (1,), (1,), 1, input_batching_dims=(0,), scatter_indices_batching_dims=(0,))
    places = (Term.iota([x.dims[0], 1], 0) + i).node
    updated = Term(build.scatter([x.node], places, [row.node], numbers, SET))
    return x.where((row.at(1, 0) > 0).broadcast(x.dims, [0]), updated)


def by_element(x, row, i):
    return x.updated(1, i, row).where((row > 0).broadcast(x.dims, [0, 2]), x)


def either(x, row, i):
    return x.updated(1, i, row).where((row.sum([0, 1]) % 2).equals(0).broadcast(x.dims), x.updated(1, i + 1, -row))


def one_hot(x, row, i):
    """Its first position is out of range."""
    return row.repeat(1, x.dims[1]).where(Term.iota(x.dims, 1).equals(i - 1), x)


def one_cold(x, row, i):
    return x.where(Term.iota(x.dims, 1).compare("NE", i + 126), x + row.repeat(1, x.dims[1]))


@pytest.mark.parametrize("choose", [by_lane, by_element, either, one_hot, one_cold])
def test_a_select_that_changes_little_moves_little(choose, monkeypatch):
    monkeypatch.setattr("hlocc.passes.in_place.selects.SMALLEST_BYTES", 0)

    def record(x, row):
        return loop(3, [x, row], lambda i, x, row: (choose(x, row, i), row - 1 + Term.iota(row.dims, 0) * i))

    checked([(4, 128, 32), (4, 32)], record, donated=[0])
    assert compiled([(4, 2**14, 32), (4, 32)], record, donated=[0]).stats["executed"]["traffic_bytes"] < 2**15
