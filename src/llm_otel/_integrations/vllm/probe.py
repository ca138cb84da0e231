"""Runs inside an engine core, wherever that is, and keeps its board up to date."""

import time
from collections.abc import Callable
from typing import Any

from llm_otel._core.guard import guarded, logger, report
from llm_otel._core.patching import tap
from llm_otel._integrations.vllm.board import UNMEASURED, Board
from llm_otel._integrations.vllm.events import Event

# Fragmentation costs time for each running request, so past a few it is put off in proportion.
_ALWAYS_SURVEYED = 4
_SURVEY_INTERVAL = 0.0005  # seconds for each further request


def run_probed(run: Callable[..., object], board: Board, /, *args: Any, **kwargs: Any) -> object:
    """The target of an engine core's process. It pickles, so it reaches a spawned one."""
    _probe_once_built(board)
    return run(*args, **kwargs)


@guarded
def _probe_once_built(board: Board) -> None:
    from vllm.v1.engine.core import EngineCore

    tap(EngineCore, "__init__", lambda _result, core, *_args, **_kwargs: probe(core, board))


@guarded
def probe(core: Any, board: Board) -> None:
    scheduler = core.scheduler
    missing = []
    tap(scheduler, "shutdown", lambda *_: setattr(board.stopped, "value", True))
    for part in (_Load, _KvMemory, _Fragmentation, _Batches, _Counts, _Evictions, _Admissions):
        try:
            part(scheduler, board).attach()
        except Exception:
            missing.append(part.reports)
    if missing:
        logger.warning(
            "llm_otel: this version of vLLM lacks hooks, so these are absent: %s.",
            "; ".join(missing),
        )


class _Part:
    """One kind of reading. If it fails, its figures are withdrawn and the others carry on."""

    reports: str
    figures: tuple[str, ...] = ()

    def __init__(self, scheduler: Any, board: Board) -> None:
        self.scheduler, self.board = scheduler, board
        self._failed = False

    def attach(self) -> None:
        raise NotImplementedError

    def after(self, owner: object, method: str, read: Callable[[Any], None]) -> None:
        """Have `read` see each result of the method."""

        def observe(result: Any, *_args: Any, **_kwargs: Any) -> None:
            if not self._failed:
                try:
                    read(result)
                except Exception as fault:
                    self.withdraw()
                    report(fault, f"reading vLLM's {self.reports}")

        if not tap(owner, method, observe):
            self.withdraw()
            raise AttributeError(method)

    def withdraw(self) -> None:
        self._failed = True
        for name in self.figures:
            setattr(self.board.figures, name, UNMEASURED)


class _Load(_Part):
    reports = "running and waiting requests, and KV-cache utilisation"
    figures = ("running", "waiting", "utilization")

    def attach(self) -> None:
        self._read(None)
        # Blocks are taken in scheduling, and given back at the end of a step or by an abort.
        for method in ("schedule", "update_from_output", "finish_requests"):
            self.after(self.scheduler, method, self._read)
        self.after(self.scheduler, "add_request", self._arrived)

    def _read(self, _result: object) -> None:
        running, waiting = self.scheduler.get_request_counts()
        self.board.show_load(running, waiting, self.scheduler.get_kv_cache_usage())

    def _arrived(self, _result: object) -> None:
        # No peak yet: every request waits for an instant, until the scheduler next looks.
        self.board.figures.waiting = self.scheduler.get_request_counts()[1]


class _KvMemory(_Part):
    reports = "KV-cache memory"

    def attach(self) -> None:
        cache = self.scheduler.kv_cache_config
        workers_a_stage = self.scheduler.vllm_config.parallel_config.tensor_parallel_size
        block = workers_a_stage * sum(stage.bytes_per_block for stage in cache.pipeline_stages)
        if block:  # One block is vLLM's placeholder, which its utilisation leaves out too.
            self.board.figures.capacity = block * (cache.num_blocks - 1)


class _Fragmentation(_Part):
    reports = "fragmentation"
    figures = ("fragmentation",)

    def attach(self) -> None:
        cache = self.scheduler.kv_cache_manager
        managers = cache.coordinator.single_type_managers
        # Under any other kind of attention, computed tokens do not say which slots are live.
        if [type(manager).__name__ for manager in managers] == ["FullAttentionManager"]:
            self._manager, self._pool = managers[0], cache.block_pool
            self._surveyed_at = 0.0
            self._survey(None)
            self.after(self.scheduler, "update_from_output", self._survey)
            self.after(self.scheduler, "finish_requests", self._survey)

    def _survey(self, _result: object) -> None:
        running, now = self.scheduler.running, time.monotonic()
        if now - self._surveyed_at < _SURVEY_INTERVAL * (len(running) - _ALWAYS_SURVEYED):
            return
        self._surveyed_at = now
        blocks, size = self._manager.req_to_blocks, self._manager.block_size
        # Only full blocks are shared, so no empty slot is counted twice.
        empty = sum(
            len(blocks.get(r.request_id, ())) * size - r.num_computed_tokens for r in running
        )
        slots = (self._pool.num_gpu_blocks - 1 - self._pool.get_num_free_blocks()) * size
        self.board.figures.fragmentation = empty / slots if slots else 0.0


class _Batches(_Part):
    reports = "batch size"

    def attach(self) -> None:
        self.after(self.scheduler, "schedule", self._read)

    def _read(self, step: Any) -> None:
        if size := len(step.num_scheduled_tokens):
            self.board.steps_by_batch_size[size] += 1


class _Counts(_Part):
    reports = "preemptions and prefix hits"
    figures = ("preemptions", "prefix_queries", "prefix_hits")

    def attach(self) -> None:
        if self.scheduler.collect_stats:
            self.board.begin_counts()
            self.after(self.scheduler, "make_stats", self.board.count)


class _Evictions(_Part):
    reports = "evictions"
    figures = ("evictions",)

    def attach(self) -> None:
        pool = self.scheduler.kv_cache_manager.block_pool
        self.after(pool, "_maybe_evict_cached_block", self._read)
        self.board.figures.evictions = 0

    def _read(self, evicted: bool) -> None:
        if evicted:
            self.board.figures.evictions += 1


class _Admissions(_Part):
    """vLLM tells when a request was scheduled only with its first token, which may never come."""

    reports = "queue time of requests that end before their first token"

    def attach(self) -> None:
        if self.scheduler.collect_stats:
            self.after(self.scheduler, "schedule", self._read)
            self.board.admissions.value = 0

    def withdraw(self) -> None:
        super().withdraw()
        self.board.admissions.value = -1

    def _read(self, step: Any) -> None:
        for new in step.scheduled_new_reqs:
            events = self.scheduler.requests[new.req_id].events
            if [event.type for event in events] == [Event.QUEUED, Event.SCHEDULED]:
                self.board.admit(new.req_id, events[1].timestamp - events[0].timestamp)
