"""A folder of the shared test data, judged by the `score.py` beside it, which owes nothing to hlocc."""

import runpy
from argparse import Namespace
from collections.abc import Callable
from functools import cache, partial
from hashlib import sha256
from pathlib import Path

from hlocc.devices import default_arch
from scripts.gpu_kit.cases import Case, Setting


def cases(folder_name: str, setting: Setting) -> list[Case]:
    """In a fixed random order, so that a run that is cut short has a fair sample."""
    script, folder = setting.data("score.py"), setting.data(folder_name)
    names = sorted(_suite(script, folder)[1], key=lambda name: sha256(name.encode()).digest())
    return [Case(name, partial(_check, script, folder, name)) for name in names]


@cache
def _suite(script: Path, folder: Path) -> tuple[Callable[[Path, str, Namespace], None], list[str]]:
    check, names = runpy.run_path(str(script))["suite"](folder)
    return check, names


def _check(script: Path, folder: Path, name: str) -> None:
    check, _ = _suite(script, folder)
    check(folder, name, Namespace(device="cuda", arch=default_arch(), sanitize=False))
