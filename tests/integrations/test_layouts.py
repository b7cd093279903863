"""The rule for layouts against each of diffusers' transformers, whose true layout an experiment finds."""

import inspect
import pathlib
import random
import re

import pytest
import token_truth
import torch
import torch.nn.functional as F
from token_truth import find_layout
from torch import nn, randn

import sparse_compile as sc
from sparse_compile.integrations.diffusers.layouts import EXCEPTIONS, find_arrangement
from sparse_compile.kernels.runtime.context import Context
from sparse_compile.kernels.spec.layout import Layout
from sparse_compile.schedule.layouts import grids
from sparse_compile.schedule.layouts.parts import Arrangement

diffusers = pytest.importorskip("diffusers")

from tiny_transformers import CASES, image, mask, places  # noqa: E402


def documented():
    """The classes of each row of the manual's table, by the row's first words."""
    page = (pathlib.Path(__file__).parents[2] / "docs/layouts.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (.*?) \| (`.*) \|$", page.partition("## diffusers")[2].partition("## ComfyUI")[0], re.M)
    return {name: kind for kind, names in rows for name in re.findall(r"`(\w+)`", names)}, page


def short(name):
    return re.sub(r"(Transformer)?([123]D)?(Model)?$", "", name) or name


@pytest.mark.parametrize("name", CASES)
def test_the_model_puts_its_tokens_where_the_layout_says(name):
    torch.manual_seed(0)
    case = CASES[name]()
    arrangement = find_arrangement(case.model, case.inputs)
    calls = token_truth.check(lambda: case.model(**case.inputs), case.latent, case.references, arrangement.layout)
    layout = find_layout(case.model, case.inputs)
    queries, keys = max(calls, key=lambda call: call[1])
    assert layout.tokens == keys  # known before the run, as a compiled block needs
    if queries < keys:
        kind = "Text among the keys only"
    elif not layout.protect:
        kind = "Picture alone"
    else:
        kind = "Text, then picture" if layout.protect[0][0] == 0 else "Picture, then text"
    assert documented()[0][short(case.name)] == kind


@pytest.mark.parametrize(
    "name", ["MochiTransformer3DModel with guidance", "NucleusMoEImageTransformer2DModel", "PRXTransformer2DModel"]
)
def test_the_text_of_each_call_is_protected_whatever_its_length(name, monkeypatch):
    case, advise, spans = CASES[name](), Context.advise, []

    def watched(*args):
        spans.append((advice := advise(*args)).settings.protect)
        return advice

    monkeypatch.setattr(Context, "advise", watched)
    pipe = diffusers.DiTPipeline(case.model, None, diffusers.FlowMatchEulerDiscreteScheduler())
    sc.enable(pipe, dense_steps=0, min_tokens=32, keep=0.5)
    pipe.scheduler.set_timesteps(2)
    with torch.no_grad():
        case.model(**case.inputs)
    assert spans == {"Mochi": [((180, 185),), ((180, 182),)], "Nucle": [((60, 67),)], "PRXTr": [((0, 7),)]}[name[:5]]


def test_the_manual_covers_every_class():
    table, page = documented()
    from diffusers.models import transformers as folder

    classes = {name for name, x in vars(folder).items() if inspect.isclass(x) and issubclass(x, diffusers.ModelMixin)}
    tested = {name.split()[0] for name in CASES}
    assert all(name in classes or hasattr(diffusers, name) for name in EXCEPTIONS)
    assert set(table) == set(map(short, classes))
    assert {name for name, kind in table.items() if not kind.startswith(("None", "Not"))} == set(map(short, tested))
    with_pictures = [name for name, kind in table.items() if not kind.startswith("Not")]
    assert f"{len(tested)} of the {len(with_pictures)} " in page
    assert sum(kind.startswith(("Picture", "Text, then")) for kind in table.values()) >= 0.9 * len(with_pictures)


def test_prompts_of_several_lengths_in_front_leave_no_grid():
    prompts = dict(encoder_hidden_states=randn(2, 7, 8), encoder_attention_mask=mask(5, 2))
    case = image("Lumina2Transformer2DModel", batch=2, **prompts)
    assert find_layout(case.model, case.inputs) == Layout(65, 0, None, ((0, 5),))


class Unseen(nn.Module):
    """In no table."""

    patch_size = 2

    def tokens(self, hidden_states):
        return F.unfold(hidden_states, 2, stride=2).mT[:, None]


