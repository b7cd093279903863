"""Language models: `generate`, prompts in chunks, and `attn_implementation="sparse_attn"`."""

import pickle
import re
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
    assert [call.sparse for call in log.calls] == [True, True, False, False] and "chunk" in log.calls[3].reason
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


SMALL = dict(vocab_size=100, hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
SMALL |= dict(num_key_value_heads=2, head_dim=16, initializer_range=0.2, pad_token_id=0)
KINDS = """
    llama mistral qwen2 qwen3 gemma gemma2 gemma3_text gemma4_text phi phi3 olmo2 cohere starcoder2 stablelm gpt2
    gpt_neox gpt_bigcode opt bert roberta distilbert electra albert modernbert esm bloom xglm mpnet
    gpt_neox_japanese deberta mpt gpt_oss granite smollm3""".split()


def small(kind, implementation):
    torch.manual_seed(0)
    more = (
        {"num_kv_shared_layers": 0, "vocab_size_per_layer_input": 100, "global_head_dim": 16}
        if kind == "gemma4_text"
        else {}
    )
    config = transformers.AutoConfig.for_model(kind, **SMALL | more)
    return transformers.AutoModel.from_config(config, attn_implementation=implementation).eval()


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_the_implementation_is_sdpa_or_is_refused_as_sdpa_is(kind, monkeypatch):
    monkeypatch.setattr(implementation, "_DEFAULTS", parse({"min_tokens": 0, "keep": 1.0}).encode())
    try:
        plain = small(kind, "sdpa")
    except ValueError as refusal:
        with pytest.raises(ValueError, match=re.escape(str(refusal))):
            small(kind, "sparse_attn")
        return
    model, ids = small(kind, "sparse_attn"), torch.randint(3, 100, (2, 24))
    for mask in (None, (torch.arange(24) < torch.tensor([[24], [17]])).long()):
        with sc.record() as log:
            got, want = (x(input_ids=ids, attention_mask=mask)[0][:, :17] for x in (model, plain))
        assert [call.sparse for call in log.calls] == [True] * 2
        assert_close(got, want, 1e-4)


@torch.no_grad()
def test_the_implementation_is_chosen_by_part_and_can_be_changed():
    def paths():
        with sc.record() as log:
            model(torch.randint(100, (1, 8)), torch.randn(1, 3, 8, 8))
        return {call.module.split(".")[0] for call in log.calls}

    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes | {"image_size": 8, "patch_size": 4})
    choice = {"vision_config": "sparse_attn", "text_config": "sdpa"}
    model = transformers.AutoModel.from_config(config, attn_implementation=choice)
    assert paths() == {"vision_model"}
    for name, want in (("sparse_attn", {"vision_model", "text_model"}), ("sdpa", set())):
        model.set_attn_implementation(name)
        assert paths() == want


@torch.no_grad()
def test_a_saved_model_loads_with_the_implementation_and_so_does_a_pickle_that_names_it(tmp_path):
    model, ids = small("llama", "sdpa"), torch.randint(3, 100, (1, 24))
    want = model(ids)[0]
    model.save_pretrained(tmp_path)
    model.config._attn_implementation = "sparse_attn"  # as release 0.1 left it
    loaded = transformers.AutoModel.from_pretrained(tmp_path, attn_implementation="sparse_attn")
    for other in (loaded, pickle.loads(pickle.dumps(model))):
        with sc.record() as log:
            assert torch.equal(other(ids)[0], want)
        assert [call.module for call in log.calls] == ["layers.0.self_attn", "layers.1.self_attn"]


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
