"""Language models: `generate`, prompts in chunks, and `attn_implementation="sparse_attn"`."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
import zoo
from models import run_rewritten
from reference import assert_close

import sparse_compile as sc
from sparse_compile.integrations import transformers as implementation
from sparse_compile.kernels.methods import parse

LAYERS = ["model.layers.0.self_attn", "model.layers.1.self_attn"]


def llama(device, kind="sdpa"):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**zoo.DECODER | {"hidden_size": 32, "head_dim": 16}, pad_token_id=0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=kind)
    return model.to(device.device, device.dtype).eval(), torch.randint(1, zoo.VOCAB, (1, 1024), device=device.device)


def generate(model, ids, **options):
    with sc.record() as log:
        out = model.generate(ids, max_new_tokens=2, return_dict_in_generate=True, output_logits=True, **options)
    return out.logits[0].to(model.dtype), log.calls


def test_generate_is_sparse_in_the_prompt(device):
    model, ids = llama(device)
    want, _ = generate(model, ids)
    got, calls = generate(sc.enable(model, min_tokens=512, keep=1.0), ids)
    assert [call.module for call in calls if call.sparse] == LAYERS and len(calls) == 4
    assert_close(got, want)


@pytest.mark.filterwarnings("ignore::sparse_compile.idle.NothingRewrittenWarning")
def test_a_prompt_in_chunks_is_sparse_once_the_keys_are_many(device):
    model, ids = llama(device)
    want, _ = generate(model, ids)
    sc.enable(model, min_tokens=700, keep=0.4)
    got, calls = generate(model, ids, prefill_chunk_size=256)
    densities = [call.density for call in calls if call.sparse]
    assert len(densities) == 2 * 2 and max(densities) < 1  # the chunks that end at 768 and 1024
    assert (got - want).norm() < 0.1 * want.norm()


def test_few_queries_stay_dense_unless_they_are_a_chunk(device):
    q, k = device.randn(1, 1, 256, 16), device.randn(1, 1, 2048, 16)
    mask = torch.ones(256, 2048, dtype=torch.bool, device=device.device).tril(2048 - 256)
    with sc.record() as log:
        sc.attention(q, k, k, mask, min_tokens=2048)
        sc.attention(q, k, k, min_tokens=2048)
        sc.attention(q, k, k, is_causal=True, min_tokens=2048)
        sc.attention(q[:, :, -100:], k, k, mask[-100:], min_tokens=2048)
    assert [call.sparse for call in log.calls] == [True, False, False, False] and "chunk" in log.calls[3].reason
    assert run_rewritten(lambda: F.scaled_dot_product_attention(q, k, k, mask), min_tokens=2048)[1][0].rewritten


@torch.no_grad()
def test_the_implementation_takes_padding_and_the_options_of_enable(device, monkeypatch):
    monkeypatch.setattr(implementation, "_DEFAULTS", parse({"min_tokens": 512}).encode())
    (model, ids), (other, _) = llama(device, "sparse_attn"), llama(device)
    mask = (torch.arange(1024, device=device.device) >= 100)[None]
    with sc.record() as log:
        got = model(ids, mask).logits
    assert [call.module for call in log.calls if call.sparse] == LAYERS
    assert torch.equal(got, sc.enable(other, min_tokens=512)(ids, mask).logits)
    sc.enable(model, min_tokens=512, dense_layers=[0])
    assert [call.module for call in generate(model, ids)[1] if call.sparse] == LAYERS[1:]


def test_the_implementation_is_registered_without_importing_transformers():
    script = """
import sys, sparse_compile
assert "transformers" not in sys.modules
from transformers import AutoModel, LlamaConfig
config = LlamaConfig(vocab_size=8, hidden_size=32, intermediate_size=8, num_hidden_layers=1)
model = AutoModel.from_config(config, attn_implementation="sparse_attn")
assert model.config._attn_implementation == "sdpa" and "_sparse_attn" in vars(model.layers[0].self_attn)
"""
    subprocess.check_call([sys.executable, "-c", script])
