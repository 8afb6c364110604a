"""The chat example's model beside llama.cpp: speed, peak memory and perplexity.

docs/language-models.md says how to install the peer. A speed is the median of its rounds, in which
the engines take turns. Keyrail's includes the example's sampling. llama.cpp's has only its C calls,
and is the best of four settings: flash attention or not, and mapped weights or not. Both are warm,
so Keyrail has already compiled its graph for the length of the prompt.
"""

import argparse
import math
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from examples.language.files import CHAT_NAME, download
from examples.language.llama import Config, Llama
from examples.language.sampling import Sampler

import keyrail as kr

TYPES = {32: "float32", 16: "bfloat16", 8: "8 bits", 4: "4 bits"}
ENGINES = ["keyrail", "llama.cpp"]

# The tokens that are in the cache, the tokens of one timed call, and the most calls in a round.
SPEEDS = {
    "decode": (16, 1, 48),
    "decode-1000": (1000, 1, 24),
    "prefill-512": (0, 512, 1),
    "prefill-32": (0, 32, 1),
}
CASES = [*SPEEDS, "memory", "perplexity", "generate"]
POSITIONS = 1024
WINDOW = 512
SECONDS_PER_ROUND = 1.5
SECONDS_TO_SETTLE = 0.05  # Until the last engine's threads have stopped spinning.
SECONDS_FOR_PYTORCH_TO_SETTLE = 0.25


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="language_models", description=__doc__)
    parser.add_argument("--bits", type=int, nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--windows", type=int, default=8, help="of 512 tokens, for perplexity")
    parser.add_argument(
        "--gguf",
        type=Path,
        default=Path.home() / ".cache/keyrail/gguf/SmolLM2-135M-Instruct",
        help="a folder that keeps llama.cpp's files",
    )
    arguments = parser.parse_args()
    if min(arguments.threads, arguments.rounds, arguments.windows) < 1:
        parser.error("--threads, --rounds and --windows have to be at least 1")
    arguments.engines = [engine for engine in ENGINES if engine in arguments.engines]
    return arguments


def text_tokens(folder: Path) -> list[int]:
    """Chapters of Python's language reference, which come with the interpreter."""
    from pydoc_data.topics import topics

    from examples.language.tokenizer import Tokenizer

    chapters = ["objects", "execmodel", "types", "specialnames"]
    text = " ".join(" ".join(topics[name] for name in chapters).split())
    return Tokenizer(folder).encode(text)


class KeyrailContext:
    """The example's calls, with the methods of the peer's `Context`."""

    def __init__(self, model: Llama) -> None:
        self.model = model
        self.cache = model.new_cache()
        self.sample = Sampler(seed=0)

    def rewind(self, length: int) -> None:
        del self.cache.tokens[length:]

    def read(self, tokens: Sequence[int]) -> None:
        self.sample(self.model.read(tokens, self.cache))

    def all_logits(self, tokens: Sequence[int]) -> kr.Tensor:
        self.cache.reserve(len(tokens))
        inputs = kr.asarray(tokens), kr.arange(len(tokens)), self.cache.layers
        return self.model.logits(*inputs, last_only=False)


def load(
    engine: str, bits: int, arguments: argparse.Namespace, mappings: Sequence[bool] = (False, True)
) -> dict[str, Callable[[], Any]]:
    """For each of the engine's settings, a function that makes a context."""
    if engine == "keyrail":
        kr.set_num_threads(arguments.threads)
        model = Llama.load(arguments.folder, bits)
        return {"": lambda: KeyrailContext(model)}
    import llama_cpp_peer as peer

    path = peer.gguf_file(arguments.folder, bits, arguments.gguf)
    models = {mapped: peer.Model(path, mapped) for mapped in mappings}
    return {
        f"{'flash' if flash else 'no flash'}, {'mapped' if mapped else 'read'}": (
            lambda model=model, flash=flash: peer.Context(
                model, POSITIONS, arguments.threads, flash
            )
        )
        for mapped, model in models.items()
        for flash in (True, False)
    }


def tokens_per_second(context: Any, case: str, tokens: list[int]) -> float:
    start, length, calls = SPEEDS[case]
    context.rewind(start)
    time.sleep(SECONDS_TO_SETTLE)
    times = []
    for first in range(start, start + length * calls, length):
        before = time.perf_counter()
        context.read(tokens[first : first + length])
        times.append(time.perf_counter() - before)
        if sum(times) > SECONDS_PER_ROUND:
            break
    return length / median(times)


def timer(context: Any, case: str, tokens: list[int]) -> Callable[[], float]:
    """A function that measures one round's tokens a second."""
    start, length, _ = SPEEDS[case]
    context.read(tokens[: start + length])
    return lambda: tokens_per_second(context, case, tokens)


def generate_timer(
    bits: int, arguments: argparse.Namespace, tokens: list[int]
) -> Callable[[], float]:
    """The same for `generate`, over the tokens of the case "decode"."""
    import generation

    start, _, calls = SPEEDS["decode"]
    model = generation.load(arguments.folder, bits, arguments.threads)

    def measure_round() -> float:
        time.sleep(SECONDS_TO_SETTLE)
        seconds = generation.seconds_per_token(model, tokens[:start], calls)
        time.sleep(SECONDS_FOR_PYTORCH_TO_SETTLE)
        return 1 / seconds

    measure_round()  # It compiles.
    return measure_round


def speeds(engines: dict, rounds: int) -> list[tuple[float, str]]:
    """From a timer for each setting: each engine's best speed, and the setting that gave it."""
    timers = {(e, s): each for e, settings in engines.items() for s, each in settings.items()}
    rates: dict[tuple[str, str], list[float]] = {key: [] for key in timers}
    for _ in range(rounds):
        for key, measure_round in timers.items():
            rates[key].append(measure_round())
    return [max((median(rates[e, s]), s) for s in settings) for e, settings in engines.items()]


def perplexity(context: Any, tokens: list[int], windows: int) -> float:
    losses = []
    for start in range(0, len(tokens) - WINDOW, WINDOW)[:windows]:
        logits = kr.asarray(context.all_logits(tokens[start : start + WINDOW]))
        following = kr.asarray(tokens[start + 1 : start + WINDOW + 1])
        losses.append(float(kr.nn.cross_entropy(logits, following)))
    return math.exp(sum(losses) / len(losses))


def resident_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def memory(engine: str, bits: int, arguments: argparse.Namespace, tokens: list[int]) -> str:
    """Loads the model and fills the cache in four turns. It needs a process of its own."""
    if engine == "llama.cpp":
        import llama_cpp_peer  # noqa: F401
    imports = resident_bytes("VmRSS")
    # With a mapped file, llama.cpp would hold both the file's pages and its repacked weights.
    context = next(iter(load(engine, bits, arguments, mappings=[False]).values()))()
    for end in range(256, POSITIONS + 1, 256):
        context.read(tokens[end - 256 : end - 24])
        for token in tokens[end - 24 : end]:
            context.read([token])
    peak = resident_bytes("VmHWM")
    needed = context.model.nbytes + arguments.cache_bytes
    return (
        f"{peak / 1e6:.0f} MB, {peak / needed:.2f}x; "
        f"over imports {(peak - imports) / 1e6:.0f} MB, {(peak - imports) / needed:.2f}x "
        f"of {context.model.nbytes / 1e6:.1f} + {arguments.cache_bytes / 1e6:.1f} MB"
    )


def in_new_process(function: Callable[..., str], *args: object) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def measure(bits: int, arguments: argparse.Namespace, tokens: list[int]) -> None:
    engines = {engine: load(engine, bits, arguments) for engine in arguments.engines}
    for case in arguments.cases:
        ratio = ""
        if case == "memory":
            cells = [in_new_process(memory, e, bits, arguments, tokens) for e in engines]
        elif case == "perplexity":
            contexts = [next(iter(settings.values()))() for settings in engines.values()]
            cells = [f"{perplexity(c, tokens, arguments.windows):.3f}" for c in contexts]
        else:
            timers = {}
            for engine, settings in engines.items():
                if (engine, case) == ("keyrail", "generate"):
                    timers[engine] = {"": generate_timer(bits, arguments, tokens)}
                    continue
                calls = "decode" if case == "generate" else case
                timers[engine] = {s: timer(make(), calls, tokens) for s, make in settings.items()}
            best = speeds(timers, arguments.rounds)
            cells = [f"{rate:.1f}/s" + (f" ({how})" if how else "") for rate, how in best]
            ratio = f"{best[0][0] / best[1][0]:.2f}x" if len(best) == 2 else ""
        print("|", " | ".join([TYPES[bits], case, *cells, ratio]), "|", flush=True)


def main() -> None:
    arguments = parse_arguments()
    arguments.folder = download(CHAT_NAME)
    config = Config.load(arguments.folder / "config.json")
    heads = config.layers * 2 * config.cached_heads
    arguments.cache_bytes = heads * POSITIONS * config.head_size * kr.float16.itemsize
    tokens = text_tokens(arguments.folder)
    print(f"{CHAT_NAME}; Keyrail {kr.__version__}; {arguments.threads} threads; float16 caches")
    if "llama.cpp" in arguments.engines:
        import llama_cpp_peer as peer

        print(peer.description())
        if 4 in arguments.bits:
            tied = peer.embedding_type(peer.gguf_file(arguments.folder, 4, arguments.gguf))
            print(f"At 4 bits the tied embedding is {tied} in llama.cpp, and 8 bits in the example")
            if "generate" in arguments.cases:
                print("For generate it has 4 bits, like all that keyrail.torch.quantize is given")
    columns = ["Weights", "Case", *arguments.engines, "Ratio"]
    print(f"\n| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
    for bits in arguments.bits:
        measure(bits, arguments, tokens)


if __name__ == "__main__":
    main()
