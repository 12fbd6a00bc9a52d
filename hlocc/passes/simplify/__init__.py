"""Local rewrites to a canonical form. All are exact, except those marked `fast_math`.

In that form:

- There is no `get-tuple-element` of a `tuple`.
- A chain of reshapes, transposes, slices and broadcasts of a broadcast is one broadcast, last, with rising dimensions.
  A broadcast of an iota is an iota.
- Elementwise work is done on the small operands and broadcast after, and before dimensions of size 1 are added.
- Slices are merged. One that misses a part of a concatenation, or lies inside or outside a pad, reads its source. A
  `dynamic-slice` with constant starts is a `slice`. One that takes at most half comes before a product.
- Pads are merged. A sum of zero-padded arrays that lie side by side is a concatenation.
- No reduction of one array is over dimensions of size 1, and none with one commutative operation is of a transpose. A
  reduction of a like reduction is one, except in floats under 32 bits. A window over whole dimensions is a reduction.
- Transposes around dots and convolutions are in the dimension numbers, where those can express them.
- `x * 1`, `x - 0`, `maximum(x, -inf)`, `x & true`, a `select` on a constant and the like are gone. So is a lossless
  conversion before another. Division by a power of two is a product.
"""

from hlocc.passes.driver import pass_of, rules_in
from hlocc.passes.simplify import (
    arithmetic,
    contractions,
    conversions,
    early_slices,
    fast_math,
    logic,
    narrowing,
    reductions,
    reshapes,
    slices,
    tuples,
    updates,
)

RULES = rules_in(
    tuples,
    reshapes,
    slices,
    updates,
    early_slices,
    narrowing,
    arithmetic,
    logic,
    conversions,
    reductions,
    contractions,
    fast_math,
)
SIMPLIFY = pass_of("simplify", RULES, "Removes needless operations, and merges and folds those that move data.")
