"""Three pretrained models through `torch.compile(backend="keyrail")`, beside eager PyTorch.

It downloads their weights (740 MB). Each figure is the median of its rounds, and the ratio is
PyTorch's time over Keyrail's, so above 1 Keyrail is ahead.
"""

import argparse
import os
import re
import time
from statistics import median

import torch
import transformers

import keyrail as kr
import keyrail.torch

MODELS = {
    "gpt2": (transformers.GPT2LMHeadModel, "openai-community/gpt2"),
    "minilm": (transformers.BertModel, "sentence-transformers/all-MiniLM-L6-v2"),
    "resnet50": (transformers.ResNetForImageClassification, "microsoft/resnet-50"),
}
# Each model's batches of tokens or images.
SHAPES = {
    "gpt2": [(1, 16), (1, 128)],
    "minilm": [(1, 16), (8, 128)],
    "resnet50": [(1, 3, 224, 224), (4, 3, 224, 224)],
}
SECONDS_PER_TIMING = 0.2
# After its last operator, PyTorch's OpenMP threads spin for up to 0.2 s, on the cores that we need.
SECONDS_TO_SETTLE = 0.25


def parse_arguments():
    parser = argparse.ArgumentParser(prog="models", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regex to find in MODEL/SHAPE")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if min(arguments.threads, arguments.rounds) < 1:
        parser.error("--threads and --rounds have to be at least 1")
    return arguments


def load(name):
    kind, repository = MODELS[name]
    return kind.from_pretrained(repository).eval()


def inputs_for(name, shape):
    generator = torch.Generator().manual_seed(0)
    if name == "resnet50":
        return {"pixel_values": torch.randn(shape, generator=generator)}
    inputs = {"input_ids": torch.randint(1000, 30000, shape, generator=generator)}
    if name == "minilm":  # As a tokenizer pads a batch: each text is shorter than the one before.
        lengths = shape[1] - 4 * torch.arange(shape[0])
        inputs["attention_mask"] = (torch.arange(shape[1]) < lengths[:, None]).long()
    return inputs


def seconds_per_call(model, inputs):
    time.sleep(SECONDS_TO_SETTLE)
    model(**inputs)
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SECONDS_PER_TIMING:
        model(**inputs)
        calls += 1
    return elapsed / calls


def measure(label, model, inputs, rounds):
    compiled = torch.compile(model, backend="keyrail", dynamic=False, options={"device": "cpu"})
    error = (compiled(**inputs)[0] - model(**inputs)[0]).abs().max().item()
    if not error < 1e-3:
        raise SystemExit(f"{label}: the results differ by {error}")
    turns = [[seconds_per_call(m, inputs) for m in (compiled, model)] for _ in range(rounds)]
    ours, theirs = map(median, zip(*turns, strict=True))
    cells = (
        f"{ours * 1e3:.4g} ms",
        f"{theirs * 1e3:.4g} ms",
        f"{theirs / ours:.2f}x",
        f"{error:.0e}",
    )
    print("|", " | ".join([label, *cells]), "|", flush=True)


@torch.no_grad()
def main():
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    kr.set_num_threads(arguments.threads)
    transformers.logging.disable_progress_bar()
    print(f"Keyrail {kr.__version__}, PyTorch {torch.__version__}; {arguments.threads} threads\n")
    print("| Case | Keyrail | Eager PyTorch | Ratio | Largest difference |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name, shapes in SHAPES.items():
        labels = {f"{name}/{'x'.join(map(str, shape))}": shape for shape in shapes}
        chosen = [label for label in labels if re.search(arguments.filter, label)]
        model = load(name) if chosen else None
        for label in chosen:
            measure(label, model, inputs_for(name, labels[label]), arguments.rounds)


if __name__ == "__main__":
    main()
