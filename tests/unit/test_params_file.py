"""The overrides of `-S`, and YAML aliases in params.yaml."""

import sys

import pytest

from sgdlab.pipeline.params_file import apply_override, find_collection_alias_line, read_yaml
from sgdlab.pipeline.planning import plan_pipeline
from sgdlab.utils.errors import StudyError
from tests.helpers import ROOT, get_default_params


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3", 3),
        ("1e15", 1e15),
        ("-0.5", -0.5),
        ("false", False),
        ("null", None),
        ("all", "all"),
        ("/path/to/pets", "/path/to/pets"),
        ("heavy ball", "heavy ball"),
        ("'café, [1]'", "café, [1]"),
        ("[sgd,asgd]", ["sgd", "asgd"]),
        ("[[0.9, 0.99]]", [[0.9, 0.99]]),
        ("{shape:cosine,warmup:0.05}", {"shape": "cosine", "warmup": 0.05}),
        ("{class: a.B, label: 'β', v: {b: {}}}", {"class": "a.B", "label": "β", "v": {"b": {}}}),
    ],
)
@pytest.mark.parametrize("prefix", ["", "+", "++"])
def test_an_override_replaces_an_existing_value(prefix, text, expected):
    params = {"a": {"b": {"old": 1}, "c": 2}}
    apply_override(params, f"{prefix}a.b={text}")
    assert params == {"a": {"b": expected, "c": 2}}
    assert type(params["a"]["b"]) is type(expected)


def test_an_override_adds_and_removes_keys():
    params = get_default_params()
    for text in ("+autoencoder.variants.b64={batch_size:64}", "~replay", "+quick.text.seeds=2"):
        apply_override(params, text)
    assert params["autoencoder"]["variants"]["b64"] == {"batch_size": 64}
    assert params["quick"]["text"] == {"seeds": 2}
    assert "replay" not in params


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed", "must have the form key=value"),
        ("paper.resnet.seed=1", r"unknown key seed.*did you mean seeds.*To add it: \+paper"),
        ("seed.first=1", "unknown key first"),
        ("~replay.resnets", r"unknown key resnets.*did you mean resnet\?\)$"),
        ("optimizers=[sgd", "cannot read the value of optimizers"),
        ("images.name=café", "cannot read the value of images.name.*inner quotes"),
        ("seed=&a [*a]", "cannot read the value of seed"),
        pytest.param("seed=" + "[" * 2000 + "]" * 2000, "cannot read the value", id="nested"),
        ("seed=1,2", "is a sweep, which only `dvc exp run --queue` accepts"),
        ("seed=range(1,3)", "is a sweep"),
    ],
)
def test_an_invalid_override_is_rejected(override, message):
    params = get_default_params()
    with pytest.raises(StudyError, match=message):
        apply_override(params, override)
    assert params == get_default_params()


def test_an_override_without_hydra_names_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "hydra.errors", None)
    with pytest.raises(StudyError, match="pip install hydra-core"):
        apply_override({"seed": 0}, "seed=1")


def test_an_override_of_an_aliased_mapping_is_neither_lost_nor_duplicated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "params.yaml").write_text("n: &n 1\nm: *n\nhb: &g {lr: 1}\nnag: *g\n")
    apply_override(params := read_yaml(file), "hb.lr=2")
    assert (params["hb"], params["nag"]) == ({"lr": 2}, {"lr": 1})
    monkeypatch.setenv("DVC_EXP_BASELINE_REV", "set by `dvc exp run`")
    with pytest.raises(StudyError, match=r"line 4 of params\.yaml repeats a mapping"):
        plan_pipeline()
    assert find_collection_alias_line(ROOT / "params.yaml") is None
