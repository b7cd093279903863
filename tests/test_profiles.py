"""A profile's file, and every place that takes a profile."""

import dataclasses
import json
import pathlib

import pytest
import torch
from models import skip_inductor
from reference import clustered
from reports.test_compare import Attend, Outer, pipeline

import sparse_compile as sc

SLA = {"preset": "sla", "block_size": [64, 64], "min_tokens": 0, "keep": 0.25}
PROFILE = sc.Profile(SLA, "Attend", 0, [256], None, "a café's CPU", "error", 0.1, 0.08, None, 0.75, 1.0, 3.0)
TEXT = json.dumps({"format": 1, **vars(PROFILE)}, indent=2, ensure_ascii=False)

pytestmark = pytest.mark.filterwarnings("error::sparse_compile.ProfileWarning")


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr("sparse_compile.reports.trial.MOST_RUNS", 3)
    skip_inductor(monkeypatch)


@pytest.fixture
def file(tmp_path):
    PROFILE.save(tmp_path / "profile.json")
    return tmp_path / "profile.json"


def test_it_prints_as_a_table_and_loads_as_it_was_saved(file):
    assert sc.Profile.load(file) == PROFILE and file.stat().st_size < 1000
    opening, _, _, *rows = str(PROFILE).splitlines()
    assert opening == "Skipped 75% of attention's work, and saved 2.0 s of the dense run's 3.0 s"
    assert [" ".join(row.split()) for row in rows[3:6]] == [
        "keep 0.25",
        "model Attend with 0 parameters",
        "size 256 tokens",
    ]


def test_a_file_of_format_1_loads():
    profile = sc.Profile.load(pathlib.Path(__file__).parent / "released" / "profile_format_1.json")
    assert profile.options == {"target_error": 0.1, "dense_steps": 0} and profile.speedup == 1.25


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_windows_editors_file_loads_the_same(file, encoding):
    file.write_text(TEXT, encoding=encoding, newline="\r\n")
    assert sc.Profile.load(file) == PROFILE


BAD_FILES = {
    "damaged, or not JSON": TEXT[:-20],
    "not JSON": "[" * 100_000,
    "unknown key 'modle'": TEXT.replace('"model"', '"modle"'),
    "unknown option 'kep'": TEXT.replace('"keep"', '"kep"'),
    "unknown option 'inductor'": TEXT.replace('"keep"', '"inductor"'),
    "'keep' must be a number": TEXT.replace("0.25", '"0,25"'),
    "'keep' twice": TEXT.replace('"min_tokens"', '"keep"'),
    "'tokens' must be a list of counts": TEXT.replace("256", "true"),
    "'goal' must be a finite number": TEXT.replace("0.1", "NaN"),
    "newer, so upgrade": TEXT.replace('"format": 1', '"format": 2, "new": 0'),
    "needs the keys": "[1]",
    "over 1 MB": TEXT + " " * 10**6,
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_a_bad_file_is_named_with_its_fault_and_changes_nothing(file, words):
    file.write_text(BAD_FILES[words], encoding="utf-8")
    with pytest.raises(ValueError, match=f"profile.json.*{words}"):
        sc.enable(model := Attend(), profile=file)
    assert vars(model).keys() == vars(Attend()).keys()


def test_what_is_no_profile_and_what_no_file_can_hold(file):
    for given, words in ((file.with_name("none.json"), "cannot read"), (3, "must be a path")):
        with pytest.raises(ValueError, match=words):
            torch.compile(Attend(), backend="sparse_attn", options={"profile": given})(*clustered(1, 1, 256, 16))
    with pytest.raises(ValueError, match="cannot hold"):
        sc.Profile({"layout": print}).save(file)
    assert sc.Profile.load(file) == PROFILE


def compared(model, **options):
    def run(*tensors):
        return sc.compare(model, **options)(*tensors).runs[0].calls

    return run


WAYS = {
    "enable": sc.enable,
    "backend": lambda model, **options: torch.compile(model, backend="sparse_attn", options=options),
    "compare": compared,
}


def density(way, tokens=256, model=Attend, **options):
    with sc.record() as log:
        WAYS[way](model(), **options)(*clustered(1, 1, tokens, 16))
    return log.calls[-1].density


@pytest.mark.parametrize("way", WAYS)
def test_options_beside_a_profile_override_it(way, file):
    assert density(way, profile=str(file)) == density(way, profile=PROFILE) == 0.25
    assert density(way, profile=file, keep=0.5) == 0.5
    assert density(way, profile=sc.Profile({"keep": 0.5, "min_tokens": 0}), target_error=1e-6) == 1


@pytest.mark.parametrize("way", WAYS)
def test_another_model_or_size_warns(way):
    with pytest.warns(sc.ProfileWarning, match="256 tokens, and attention here has 512"):
        density(way, 512, profile=PROFILE)
    with pytest.warns(sc.ProfileWarning, match="tuned on Attend .* not on Outer"):
        density(way, model=lambda: Outer(Attend()), profile=PROFILE)
    with pytest.warns(sc.ProfileWarning, match="Attend with 1,000 parameters"):
        density(way, profile=dataclasses.replace(PROFILE, parameters=1000))
    with pytest.warns(sc.ProfileWarning, match="'dense_steps' has no effect"):
        assert density(way, profile=sc.Profile(SLA | {"dense_steps": 1})) == 0.25


def test_a_file_that_changes_is_read_again_by_the_next_compile(file):
    assert density("backend", profile=str(file)) == 0.25
    sc.Profile(SLA | {"keep": 0.75}).save(file)
    assert density("backend", profile=str(file)) == 0.75


@pytest.mark.parametrize("switch", [sc.enable, sc.compile_pipeline])
def test_a_pipeline_takes_the_profiles_steps_and_layers(switch):
    def sparse_calls(**options):
        with sc.record() as log:
            switch(pipe, profile=profile, **options)("", **inputs | {"num_inference_steps": 3, "output_type": "latent"})
        return [(call.step, call.module) for call in log.calls if call.sparse]

    pipe, inputs = pipeline()
    profile = sc.Profile(SLA | {"min_tokens": 64, "dense_steps": 2, "dense_layers": [0]})
    assert sparse_calls() == [(2, "blocks.1.attn1")]
    assert sparse_calls(dense_steps=1) == [(1, "blocks.1.attn1"), (2, "blocks.1.attn1")]


def test_a_pipeline_is_compared_under_a_profile_with_a_sweep_beside_it():
    (pipe, inputs), profile = pipeline(), sc.Profile(SLA | {"min_tokens": 64, "dense_steps": 1})
    inputs |= {"num_inference_steps": 2, "output_type": "latent"}
    runs = sc.compare(pipe, profile=profile, keep=[0.5, 0.75])("", **inputs).runs
    assert [(run.label, run.density) for run in runs] == [("sla, keep 0.5", 0.75), ("sla, keep 0.75", 0.875)]


def test_a_path_may_begin_at_home(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    sc.Profile({"keep": 0.5}).save("~/wan.json")
    assert sc.Profile.load("~/wan.json") == sc.Profile.load(tmp_path / "wan.json") == sc.Profile({"keep": 0.5})
