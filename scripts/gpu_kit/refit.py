"""Fits the cost model to the launches that a report has timed: `python -m scripts.gpu_kit.refit REPORT`."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
from scipy.optimize import least_squares

from hlocc.support.frozen import frozen
from hlocc.tiling.cost import overlapped
from scripts.gpu_kit.cases import PASSED
from scripts.gpu_kit.journal import RESULTS, Journal, Result

RESOURCES = ("memory_us", "cache_us", "arithmetic_us", "tensor_us", "latency_us")
CONSTANTS = {  # What to change in `cost.py` or `target.py` when a resource's time is to be scaled.
    "memory_us": "divide Target.bytes_per_us",
    "cache_us": "divide L2_SPEEDUP and TILE_L2_SPEEDUP",
    "arithmetic_us": "divide Target.scalar_flops_per_us",
    "tensor_us": "divide Target.tensor_flops_per_us",
    "latency_us": "multiply LOAD_LATENCY_US and DEPENDENT_INSTRUCTION_US",
}
WORST_SHOWN = 10


@frozen
class Sample:
    name: str
    estimate: Mapping[str, Any]  # The fields of `cost.Estimate`, and the overhead of a launch that its `us` includes.
    us: float  # As measured.


@frozen
class Fit:
    launch_us: float
    scales: Mapping[str, float]  # By which each resource's time is to be multiplied.

    def predict(self, estimate: Mapping[str, Any]) -> float:
        """What else the model puts into a launch, such as the crowding of its parts, keeps its share of the time."""
        before = combined(estimate)
        after = combined({name: self.scales[name] * estimate[name] for name in RESOURCES})
        return float(self.launch_us + (before and (estimate["us"] - estimate["launch_us"]) * after / before))


def combined(times: Mapping[str, Any]) -> float:
    """As `cost.price` combines the resources of a kernel of one part."""
    *throughputs, latency = (times[name] for name in RESOURCES)
    return overlapped([overlapped(throughputs), latency])


def samples_of(results: Iterable[Result]) -> list[Sample]:
    """Launches with the same estimate count once, so that a model's many layers do not outvote the rest."""
    alike = defaultdict(list)
    for result in results:
        for launch in result.figures.get("launches", []):
            if "estimate" in launch and launch["us"] > 0:
                sample = Sample(f"{result.case}/{launch['name']}", launch["estimate"], launch["us"])
                alike[tuple(sample.estimate[name] for name in ("us", *RESOURCES))].append(sample)
    return [Sample(same[0].name, same[0].estimate, statistics.median(s.us for s in same)) for same in alike.values()]


def fit(samples: Sequence[Sample]) -> Fit:
    """By least squares on the relative error. A resource that no launch uses keeps the scale 1."""

    def candidate(logarithms: Any) -> Fit:
        launch_us, *scales = np.exp(logarithms).tolist()
        return Fit(launch_us, dict(zip(RESOURCES, scales)))

    def errors(logarithms: Any) -> list[float]:
        guess = candidate(logarithms)
        return [guess.predict(sample.estimate) / sample.us - 1 for sample in samples]

    start = np.log([samples[0].estimate["launch_us"], *[1] * len(RESOURCES)])
    return candidate(least_squares(errors, start, method="dogbox").x)


def describe(samples: Sequence[Sample]) -> list[str]:
    found = fit(samples)
    lines = [f"launch overhead: {found.launch_us:.2f} us, from {samples[0].estimate['launch_us']:.2f}"]
    for name in RESOURCES:
        leading = sum(max(RESOURCES, key=sample.estimate.__getitem__) == name for sample in samples)
        scale = f"times {found.scales[name]:.3f} (the largest term of {leading} launches)"
        lines.append(f"{name}: {scale}; {CONSTANTS[name]} by that")
    measured = np.array([sample.us for sample in samples])
    before = np.array([sample.estimate["us"] for sample in samples]) / measured - 1
    after = np.array([found.predict(sample.estimate) for sample in samples]) / measured - 1
    for when, errors in (("before", before), ("after", after)):
        root_mean_square, median = np.sqrt(np.mean(errors**2)), np.median(abs(errors))
        lines.append(f"relative error {when}: {root_mean_square:.1%} root mean square, {median:.1%} median")
    lines.append("worst after the fit:")
    for i in np.argsort(-abs(after))[:WORST_SHOWN]:
        lines.append(f"  {after[i]:+6.0%} of {samples[i].us:,.1f} us: {samples[i].name}")
    return lines


@click.command()
@click.argument("report", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(report: Path) -> None:
    """Fit an overhead for each launch, and a scale for each resource's time, to each GPU's times in REPORT."""
    by_gpu = defaultdict(list)
    for result in Journal(report).results.values():
        if result.status == PASSED and "launches" in result.figures:
            by_gpu[f"{result.gpu}{', a rehearsal whose times mean nothing' * result.rehearsal}"].append(result)
    if not by_gpu:
        raise click.ClickException(f"{report / RESULTS} has no timed case that passed")
    for gpu, results in by_gpu.items():
        samples = samples_of(results)
        click.echo(f"{len(samples)} distinct launches on {gpu}")
        click.echo("\n".join(describe(samples)) if len(samples) > len(RESOURCES) else "That is too few to fit.")


if __name__ == "__main__":
    main()
