"""A softcap, sinks and a bias for each key: written out by hand, in flash-attn, and in Gemma 2 and gpt-oss."""

import flash_ops  # noqa: F401
import pytest
import torch
import torch.nn.functional as F
import transformers
from models import rewriting_backend, run_rewritten
from reference import assert_close, centred_errors, clustered, gradients

import sparse_compile as sc
from sparse_compile.kernels.methods import parse
from sparse_compile.passes.rewrite import Rewriter

EXACT = {"min_tokens": 0, "keep": 1.0}
HIDDEN = torch.ones(150, 150, dtype=torch.bool).triu(1)


def joined(logits, sinks, first=False):
    parts = [logits, sinks.expand(*logits.shape[:3], 1)]
    return torch.cat(parts[::-1] if first else parts, -1)


def shifted(x):
    return x - x.amax(-1, keepdim=True)


TAKEN = {
    "softcap": lambda x, s: (3 * (x / 12).tanh()).masked_fill(HIDDEN, -torch.inf).softmax(-1),
    "bare tanh": lambda x, s: torch.tanh(x * -0.5).softmax(-1),
    "last sink": lambda x, s: shifted(joined(x / 4, s)).softmax(-1)[..., :-1],
    "first sink, capped": lambda x, s: joined(2 * x.tanh(), s, first=True).softmax(-1)[:, :, :, 1:],
}
REFUSED = {
    "mask under the cap": lambda x, s: (3 * x.masked_fill(HIDDEN, -torch.inf).tanh()).softmax(-1),
    "negative cap": lambda x, s: (-3 * x.tanh()).softmax(-1),
    "two caps": lambda x, s: x.tanh().tanh().softmax(-1),
    "the wrong end": lambda x, s: joined(x, s).softmax(-1)[..., 1:],
    "a scaled sink": lambda x, s: (joined(x, s) / 4).softmax(-1)[..., :-1],
    "a sink made of the logits": lambda x, s: joined(x, x[..., :1]).softmax(-1)[..., :-1],
    "the maximum of columns": lambda x, s: ((y := joined(x, s)) - y.amax(-2, keepdim=True)).softmax(-1)[..., :-1],
}


@pytest.mark.parametrize("name", [*TAKEN, *REFUSED])
def test_written_out_modifiers_keep_their_meaning(name):
    def attend(q, k, v, sinks):
        return (TAKEN | REFUSED)[name](q @ k.mT, sinks) @ v

    tensors, d_out = [*torch.randn(3, 1, 2, 150, 16), 3 + torch.randn(2, 1, 1)], torch.randn(1, 2, 150, 16)
    (site,) = run_rewritten(attend, *tensors, **EXACT)[1]
    assert site.rewritten == (name in TAKEN), site.reason
    compiled = torch.compile(attend, backend=rewriting_backend([], **EXACT))
    found = [gradients(lambda *xs, f=f: f(*xs) + 0 * xs[3], tensors, d_out) for f in (compiled, attend)]
    for got, want in zip(*found):
        assert_close(got, want, 1e-4)


def test_a_bias_for_each_key_goes_sparse_under_auto_alone():
    def attend(q, k, v, sizes):
        return F.scaled_dot_product_attention(q, k, v, 3 * sizes)

    tensors = *clustered(1, 1, 2048, 32), torch.randn(1, 1, 1, 2048)
    with sc.record() as log:
        out = run_rewritten(attend, *tensors, min_tokens=0)[0]
    assert log.calls[0].density < 0.5 and centred_errors(out, attend(*tensors)).max() < 0.055
    (site,) = run_rewritten(attend, *tensors, min_tokens=0, preset="sla")[1]
    assert "bias" in site.reason


def test_flash_attns_softcap_is_taken():
    def attend(q, k, v):
        return torch.ops.flash_attn._flash_attn_forward(q, k, v, 0.0, 0.5, False, -1, -1, 2.0, None, False)[0]

    tensors = torch.randn(3, 1, 150, 2, 16)
    (q, k, v), (out, (site,), _) = tensors.transpose(2, 3), run_rewritten(attend, *tensors, **EXACT)
    assert site.rewritten
    assert_close(out.transpose(1, 2), (2 * (q @ k.mT / 4).tanh()).softmax(-1) @ v)


