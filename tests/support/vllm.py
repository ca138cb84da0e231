"""Real vLLM engines, and ways to load and read them."""

import contextlib
import os
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families
from vllm import LLM, AsyncEngineArgs, SamplingParams, envs
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

import simulated_vllm

STEP = 0.01
OPTIONS = {
    "model": simulated_vllm.MODEL,
    "max_model_len": 512,
    "enforce_eager": True,
    "block_size": 16,
}
# 24 requests of 100 tokens then have to queue, and are preempted, and evict each other's blocks.
CRAMPED = {"num_gpu_blocks_override": 64, "max_num_seqs": 16}
PLACES = {
    "in-process": {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
    "forked": {"VLLM_WORKER_MULTIPROC_METHOD": "fork"},
    "spawned": {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"},
}


class Engines(contextlib.ExitStack):
    """Builds engines, and stops them when it is left."""

    def llm(self, place="forked", step_ms=STEP * 1000, **options):
        with _environment(place, step_ms):
            llm = LLM(**OPTIONS | options)
        self.callback(llm.llm_engine.engine_core.shutdown)
        return llm

    def async_llm(self, step_ms=STEP * 1000, **options):
        with _environment("forked", step_ms):
            engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**OPTIONS | options))
        self.callback(engine.shutdown)
        return engine


def _environment(place, step_ms):
    envs.disable_envs_cache()  # An in-process core turns it on.
    variables = simulated_vllm.environment(step_ms, token_ms=0) | PLACES[place]
    return mock.patch.dict(os.environ, variables)


def tokens(count, kind="CUMULATIVE", **options):
    return SamplingParams(max_tokens=count, output_kind=RequestOutputKind[kind], **options)


def prompt(length, seed=0):
    """Prompts with different seeds share no prefix."""
    return {"prompt_token_ids": [1000 + seed] * length}


def overload():
    return [prompt(40, seed) for seed in range(20)] + [prompt(40)] * 4


def step_to_the_end(engine):
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return outputs


def kill(engine):
    (process,) = engine.engine_core.resources.engine_manager.processes
    process.kill()


def prometheus_totals(page):
    totals = {}
    for family in text_string_to_metric_families(page):
        for sample in family.samples:
            totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals
