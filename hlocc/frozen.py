"""`frozen`: as a frozen dataclass with slots, but quicker to define and to make.

Frozen dataclasses took a third of hlocc's time to start, and a tenth of its time to compile. A record's fields are
kept from changing by the type checker, and not at run time.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform, overload

T = TypeVar("T")


@overload
def frozen(cls: type[T], /) -> type[T]: ...
@overload
def frozen(*, eq: bool = True, slots: bool = True) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: Any = None, /, *, eq: bool = True, slots: bool = True) -> Any:
    """Without `eq`, a record equals only itself. `cached_property` needs one without `slots`."""
    if cls is None:
        return lambda cls: _define(cls, eq, slots)
    return _define(cls, eq, slots)


def _define(cls: Any, eq: bool, slots: bool) -> Any:
    cls.__doc__ = cls.__doc__ or cls.__name__  # Else `dataclass` works one out.
    cls = dataclass(cls, repr=False, eq=False, slots=slots)
    values = attrgetter("__class__", *(each.name for each in fields(cls)))
    methods: dict[str, object] = {"__repr__": _text}
    if eq:
        methods["__eq__"] = lambda a, b: a is b or (a.__class__ is b.__class__ and values(a) == values(b))
        methods["__hash__"] = lambda a: hash(values(a))
    for name in methods.keys() - vars(cls).keys():
        setattr(cls, name, methods[name])
    return cls


def _text(instance: Any) -> str:
    shown = (f"{each.name}={getattr(instance, each.name)!r}" for each in fields(instance) if each.repr)
    return f"{type(instance).__name__}({', '.join(shown)})"
