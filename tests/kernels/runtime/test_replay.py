"""A replayed call gives what the Python behind it would."""

import pytest
import torch
from reference import clustered

import sparse_compile as sc
from sparse_compile.kernels import private
from sparse_compile.kernels.runtime import dispatch, replay

CALLS = {
    "auto": {"target_error": 0.3},
    "int8": {"keep": 0.3, "precision": "int8"},
    "causal": {"is_causal": True, "keep": 0.5},
    "padded": {"protect": [(5, 90)], "keep": 0.5},
    "h3": {"preset": "h3", "protect": [(0, 70)], "references": [(200, 300)]},
    "vsa": {"preset": "vsa", "grid": (3, 10, 10)},
    "veda": {"preset": "veda", "grid": (3, 10, 10)},
}


@pytest.fixture
def kernel_path(path):
    if path.kernels == "plain":
        pytest.skip("the CPU path is never replayed")
    return path


def assert_replayed(call, inputs, monkeypatch):
    """Two calls to make the tape, and then one that may not plan."""
    for _ in range(2):
        call(*inputs())
    tensors = inputs()
    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "forward", None)
        got = call(*tensors)
    replay.known.clear()
    assert torch.equal(got, call(*tensors))


@pytest.mark.parametrize("name", CALLS)
def test_on_new_tensors(kernel_path, name, monkeypatch):
    if kernel_path.device == "cpu" and name in ("auto", "int8", "padded", "causal", "veda"):
        pytest.skip("too slow to interpret")
    tokens = 310 if kernel_path.device == "cpu" else 3100

    def inputs():
        mask = [torch.rand(1, tokens) < 0.9] if name == "padded" else []
        return kernel_path.put(*clustered(1, 2, tokens, 64), *mask)

    assert_replayed(lambda *xs: sc.attention(*xs, min_tokens=0, **CALLS[name]), inputs, monkeypatch)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_listed_blocks_of_one_packed_tensor(kernel_path, mode, monkeypatch):
    def inputs():
        return *kernel_path.randn(1, 256, 3, 1, 128).permute(2, 0, 3, 1, 4), kernel_path.put(
            torch.randint(2, (1, 1, 2, 1))
        )

    with mode():
        assert_replayed(sc.block_sparse_attention, inputs, monkeypatch)


def test_steps_carry_the_same_state(kernel_path):
    options = {"preset": "h3", "keep": 0.5} if kernel_path.device == "cpu" else {"target_error": 0.3}
    inputs = [kernel_path.put(*clustered(1, 1, 310 if kernel_path.device == "cpu" else 3100, 64)) for _ in range(12)]

    def generate(after_each):
        steps = sc.Steps(len(inputs), dense_steps=0)
        for i, tensors in enumerate(inputs):
            with steps.step(i):
                yield sc.attention(*tensors, min_tokens=0, **options)
            after_each()

    assert all(map(torch.equal, list(generate(replay.known.clear)), generate(lambda: None)))
    assert any(found and found.valid for found in replay.known.values())


def test_inputs_that_stop_sharing_a_storage():
    x, y = torch.randn(2, 5).unbind()
    for a, b in [(x, x)] * 3 + [(x, x + 1)] * 3 + [(x, y)] * 3:
        assert torch.equal(
            replay.run(lambda a=a, b=b: {"gap": a[1:] - b[1:]}, (), {"a": a, "b": b})["gap"], (a - b)[1:]
        )


def test_ops_that_nothing_reads_are_left_out_and_writes_to_inputs_are_not():
    for x in torch.randn(4, 3).unbind():
        x, want = x.clone(), x + 1

        def function(x=x):
            (x * 3).sqrt_()
            x[:].add_(torch.zeros(3).fill_(1))
            return {}

        replay.run(function, (), {"x": x})
        assert torch.equal(x, want)
    (found,) = replay.known.values()
    assert found.valid and len(found.launches) == 3


@pytest.mark.parametrize("fault", ["reads a value", "uses another tensor"])
def test_what_cannot_be_repeated_runs_as_it_is(fault):
    for x in map(torch.tensor, ([1.0], [2.0], [3.0], [4.0])):

        def function(x=x, elsewhere=x.clone()):  # noqa: B008
            return {"square": x * (x.item() if fault == "reads a value" else elsewhere)}

        assert replay.run(function, (), {"x": x})["square"] == x * x


@pytest.mark.parametrize("why", ["switched off", "a private name is gone"])
def test_it_steps_aside(kernel_path, why, monkeypatch):
    x, options = kernel_path.randn(1, 1, 256, 32), {"preset": "sla", "min_tokens": 0}
    want = sc.attention(x, x, x, **options)
    if why == "switched off":
        options["replay"] = False
    else:
        monkeypatch.delattr(private._python_dispatch, "_push_mode")
    assert all(torch.equal(sc.attention(x, x, x, **options), want) for _ in range(3))
    assert not any(replay.known.values())
