"""Connected components, where two items are joined if they use the same thing."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T")


def grouped_by_use(items: Iterable[T], uses: Callable[[T], Iterable[Hashable]]) -> list[list[T]]:
    """Groups that use nothing in common, in the order of their last items."""
    groups: list[tuple[set[Hashable], list[T]]] = []
    for item in items:
        used, members = set(uses(item)), [item]
        for other in [group for group in groups if not used.isdisjoint(group[0])]:
            groups.remove(other)
            used, members = used | other[0], other[1] + members
        groups.append((used, members))
    return [members for _, members in groups]
