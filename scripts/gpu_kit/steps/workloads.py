"""The full-size workloads, timed beside XLA."""

import json
from functools import partial

from scripts.gpu_kit.cases import Case, Setting
from scripts.gpu_kit.timing import compile_file, timed_case, xla_rival


def models(setting: Setting) -> list[Case]:
    return _cases(setting, ["model"])


def kernels(setting: Setting) -> list[Case]:
    return _cases(setting, ["matmul", "kernel"])


def _cases(setting: Setting, classes: list[str]) -> list[Case]:
    folder = setting.data("workloads")
    manifest, tolerances = (json.loads((folder / f"{name}.json").read_text()) for name in ("manifest", "tolerances"))
    cases = []
    for name in (name for class_ in classes for name in manifest if manifest[name]["class"] == class_):
        path = folder / ("small" if setting.rehearsal else "full") / f"{name}.hlo"
        # The manifest's distributions are for the full size, where there are more layers and larger tables.
        inputs = path.with_suffix(".in.npz") if setting.rehearsal else manifest[name]["full_inputs"]
        rival = xla_rival(setting, "XLA", partial(compile_file, path))
        cases.append(timed_case(setting, name, path.read_text, inputs, max(tolerances[name]), rival))
    return cases
