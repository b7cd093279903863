"""The nodes in a real ComfyUI, through its HTTP API. COMFYUI_PATH names a checkout whose requirements are installed."""

import io
import json
import os
import pathlib
import shutil
import socket
import subprocess
import sys
import time
import urllib.parse
import urllib.request
import uuid

import pytest
import torch
from reference import error
from test_package import ROOT, clone_without_links

CHECKOUT = os.environ.get("COMFYUI_PATH")
pytestmark = pytest.mark.skipif(not CHECKOUT, reason="needs COMFYUI_PATH")

SPARSE = {"target_error": 0.05, "min_tokens": 256, "keep": 0.3, "dense_steps": 1}
TOKENS, LAYERS = 5 * 12 * 16, 3


class Server:
    def __init__(self, port, folder):
        self.address, self.folder = f"http://127.0.0.1:{port}", folder
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def fetch(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.address + path, data, {"Content-Type": "application/json"})
        with self.opener.open(request, timeout=60) as response:
            return response.read()

    def get(self, path):
        return json.loads(self.fetch(path))

    def start(self, graph):
        """The client's name makes the server tell of cached outputs too."""
        return json.loads(self.fetch("/prompt", {"prompt": graph, "client_id": uuid.uuid4().hex}))["prompt_id"]

    def wait(self, job):
        deadline = time.monotonic() + 300
        while job not in (history := self.get(f"/history/{job}")):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return history[job]

    def look(self, graph):
        result = self.wait(self.start(graph))
        assert result["status"]["status_str"] == "success", result["status"]
        return result["outputs"]["look"]["found"][0] | {"outputs": result["outputs"]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("comfyui")
    clone_without_links(folder / "custom_nodes" / "sparse-compile")
    shutil.copy(pathlib.Path(__file__).with_name("tiny_models.py"), folder / "custom_nodes")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "main.py", "--cpu", "--listen", "127.0.0.1", "--port", str(port), "--disable-api-nodes"]
    command += ["--use-pytorch-cross-attention"]  # as on a GPU
    command += ["--base-directory", folder, "--database-url", "sqlite:///:memory:"]
    with open(folder / "log", "w") as log:
        process, server = subprocess.Popen(command, cwd=CHECKOUT, stdout=log, stderr=log), Server(port, folder)
    try:
        deadline = time.monotonic() + 300
        while "To see the GUI" not in (printed := (folder / "log").read_text()):
            assert process.poll() is None and time.monotonic() < deadline, printed
            time.sleep(0.2)
        yield server
    finally:
        process.kill()
        process.wait()


def patch(**inputs):
    return "SparseCompileAttention", SPARSE | inputs


def workflow(*patches, family="wan", split=None, report=False, **sampler):
    """The model through the patches into a sampler, or into two that meet at the step `split`."""
    graph, model, latent = {"tiny": ("TinyModel", {"family": family, "layers": LAYERS})}, ["tiny", 0], ["tiny", 3]
    for number, (kind, inputs) in enumerate(patches):
        graph[f"patch{number}"], model = (kind, {"model": model, **inputs}), [f"patch{number}", 0]
    common = dict(model=model, positive=["tiny", 1], negative=["tiny", 2], noise_seed=1, steps=4, cfg=2.0)
    common |= dict(sampler_name="euler", scheduler="simple", return_with_leftover_noise="enable") | sampler
    for start, end in [(0, split), (split, 100)] if split else [(0, 100)]:
        part = dict(latent_image=latent, start_at_step=start, end_at_step=end)
        graph[f"sampler{start}"] = "KSamplerAdvanced", common | part | {"add_noise": "disable" if start else "enable"}
        latent = [f"sampler{start}", 0]
    graph["look"] = "Look", {"latent": latent}
    if report:
        graph["report"] = "SparseCompileReport", {"latent": latent}
    return {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in graph.items()}


def distance(got, want):
    return error(*(torch.tensor(found["values"]) for found in (got, want)))


def steps_of(found, sparse):
    return sorted({call["step"] for call in found["calls"] if call["sparse"] == sparse})


def test_a_clone_is_the_whole_installation(server):
    assert server.look(workflow(patch()))["package"].startswith(str(server.folder))
    inputs = server.get("/object_info/SparseCompileAttention")["SparseCompileAttention"]["input"]
    widgets = {name: spec[1] for name, spec in (inputs["required"] | inputs["optional"]).items() if name != "model"}
    assert list(inputs["required"]) == ["model", "target_error"]
    assert all("default" in spec and spec["tooltip"] for spec in widgets.values())
    assert "9 of 12 long attention calls" in (server.folder / "log").read_text()


def has_h3(server):
    return bool(server.get("/object_info/MiniMaxH3ImageToVideo"))


def test_the_templates_and_help_pages_are_served(server):
    known, names = server.get("/object_info"), server.get("/workflow_templates")["sparse-compile"]
    assert len(names) == 3
    for name in (name for name in names if "h3" not in name or has_h3(server)):
        assert server.fetch(f"/api/workflow_templates/sparse-compile/{name}.jpg").startswith(b"\xff\xd8")
        for node in json.loads((ROOT / "example_workflows" / f"{name}.json").read_text())["nodes"]:
            inputs = known[node["type"]]["input"]
            assert {link["name"] for link in node["inputs"]} <= {*inputs["required"], *inputs.get("optional", ())}
    for node in ("SparseCompileAttention", "SparseCompileReport"):
        assert server.fetch(f"/extensions/sparse-compile/docs/{node}.md").startswith(b"# Sparse Compile")


