"""Three pretrained models against eager PyTorch. It downloads their weights (740 MB).

tools/bazel run //tests/peers/backend:real_weights_test -- -s
"""

import pytest
import torch
from comparing import compiled
from tests.benchmarks.models import inputs_for, load
from torch.export import Dim, export

import keyrail as kr
from keyrail.torch import from_exported

SHAPES = {"gpt2": (1, 32), "minilm": (3, 24), "resnet50": (1, 3, 224, 224)}


@pytest.mark.parametrize("device", ["cpu", "mtia", "acme"])
@pytest.mark.parametrize("name", SHAPES)
@torch.no_grad()
def test_within_a_thousandth(name, device):
    model, inputs = load(name), inputs_for(name, SHAPES[name])
    kr.fallback_counts(device, reset=True)
    error = (compiled(model, device, fullgraph=True)(**inputs)[0] - model(**inputs)[0]).abs().max()
    print(f"{name} on {device}: {error:.1e}, with the fallbacks {kr.fallback_counts(device)}")
    assert error < 1e-3


def test_generation_with_a_cache():
    model, inputs = load("gpt2"), inputs_for("gpt2", (1, 8))
    expected = model.generate(**inputs, max_new_tokens=24, do_sample=False)
    model.forward = compiled(model.forward)
    assert torch.equal(model.generate(**inputs, max_new_tokens=24, do_sample=False), expected)


@torch.no_grad()
def test_exported_and_saved(tmp_path):
    model, example = load("minilm"), inputs_for("minilm", (2, 9))
    sizes = {name: {0: Dim("batch"), 1: Dim("length", max=512)} for name in example}
    from_exported(export(model, (), example, dynamic_shapes=sizes)).save(tmp_path / "minilm.krg")
    graph = kr.load_graph(tmp_path / "minilm.krg", device="mtia")
    for shape in (1, 12), (3, 24):
        inputs = inputs_for("minilm", shape)
        y = graph(**{name: kr.from_dlpack(x).to("mtia") for name, x in inputs.items()})
        error = torch.from_dlpack(y["last_hidden_state"].to("cpu")) - model(**inputs)[0]
        assert error.abs().max() < 1e-3
