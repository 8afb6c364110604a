"""Transformers' own `generate` on SmolLM2-135M, with the model's `forward` compiled by Keyrail.

It downloads the weights (270 MB). Each figure is the median time from one token to the next.
`language_models --cases generate` measures the same beside llama.cpp.
"""

import argparse
import os
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
import transformers

import keyrail as kr
import keyrail.torch

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TYPES = {32: "float32", 16: "bfloat16", 8: "8 bits", 4: "4 bits"}


class Clock:
    """A streamer for `generate`, which notes when it is given the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def load(source: str | Path, bits: int, threads: int, compiled: bool = True) -> torch.nn.Module:
    """Quantized weights meet activations in float32, as they do in llama.cpp."""
    torch.set_num_threads(threads)
    kr.set_num_threads(threads)
    transformers.logging.disable_progress_bar()
    dtype = torch.bfloat16 if bits == 16 else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    if bits < 16:
        keyrail.torch.quantize(model, bits)
    if compiled:
        torch.compiler.reset()  # Dynamo compiles one function only so many times.
        model.forward = torch.compile(model.forward, backend="keyrail", fullgraph=True)
    return model


def seconds_per_token(model: torch.nn.Module, prompt: Sequence[int], count: int) -> float:
    """Of `count` greedy steps after the prompt. The first call also compiles three times."""
    tokens, clock = torch.tensor([prompt]), Clock()
    model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        do_sample=False,
        max_new_tokens=count + 1,
        eos_token_id=model.config.vocab_size,  # It never comes.
        streamer=clock,
    )
    return median(after - before for before, after in pairwise(clock.times[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="generation", description=__doc__)
    parser.add_argument("--bits", type=int, nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--context", type=int, default=16, help="the tokens in the prompt")
    parser.add_argument("--rounds", type=int, default=5, help="of 48 tokens each")
    arguments = parser.parse_args()
    if min(arguments.threads, arguments.context, arguments.rounds) < 1:
        parser.error("--threads, --context and --rounds have to be at least 1")
    prompt = [1000 + i % 1000 for i in range(arguments.context)]
    print(f"Keyrail {kr.__version__}, PyTorch {torch.__version__}; {arguments.threads} threads\n")
    print("| Weights | Compiled | Eager |\n| --- | ---: | ---: |")
    for bits in arguments.bits:
        models = [load(NAME, bits, arguments.threads, compiled) for compiled in (True, False)]
        turns = [
            [seconds_per_token(model, prompt, 48) for model in models]
            for _ in range(arguments.rounds + 1)
        ]
        times = map(median, zip(*turns[1:], strict=True))
        cells = [f"{seconds * 1e3:.1f} ms, {1 / seconds:.1f}/s" for seconds in times]
        print("|", " | ".join([TYPES[bits], *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
