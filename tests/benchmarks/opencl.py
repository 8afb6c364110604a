"""MiniLM on the device `opencl`, beside tinygrad on the same OpenCL driver.

It needs torch, transformers and tinygrad, and downloads all-MiniLM-L6-v2 (90 MB). Each call takes
tokens on the host and gives its result there. A figure is the median of its rounds, and the ratio
is tinygrad's best time over Keyrail's, so above 1 Keyrail is ahead.
"""

import argparse
import os
import time
from statistics import median

import numpy as np
import torch
import transformers
from engine_models import FirstResult

import keyrail as kr
import keyrail.torch

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--search",
        choices=["none", "narrow", "full"],
        default="narrow",
        help="how tinygrad tunes its kernels, which it remembers: 'narrow' tries only register "
        "tiles and takes minutes, and 'full' is its own BEAM=2, with far more candidates",
    )
    return parser.parse_args()


def keyrail_engine(model, inputs):
    program = torch.export.export(FirstResult(model, ["input_ids", "attention_mask"]), inputs)
    graph = keyrail.torch.from_exported(program, device="opencl")
    return lambda *arrays: graph(*(kr.asarray(x, device="opencl") for x in arrays)).numpy()


def tinygrad_engines(model, arrays, search):
    # It reads these when it is imported.
    os.environ["DEV"] = "CL"
    if loader := os.environ.get("KEYRAIL_OPENCL_LOADER"):
        os.environ["OPENCL_PATH"] = loader
    from tinygrad import Context
    from tinygrad.codegen.opt import Opt, OptOps
    from tinygrad.codegen.opt.search import actions
    from tinygrad_bert import Bert

    bert = Bert(model)
    plain = bert.engine()
    for _ in range(3):
        plain(*arrays)
    if search == "none":
        return {"tinygrad": plain}
    if search == "narrow":
        actions[:] = [Opt(OptOps.UPCAST, axis, size) for axis in range(3) for size in (4, 16)]
        actions.append(Opt(OptOps.UNROLL, 0, 4))
    tuned = bert.engine()
    with Context(BEAM=1 if search == "narrow" else 2):
        for _ in range(3):
            tuned(*arrays)
    return {"tinygrad": plain, f"tinygrad, {search} search": tuned}


def seconds(engine, arrays):
    start = time.perf_counter()
    engine(*arrays)
    return time.perf_counter() - start


@torch.no_grad()
def main():
    arguments = parse_arguments()
    model = transformers.BertModel.from_pretrained(NAME, add_pooling_layer=False).eval()
    torch.manual_seed(0)
    tokens = torch.randint(1000, 30000, (arguments.batch, arguments.tokens))
    mask = torch.ones_like(tokens)
    mask[-1, arguments.tokens * 7 // 8 :] = 0
    expected = model(tokens, mask)[0].numpy()
    arrays = tokens.numpy(), mask.numpy()
    engines = {"Keyrail": keyrail_engine(model, (tokens, mask))}
    engines |= tinygrad_engines(model, arrays, arguments.search)
    with kr.no_fallback():
        errors = [np.abs(engine(*arrays) - expected).max() for engine in engines.values()]
        if not np.max(errors) < 1e-4 * np.abs(expected).max():
            raise SystemExit(f"the results differ from PyTorch's by {errors}")
        turns = [[seconds(x, arrays) for x in engines.values()] for _ in range(arguments.rounds)]
    times = list(map(median, zip(*turns, strict=True)))
    print(f"| MiniLM, {arguments.batch} x {arguments.tokens} tokens | Time | Largest error |")
    print("|---|---|---|")
    for name, taken, error in zip(engines, times, errors, strict=True):
        print(f"| {name} | {taken * 1e3:.4g} ms | {error:.1e} |")
    print(f"| Ratio | {min(times[1:]) / times[0]:.2f}x | |")


if __name__ == "__main__":
    main()
