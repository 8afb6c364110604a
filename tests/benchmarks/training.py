"""Forward and backward passes by `torch.compile(backend="keyrail")`, beside eager and Inductor.

The models are Transformers' own, with random weights. Each figure is the median of its rounds, and
the ratio is the faster peer's time over Keyrail's, so above 1 Keyrail is ahead. Inductor needs a
C++ compiler, and a minute or two the first time.
"""

import argparse
import os
import re
import time
from collections.abc import Callable
from statistics import median

import torch
import transformers

import keyrail as kr
import keyrail.torch

Inputs = dict[str, torch.Tensor]

SECONDS_PER_TIMING = 0.3
# After its last operator, PyTorch's OpenMP threads spin for up to 0.2 s, on the cores that we need.
SECONDS_TO_SETTLE = 0.25


def llama(batch: int, tokens: int) -> tuple[torch.nn.Module, Inputs]:
    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=256,
        intermediate_size=688,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=4,
        use_cache=False,
    )
    ids = torch.randint(config.vocab_size, (batch, tokens))
    return transformers.LlamaForCausalLM(config), {"input_ids": ids, "labels": ids.clone()}


def resnet(batch: int, side: int) -> tuple[torch.nn.Module, Inputs]:
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[1, 1, 1, 1], hidden_sizes=[64, 128, 256, 512], num_labels=10
    )
    inputs = {
        "pixel_values": torch.randn(batch, 3, side, side),
        "labels": torch.randint(config.num_labels, (batch,)),
    }
    return transformers.ResNetForImageClassification(config), inputs


CASES: dict[str, Callable[[], tuple[torch.nn.Module, Inputs]]] = {
    "llama/4x256": lambda: llama(4, 256),
    "resnet/16x3x96x96": lambda: resnet(16, 96),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="training", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regex to find in MODEL/SHAPE")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if min(arguments.threads, arguments.rounds) < 1:
        parser.error("--threads and --rounds have to be at least 1")
    return arguments


def step(model: torch.nn.Module, inputs: Inputs) -> list[torch.Tensor]:
    """The gradients of the loss."""
    return list(torch.autograd.grad(model(**inputs).loss, list(model.parameters())))


def seconds_per_step(model: torch.nn.Module, inputs: Inputs) -> float:
    time.sleep(SECONDS_TO_SETTLE)
    step(model, inputs)
    steps, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SECONDS_PER_TIMING:
        step(model, inputs)
        steps += 1
    return elapsed / steps


def measure(label: str, model: torch.nn.Module, inputs: Inputs, rounds: int) -> None:
    contenders = [
        torch.compile(model, backend="keyrail", dynamic=False, options={"device": "cpu"}),
        model,
        torch.compile(model, backend="inductor", dynamic=False),
    ]
    found, expected, _ = (step(each, inputs) for each in contenders)
    error = max(((a - b).norm() / b.norm()).item() for a, b in zip(found, expected, strict=True))
    if not error < 1e-2:  # A ReLU that rounding puts on the other side of zero moves a gradient.
        raise SystemExit(f"{label}: the gradients differ by {error}")
    turns = [[seconds_per_step(each, inputs) for each in contenders] for _ in range(rounds)]
    ours, *theirs = map(median, zip(*turns, strict=True))
    times = [f"{seconds * 1e3:.4g} ms" for seconds in (ours, *theirs)]
    cells = [label, *times, f"{min(theirs) / ours:.2f}x", f"{error:.0e}"]
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    kr.set_num_threads(arguments.threads)
    print(f"Keyrail {kr.__version__}, PyTorch {torch.__version__}; {arguments.threads} threads\n")
    print("| Case | Keyrail | Eager PyTorch | Inductor | Ratio | Largest relative difference |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for label, make in CASES.items():
        if re.search(arguments.filter, label):
            torch.manual_seed(0)
            model, inputs = make()
            measure(label, model.train(), inputs, arguments.rounds)


if __name__ == "__main__":
    main()
