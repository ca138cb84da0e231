"""The one background thread, which keeps deferred work off the application's threads."""

import contextlib
import queue
import threading
from collections.abc import Callable


class Worker:
    def __init__(self, job: Callable[[], object]) -> None:
        self.started = False
        self._job = job
        self._start_once = threading.Lock()
        self._signals: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def start(self) -> bool:
        """True for the one caller that starts it."""
        self.started = True
        if is_first := self._start_once.acquire(blocking=False):
            # Where no thread can be had, the work is done at each collection or when it piles up.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._run, name="llm-otel", daemon=True).start()
        return is_first

    def wake(self) -> None:
        """Safe inside the garbage collector: this queue, unlike an Event, is reentrant."""
        if self._signals.empty():
            self._signals.put(True)

    def stop(self) -> None:
        self._signals.put(False)

    def _run(self) -> None:
        while self._signals.get():
            self._job()
