"""The least that keeps ComfyUI's side of the contract: a patcher, a sampler, a model and its attention."""

import copy
import functools
import itertools
import types

import torch
import torch.nn.functional as F
from reference import clustered

OVERRIDE = "optimized_attention_override"
HEADS, GRID, TOKENS = 2, (2, 16, 16), 512


def dense(q, k, v, heads, mask=None, skip_reshape=False, skip_output_reshape=False, scale=None, **_):
    if not skip_reshape:
        q, k, v = (x.unflatten(2, (-1, q.shape[2] // heads)).transpose(1, 2) for x in (q, k, v))
    mask = mask[:, None] if mask is not None and mask.dim() == 3 else mask
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


def attention(*args, transformer_options, **kwargs):
    override = transformer_options.get(OVERRIDE)
    return (functools.partial(override, dense) if override else dense)(
        *args, transformer_options=transformer_options, **kwargs
    )


class WanModel:
    """Each block has a self-attention and a short cross-attention."""

    patch_size, blocks = (1, 2, 2), [None] * 2

    def __init__(self, numbered=True):
        torch.manual_seed(0)
        self.numbered = numbered
        self.tensors = [x.transpose(1, 2).flatten(2) for x in clustered(1, HEADS, TOKENS, 16)]

    def __call__(self, x, sigma, concat, context, control, options):
        q, k, v = (tensor.expand(len(x), -1, -1) for tensor in self.tensors)
        options["grid_sizes"], total = GRID, 0
        for index in range(len(self.blocks)):
            options |= {"block_index": index} if self.numbered else {}
            total += attention(q, k, v, heads=HEADS, transformer_options=options)
            total += attention(q, k[:, :8], v[:, :8], heads=HEADS, transformer_options=options)
        return total[..., :4].reshape(x.shape) * sigma[0]


class Patcher:
    def __init__(self, network=None):
        self.parts = {
            "diffusion_model": network or WanModel(),
            "model_sampling": types.SimpleNamespace(sigma_min=0.001, sigma_max=1.0),
        }
        self.model_options, self.wrappers, self.attachments = {"transformer_options": {}}, {}, {}
        self.get_model_object, self.object_patches = self.parts.get, {}

    def clone(self):
        clone = copy.copy(self)
        clone.model_options, clone.attachments = copy.deepcopy(self.model_options), dict(self.attachments)
        clone.wrappers = dict(self.wrappers)
        return clone

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers[kind, key] = [*self.wrappers.get((kind, key), ()), wrapper]

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.pop((kind, key), None)

    def set_attachments(self, key, attachment):
        self.attachments[key] = attachment

    def get_attachment(self, key):
        return self.attachments.get(key)

    def with_override(self, make):
        """`make` is given the override that was there."""
        options = (clone := self.clone()).model_options["transformer_options"]
        options[OVERRIDE] = make(options.get(OVERRIDE))
        return clone

    def wrapped(self, kind, function, owner=None):
        for wrapper in [x for (own, _), wrappers in self.wrappers.items() if own == kind for x in wrappers]:
            executor = functools.partial(function)
            executor.class_obj = owner
            function = functools.partial(wrapper, executor)
        return function


def sample(model, sigmas, latent=None, visits=None, windows=(None,), branches=(0,), before_run=lambda: None):
    """`visits` are the sigmas at which the model runs. Given a latent, it adds no noise."""
    guider = types.SimpleNamespace(model_patcher=model, model_options=copy.deepcopy(model.model_options))

    def run(noise, x, sampler, sigmas, mask=None, seed=None):
        base = types.SimpleNamespace(diffusion_model=model.get_model_object("diffusion_model"))
        network, x = model.wrapped("apply_model", base.diffusion_model, base), x + noise
        for sigma, window in itertools.product(sigmas[:-1] if visits is None else torch.tensor(visits), windows):
            before_run()
            options = guider.model_options["transformer_options"] | {"sigmas": sigma[None], "sample_sigmas": sigmas}
            options |= {"uuids": list(branches), "context_window": window and types.SimpleNamespace(index_list=window)}
            batch = x.expand(len(branches), *x.shape[1:])
            x = x + network(batch, sigma[None], None, torch.zeros(1, 8, 4), None, options)[:1]
        return x

    noise = torch.randn(1, 1, 2, 32, 32, generator=torch.Generator().manual_seed(0))
    noise, latent = (noise, 0 * noise) if latent is None else (0 * noise, latent)
    return model.wrapped("outer_sample", run, guider)(noise, latent, None, torch.tensor(sigmas), None, seed=0)
