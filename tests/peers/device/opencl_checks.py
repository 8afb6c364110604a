"""Runs Transformers' models on the device `opencl`, and compares them with PyTorch's results."""

import copy

import torch

import keyrail as kr
import keyrail.torch


def on_device(model, inputs):
    device = keyrail.torch.device("opencl")
    return copy.deepcopy(model).to(device), {name: x.to(device) for name, x in inputs.items()}


def assert_near(found, expected):
    error = (found.cpu() - expected).abs().max() / expected.abs().max()
    print(f"it differs by {error:.1e} of the largest")
    assert error < 1e-4


def launches():
    return kr.device_stats("opencl")["generated_launches"]


@torch.no_grad()
def check_inference(model, inputs, is_compiled):
    """Gives the launches of a call."""
    expected = model.eval()(**inputs)[0]
    model, inputs = on_device(model, inputs)
    if is_compiled:
        torch.compiler.reset()
        model = torch.compile(model, backend="keyrail", fullgraph=True)
    with kr.no_fallback():
        model(**inputs)
        before = launches()
        found = model(**inputs)[0]
        count = launches() - before
    assert_near(found, expected)
    return count


def check_training_step(model, inputs, labels):
    """One step of SGD, against PyTorch's in float64. The model must have no dropout."""

    def step(model, inputs):
        # Transformers' own loss is always in float32.
        logits = model(**inputs).logits.flatten(0, -2)
        loss = torch.nn.functional.cross_entropy(logits, labels.to(logits.device))
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return loss.detach()

    def outcome(model, inputs):
        loss = step(model, inputs)
        weights = list(model.parameters())
        parts = [loss], [x.grad for x in weights], weights
        return [torch.cat([x.detach().cpu().flatten() for x in part]) for part in parts]

    wide = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    exact = outcome(copy.deepcopy(model.train()).double(), wide)
    with kr.no_fallback():
        ours = outcome(*on_device(model, inputs))
    for found, expected in zip(ours, exact, strict=True):
        assert_near(found, expected)
