"""The tilings that a problem could have on a target, in the cost model's order."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from hlocc.diagnostics import InputError
from hlocc.hardware.atoms import FRAGMENT_BYTES, MMA, SQUARE, WGMMA, WIDEST_TILE, MatrixAtom, matrix_atoms
from hlocc.index.digits import ceil_div, power_of_two_above
from hlocc.kernel.layouts import PANEL_BYTES
from hlocc.kernel.specialise import LIGHT_COLUMNS
from hlocc.options import Options
from hlocc.support.memo import memo
from hlocc.target import KIB, WARPGROUP_SIZE, Target
from hlocc.tiling.cost import least_us, tiling_us
from hlocc.tiling.products.problem import Problem, Tiles, Tiling, padded

HEIGHTS = (128, 64, 32, 16)
OTHER_SIDES = (256, 192, 128, 96, 64, 32, 16)  # Beside an operand in registers.
LONG_WORK = 8  # Instructions for each element.
MOST_PADDING = 1.2  # Of k, to a whole number of steps.
SHORTEST_PIPELINE = 4  # In steps. Shorter products are mostly epilogue, which several blocks at a time hide better.
MOST_STAGES = 8
MBARRIER_ROOM = 144  # Bytes.
NARROWEST_FILLING = 96  # Narrower tiles wait for shared memory, so an idle multiprocessor is the lesser loss.
NARROWEST_CHUNK = 8  # Columns of one section.

# Of a thread's registers:
MOST_ACCUMULATORS = 128
LEAST_LEAD = 32  # It may go past that by so many, where a later product takes them all.
MOST_STAGING = 64
MOST_BESIDE_RAW = 160  # Accumulators, and the operand that is worked out. Deep steps need twice the raw words.
MOST_HELD = 192  # Accumulators, and what is loaded beside them.


def choices(problem: Problem, options: Options) -> Iterator[Tiles]:
    """The candidate that the options name for this problem, or else all, the fastest first."""
    best, _ = best_tiles(problem, options.target)
    if best is None:
        return
    if (wanted := dict(options.tiles).get(str(problem)) if options.tiles else None) is None:
        yield best  # It nearly always fits, and the others need not be ranked.
        yield from ranked_tiles(problem, options.target)[1:]
    elif named := next((tiles for tiles in ranked_tiles(problem, options.target) if str(tiles) == wanted), None):
        yield named
    else:
        raise InputError(f"'{wanted}' is not a tiling of '{problem}' on {options.target.arch}; one is '{best}'")


@memo
def ranked_tiles(problem: Problem, target: Target) -> tuple[Tiles, ...]:
    tilings = {x.tiles: x for m, n, atom in _sizes(problem, target) for x in _candidates(problem, m, n, atom, target)}
    tilings |= {x.tiles: x for x in _through_registers(problem, target)}
    return tuple(sorted(tilings, key=lambda tiles: tiling_us(tilings[tiles], target)))


@memo
def best_tiles(problem: Problem, target: Target) -> tuple[Tiles | None, float]:
    """The first of `ranked_tiles`, and its time. Sizes that cannot win are not looked into."""
    best: Tiles | None = None
    best_us, best_place = math.inf, 0
    sizes = enumerate(_sizes(problem, target))
    for bound, place, m, n, atom in sorted((least_us(problem, m, n, target), i, m, n, x) for i, (m, n, x) in sizes):
        if bound > best_us:
            break
        for tiling in _candidates(problem, m, n, atom, target):
            if ((us := tiling_us(tiling, target)), place) < (best_us, best_place):
                best, best_us, best_place = tiling.tiles, us, place
    for tiling in _through_registers(problem, target):
        if (us := tiling_us(tiling, target)) < best_us:
            best, best_us = tiling.tiles, us
    return best, best_us


def _sizes(problem: Problem, target: Target) -> Iterator[tuple[int, int, MatrixAtom]]:
    for m in () if problem.needs_registers else HEIGHTS:
        atom = next((atom for atom in matrix_atoms(target) if _takes(atom, problem, m)), None)
        if atom and m < 2 * max(problem.m, atom.rows):
            yield from ((m, n, atom) for n in _widths(problem))
            if problem.boxed and atom.is_asynchronous:
                yield from ((m, n, atom) for n in _wave_filling_widths(problem, m, target))


def _candidates(problem: Problem, m: int, n: int, atom: MatrixAtom, target: Target) -> Iterator[Tiling]:
    for k in _depths(problem, m, n):
        tiling = Tiling(problem, Tiles(m, n, k, *_warps(problem, m, n, atom), atom))
        if not _has_registers(tiling):
            continue
        if m < 2 * problem.m or m == SQUARE:  # TMA's zeros for the other rows cost nothing, but threads' do.
            yield from _fed_by_threads(tiling, target)
        if problem.boxed and atom.is_asynchronous and _has_whole_panels(problem, n):
            yield from _fed_by_tma(tiling, target)


def _through_registers(problem: Problem, target: Target) -> Iterator[Tiling]:
    """For a lone product. Each warp takes 16 rows of the raw operand, and all of the other's side."""
    product = problem.products[0]
    if len(problem.products) > 1 or problem.span or problem.sections > 1 or not product.left:
        return
    dtype, k = product.right.dtype, product.k or 0
    for is_turned, (feed, other) in enumerate(itertools.permutations([product.left, product.right])):
        if not (raw := feed.raw):
            continue
        own, across = (problem.n, problem.m) if is_turned else (problem.m, problem.n)
        is_boxed = problem.raw_boxed and raw.feed.may_be_boxed and other.may_be_boxed
        atoms = [WGMMA] if is_boxed and WGMMA.takes(dtype, other.k_major) else []
        atoms += [MMA] if not raw.is_operand and MMA.takes(dtype, other.k_major) else []
        for atom, rows, columns, panels in itertools.product(atoms, (128, 64), OTHER_SIDES, (1, 2)):
            depth = panels * PANEL_BYTES // dtype.bytes
            m, n = (columns, rows) if is_turned else (rows, columns)
            lines, length = raw.tile(rows, depth)
            is_whole = lines >= 8 and length * raw.feed.dtype.bytes >= FRAGMENT_BYTES and n % problem.unit == 0
            is_needed = rows < 2 * max(own, 64) and columns < 2 * max(across, SQUARE) and k > depth
            registers = columns // 2 + product.pieces * panels * PANEL_BYTES // 8
            if is_whole and is_needed and registers <= (MOST_BESIDE_RAW if panels == 1 else MOST_BESIDE_RAW // 2):
                tiles = Tiles(m, n, depth, rows // SQUARE, 1, atom, in_registers="right" if is_turned else "left")
                yield from _fed_raw(Tiling(problem, tiles), columns, target)


def _fed_raw(tiling: Tiling, columns: int, target: Target) -> Iterator[Tiling]:
    if not tiling.tiles.atom.is_asynchronous:
        if columns <= LIGHT_COLUMNS and tiling.staging_registers <= MOST_STAGING // 2:
            yield from _fed_by_threads(tiling, target)
        return
    # A stage is released as soon as it has been multiplied, so three do as much as four otherwise.
    tiling, room = _with(tiling, by_tma=True, is_persistent=True, stages=3), target.shared_bytes - MBARRIER_ROOM
    yield from _in_chunks(tiling, room)
    if columns <= LIGHT_COLUMNS // 2:
        yield from _in_chunks(_with(tiling, has_epilogue_role=True), room)


def _takes(atom: MatrixAtom, problem: Problem, m: int) -> bool:
    # An accumulator is a left operand only in 16 bits, or in TF32 if the right one's k is shuffled, which TMA cannot.
    if atom.is_asynchronous and any(x.left is None and x.right.dtype.bytes != 2 for x in problem.products):
        return False
    return m >= atom.rows and all(atom.takes(feed.dtype, feed.k_major) for feed in problem.feeds)


def _has_whole_panels(problem: Problem, n: int) -> bool:
    """A section is a box of its own, and so cannot share a panel with another."""
    across = [product.right.dtype.bytes for product in problem.products if not product.right.k_major]
    return problem.sections == 1 or all(n // problem.sections * width % PANEL_BYTES == 0 for width in across)


def _widths(problem: Problem) -> Iterator[int]:
    """A tile has whole units and sections, and is not twice as wide as the problem."""
    span, unit = problem.span, problem.unit
    if span and unit == 1:  # It may be streamed.
        yield from (n for n in (WIDEST_TILE, 128, 64, 32, 16) if n < padded(span))
    if span:
        is_alone = span == problem.n or span % 8 != 0  # Else a tile may hold several.
        if span <= WIDEST_TILE and (is_alone or padded(span) % span):
            yield padded(span)
        if is_alone:
            return
        unit = span
    n = unit * problem.sections
    while n % (SQUARE * problem.sections):
        n *= 2
    narrowest = n
    while n <= WIDEST_TILE and n < 2 * max(problem.n, narrowest):
        yield n
        n *= 2
    if not span and unit * problem.sections == 1:  # Many models' sizes have a factor of three.
        yield from (n for n in (192, 96) if n <= problem.n)


def _wave_filling_widths(problem: Problem, m: int, target: Target) -> Iterator[int]:
    """Of the widths between the usual ones, each that is the narrowest to take so few waves.

    With 132 multiprocessors, 2560 by 2560 is two waves of 200 tiles of 256 columns, or of 260 tiles of 208.
    """
    if problem.span or problem.unit * problem.sections > 1:
        return
    # Where n runs along memory, its boxes stay at least 64 bytes wide.
    step = SQUARE if all(product.right.k_major for product in problem.products) else 2 * SQUARE
    rows, usual = problem.batch * ceil_div(problem.m, m), set(_widths(problem))

    def waves(n: int) -> int:
        return ceil_div(rows * ceil_div(problem.n, n), target.multiprocessors)

    for n in range(NARROWEST_FILLING, WIDEST_TILE, step):
        if n not in usual and waves(n) < waves(n - step):
            yield n


def _warps(problem: Problem, m: int, n: int, atom: MatrixAtom) -> tuple[int, int]:
    """How many along m and along n. Where columns are folded, a warp has whole rows."""
    warps_m, warps_n = m // SQUARE, 1
    if not atom.is_asynchronous and not problem.span:
        warps = 8 if m * n >= 128 * 64 else min(4, m * n // SQUARE**2)
        splits = [(rows, count // rows) for count in (warps, 2, 1) for rows in (1, 2, 4, 8) if count % rows == 0]
        fitting = [(rows, columns) for rows, columns in splits if m % (rows * SQUARE) == n % (columns * SQUARE) == 0]
        warps_m, warps_n = min(fitting, key=lambda split: (-split[0] * split[1], m // split[0] + n // split[1]))
    return warps_m, warps_n


def _depths(problem: Problem, m: int, n: int) -> list[int]:
    """Thin tiles go deeper, to keep enough bytes in flight. If that pads k much, a shallower one may be better."""
    direct = [product for product in problem.products if product.left]
    longest, width = max(product.k or 0 for product in direct), min(product.right.dtype.bytes for product in direct)
    if problem.span and longest <= WIDEST_TILE and (problem.span > n or problem.is_chained):
        return [max(padded(longest), FRAGMENT_BYTES // width)]  # The left operand then stays for all the trips.
    deep = k = min(max(power_of_two_above(8 * KIB // (m + n)), PANEL_BYTES), 4 * PANEL_BYTES) // width
    while k * width > FRAGMENT_BYTES and ceil_div(longest, k) * k > MOST_PADDING * longest:
        k //= 2
    return [k, deep] if k < deep and k < longest else [k]


def _has_registers(tiling: Tiling) -> bool:
    problem, tiles = tiling.problem, tiling.tiles
    each = tiles.m * tiles.n // tiles.threads
    lead = each * sum(product.n is None for product in problem.products)
    most = MOST_ACCUMULATORS + (lead if lead <= LEAST_LEAD else 0)
    accumulators = tiling.accumulator_registers
    held = accumulators + each * problem.loaded_bytes // 4
    if problem.loaded_bytes and problem.work >= LONG_WORK and problem.results and not problem.is_chained:
        held += each // 4  # A long epilogue holds some of its results too.
    return accumulators <= most and held <= MOST_HELD


def _with(tiling: Tiling, **changes: int) -> Tiling:
    return Tiling(tiling.problem, replace(tiling.tiles, **changes))  # type: ignore[arg-type]


def _fed_by_threads(tiling: Tiling, target: Target) -> Iterator[Tiling]:
    """The threads that multiply also hold the operands that are in flight."""
    problem = tiling.problem
    least_depth = FRAGMENT_BYTES // min(feed.dtype.bytes for feed in problem.feeds)
    while tiling.staging_registers > MOST_STAGING and tiling.tiles.k > least_depth:
        tiling = _with(tiling, k=power_of_two_above(tiling.tiles.k) // 2)
    if tiling.accumulator_registers + 2 * tiling.staging_registers > MOST_HELD:
        return
    _, each_trip, each_step = tiling.staged_bytes
    trips = max(map(tiling.depth_trips, problem.products)) if each_step else tiling.trips
    most = 3 if (each_step or each_trip) == 32 * KIB else 4  # Then two blocks fit on a multiprocessor.
    for stages in range(min(most, trips + 1), 1, -1):
        if (staged := _with(tiling, stages=stages)).shared_bytes <= target.shared_bytes:
            yield staged
            if not problem.span:
                return


def _fed_by_tma(tiling: Tiling, target: Target) -> Iterator[Tiling]:
    problem, room = tiling.problem, target.shared_bytes - MBARRIER_ROOM
    tiling = _with(tiling, by_tma=True)
    if problem.span:  # Its results are computed in the accumulators' layout, and so are staged all at once.
        for is_persistent in (False, True):
            staged = (_with(tiling, stages=stages, is_persistent=is_persistent) for stages in (4, 3, 2))
            for fitting in [fitting for fitting in staged if fitting.shared_bytes <= room][:1]:
                yield fitting
                if _may_ping_pong(fitting):  # The cost model cannot tell it apart, so only tuning picks it.
                    yield _with(fitting, is_ping_pong=True)
    elif all(ceil_div((x.k or 0) * x.right.dtype.bytes, PANEL_BYTES) >= SHORTEST_PIPELINE for x in problem.products):
        yield from _in_chunks(_with(tiling, is_persistent=True, stages=4), room)
        # An epilogue role is worth a stage, if that lets the consumers hand over their whole tile at once.
        yield from _in_chunks(_with(tiling, is_persistent=True, stages=3, has_epilogue_role=True), room)


def _may_ping_pong(tiling: Tiling) -> bool:
    """With two warpgroups, and one loop in which each trip's products are started together."""
    problem = tiling.problem
    is_flat = all(tiling.depth_trips(product) == 1 for product in problem.products)
    is_pair = max(product.level for product in problem.products) == problem.passes == 1
    return tiling.tiles.threads == 2 * WARPGROUP_SIZE and tiling.trips > 1 and is_flat and is_pair


def _in_chunks(tiling: Tiling, room: int) -> Iterator[Tiling]:
    """With as few chunks as leave room for its stages, and then as many stages as fit."""
    problem, tiles = tiling.problem, tiling.tiles
    while tiling.shared_bytes > room:
        tiling = _with(tiling, chunks=2 * tiling.tiles.chunks)
        if tiles.n % (tiling.tiles.chunks * problem.sections * max(problem.unit, NARROWEST_CHUNK)):
            return
    yield _with(tiling, stages=min((room - tiling.result_bytes) // sum(tiling.staged_bytes), MOST_STAGES))
