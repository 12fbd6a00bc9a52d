"""Named passes, and running a list of them."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextvars import ContextVar

from hlocc.diagnostics import CompileError, InternalError
from hlocc.ir.graph import Module
from hlocc.ir.verifier import verify
from hlocc.options import Options
from hlocc.support.frozen import frozen


@frozen
class Pass:
    name: str
    run: Callable[[Module, Options], Module]  # Returns the module that it was given if it changes nothing.
    summary: str
    is_idempotent: bool = False  # Whether it is known to leave its own result alone.


@frozen
class PassRun:
    """One run of one pass."""

    pass_: Pass
    before: Module
    after: Module
    seconds: float
    fired: Counter[str]  # How often each rule applied.

    @property
    def changed(self) -> bool:
        return self.after is not self.before


Observer = Callable[[PassRun], None]

_fired: ContextVar[Counter[str]] = ContextVar("fired")


def note_fired(rule: str) -> None:
    """Count a rule for the trace of the pass that is running."""
    _fired.get(Counter())[rule] += 1


def run_passes(
    module: Module,
    passes: Iterable[Pass],
    options: Options,
    *,
    verify_each: bool = False,
    observe: Observer | None = None,
) -> Module:
    done: set[Pass] = set()  # Those that would leave the module as it is.
    for pass_ in passes:
        step = PassRun(pass_, module, module, 0, Counter()) if pass_ in done else _run(pass_, module, options)
        if step.changed:
            done.clear()
        if pass_.is_idempotent or not step.changed:
            done.add(pass_)
        if observe:
            observe(step)
        if verify_each and step.changed:
            _verify(step)
        module = step.after
    return module


def _run(pass_: Pass, module: Module, options: Options) -> PassRun:
    fired: Counter[str] = Counter()
    outer = _fired.set(fired)
    started = time.perf_counter()
    try:
        after = pass_.run(module, options)
    finally:
        _fired.reset(outer)
    return PassRun(pass_, module, after, time.perf_counter() - started, fired)


def _verify(step: PassRun) -> None:
    try:
        verify(step.after)
    except CompileError as error:
        raise InternalError(f"the pass '{step.pass_.name}' left an invalid module:\n{error}") from error
