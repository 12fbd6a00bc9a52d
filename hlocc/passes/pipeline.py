"""The passes of a compilation, in order."""

from hlocc.diagnostics import InputError, suggestion
from hlocc.options import Options
from hlocc.passes.algorithms import FITTING
from hlocc.passes.attention import ATTENTION
from hlocc.passes.collectives.combining import COMBINE_COLLECTIVES
from hlocc.passes.collectives.overlap import OVERLAP_COLLECTIVES
from hlocc.passes.collectives.primitives import FIT_COLLECTIVES
from hlocc.passes.complex_dots import COMPLEX_DOTS
from hlocc.passes.convolutions.rewrite import CONVOLUTIONS
from hlocc.passes.cse import CSE
from hlocc.passes.dce import DCE
from hlocc.passes.folding import FOLD_CONSTANTS
from hlocc.passes.fusion import FUSING, WRAP
from hlocc.passes.gemms import CALL_CUBLAS, TUNED_CUBLAS
from hlocc.passes.in_place import IN_PLACE
from hlocc.passes.k_minor import K_MINOR
from hlocc.passes.legalise import LEGALISING
from hlocc.passes.loops.counting import COUNT_TRIPS, FORGET_TRIP_COUNTS
from hlocc.passes.loops.fusing import FUSE_LOOPS
from hlocc.passes.loops.invariants import LOOP_INVARIANTS
from hlocc.passes.loops.pairing import PAIR_TRIPS
from hlocc.passes.loops.unrolling import UNROLL
from hlocc.passes.manager import Pass
from hlocc.passes.merge_dots import MERGE_DOTS
from hlocc.passes.pieces import BF16_PIECES
from hlocc.passes.reshape_mover import RESHAPE_MOVER
from hlocc.passes.simplify import SIMPLIFY

PREPARING: tuple[Pass, ...] = (FORGET_TRIP_COUNTS, *LEGALISING, FIT_COLLECTIVES, *FITTING)
OPTIMISING: tuple[Pass, ...] = (
    SIMPLIFY,
    FOLD_CONSTANTS,
    DCE,
    COUNT_TRIPS,
    UNROLL,
    LOOP_INVARIANTS,
    SIMPLIFY,
    FOLD_CONSTANTS,
    CSE,
    RESHAPE_MOVER,
    SIMPLIFY,
    FOLD_CONSTANTS,
    DCE,
    CSE,
    MERGE_DOTS,
    FUSE_LOOPS,
    IN_PLACE,
    PAIR_TRIPS,
    COMBINE_COLLECTIVES,
    ATTENTION,
    BF16_PIECES,
    CALL_CUBLAS,
    COMPLEX_DOTS,
    CONVOLUTIONS,
    K_MINOR,
    *FUSING,
    TUNED_CUBLAS,
    OVERLAP_COLLECTIVES,
)
FINISHING: tuple[Pass, ...] = (WRAP,)

PASSES = {pass_.name: pass_ for pass_ in (*PREPARING, *OPTIMISING, *FINISHING)}


def pipeline(options: Options) -> list[Pass]:
    """All that runs between verification and lowering."""
    return [*PREPARING, *optimising(options), *FINISHING]


def optimising(options: Options) -> list[Pass]:
    """The passes that the user chose, or else the default ones, less those disabled."""
    disabled = [find_pass(name) for name in options.disabled_passes]
    for pass_ in disabled:
        if pass_ not in OPTIMISING:
            raise InputError(f"the pass '{pass_.name}' cannot be disabled: code generation depends on it")
    chosen = OPTIMISING if options.passes is None else [find_pass(name) for name in options.passes]
    return [pass_ for pass_ in chosen if pass_ not in disabled]


def find_pass(name: str) -> Pass:
    if name not in PASSES:
        hint = suggestion(name, PASSES) or "; 'hlocc dump-passes --list' names them all"
        raise InputError(f"unknown pass '{name}'{hint}")
    return PASSES[name]
