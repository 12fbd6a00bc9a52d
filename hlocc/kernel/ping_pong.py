"""Two consumer warpgroups take turns to start their products, so that one's softmax runs beside the other's products.

for j in 1..n:                     for j in 1..n:
  ping-pong                          advance turns; take turn
  s = q k[j]; o += p v[j - 1]  ->    s = q k[j]; o += p v[j - 1]
  p = f(s)                           pass turn
                                     p = f(s)

The turn is a ring of one stage and no memory, which the first warpgroup fills and the second empties.
"""

from dataclasses import replace

from hlocc.kernel.steps import (
    Advance,
    InitRing,
    Loop,
    Mma,
    PassTurn,
    PingPong,
    Step,
    Steps,
    TakeTurn,
    steps_of,
    with_bodies,
)
from hlocc.target import WARP_SIZE, WARPGROUP_SIZE

ARRIVALS = WARPGROUP_SIZE // WARP_SIZE


def ping_pong(steps: Steps) -> Steps:
    rings = dict.fromkeys(mark.ring for mark in steps_of(PingPong, steps))
    return (*(InitRing(ring, ARRIVALS, ARRIVALS) for ring in rings), *map(_taking_turns, steps)) if rings else steps


def _taking_turns(step: Step) -> Step:
    mark = next((inner for inner in step.inner if isinstance(inner, PingPong)), None)
    if not (isinstance(step, Loop) and mark):
        return with_bodies(step, lambda body: map(_taking_turns, body))
    body = [inner for inner in step.steps if inner is not mark]
    products = [i for i, inner in enumerate(body) if isinstance(inner, Mma)]
    body.insert(products[-1] + 1, PassTurn(mark.ring))
    body[products[0] : products[0]] = Advance(mark.ring), TakeTurn(mark.ring)
    return replace(step, steps=tuple(body))
