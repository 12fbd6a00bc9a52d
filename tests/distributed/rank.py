"""One rank of a job that runs every case and compares it with the reference. Rank 0 prints a line for each case.

mpiexec -n 4 python -m tests.distributed.rank sim|cuda|stand-in
"""

import json
import sys
import traceback
from contextlib import nullcontext
from functools import cached_property

import numpy as np

import hlocc
from hlocc.compiler import Compilation
from hlocc.devices import default_arch
from hlocc.options import Options
from hlocc.passes.legalise.collectives import LOCALISE_COLLECTIVES
from hlocc.passes.manager import run_passes
from hlocc.passes.pipeline import pipeline
from hlocc.program.signature import parameter_specs
from hlocc.reference.evaluator import evaluate_ranks
from hlocc.runtime.collectives.job import join_job
from hlocc.target import find_target
from tests.distributed.cases import cases
from tests.support import graph_of


class KeepingCollectives(Compilation):
    """So that a job of one rank calls NCCL too."""

    @cached_property
    def optimised(self):
        passes = [pass_ for pass_ in pipeline(self.options) if pass_ is not LOCALISE_COLLECTIVES]
        return run_passes(self.module, passes, self.options, verify_each=True)


def inputs(module, rank):
    generator = np.random.default_rng(rank)

    def draw(spec):
        highest = 2 if spec.dtype.bits == 1 else 1000 if str(spec.dtype) == "s32" else 8
        return generator.integers(highest, size=spec.dims).astype(np.int32).astype(spec.dtype.numpy)

    return [draw(spec) for spec in parameter_specs(module)]


def compiled(case):
    options = Options(find_target(default_arch()), **case.options)
    return KeepingCollectives(graph_of(case.text), options).emit("program")


def wrong_results(case, program, device, job):
    module = graph_of(case.text)
    everyone = [inputs(module, rank) for rank in range(job.size)]
    wanted = evaluate_ranks(module, everyone)[job.rank]
    with hlocc.load(program).open(device, sanitize=device == "sim") as run:
        runs = [run(everyone[job.rank]) for _ in range(2)]  # The second replays recordings.
    pairs = (pair for results in runs for pair in enumerate(zip(results, wanted, strict=True)))
    return sorted({number for number, (got, want) in pairs if not np.array_equal(got, want)})


def main(device, job):
    if device == "stand-in":
        from tests.distributed.nccl import standing_in

        surroundings, device = standing_in(job), "cuda"
    else:
        surroundings = nullcontext()
    with surroundings:
        named = cases(job.size)
        share = {name: compiled(case) for name, case in list(named.items())[job.rank :: job.size]}
        programs = {name: program for part in job.gather(share) for name, program in part.items()}
        wrong = {name: job.gather(wrong_results(case, programs[name], device, job)) for name, case in named.items()}
    passed = sum(not any(by_rank) for by_rank in wrong.values())
    if job.rank == 0:
        print(json.dumps(wrong))
        print(f"{passed} of {len(wrong)} cases right on {job.size} rank{'s' * (job.size > 1)}")
    return passed < len(wrong)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1], join_job()))
    except Exception:
        traceback.print_exc()
        join_job().abort(3)
