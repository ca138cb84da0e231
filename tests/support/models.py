"""Tiny real models with random weights, and ways to steer and slow them."""

import pytest
import torch
import transformers
from transformers import LlamaConfig, LlamaForCausalLM, T5Config, T5ForConditionalGeneration

PAD, BOS, EOS = 0, 1, 2
BYTES_A_TOKEN = 2 * 2 * 2 * 8 * 4  # layers, keys and values, heads, their size, float32
IS_5 = not transformers.__version__.startswith("4.")
needs_5 = pytest.mark.skipif(not IS_5, reason="transformers 4.57 does not have this")


def llama(seed=0, kind=(LlamaConfig, LlamaForCausalLM), **options):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    tokens = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
    return kind[1](kind[0](**sizes | heads | tokens | options)).eval()


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 2, "num_heads": 2}
    tokens = {"pad_token_id": PAD, "decoder_start_token_id": PAD, "eos_token_id": EOS}
    return T5ForConditionalGeneration(T5Config(vocab_size=64, **sizes | tokens)).eval()


def batch(*lengths, side="left"):
    width = max(lengths)
    rows = [[3 + (row + k) % 60 for k in range(length)] for row, length in enumerate(lengths)]
    pads = [[PAD] * (width - length) for length in lengths]
    pairs = zip(pads, rows, strict=True) if side == "left" else zip(rows, pads, strict=True)
    ids = torch.tensor([first + second for first, second in pairs])
    return {"input_ids": ids, "attention_mask": (ids != PAD).long()}


def eos_after(*counts):
    """A logits processor that gives each sequence exactly that many tokens, the last an EOS."""
    start = None

    def steer(ids, scores):
        nonlocal start
        start = ids.shape[1] if start is None else start
        scores = scores.clone()
        scores[:, [PAD, EOS]] = -1e9
        for row, count in enumerate(counts):
            if ids.shape[1] - start + 1 == count:
                scores[row, EOS] = 1e9
        return scores

    return transformers.LogitsProcessorList([steer])


def slowed(model, clock, first=0.1, later=0.02):
    """Each forward pass moves the tests' clock on, and nothing else does."""
    passes = []

    def delay(*_):
        clock.now += later if passes else first
        passes.append(None)

    model.register_forward_hook(delay)
    return model
