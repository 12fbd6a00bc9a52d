"""Holds a compilation to the reference, and finds the pass or the kernel that is to blame where they differ."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from hlocc.compiler import Compilation
from hlocc.devices import open_device
from hlocc.ir.attrs import Array
from hlocc.ir.graph import Instruction, Module
from hlocc.ir.library_calls import WITH_FREE_SIGNS, library_routine
from hlocc.ir.ops import Op
from hlocc.lowering.launches import is_launch
from hlocc.options import Options
from hlocc.passes.inline import INLINE
from hlocc.passes.manager import Pass, PassRun, run_passes
from hlocc.passes.pipeline import pipeline
from hlocc.reference.values import Value
from hlocc.runtime.executor import Executor, check_runnable
from hlocc.runtime.host import Host
from hlocc.support.frozen import frozen
from hlocc.tools.check.cases import Case, Site
from hlocc.tools.check.findings import Finding
from hlocc.tools.check.locating import Departure, Test, locate
from hlocc.tools.check.nonfinite import nonfinite_findings
from hlocc.tools.check.oracle import Mismatch, Oracle
from hlocc.tools.check.shrinking import shrink
from hlocc.tools.compare import Tolerance


class _Optimised(Compilation):
    """The compilation of a module that has been through the passes already."""

    @cached_property
    def optimised(self) -> Module:
        return self.module


@frozen
class Checker:
    options: Options
    device: str
    tolerance: Tolerance | None  # None follows the module.
    progress: Callable[[str], None]

    def findings(self, case: Case) -> Iterator[Finding]:
        """The NaNs and infinities that reach a result, the first departure from the reference, and the harmless."""
        self.progress("evaluating the reference")
        made = nonfinite_findings(case)
        yield from (finding for finding in made if not finding.is_harmless)
        yield from self._departures(case)
        yield from (finding for finding in made if finding.is_harmless)

    def _departures(self, case: Case) -> Iterator[Finding]:
        oracle, steps = self._oracle(case), list[PassRun]()
        compilation = Compilation(case.module, self.options, steps.append, self.progress, verify_each=True)
        optimised = compilation.optimised
        self.progress("evaluating the optimised module")
        if oracle.mismatch(case._replace(module=optimised).evaluate()):
            yield self._blame_pass(case, oracle, steps)
        elif mismatch := oracle.mismatch(self._run(compilation, case)):
            yield self._blame_kernel(case, compilation) or self._blame_schedule(case, mismatch)

    def _blame_pass(self, case: Case, oracle: Oracle, steps: Sequence[PassRun]) -> Finding:
        self.progress("looking for the pass")
        position, mismatch = _first_wrong(case, oracle, steps)
        passes = pipeline(self.options)[: position + 1]

        def test(smaller: Case) -> Mismatch | None:
            return self._test_passes(smaller, passes)

        return self._finding(self._locate(case, mismatch, test), test, f"the pass '{passes[-1].name}'")

    def _blame_kernel(self, case: Case, compilation: Compilation) -> Finding | None:
        self.progress("running each kernel alone")
        if not (found := self._first_wrong_launch(case._replace(module=compilation.schedule.module))):
            return None
        node, operands, iterations = found.site
        launch = compilation.kernels.launches.get(node)
        culprit = (
            f"the kernel of '{compilation.schedule.names[node]}' ({launch.kernel if launch else 'a library call'})"
        )
        if node.op is Op.FUSION and (mismatch := self._test_device(body := case.calling(node.calls[0], operands))):
            found = locate(body, mismatch, self._test_device, iterations)
        return self._finding(found, self._test_device, culprit)

    def _blame_schedule(self, case: Case, mismatch: Mismatch) -> Finding:
        culprit = "the schedule or its buffers: every pass is right, and so is each kernel alone"
        return self._finding(self._locate(case, mismatch, self._test_device), self._test_device, culprit)

    def _first_wrong_launch(self, case: Case) -> Departure | None:
        """Each launch is given the reference's operands."""
        compiled: dict[Instruction, Compilation] = {}
        found: list[Departure] = []

        def launch(node: Instruction, operands: Sequence[Value], value: Value, iterations: tuple[int, ...]) -> None:
            if found or node not in launches:
                return
            alone = case.alone(node, operands)
            compilation = compiled.setdefault(node, _Optimised(alone.module, self.options))
            if mismatch := self._oracle(alone).mismatch(self._run(compilation, alone)):
                found.append(Departure(Site(node, operands, iterations), mismatch, alone))

        launches = {
            node
            for computation in case.module.computations
            for node in computation.instructions
            if node.op in (Op.FUSION, Op.FFT, Op.CUSTOM_CALL) and is_launch(node) and not node.has_effect
            if library_routine(node) not in WITH_FREE_SIGNS
        }
        case.evaluate(launch)
        return found[0] if found else None

    def _locate(self, case: Case, mismatch: Mismatch, test: Test) -> Departure:
        self.progress("looking for the instruction")
        inlined = case._replace(module=INLINE.run(case.module, self.options))  # A fault may span a call.
        if not self._oracle(case).mismatch(inlined.evaluate()) and (still := test(inlined)):
            return locate(inlined, still, test)
        return locate(case, mismatch, test)

    def _finding(self, departure: Departure, test: Test, culprit: str) -> Finding:
        site, mismatch, case = departure
        is_own = mismatch.result < len(site.node.shape.arrays())
        values = mismatch.text if is_own else f"an earlier value changes: {mismatch.text}"
        at = mismatch.at if is_own else None
        return Finding(site, "departs from the reference", values, at, lambda: shrink(case, test), culprit)

    def _test_passes(self, case: Case, passes: Sequence[Pass]) -> Mismatch | None:
        """How the case goes wrong, if that is in a run of the last of these passes."""
        oracle, steps = self._oracle(case), list[PassRun]()
        module = run_passes(case.module, passes, self.options, observe=steps.append)
        if not oracle.mismatch(case._replace(module=module).evaluate()):
            return None
        position, mismatch = _first_wrong(case, oracle, steps)
        return mismatch if passes[position] is passes[-1] else None

    def _test_device(self, case: Case) -> Mismatch | None:
        return self._oracle(case).mismatch(self._run(Compilation(case.module, self.options), case))

    def _oracle(self, case: Case) -> Oracle:
        return Oracle(case, self.options, self.tolerance)

    def _run(self, compilation: Compilation, case: Case) -> list[Array]:
        outfed: list[Array] = []
        executable, host = compilation.executable, Host.of(case.seed, case.infeed, outfed.extend, None)
        check_runnable(executable, host)
        with Executor(executable, open_device(self.device), self._running) as executor:
            return executor.run(case.arrays, host) + outfed

    def _running(self, done: int, total: int) -> None:
        self.progress(f"running, {done:,} of {total:,}")


def _first_wrong(case: Case, oracle: Oracle, steps: Sequence[PassRun]) -> tuple[int, Mismatch]:
    """The position of the step that spoils the results. They must be wrong after the last."""

    def mismatch_after(position: int) -> Mismatch | None:
        return oracle.mismatch(case._replace(module=steps[position].after).evaluate())

    changes = [position for position, step in enumerate(steps) if step.changed]
    position = changes[bisect_left(changes, True, hi=len(changes) - 1, key=lambda i: mismatch_after(i) is not None)]
    mismatch = mismatch_after(position)
    assert mismatch
    return position, mismatch
