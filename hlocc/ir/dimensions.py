"""Reasoning about lists of dimensions."""

from collections.abc import Iterable, Iterator, Sequence

from hlocc.ir.attrs import Ints


def squeezed(dims: Iterable[int]) -> Ints:
    """The sizes other than 1."""
    return tuple(size for size in dims if size != 1)


def without_units(dimensions: Iterable[int], dims: Ints) -> Ints:
    """The numbers that some dimensions of an array have once those of size 1 are dropped."""
    return tuple(len(squeezed(dims[:d])) for d in dimensions if dims[d] != 1)


def others(rank: int, dimensions: Sequence[int]) -> Ints:
    return tuple(d for d in range(rank) if d not in dimensions)


def is_rising(dimensions: Sequence[int]) -> bool:
    return list(dimensions) == sorted(dimensions)


def places(dimensions: Sequence[int]) -> Ints:
    """The place of each dimension in rising order."""
    return tuple(sorted(dimensions).index(d) for d in dimensions)


def inverse(order: Sequence[int]) -> Ints:
    return tuple(order.index(d) for d in range(len(order)))


def reshape_groups(old: Ints, new: Ints) -> Iterator[tuple[list[int], list[int]]]:
    """The smallest runs of dimensions that a reshape turns into each other, leaving out those of size 1."""
    remaining = (d for d, size in enumerate(new) if size != 1)
    sources: list[int] = []
    targets: list[int] = []
    old_size = new_size = 1
    for d, size in enumerate(old):
        if size == 1:
            continue
        sources.append(d)
        old_size *= size
        while new_size < old_size:
            targets.append(next(remaining))
            new_size *= new[targets[-1]]
        if new_size == old_size:
            yield sources, targets
            sources, targets = [], []
