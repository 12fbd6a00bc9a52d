"""Compiles random modules, and checks the optimised HLO and the simulated PTX against the module as written.

python -m tests.fuzz.modules --minutes 20
python -m tests.fuzz.modules --seed 1234 --count 1
"""

import argparse
import contextlib
import itertools
import random
import re
import sys
import time
import traceback
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import hlocc
from hlocc.compiler import Compilation
from hlocc.ir.printer import format_module
from hlocc.lowering.launches import kernel_fusions
from hlocc.options import Options
from hlocc.passes.pipeline import OPTIMISING
from hlocc.reference.evaluator import evaluate
from hlocc.target import find_target
from hlocc.tiling.plan import plan_alike
from hlocc.tiling.products.tiles import ranked_tiles
from hlocc.tiling.tuning import products_of
from hlocc.tools.check.shrinking import shrink
from tests.fuzz import bounds, products
from tests.fuzz.generator import generate
from tests.support import graph_of


class Finding(NamedTuple):
    kind: str  # The same for findings that are likely to have one cause.
    detail: str


def options_for(seed):
    chooser = random.Random(f"options {seed}")
    options = Options(find_target(chooser.choice(["sm_80", "sm_90a"])), cache=False)
    names = sorted({pass_.name for pass_ in OPTIMISING})
    disabled = chooser.sample(names, chooser.choice([1, 2, len(names)])) if chooser.random() < 0.25 else ()
    options = replace(options, disabled_passes=tuple(disabled), deterministic=chooser.random() < 0.1)
    if chooser.random() < 0.5:
        return replace(options, target=options.target.with_multiprocessors(chooser.choice([1, 2, 8])))
    return options


def product_trial(seed):
    """A composition of products, on so few multiprocessors that a block has several tiles, and with any tiling."""
    chooser, case = random.Random(f"tilings {seed}"), products.generate(seed)
    target = find_target(chooser.choice(["sm_80", "sm_90a", "sm_90a", "sm_90a"]))
    options = Options(target.with_multiprocessors(chooser.choice([1, 2, 3])), cache=False)
    forced = []
    with contextlib.suppress(Exception):  # `check` will meet it again.
        for fusion in kernel_fusions(Compilation(case.module, options).schedule):
            for tiling in products_of(plan_alike(fusion, options).schedule):
                candidates = ranked_tiles(tiling.problem, options.target)
                by_tma = [tiles for tiles in candidates if tiles.by_tma and chooser.random() < 0.3]
                forced.append((str(tiling.problem), str(chooser.choice(by_tma or candidates))))
    return case, replace(options, tiles=tuple(forced))


def trial(seed):
    return product_trial(seed) if seed % 3 == 0 else (generate(seed), options_for(seed))


def allowed_results(case):
    entry, arrays = case.module.entry, iter(case.arrays)

    def given(shape):
        return tuple(map(given, shape.elements)) if shape.is_tuple else bounds.Bounds.exactly(next(arrays))

    return bounds.leaves(bounds.run(entry, [given(parameter.shape) for parameter in entry.parameters])[entry.root])


def check(case, options):
    """The first stage that goes wrong, if any does. Each starts from printed text, as a user's would."""
    allowed, stage = allowed_results(case), "parsing"
    try:
        compilation = Compilation(graph_of(format_module(case.module)), options, verify_each=True)
        stages = {
            "reference": lambda: evaluate(compilation.module, case.arrays),
            "optimised": lambda: evaluate(graph_of(format_module(compilation.hlo())), case.arrays),
            "simulated": lambda: hlocc.load(compilation.emit("program")).run(case.arrays, "sim", sanitize=True),
        }
        for stage, results in stages.items():
            if mismatch := _mismatch(results(), allowed):
                return Finding(f"{stage}: wrong result", mismatch)
    except Exception as error:
        return Finding(f"{stage}: {_origin(error)}", str(error))
    return None


def _origin(error):
    while error.__cause__:
        error = error.__cause__
    frame = traceback.extract_tb(error.__traceback__)[-1]
    about = re.match(r"'[a-z-]+'", getattr(error, "message", "")) or [getattr(error, "kind", "")]
    return f"{type(error).__name__} in {Path(frame.filename).name}, {frame.name} {about[0]}".strip()


def _mismatch(results, allowed):
    for n, (got, want) in enumerate(zip(results, allowed, strict=True)):
        if (got.dtype, got.shape) != (want.low.dtype, want.low.shape):
            return f"result {n} is {got.dtype}{got.shape}, not {want.low.dtype}{want.low.shape}"
        if len(wrong := np.argwhere(~want.allows(got))):
            at = tuple(wrong[0].tolist())
            span = repr(want.low[at]) if want.known[at] else f"from {want.low[at]!r} to {want.high[at]!r}"
            return f"result {n}: {len(wrong)} of {got.size} are wrong; at {at} is {got[at]!r}, not {span}"
    return None


def report(seed, case, options, finding):
    """The seed, the flags, and the smallest module found that fails in the same way."""
    case = shrink(case, lambda smaller: (found := check(smaller, options)) and found.kind == finding.kind)
    finding = check(case, options) or finding
    flags = [f"--arch {options.target.arch}", *(f"--disable-pass {name}" for name in options.disabled_passes)]
    flags += ["--deterministic"] * options.deterministic + [f"on {options.target.multiprocessors} multiprocessors"]
    flags += [f"in '{tiles}'" for _, tiles in options.tiles]
    return f"seed {seed} ({' '.join(flags)}): {finding.kind}\n{finding.detail}\n\n{format_module(case.module)}"


def tightness(case):
    """How many elements of the results must match exactly, lie in an interval, or may be anything."""
    counts = Counter()
    for x in allowed_results(case):
        counts.update(exact=int(x.known.sum()), bounded=int((~x.known & ~x.free).sum()), free=int(x.free.sum()))
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=1, help="of wall-clock time")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="the first; random by default")
    parser.add_argument("--count", type=int, help="stop after this many modules")
    arguments = parser.parse_args()
    deadline = time.monotonic() + 60 * arguments.minutes
    seeds, findings, elements = [], {}, Counter()
    for seed in itertools.islice(itertools.count(arguments.seed), arguments.count):
        if time.monotonic() > deadline:
            break
        seeds.append(seed)
        case, options = trial(seed)
        elements += tightness(case)
        if finding := check(case, options):
            if finding.kind not in findings or finding.kind.endswith("wrong result"):
                print(f"shrinking seed {seed}", flush=True)  # So that it is known even if that is cut short.
                print(report(seed, case, options, finding), flush=True)
            findings.setdefault(finding.kind, []).append(seed)
    shares = ", ".join(f"{count / elements.total():.1%} {name}" for name, count in sorted(elements.items()))
    print(f"{len(seeds)} modules from seed {arguments.seed}; of their results' elements, {shares}")
    for kind, failed in findings.items():
        print(f"{kind}: seeds {', '.join(map(str, failed))}")
    return int(bool(findings))


if __name__ == "__main__":
    sys.exit(main())
