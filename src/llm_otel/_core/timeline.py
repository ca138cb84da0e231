"""The timing maths of a stream: TTFT, ITL and TPOT, with a slow caller told apart."""

from collections.abc import Callable

from llm_otel._core.request import Request

# A hold shorter than this delays nothing that matters; a read shorter than this did not block.
_INSTANT = 0.001
# Gaps are handed on in batches of this size, so that a long stream's memory is flat.
_GAP_BATCH = 2048


class _Choice:
    """One choice's outputs. A run is a stretch of them with no unseen reasoning in between."""

    __slots__ = ("last_at", "last_late", "run_started_at")

    def __init__(self) -> None:
        self.last_at = 0.0
        self.last_late = True  # so that the first output closes no gap
        self.run_started_at: float | None = None


class Timeline:
    """Each chunk goes through `asked_at`, `read_at`, `arrive()` and, if it has any, `output()`.

    The first two are plain attributes because they are written for every chunk.
    """

    def __init__(
        self,
        request: Request,
        clock: Callable[[], float],
        add_gaps: Callable[[Request, list[float]], object] | None,
    ) -> None:
        self.clock = clock
        self.asked_at: float | None = None  # None while the caller holds the stream
        self.read_at = 0.0  # when bytes last came off the connection
        self.arrived_at = clock()  # the last chunk, or at first the response's headers
        self.outputs = 0
        self._request = request
        self._add_gaps = add_gaps
        self._late = False
        self._late_chunks = 0
        self._caller_time = 0.0
        self._choices: dict[object, _Choice] = {}
        self._gaps: list[float] = []
        self._ttft: float | None = None
        self._runs = 0
        self._run_time = 0.0
        self._runs_are_true = True

    def arrive(self, chunks: int = 1) -> None:
        asked_at = self.asked_at
        if asked_at is not None:
            self.asked_at = None
            held = asked_at - self.arrived_at
            self._caller_time += held
            if held > _INSTANT or self._late:
                # Up to the read, not the parsed chunk: parsing would pass for waiting.
                waited = self.read_at - asked_at
                backlog = self._late and waited < _INSTANT
                self._late = backlog or (held > _INSTANT and held > 9 * waited)
        if self._late:
            self._late_chunks += chunks
        self.arrived_at = self.clock()

    def output(self, index: object = 0) -> None:
        """The chunk that has just arrived has output for this choice."""
        now, late = self.arrived_at, self._late
        choice = self._choices.get(index)
        if choice is None:
            if not (self._choices or late):
                self._ttft = now - self._request.started_at
            choice = self._choices[index] = _Choice()
        if choice.run_started_at is None:
            choice.run_started_at = now
            self._runs_are_true &= not late
        if not (late or choice.last_late):
            gaps = self._gaps
            gaps.append(now - choice.last_at)
            if len(gaps) >= _GAP_BATCH:
                self._hand_on_gaps()
        choice.last_at = now
        choice.last_late = late
        self.outputs += 1

    def summary(self, index: object = 0) -> None:
        """Output that only summarises reasoning: it counts for TTFT and ITL, but not TPOT."""
        self.pause(index)
        runs_are_true = self._runs_are_true
        self.output(index)
        self._runs_are_true = runs_are_true
        self._choices[index].run_started_at = None

    def pause(self, index: object = 0) -> None:
        """Leave the time until this choice's next output out of TPOT."""
        choice = self._choices.get(index)
        if choice is not None and choice.run_started_at is not None:
            self._runs += 1
            self._run_time += choice.last_at - choice.run_started_at
            self._runs_are_true &= not choice.last_late
            choice.run_started_at = None

    def discard(self) -> None:
        """The chunks are not arriving as they are generated, so their times say nothing."""
        self._add_gaps = None

    def finish(self, ended_at: float, streamed_tokens: int | None) -> None:
        """Write the figures to the request. `streamed_tokens` is what the runs carried."""
        if self._add_gaps is None:
            return
        for index in list(self._choices):
            self.pause(index)
        self._hand_on_gaps()
        self.discard()
        request = self._request
        request.ttft = self._ttft
        request.output_chunks = self.outputs
        request.late_chunks = self._late_chunks
        last_hold = min(self.asked_at or ended_at, ended_at) - self.arrived_at
        request.caller_time = self._caller_time + max(last_hold, 0.0)
        # The first chunk of each run is taken as one token, which the run's time leaves out.
        tokens = (streamed_tokens or 0) - self._runs
        if self._runs_are_true and self._run_time > 0 and tokens > 0:
            request.tpot = self._run_time / tokens

    def _hand_on_gaps(self) -> None:
        gaps, self._gaps = self._gaps, []
        if gaps and self._add_gaps is not None:
            self._request.max_itl = max(self._request.max_itl or 0.0, max(gaps))
            self._add_gaps(self._request, gaps)