@pytest.fixture(params=["gemma2", "gpt_oss", "vaultgemma"])
def decoder(request):
    """With left padding, one sliding layer, and weights large enough for the softcap and the sinks to matter."""
    sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=16, num_hidden_layers=2, head_dim=16, pad_token_id=0)
    sizes |= dict(num_attention_heads=4, num_key_value_heads=2, sliding_window=100, initializer_range=0.3)
    own = {"attn_logit_softcapping": 0.2} if "gemma" in request.param else {"num_local_experts": 2}
    config = transformers.AutoConfig.for_model(request.param, **sizes, **own, num_experts_per_tok=1, use_cache=False)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    return model, torch.randint(1, 64, (2, 300)), (torch.arange(300) >= torch.tensor([[0], [20]])).long()


def trained(run, model, ids, mask):
    out = run(ids, mask)[0][:, 20:]
    parameters = [
        x for name, x in model.named_parameters() if name.endswith(("sinks", "q_proj.weight", "v_proj.weight"))
    ]
    return [out, *torch.autograd.grad((out * torch.arange(32).cos()).sum(), parameters)]


@pytest.mark.parametrize("way", ["enable", "backend", "enable, compiled"])
def test_gemma_2_and_gpt_oss_equal_the_original(decoder, way):
    model, *inputs = decoder
    want = trained(model, *decoder)
    run = (
        torch.compile(model, backend=rewriting_backend([], **EXACT)) if way == "backend" else sc.enable(model, **EXACT)
    )
    with sc.record() as log:
        got = trained(torch.compile(run, backend="eager") if "compiled" in way else run, model, *inputs)
    assert [call.sparse for call in log.calls] == [True, True]
    for found, expected in zip(got, want, strict=True):
        assert_close(found, expected, 2e-4)


@torch.no_grad()
def test_gemma_2_and_gpt_oss_drop_blocks_and_stay_themselves_where_they_are_dense(decoder):
    model, ids, _ = decoder
    ids = ids.view(1, -1)
    short, want = model(ids[:, :50])[0], model(ids, output_attentions=True)
    sc.enable(model, min_tokens=512, keep=0.5)
    with sc.record() as log:
        model(ids)
        assert torch.equal(model(ids[:, :50])[0], short)
        assert torch.equal(model(ids, output_attentions=True).attentions[1], want.attentions[1])
    assert log.calls[1].density < 0.9 and log.calls[2].is_short and "weights are returned" in log.calls[4].reason


@torch.no_grad()
def test_t5gemma_equals_the_original():
    sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=16, num_hidden_layers=1, head_dim=16)
    sizes |= dict(num_attention_heads=2, num_key_value_heads=1, attn_logit_softcapping=0.2, initializer_range=0.3)
    config = transformers.T5GemmaConfig(encoder=sizes, decoder=dict(sizes), vocab_size=64)
    model, ids = (
        transformers.AutoModel.from_config(config, attn_implementation="eager").eval(),
        torch.randint(3, 64, (1, 300)),
    )
    want = model(ids, decoder_input_ids=ids[:, :200])[0]
    with sc.record() as log:
        assert_close(sc.enable(model, **EXACT)(ids, decoder_input_ids=ids[:, :200])[0], want, 2e-4)
    assert [call.sparse for call in log.calls] == [True] * 3


def test_exported_sinks_are_taken():
    class Attend(torch.nn.Module):
        def forward(self, q, k, v, sinks):
            logits = joined(5 * torch.tanh(q @ k.mT / 20), sinks)
            return (logits - logits.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v

    tensors = *(torch.randn(1, 2, 150, 16) for _ in range(3)), 3 + torch.randn(2, 1, 1)
    module = torch.export.export(Attend(), tensors).module()
    assert [site.rewritten for site in Rewriter(parse(EXACT)).run(module)] == [True]
    assert_close(module(*tensors), Attend()(*tensors))
