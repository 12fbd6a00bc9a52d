"""Every collective through NCCL, against the reference, with a rank on each GPU present, even if that is one."""

import itertools
import os
from functools import partial
from unittest import mock

from cuda.pathfinder import load_nvidia_dynamic_lib

from hlocc.devices import usable_gpu
from hlocc.tools.launcher import find_launcher, python_on_ranks, run_job
from scripts.gpu_kit.absence import need_packages
from scripts.gpu_kit.cases import Case, Failed, NotRun, Setting
from scripts.gpu_kit.machine import OWN_STAND_INS


def cases(setting: Setting) -> list[Case]:
    need_packages("mpi4py", "nccl", "pytest")
    if not find_launcher():
        raise NotRun("MPICH's launcher is absent")
    return [Case("nccl", partial(_run_ranks, setting.rehearsal))]


def _run_ranks(rehearsal: bool) -> None:
    if not rehearsal:
        load_nvidia_dynamic_lib("nccl")  # To tell its absence from a failure.
    gpus = list(itertools.takewhile(bool, map(usable_gpu, itertools.count())))
    arguments = ["-m", "tests.distributed.rank", "stand-in" if rehearsal else "cuda"]
    with mock.patch.dict(os.environ, {OWN_STAND_INS: "1"}):
        status = run_job(python_on_ranks(len(gpus), arguments))
    if status:
        raise Failed(f"exit status {status}: see the log")
