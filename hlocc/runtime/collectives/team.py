"""Ranks that are threads of one process."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from hlocc.runtime.collectives.engine import Clique
from hlocc.runtime.device import Bytes

T = TypeVar("T")


class Team:
    """Their mail. Once a rank has failed, whoever would wait gets that failure, and the team is of no more use."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.failure: BaseException | None = None
        self._changed = threading.Condition()
        self._mail: defaultdict[Hashable, deque[Any]] = defaultdict(deque)
        self._on_failure: list[Callable[[], None]] = []

    def post(self, address: Hashable, message: object) -> None:
        with self._changed:
            self._mail[address].append(message)
            self._changed.notify_all()

    def collect(self, address: Hashable) -> Any:
        with self._changed:
            self._changed.wait_for(lambda: self._mail[address] or self.failure)
            if self.failure and not self._mail[address]:
                raise self.failure
            return self._mail[address].popleft()

    def on_failure(self, action: Callable[[], None]) -> None:
        with self._changed:
            self._on_failure.append(action)
            if self.failure:
                raise self.failure

    def fail(self, error: BaseException) -> BaseException:
        """Returns the first failure, of which the later ones are only effects."""
        with self._changed:
            failure = self.failure = self.failure or error
            actions, self._on_failure = self._on_failure, []
            self._changed.notify_all()
        for action in actions:
            action()
        return failure


class Member:
    """One rank of a team."""

    def __init__(self, team: Team, rank: int) -> None:
        self._team, self.rank, self.size = team, rank, team.size

    def gather(self, value: T) -> list[T]:
        for peer in range(self.size):
            self._team.post((self.rank, peer), value)
        return [self._team.collect((peer, self.rank)) for peer in range(self.size)]

    def split(self, clique: Clique) -> "Group | None":
        return Group(self._team, clique, self.rank) if clique.group_of(self.rank) else None

    def line_up(self) -> None:
        self.gather(None)


class Group:
    def __init__(self, team: Team, clique: Clique, rank: int) -> None:
        self._team, self._clique, self._rank, self._ranks = team, clique, rank, clique.group_of(rank)
        self.size = len(self._ranks)

    def exchange(self, sends: Sequence[tuple[int, Bytes]], receives: Sequence[tuple[int, int]]) -> list[Bytes]:
        for peer, data in sends:
            self._team.post((self._clique, self._rank, self._ranks[peer]), data)
        return [self._team.collect((self._clique, self._ranks[peer], self._rank)) for peer, _ in receives]

    def close(self) -> None:
        """It holds nothing."""
