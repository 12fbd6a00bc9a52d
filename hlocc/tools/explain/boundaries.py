"""What it costs that two launches are apart, and what the user might do about it."""

from collections.abc import Mapping
from dataclasses import astuple

from hlocc.ir.dtypes import DType
from hlocc.passes.fusion.reasons import Cause, Separation
from hlocc.support.frozen import frozen
from hlocc.target import Target
from hlocc.tiling.cost import LAUNCH_US
from hlocc.tools.explain.labels import Labels
from hlocc.tools.explain.launches import Launch
from hlocc.tools.explain.units import format_time
from hlocc.tools.reporting import printable

NOTHING_TO_GAIN = "Nothing is to be gained by fusing them."


@frozen
class Boundary:
    """A launch that reads from memory what another wrote."""

    producer: str
    consumer: str
    bytes: int
    cause: Cause
    reason: str
    array: str  # The largest that passes.
    producer_source: str  # Of the instruction that computes it,
    consumer_source: str  # and of the one that reads it.
    gain_us: float  # The most that fusing could save, over all runs.
    advice: str


def describe_boundary(apart: Separation, launches: Mapping[str, Launch], labels: Labels, target: Target) -> Boundary:
    """Times are those of the launches themselves. A loop has none."""
    pair = [launches[holder.name] for holder in (apart.producer, apart.consumer) if holder.name in launches]
    cause, reason, cure, change_us = astuple(apart.reason)
    traffic_us = apart.saved_bytes / target.bytes_per_us
    gain_us = LAUNCH_US + traffic_us
    if len(pair) == 2:
        gain_us = min(gain_us, pair[0].us + pair[1].us - LAUNCH_US)
    if change_us is not None:
        gain_us = 0 if change_us >= 0 else max(gain_us, -change_us)
        merged, now = sum(launch.us for launch in pair) + change_us, [format_time(launch.us) for launch in pair]
        reason = f"merged, they would take {format_time(merged)}, against {' and '.join(now)} now: {reason}"
    runs = max((launch.runs for launch in pair), default=1)
    return Boundary(
        producer=apart.producer.name,
        consumer=apart.consumer.name,
        bytes=apart.bytes,
        cause=cause,
        reason=printable(reason),
        array=apart.written.name,
        producer_source=labels.source(apart.written),
        consumer_source=labels.source(apart.reader),
        gain_us=round(runs * gain_us, 3),
        advice=f"Try to {cure or _smaller(apart, traffic_us)}." if gain_us else NOTHING_TO_GAIN,
    )


def _smaller(apart: Separation, traffic_us: float) -> str:
    """What is left when the two must stay apart."""
    array, dtype = apart.written.name, apart.written.shape.dtype
    if traffic_us < LAUNCH_US:
        return "give each launch more work, with a larger batch or vmap, since the launch costs more than these bytes"
    if dtype in (DType.F32, DType.F64):
        return f"keep '{array}' in {'bf16' if dtype is DType.F32 else 'f32'}, which halves the bytes that pass"
    return f"make '{array}' smaller, by slicing or reducing earlier, or split the batch until it fits in the L2 cache"
