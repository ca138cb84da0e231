"""The timing maths of a stream: TTFT, ITL and TPOT, with a slow caller told apart.

While a stream is read, each chunk only adds a line to a log. The maths runs over many lines at
once, where it costs a fraction of what it would between two chunks, with the caches gone cold.
"""

from collections.abc import Callable
from enum import Enum, auto

from llm_otel._core.request import Request

# A hold shorter than this delays nothing that matters; a read shorter than this did not block.
_INSTANT = 0.001
FOLD_AT = 128  # lines of the log, which is what keeps a long stream's memory flat


class Mark(Enum):
    """What a chunk holds for one choice."""

    OUTPUT = auto()
    SUMMARY = auto()  # of reasoning: output for TTFT and ITL, but not for TPOT
    THINKING = auto()  # starts now, and is left out of TPOT until the next output
    USAGE = auto()  # a token count, which covers the outputs up to here


# Marks with their choices' indexes. A bare index is short for one output of that choice.
Marks = int | tuple[tuple[Mark, int], ...]
# When a chunk was asked for, when bytes last came off the connection, and when it had been parsed.
Line = tuple[float, float, float, Marks]


class _Choice:
    """A run is a stretch of a choice's outputs with no unseen reasoning in between."""

    __slots__ = ("last_at", "last_late", "run_started_at", "run_started_late")

    def __init__(self) -> None:
        self.last_at = self.run_started_at = 0.0
        self.last_late = self.run_started_late = True  # so that the first output closes no gap


class Timeline:
    def __init__(
        self, request: Request, opened_at: float, add_gaps: Callable[[Request, list[float]], object]
    ) -> None:
        self.log: list[Line] = []
        self.asked_at: float | None = None  # None while the caller holds the stream
        self.read_at = 0.0
        self.is_live = True  # Chunks arrive as they are generated, so their times mean something.
        self._request = request
        self._add_gaps = add_gaps
        self._folded_to = opened_at
        self._late = False
        self._late_chunks = 0
        self._caller_time = 0.0
        self._outputs = 0
        self._outputs_counted: int | None = None
        self._choices: dict[int, _Choice] = {}
        self._running: dict[int, _Choice] = {}
        self._gaps: list[float] = []
        self._ttft: float | None = None
        self._runs = 0
        self._run_time = 0.0
        self._runs_are_true = True

    @property
    def arrived_at(self) -> float:
        """When the last chunk came, or before that, the response's headers."""
        last = self.log[-1:]
        return last[0][2] if last else self._folded_to

    def fold(self) -> None:
        """Empty the log into the running figures, and hand on the gaps."""
        log = self.log[:]
        del self.log[: len(log)]
        previous, late, caller_time = self._folded_to, self._late, 0.0
        for asked_at, read_at, now, marks in log:
            held = asked_at - previous
            caller_time += held
            previous = now
            if late or held > _INSTANT:
                # Up to the read and not to `now`, or parsing the chunk would pass for waiting.
                waited = read_at - asked_at
                late = (late and waited < _INSTANT) or (held > _INSTANT and held > 9 * waited)
                self._late_chunks += late
            if type(marks) is tuple:
                for mark, index in marks:
                    self._apply(mark, index, now, late)
            else:
                self._output(marks if type(marks) is int else 0, now, late)
        self._folded_to, self._late = previous, late
        self._caller_time += caller_time
        gaps, self._gaps = self._gaps, []
        if gaps and self.is_live:
            self._request.max_itl = max(self._request.max_itl or 0.0, max(gaps))
            self._add_gaps(self._request, gaps)

    def finish(self, ended_at: float, streamed_tokens: int | None) -> None:
        """Write the figures to the request. `streamed_tokens` is what the runs carried."""
        if not self.is_live:
            return
        self.fold()
        self.is_live = False
        for index in list(self._running):
            self._end_run(index)
        request = self._request
        request.ttft = self._ttft
        request.output_chunks = self._outputs
        request.late_chunks = self._late_chunks
        last_hold = min(self.asked_at or ended_at, ended_at) - self._folded_to
        request.caller_time = self._caller_time + max(last_hold, 0.0)
        # The first chunk of each run is taken as one token, which the run's time leaves out.
        tokens = (streamed_tokens or 0) - self._runs
        count_is_whole = self._outputs_counted in (None, self._outputs)
        if count_is_whole and self._runs_are_true and self._run_time > 0 and tokens > 0:
            request.tpot = self._run_time / tokens

    def _apply(self, mark: Mark, index: int, now: float, late: bool) -> None:
        if mark is Mark.OUTPUT:
            self._output(index, now, late)
        elif mark is Mark.USAGE:
            self._outputs_counted = self._outputs
        else:
            self._end_run(index)
            if mark is Mark.SUMMARY:
                self._output(index, now, late)
                del self._running[index]

    def _output(self, index: int, now: float, late: bool) -> None:
        choice = self._running.get(index) or self._start_run(index, now, late)
        if not (late or choice.last_late):
            self._gaps.append(now - choice.last_at)
        choice.last_at = now
        choice.last_late = late
        self._outputs += 1

    def _start_run(self, index: int, now: float, late: bool) -> _Choice:
        if not (self._choices or late):
            self._ttft = now - self._request.started_at
        choice = self._running[index] = self._choices.setdefault(index, _Choice())
        choice.run_started_at, choice.run_started_late = now, late
        return choice

    def _end_run(self, index: int) -> None:
        if choice := self._running.pop(index, None):
            self._runs += 1
            self._run_time += choice.last_at - choice.run_started_at
            self._runs_are_true &= not (choice.run_started_late or choice.last_late)
