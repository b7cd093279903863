"""The node on the models of a real ComfyUI, in this process. COMFYUI_PATH names a checkout."""

import pytest
import torch
from reference import error
from test_comfyui_layouts import CHECKOUT, CONFIGS, comfy  # noqa: F401

from sparse_compile.integrations.comfyui.patch import apply_patch
from sparse_compile.integrations.comfyui.sampling import story_of
from sparse_compile.integrations.comfyui.trained import GATE, Trained
from sparse_compile.kernels.methods import parse
from sparse_compile.schedule.steps import Schedule

pytestmark = pytest.mark.skipif(not CHECKOUT, reason="needs COMFYUI_PATH")

LATENTS = {
    "WAN21_T2V": [(1, 16, 4, 24, 24)],
    "MiniMaxH3": [(1, 24, 4, 24, 24), (1, 32, 2, 70)],
    "LTXV": [(1, 128, 4, 12, 12)],
    "LTXAV": [(1, 128, 4, 12, 12), (1, 8, 200, 16)],
}


@pytest.fixture
def tiny(comfy):  # noqa: F811
    def make(family):
        """Returns a model of two layers, and a function that samples one step with it."""
        if not hasattr(comfy.supported_models, family):
            pytest.skip("this ComfyUI is older than the model")
        torch.manual_seed(0)
        described, cpu = (
            getattr(comfy.supported_models, family)(CONFIGS[family] | {"num_layers": 2}),
            torch.device("cpu"),
        )
        described.set_inference_dtype(torch.float32, None)
        model = comfy.model_patcher.ModelPatcher(described.get_model({}), cpu, cpu)
        for name, x in model.model.diffusion_model.state_dict().items():
            x.fill_(1.7) if "norm" in name and name.endswith("weight") else x.normal_(std=0.1)
        latents = [torch.zeros(shape) for shape in LATENTS[family]]
        latent = comfy.nested_tensor.NestedTensor(latents) if len(latents) > 1 else latents[0]
        prompt = [[torch.randn(1, 200, 64 if family == "LTXAV" else 32), {"attention_mask": torch.ones(1, 200).long()}]]

        @torch.inference_mode()
        def sample(patcher):
            noise = comfy.sample.prepare_noise(latent, 0)
            return comfy.sample.sample(patcher, noise, 1, 1.0, "euler", "simple", prompt, prompt, latent, seed=0)

        return model, sample

    return make


def patched(model, dense_layers="", **more):
    return apply_patch(model, parse({"preset": "vsa", "min_tokens": 0}), Schedule(dense_steps=0), dense_layers, **more)


@pytest.mark.parametrize("family", LATENTS)
def test_only_the_video_goes_sparse_and_only_in_the_chosen_layers(tiny, family):
    model, sample = tiny(family)
    calls = story_of(sample(patched(model, "0"))).calls
    assert [(call.module, call.sparse) for call in calls if not call.is_short] == [
        ("layer 0", False),
        ("layer 1", True),
    ]


@pytest.mark.parametrize("family", ["WAN21_T2V", "MiniMaxH3"])
def test_a_compiled_model_runs_with_whichever_patch_it_has_now(tiny, family):
    from comfy_extras.nodes_torch_compile import TorchCompileModel

    torch.compiler.reset()
    model, sample = tiny(family)
    gates = [torch.nn.Linear(64, 256 if "H3" in family else 64) for _ in range(2)]
    variants = [patched(model, "0"), model, patched(model, trained=Trained(GATE, 0.1, gates)), patched(model, "1")]
    wanted = [sample(variant).unbind()[0] for variant in variants]
    for variant, want in zip(variants, wanted):
        got = sample(TorchCompileModel.execute(variant, lambda graph, *_, **__: graph)[0]).unbind()[0]
        assert [error(got, other) < 1e-4 for other in wanted] == [other is want for other in wanted]
