"""Runs a GPT-2 whose weights stay on the device beside PyTorch's, and prints a Markdown table."""

import argparse
from typing import Any

import torch
from benchmark import Bench, Work, layer_norm

import keyrail as kr

HEAD = 64
VOCABULARY = 50257


def random_weights(layers: int, width: int, dtype: Any, device: str) -> list[Any]:
    """The embedding, and then four matrices for each layer."""
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)] * layers
    return [
        torch.randn(shape, dtype=dtype, device=device) / shape[1] ** 0.5
        for shape in [(VOCABULARY, width), *shapes]
    ]


def next_logits(nn: Any, weights: list[Any], tokens: Any) -> Any:
    """`nn` is either library's module of layers."""
    x = weights[0][tokens]
    length, width = x.shape
    for first in range(1, len(weights), 4):
        mix, out, up, down = weights[first : first + 4]
        mixed = nn.linear(layer_norm(x), mix).reshape(1, length, 3, -1, HEAD)
        heads = [mixed[:, :, i].swapaxes(1, 2) for i in range(3)]
        attended = nn.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + nn.linear(attended.swapaxes(1, 2).reshape(length, width), out)
        x = x + nn.linear(nn.gelu(nn.linear(layer_norm(x), up)), down)
    return nn.linear(layer_norm(x[-1:]), weights[0])


def measure(bench: Bench, weights: list[Any], length: int) -> list[float]:
    """Seconds for Keyrail's graph, eager Keyrail and eager PyTorch, once they agree."""
    tokens = torch.randint(VOCABULARY, (length,), device=bench.device)
    our_weights, our_tokens = [kr.from_dlpack(w) for w in weights], kr.from_dlpack(tokens)
    graph = kr.make_graph(lambda tokens: next_logits(kr.nn, our_weights, tokens))(our_tokens)
    works: list[Work] = [
        lambda: graph(our_tokens),
        lambda: next_logits(kr.nn, our_weights, our_tokens),
        lambda: next_logits(torch.nn.functional, weights, tokens),
    ]
    seconds = bench.seconds(works, 10)
    tolerance = 1e-3 if weights[0].dtype == torch.float32 else 0.25
    for work in works[:2]:  # By now the graph runs as CUDA graphs.
        torch.testing.assert_close(torch.from_dlpack(work()), works[2](), rtol=0, atol=tolerance)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=768, help=f"a multiple of {HEAD}")
    parser.add_argument("--lengths", type=int, nargs="+", default=[1, 512], help="in tokens")
    arguments = parser.parse_args()
    bench = Bench(arguments.device)
    print("| GPT-2 | Keyrail's graph | Eager Keyrail | Eager PyTorch |\n|---|---:|---:|---:|")
    for dtype in [torch.float32, torch.bfloat16]:
        weights = random_weights(arguments.layers, arguments.width, dtype, bench.device)
        for length in arguments.lengths:
            with kr.no_fallback():
                times = " | ".join(f"{s * 1e3:.2f} ms" for s in measure(bench, weights, length))
            print(f"| {length} tokens, {dtype} | {times} |")
    print(f"\n{kr.device_stats(bench.device)}")


if __name__ == "__main__":
    main()
