"""Remembering answers for the length of a compilation. Their keys hold on to graphs, so they must not last longer."""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar, cast

F = TypeVar("F", bound=Callable[..., object])

MOST_ANSWERS = 1 << 16  # Of one function.

_clearers: list[Callable[[], None]] = []


def memo(function: F) -> F:
    """Callers share the answers, and so must not change them."""
    remembering = lru_cache(MOST_ANSWERS)(function)
    _clearers.append(remembering.cache_clear)
    return cast(F, remembering)


def forget_answers() -> None:
    for clear in _clearers:
        clear()
