"""Eager PyTorch code with its tensors on Keyrail's cpu device, beside the same on PyTorch's CPU.

It downloads SmolLM2-135M-Instruct (270 MB). Each figure is the median of its rounds, and the ratio
is PyTorch's time over Keyrail's, so above 1 Keyrail is ahead.
"""

import argparse
import copy
import time
import timeit
from functools import partial
from statistics import median

import torch
import transformers
from torch.nn import functional

import keyrail.torch

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 64
CALLS = 5000
# After its last operator, PyTorch's OpenMP threads spin for up to 0.2 s, on the cores that we need.
SECONDS_TO_SETTLE = 0.25
# On vectors x and y of 8 elements, and a matrix m of 8x8.
SMALL_CALLS = [
    "x + y",
    "x * 2.0",
    "x.add_(y)",
    "x.relu()",
    "x.sum()",
    "x.half()",
    "x[0].item()",
    "x.view(2, 4)",
    "torch.zeros_like(x)",
    "torch.cat([x, y])",
    "m @ m",
    "m.softmax(-1)",
    "F.linear(m, m, x)",
]


def report(label, timers, rounds, unit, scale):
    """Times Keyrail and PyTorch in turns."""
    ours, theirs = map(median, zip(*([t() for t in timers] for _ in range(rounds)), strict=True))
    cells = f"{ours * scale:.3g} {unit}", f"{theirs * scale:.3g} {unit}", f"{theirs / ours:.2f}x"
    print("|", " | ".join([label, *cells]), "|", flush=True)


def small_timer(call, device):
    x, y, m = (torch.zeros(shape, device=device) for shape in (8, 8, (8, 8)))
    timer = timeit.Timer(call, globals={"x": x, "y": y, "m": m, "torch": torch, "F": functional})
    timer.timeit(10)
    return partial(timer.timeit, CALLS)


def generate(model, prompt, count, cache="dynamic"):
    """Gives the seconds and the tokens."""
    time.sleep(SECONDS_TO_SETTLE)
    start = time.perf_counter()
    inputs = {name: x.to(model.device) for name, x in prompt.items()}
    counts = {"min_new_tokens": count, "max_new_tokens": count}
    tokens = model.generate(
        **inputs, **counts, do_sample=False, cache_implementation=cache
    ).tolist()
    return time.perf_counter() - start, tokens


def measure_generation(device, rounds):
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    # The copy brings the mapped weights into memory, as moving them does.
    theirs = copy.deepcopy(transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"))
    models = copy.deepcopy(theirs).to(device), theirs

    def timers(*args):
        return [lambda model=model: generate(model, prompt, *args)[0] for model in models]

    report("SmolLM2, the process's first token", timers(1), 1, "s", 1)
    report(f"SmolLM2, the first {TOKENS} tokens, each", timers(TOKENS), 1, "ms", 1e3 / TOKENS)
    for cache in "dynamic", "static":
        ours, expected = (generate(model, prompt, TOKENS, cache)[1] for model in models)
        if ours != expected:
            raise SystemExit(f"the tokens differ with a {cache} cache")
        label = f"SmolLM2, {TOKENS} tokens with a {cache} cache, each"
        report(label, timers(TOKENS, cache), rounds, "ms", 1e3 / TOKENS)


def main():
    parser = argparse.ArgumentParser(prog="torch_device", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    transformers.logging.disable_progress_bar()
    device = keyrail.torch.device("cpu")
    print(f"PyTorch {torch.__version__}; {torch.get_num_threads()} threads\n")
    print("| Case | Keyrail | PyTorch | Ratio |\n|---|---:|---:|---:|")
    measure_generation(device, rounds)  # First, while nothing has been traced.
    for call in SMALL_CALLS:
        timers = [small_timer(call, where) for where in (device, "cpu")]
        report(f"`{call}`", timers, 3 * rounds, "µs", 1e6 / CALLS)


if __name__ == "__main__":
    main()
