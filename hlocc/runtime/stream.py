"""A device's work, done in order while the caller goes on."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from hlocc.diagnostics import DeviceError
from hlocc.runtime.buffers import Buffer, Pool
from hlocc.runtime.device import Device
from hlocc.runtime.gpu import as_gpu

MOST_WAITING = 32  # A caller that is this far ahead should wait, since what is queued holds memory.


class Event:
    """The end of a piece of work. A `Future` would add a sixth to the cost of a small call."""

    __slots__ = ("_listeners", "error", "is_done")
    _lock = threading.Lock()

    def __init__(self) -> None:
        self._listeners: list[Callable[[BaseException | None], object]] = []
        self.error: BaseException | None = None
        self.is_done = False

    def finish(self, error: BaseException | None = None) -> None:
        with self._lock:
            self.error, self.is_done = error, True
        for listener in self._listeners:
            listener(error)

    def when_done(self, listener: Callable[[BaseException | None], object]) -> None:
        with self._lock:
            if not self.is_done:
                self._listeners.append(listener)
                return
        listener(self.error)

    def wait(self, seconds: float | None = None) -> bool:
        """Returns whether it is done."""
        done = threading.Lock()  # Ctrl-C can leave a `threading.Event` locked, and the stream would hang on that.
        done.acquire()
        self.when_done(lambda _: done.release())
        return done.acquire(timeout=-1 if seconds is None else seconds)

    def check(self) -> None:
        """Wait, and raise the work's failure."""
        self.wait()
        if self.error:
            raise self.error


class Stream:
    """A thread does the work: it waits where a run needs the host, and it is where the simulator computes.

    An event is done when the device has been asked for that work, and so after any callbacks.
    """

    def __init__(self, device: Device) -> None:
        self.device, self.pool = device, Pool(device)
        self._has_own_queue = as_gpu(device) is not None
        self._waiting: deque[tuple[Callable[[], None], Sequence[Buffer], Event]] = (
            deque()
        )  # The first may be under way.
        self._wakings: SimpleQueue[bool] = SimpleQueue()
        self._turn = threading.RLock()
        self._is_interrupted = self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name="hlocc stream", daemon=True)
        self._thread.start()

    @property
    def is_current(self) -> bool:
        """Whether the caller is a callback of this stream's."""
        return threading.get_ident() == self._thread.ident

    def submit(self, work: Callable[[], None], fills: Sequence[Buffer] = (), *, never_waits: bool = False) -> Event:
        """If the work fails, its error goes into the buffers that it `fills`.

        What a GPU queues by itself needs no thread. A callback's work cannot wait its turn, nor can that at exit.
        """
        needs_no_thread = (never_waits and self._has_own_queue and not self._waiting) or self.is_current
        if not ((needs_no_thread or self._is_closed) and self._turn.acquire(blocking=self._is_closed)):
            return self.queue(work, fills)
        try:
            error = _attempt(work, fills)
        finally:
            self._turn.release()
        if error and not isinstance(error, Exception):
            raise error
        (event := Event()).finish(error)
        return event

    def queue(self, work: Callable[[], None], fills: Sequence[Buffer] = ()) -> Event:
        """It comes after all that is queued, whoever asks."""
        self._waiting.append((work, fills, event := Event()))
        self._wakings.put(True)
        return event

    def make_room(self, seconds: float) -> bool:
        """Wait, at most so long, until the queue is short. Returns whether it is."""
        if len(self._waiting) <= MOST_WAITING or self.is_current:
            return True
        halfway = [event for _, _, event in self._waiting.copy()][: MOST_WAITING // 2]
        return not halfway or halfway[-1].wait(seconds)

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
            with self._turn:
                error = _attempt(*self._waiting[0][:2])
            self._waiting.popleft()[2].finish(error)
            del error  # Its traceback holds buffers.


def _attempt(work: Callable[[], None], fills: Sequence[Buffer]) -> BaseException | None:
    try:
        work()
    except BaseException as error:  # A callback may even exit.
        for buffer in fills:
            buffer.error = error
        return error
    return None