class TextFirst(Unseen):
    def forward(self, hidden_states, encoder_hidden_states):
        img, txt = self.tokens(hidden_states), encoder_hidden_states[:, None]
        return F.scaled_dot_product_attention(*[torch.cat([txt, img], 2)] * 3)


class TextLast(Unseen):
    def forward(self, hidden_states, encoder_hidden_states):
        x, context = self.tokens(hidden_states), encoder_hidden_states[:, None]
        return F.scaled_dot_product_attention(*[torch.cat((x, context), dim=2)] * 3)


class Unreadable(Unseen):
    def forward(self, hidden_states, encoder_hidden_states):
        both = [self.tokens(hidden_states), encoder_hidden_states[:, None]]
        return F.scaled_dot_product_attention(*[torch.cat(both, 2)] * 3)


@pytest.mark.parametrize(("kind", "start"), [(TextFirst, 9), (TextLast, 0)])
def test_a_model_that_nobody_has_listed(kind, start):
    inputs, options = (randn(1, 4, 32, 48), randn(1, 9, 16)), {"preset": "vsa", "min_tokens": 0}
    tokens = [Unseen().tokens(inputs[0]), inputs[1][:, None]]
    x = torch.cat(tokens[::-1] if start else tokens, 2)
    want = sc.attention(x, x, x, **options, grid=(1, 16, 24), grid_start=start)
    assert torch.equal(sc.enable(kind(), **options)(*inputs), want)


def test_where_the_join_cannot_be_read_both_ends_are_exact():
    found = find_arrangement(
        Unreadable(), dict(hidden_states=randn(1, 4, 32, 48), encoder_hidden_states=randn(1, 9, 16))
    )
    assert found.layout(393) == Layout(393, 0, None, ((0, 9), (384, 393)))
    assert found.layout(2 * 384) is None and found.layout(9) is None


@pytest.mark.parametrize(
    "inputs",
    [
        {"input_ids": torch.ones(1, 9), "position_ids": torch.arange(9)[None]},
        {"hidden_states": randn(1, 3, 8), "position_ids": torch.arange(3)[None]},
        {"hidden_states": randn(1, 9, 8), "encoder_hidden_states": randn(1, 4, 8)},
        {"hidden_states": [1, 2]},
    ],
)
def test_inputs_that_show_no_picture(inputs):
    assert find_layout(TextFirst(), inputs) is None


@pytest.mark.parametrize("seed", range(20))
def test_the_last_clip_of_a_packed_sequence(seed):
    sizes = random.Random(seed)
    prompt, other, grid = sizes.randint(0, 9), *((sizes.randint(1, 4), *sizes.sample(range(2, 9), 2)) for _ in range(2))
    positions = [
        places(prompt, 1, 1),
        places(*other, start=(50, 0, 0)),
        places(*grid, start=(9, -2, -3)) * sizes.random(),
    ]
    layout = Arrangement(grids.packed(torch.cat(positions))).expected()
    start = prompt + len(positions[1])
    assert layout == Layout(start + len(positions[2]), start, grid, ((0, prompt),)[:prompt], ((prompt, start),))


@pytest.mark.parametrize("seed", range(10))
def test_the_grid_of_a_rotary_table(seed):
    sizes = random.Random(seed)
    grid = sizes.randint(1, 4), sizes.randint(2, 9), sizes.randint(2, 9)
    table = (places(*grid, start=(5, 0, 0))[..., None] * torch.logspace(0, -4, 8)).sin().flatten(1).bfloat16()
    assert grids.from_rotary(table) == grid
    assert grids.from_rotary(table[:-1]) is None and grids.from_rotary(randn(60, 24)) is None


class Mine(torch.nn.Module):
    def forward(self, x, size):
        return F.scaled_dot_product_attention(x, x, x)


def test_a_users_own_layout():
    x, options = randn(1, 1, 9 + 16 * 24, 16), {"preset": "vsa", "min_tokens": 0}
    model = sc.enable(Mine(), **options, layout=lambda model, inputs: [("text", 9), ("video", inputs["size"])])
    assert torch.equal(model(x, (16, 24)), sc.attention(x, x, x, **options, grid=(1, 16, 24), grid_start=9))
    for parts in ([("txt", 9)], [("text", (3, 3))], [("video", (2, 2)), ("video", (2, 2))], [("text", 1.5)], 7):
        with pytest.raises(ValueError, match="'layout' must return"):
            sc.enable(model, **options, layout=lambda *_, parts=parts: parts)(x, None)