def test_minimax_h3_has_layers_and_a_report(server):
    if not has_h3(server):
        pytest.skip("this ComfyUI is older than the model")
    found = server.look(workflow(patch(dense_layers="1", min_tokens=0), family="h3", cfg=1.0, report=True))
    assert {call["module"] for call in found["calls"] if call["sparse"]} == {"layer 0", "layer 2"}
    assert "6 of 12 long attention calls" in found["outputs"]["report"]["text"][0]


def test_a_report_is_not_of_an_earlier_workflow_with_the_same_result(server):
    earlier, now = (server.look(workflow(*rest, report=True)) for rest in ([patch(dense_steps=4)], []))
    assert distance(earlier, now) == 0 and earlier["calls"] and "No sampler" in now["outputs"]["report"]["text"][0]


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("wan", [TOKENS, 0, [5, 12, 16], [], []]),
        ("flux", [24 + 768, 24, [1, 24, 32], [[0, 24]], []]),
        ("hunyuan", [24 + 192 + TOKENS, 24 + 192, [5, 12, 16], [[0, 24]], [[24, 24 + 192]]]),
    ],
)
def test_a_family_is_exact_with_every_block_and_sparse_with_fewer(server, family, layout):
    def look(*patches):  # HunyuanVideo takes neither a mask nor a reference with two branches in a batch
        return server.look(workflow(*patches, family=family, cfg=1.0 if family == "hunyuan" else 2.0))

    dense, whole, sparse = look(), look(patch(keep=1.0)), look(patch(dense_layers="1"), ("WatchLayouts", {}))
    assert distance(whole, dense) < 1e-4 and 1e-3 < distance(sparse, dense) < 0.5
    assert dense["calls"] is None and sparse["layouts"] == [layout]
    assert {call["module"] for call in sparse["calls"] if call["sparse"]} == {"layer 0", "layer 2"}
    for preset in ("vsa", "h3"):
        assert steps_of(look(patch(preset=preset, int8=True)), sparse=True) == [1, 2, 3]


def test_every_sampler_has_its_dense_steps_at_the_ends(server):
    names = server.get("/object_info/KSampler")["KSampler"]["input"]["required"]["sampler_name"][0]
    assert len(names) > 30
    for name in names:
        found = server.look(workflow(patch(preset="sla", dense_last_steps=1), sampler_name=name, cfg=1.0))
        dense, sparse = steps_of(found, sparse=False), steps_of(found, sparse=True)
        assert not found["calls"][0]["sparse"] and sparse and set(sparse) <= {1, 2} and set(dense) <= {0, 3}, name


@pytest.mark.parametrize("dense_steps", [1, 3])
def test_two_samplers_are_one_schedule(server, dense_steps):
    ours = patch(preset="sla", dense_steps=dense_steps, dense_last_steps=1)
    one, two = (server.look(workflow(ours, steps=6, split=split)) for split in (None, 2))
    assert steps_of(two, sparse=False) == [*range(dense_steps), 5] and distance(two, one) < 1e-3


def test_context_windows(server):
    windows = dict(context_length=9, context_overlap=4, context_schedule="standard_static", context_stride=1)
    windows |= dict(retain_first_frame=False, split_conds_to_windows=False)  # 0.19.3 ignores them
    windows = "WanContextWindowsManual", windows | dict(closed_loop=False, fuse_method="pyramid", freenoise=False)
    dense, whole, sparse = (server.look(workflow(windows, *rest)) for rest in ([], [patch(keep=1.0)], [patch()]))
    assert distance(whole, dense) < 1e-4 < distance(sparse, dense)
    assert [call["step"] for call in sparse["calls"]] == [step for step in range(4) for _ in range(2 * LAYERS)]
    assert steps_of(sparse, sparse=False) == [0]


@pytest.mark.parametrize("order", [1, -1], ids=["before", "after"])
def test_dense_calls_go_to_the_users_kernel(server, order):
    found = server.look(workflow(*[("OwnKernel", {"delay": 0.0}), patch()][::order]))
    assert found["dense_calls"].count(TOKENS) == LAYERS and len(found["dense_calls"]) == LAYERS + 4 * LAYERS
    assert steps_of(found, sparse=True) == [1, 2, 3]


def test_an_interrupted_run_leaves_nothing(server):
    graph = workflow(("OwnKernel", {"delay": 0.1}), patch(), steps=6)
    job = server.start(graph)
    time.sleep(1.2)
    server.fetch("/interrupt", {})
    assert server.wait(job)["status"]["messages"][-1][0] == "execution_interrupted"
    again = server.look(graph)
    assert distance(again, server.look(workflow(patch(), steps=6))) == 0 and len(again["calls"]) == 6 * LAYERS


def test_the_report(server):
    from PIL import Image

    late = [server.look(workflow(patch(), noise_seed=5, report=report)) for report in (False, True)][1]
    assert "added after sampling" in late["outputs"]["report"]["text"][0]
    found = server.look(workflow(patch(dense_layers="-1"), split=2, report=True))
    (text,), (image,) = (found["outputs"]["report"][key] for key in ("text", "images"))
    assert all(call["measured"] for call in found["calls"]) and "6 of 12 long attention calls" in text
    assert "4 dense: its layer is one of dense_layers" in text and "2 dense: step 0" in text
    assert len(Image.open(io.BytesIO(server.fetch(f"/view?{urllib.parse.urlencode(image)}"))).getcolors(2**16)) > 50
    assert "No sampler" in server.look(workflow(report=True))["outputs"]["report"]["text"][0]


def test_a_slip_is_named(server):
    kind, details = server.wait(server.start(workflow(patch(dense_layers="0, 1-3"))))["status"]["messages"][-1]
    assert kind == "execution_error" and '"1-3" is not in this model' in details["exception_message"]
