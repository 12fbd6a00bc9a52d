"""What the user supplies to a run besides its arrays: a seed, feeds and handlers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import field
from numbers import Integral
from typing import Any

from hlocc.diagnostics import InputError
from hlocc.ir.attrs import Array
from hlocc.program.signature import ArraySpec, checked_array
from hlocc.reference.host_routines import HANDLERS
from hlocc.support.frozen import frozen

Handler = Callable[..., Any]  # From a custom call's operands to its result, or a list of its results.
Outfeed = Callable[[list[Array]], object]


@frozen
class Host:
    seed: int = 0
    infeed: Iterator[Any] | None = None  # One array for each that an infeed produces.
    outfeed: Outfeed | None = None
    custom_calls: Mapping[str, Handler] = field(default_factory=dict)

    @staticmethod
    def of(
        seed: int, infeed: Iterable[Any] | None, outfeed: Outfeed | None, custom_calls: Mapping[str, Handler] | None
    ) -> "Host":
        if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**64:
            raise InputError(f"the seed must be an integer from 0 to 2**64 - 1, not {seed!r}")
        if not isinstance(infeed, Iterable | None):
            raise InputError("infeed must be an iterable of arrays")
        if not isinstance(custom_calls, Mapping | None):
            raise InputError("custom_calls must be a dict from target to function")
        return Host(int(seed), None if infeed is None else iter(infeed), outfeed, custom_calls or {})

    def fed(self) -> Iterator[Any]:
        """What is left of the infeed."""
        while (array := _call("the infeed", next, self.infeed or iter(()), None)) is not None:
            yield array

    def take(self, specs: Sequence[ArraySpec]) -> list[Array]:
        """The next arrays of the infeed."""
        arrays = []
        for spec in specs:
            array = next(self.fed(), None)
            if array is None:
                raise InputError(f"the infeed has run out of data: '{spec.name}' needs {spec}")
            arrays.append(checked_array(array, spec, "the infeed's next array"))
        return arrays

    def give(self, arrays: list[Array]) -> None:
        if self.outfeed is not None:
            _call("the outfeed callback", self.outfeed, arrays)

    def handles(self, target: str) -> bool:
        return target in self.custom_calls or target in HANDLERS

    def handle(self, target: str, *operands: Array) -> list[Any]:
        handler = self.custom_calls[target] if target in self.custom_calls else HANDLERS[target]
        returned = _call(f"the handler of '{target}'", handler, *operands)
        if isinstance(returned, list | tuple):
            return list(returned)
        return [] if returned is None else [returned]


def _call(role: str, function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raise InputError(f"{role} raised {type(error).__name__}: {error}") from error
