"""MiniLM, ResNet-50 and SmolLM2, with their real weights, on `opencl`. It downloads 460 MB."""

import pytest
import torch
import transformers
from opencl_checks import (
    check_inference,
    check_training_step,
    launches,
    on_device,
)

import keyrail as kr

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["A train runs on two rails, which lie on sleepers and a bed of stones.", "Mind the gap."]


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        TEXTS, padding=True, return_tensors="pt"
    )
    return transformers.AutoModel.from_pretrained(name), inputs


def resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return model, {"pixel_values": torch.randn(1, 3, 224, 224)}


def smollm():
    inputs = transformers.AutoTokenizer.from_pretrained(CHAT)(TEXTS[0], return_tensors="pt")
    return transformers.AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32), inputs


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("load", [minilm, resnet, smollm])
def test_inference(load, is_compiled):
    print(check_inference(*load(), is_compiled), "launches")


def test_smollm2_generates_with_few_launches():
    model, prompt = smollm()
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    expected = model.generate(**prompt, **options)
    model, prompt = on_device(model, prompt)
    torch.compiler.reset()
    counts = []
    model.forward = torch.compile(model.forward, backend="keyrail")
    model.register_forward_pre_hook(lambda *_: counts.append(-launches()))
    model.register_forward_hook(lambda *_: counts.append(counts.pop() + launches()))
    with kr.no_fallback():
        assert model.generate(**prompt, **options).cpu().equal(expected)
    print("the launches for each token are", counts)
    assert len(counts) == 8
    assert max(counts) <= 15 * model.config.num_hidden_layers


def test_a_training_step():
    model, inputs = smollm()
    check_training_step(model, inputs, inputs["input_ids"][0].roll(-1))
