"""A device's work, done in order while the caller goes on."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeVar

from hlocc.diagnostics import DeviceError
from hlocc.runtime.buffers import Pool
from hlocc.runtime.device import Device, as_gpu

T = TypeVar("T")

MOST_WAITING = 32  # A caller that is this far ahead should wait, since what is queued holds memory.


class Stream:
    """A thread does the work: it waits where a run needs the host, and it is where the simulator computes.

    A future is done when the device has been asked for that work, and so after any callbacks.
    """

    def __init__(self, device: Device) -> None:
        self.device, self.pool = device, Pool(device)
        self._has_own_queue = as_gpu(device) is not None
        self._waiting: deque[tuple[Callable[[], Any], Future[Any]]] = deque()  # The first may be under way.
        self._wakings: SimpleQueue[bool] = SimpleQueue()
        self._turn = threading.RLock()
        self._is_interrupted = self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name="hlocc stream", daemon=True)
        self._thread.start()

    @property
    def is_current(self) -> bool:
        """Whether the caller is a callback of this stream's."""
        return threading.get_ident() == self._thread.ident

    def submit(self, work: Callable[[], T], *, never_waits: bool = False) -> Future[T]:
        """What a GPU queues by itself needs no thread. A callback's work cannot wait its turn, nor can that at exit."""
        future: Future[T] = Future()
        needs_no_thread = (never_waits and self._has_own_queue and not self._waiting) or self.is_current
        if (needs_no_thread or self._is_closed) and self._turn.acquire(blocking=self._is_closed):
            try:
                outcome = self._attempt(work)
            finally:
                self._turn.release()
            _conclude(future, *outcome)
        else:
            self._waiting.append((work, future))
            self._wakings.put(True)
        return future

    def make_room(self, seconds: float) -> bool:
        """Wait, at most so long, until the queue is short. Returns whether it is."""
        if len(self._waiting) <= MOST_WAITING or self.is_current:
            return True
        halfway = [future for _, future in self._waiting.copy()][: MOST_WAITING // 2]
        return not wait(halfway[-1:], seconds).not_done

    def check_uninterrupted(self, *progress: int) -> None:
        if self._is_interrupted:
            raise DeviceError("the work was interrupted")

    def interrupt(self) -> None:
        """Have all work, now and later, fail soon."""
        self._is_interrupted = True
        self.device.interrupt()

    def close(self) -> None:
        """Finish what is queued, and end the thread."""
        self._wakings.put(False)
        self._thread.join()
        self._is_closed = True

    def _serve(self) -> None:
        while self._wakings.get():
            self._serve_first()

    def _serve_first(self) -> None:
        with self._turn:
            outcome = self._attempt(self._waiting[0][0])
        _conclude(self._waiting.popleft()[1], *outcome)

    def _attempt(self, work: Callable[[], Any]) -> tuple[Any, BaseException | None]:
        try:
            return work(), None
        except BaseException as error:  # A callback may even exit.
            if not isinstance(error, Exception) and not self.is_current:
                raise
            return None, error


def _conclude(future: Future[Any], result: Any, error: BaseException | None) -> None:
    if error:
        future.set_exception(error)
    else:
        future.set_result(result)
