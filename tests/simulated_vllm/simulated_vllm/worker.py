"""A worker with no weights. It recites a script, and its steps take a known time."""

import os
import time

import numpy as np
import torch
import transformers
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import (
    EMPTY_MODEL_RUNNER_OUTPUT,
    AsyncModelRunnerOutput,
    DraftTokenIds,
    LogprobsLists,
    ModelRunnerOutput,
)
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from simulated_vllm import SCRIPT


class Pending(AsyncModelRunnerOutput):
    """As on a GPU, launching a step returns at once and reading its result waits."""

    def __init__(self, output, ready_at):
        self.output, self.ready_at = output, ready_at

    def get_output(self):
        if (left := self.ready_at - time.monotonic()) > 0:
            time.sleep(left)
        return self.output

    def get_kv_connector_output(self):
        return None


class Running:
    def __init__(self, new):
        self.length, self.prompt_length = len(new.prefill_token_ids), new.prompt_len
        self.logprobs = new.sampling_params and new.sampling_params.logprobs


class SimulatedWorker(WorkerBase):
    def init_device(self):
        self.device = torch.device("cpu")
        # vLLM calls these at shutdown, and they raise without an accelerator.
        torch.accelerator.empty_cache = torch.accelerator.empty_host_cache = lambda: None
        self.requests, self.pending, self.busy_until = {}, None, 0.0
        self.step_time = float(os.environ["SIMULATED_STEP_MS"]) / 1000
        self.token_time = float(os.environ["SIMULATED_TOKEN_MS"]) / 1000
        self.is_pooling = self.model_config.runner_type == "pooling"

    def load_model(self, *, load_dummy_weights=False):
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model_config.tokenizer)
        self.script = tokenizer.encode(SCRIPT, add_special_tokens=False)

    def get_kv_cache_layer_configs(self):
        """A token takes 256 bytes: a key and a value of 64 half-precision numbers."""
        spec = AttentionSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=1,
            head_size=64,
            dtype=torch.float16,
        )
        return {"layers.0.attn": FullAttentionManager.layer_config(spec)}

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def determine_available_memory(self):
        return 64 << 20

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def get_supported_tasks(self):
        return ("embed",) if self.is_pooling else ("generate",)

    def _nothing(self, *args, **kwargs):
        return None

    initialize_from_config = reset_encoder_cache = execute_dummy_batch = probe_forward = _nothing
    get_kv_connector_handshake_metadata = update_max_model_len = _nothing

    def cpu_time(self):
        """For `collective_rpc`. The worker is in the engine core's process."""
        return time.process_time()

    def break_down(self):
        """For `collective_rpc`. The next step raises."""
        self.requests = None

    def execute_model(self, step):
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self.requests.pop(request_id, None)
        if not step.total_num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT
        cached = step.scheduled_cached_reqs
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for new in step.scheduled_new_reqs:  # which include those resumed after a preemption
            self.requests[new.req_id] = Running(new)
            computed[new.req_id] = new.num_computed_tokens
        output = ModelRunnerOutput(req_ids=list(step.num_scheduled_tokens))
        prefilled = [
            computed[request_id] + scheduled >= self.requests[request_id].length
            for request_id, scheduled in step.num_scheduled_tokens.items()
        ]
        if self.is_pooling:
            size = self.model_config.get_hidden_size()
            vector = torch.full((size,), size**-0.5)
            output.pooler_output = [vector if is_done else None for is_done in prefilled]
        else:
            self._sample(output, prefilled, step.scheduled_spec_decode_tokens)
        duration = self.step_time + self.token_time * step.total_num_scheduled_tokens
        self.busy_until = max(self.busy_until, time.monotonic()) + duration
        self.pending = Pending(output, self.busy_until)
        return self.pending if self.is_pooling else None

    def sample_tokens(self, grammar_output):
        return self.pending

    def take_draft_token_ids(self):
        """Under speculative decoding, every draft is right."""
        output, most = self.pending.output, self.speculative_config.num_speculative_tokens
        decoding = [i for i, t in zip(output.req_ids, output.sampled_token_ids, strict=True) if t]
        decoding = [request_id for request_id in decoding if request_id in self.requests]
        return DraftTokenIds(decoding, [self._next(self.requests[i], most) for i in decoding])

    def _next(self, request, count):
        done = request.length - request.prompt_length
        return [self.script[(done + k) % len(self.script)] for k in range(count)]

    def _sample(self, output, prefilled, drafts):
        ranked = 0
        for request_id, is_done in zip(output.req_ids, prefilled, strict=True):
            request = self.requests[request_id]
            tokens = self._next(request, 1 + len(drafts.get(request_id, ()))) if is_done else []
            request.length += len(tokens)
            output.sampled_token_ids.append(tokens)
            ranked = max(ranked, request.logprobs or 0)
        if ranked:  # For beam search: the sampled token, then it and the ids that follow it.
            sampled = np.array([(tokens or [0])[0] for tokens in output.sampled_token_ids])
            ranks = np.array([0, *range(ranked)])
            logprobs = np.tile(-0.1 - ranks.astype(np.float32), (len(sampled), 1))
            output.logprobs = LogprobsLists(
                sampled[:, None] + ranks, logprobs, np.ones_like(sampled)
            )
