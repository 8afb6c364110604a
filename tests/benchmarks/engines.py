"""Exported models in float32, beside ONNX Runtime and OpenVINO.

The peers come from PyPI: docs/performance.md has the command. Each figure is the median of its
rounds, in which the engines take turns. The ratio is the faster peer's time over Keyrail's.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np

import keyrail as kr

# Neither peer may report on its use, which is decided when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None
import onnxruntime  # noqa: E402
import openvino  # noqa: E402

IMAGE = (1, 3, 224, 224)
CASES = [
    ("minilm", (1, 16)),
    ("minilm", (8, 128)),
    ("gpt2", (1, 128)),
    ("vit-b", IMAGE),
    ("resnet50", IMAGE),
    ("convnext-t", IMAGE),
    ("mobilenetv2", IMAGE),
]
SECONDS_PER_TIMING = 0.15
SECONDS_TO_SETTLE = 0.1  # Until the last engine's threads have stopped spinning.


def parse_arguments():
    parser = argparse.ArgumentParser(prog="engines", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regex to find in MODEL/SHAPE")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--exports", type=Path, help="a folder that keeps the exported models")
    parser.add_argument("--no-torch", action="store_true", help="leave out torch.compile")
    arguments = parser.parse_args()
    if min(arguments.threads, arguments.rounds) < 1:
        parser.error("--threads and --rounds have to be at least 1")
    return arguments


def export(case, folder):
    import engine_models
    import torch

    import keyrail.torch

    model, inputs = engine_models.build(*case)
    with torch.no_grad():
        program = torch.export.export(model, inputs)
        expected = model(*inputs)
    folder.mkdir(parents=True, exist_ok=True)
    keyrail.torch.from_exported(program).save(folder / "model.krg")
    torch.onnx.export(program, f=folder / "model.onnx", verbose=False)
    np.savez(folder / "arrays.npz", *(x.numpy() for x in (expected, *inputs)))


def keyrail_engine(folder, inputs):
    graph = kr.load_graph(folder / "model.krg")
    tensors = [kr.asarray(x) for x in inputs]
    return lambda: graph(*tensors)


def onnxruntime_engine(folder, inputs, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    feed = {x.name: array for x, array in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)[0]


def openvino_engine(folder, inputs, threads):
    # By default it computes in bfloat16 where the processor can, and uses one thread of a core.
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
    }
    model = openvino.Core().compile_model(folder / "model.onnx", "CPU", settings)
    request = model.create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def compiled_engine(case):
    import engine_models
    import torch

    import keyrail.torch

    device = keyrail.torch.device("cpu")
    model, inputs = engine_models.build(*case)
    torch.compiler.reset()
    compiled = torch.no_grad(torch.compile(model.to(device), backend="keyrail", dynamic=False))
    inputs = [x.to(device) for x in inputs]
    return lambda: keyrail.torch.to_keyrail(compiled(*inputs))


def seconds_per_call(engine):
    time.sleep(SECONDS_TO_SETTLE)
    engine()
    times, start = [], time.perf_counter()
    while len(times) < 2 or time.perf_counter() - start < SECONDS_PER_TIMING:
        before = time.perf_counter()
        engine()
        times.append(time.perf_counter() - before)
    return median(times)


def measure(label, case, folder, arguments):
    """Prints a row, and returns its ratio."""
    if not (folder / "arrays.npz").exists():
        export(case, folder)
    expected, *inputs = np.load(folder / "arrays.npz").values()
    engines = [
        keyrail_engine(folder, inputs),
        onnxruntime_engine(folder, inputs, arguments.threads),
        openvino_engine(folder, inputs, arguments.threads),
        *([] if arguments.no_torch else [compiled_engine(case)]),
    ]
    errors = [np.abs(np.asarray(engine()) - expected).max() for engine in engines]
    if not np.max(errors) < 1e-3 * np.abs(expected).max():
        raise SystemExit(f"{label}: the results differ from PyTorch's by {errors}")
    turns = [list(map(seconds_per_call, engines)) for _ in range(arguments.rounds)]
    times = list(map(median, zip(*turns, strict=True)))
    ratio = min(times[1:3]) / times[0]
    cells = [f"{seconds * 1e3:.4g} ms" for seconds in times]
    print("|", " | ".join([label, *cells[:3], f"{ratio:.2f}x", *cells[3:]]), "|", flush=True)
    return ratio


def main():
    arguments = parse_arguments()
    kr.set_num_threads(arguments.threads)
    peers = f"ONNX Runtime {onnxruntime.__version__}, OpenVINO {openvino.__version__}"
    print(f"Keyrail {kr.__version__}, {peers}; {arguments.threads} threads\n")
    columns = ["Keyrail", "ONNX Runtime", "OpenVINO", "Ratio"]
    columns += [] if arguments.no_torch else ["By `torch.compile`"]
    print(f"| Case | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
    ratios = []
    for name, shape in CASES:
        label = f"{name}/{'x'.join(map(str, shape))}"
        if re.search(arguments.filter, label):
            with tempfile.TemporaryDirectory() as scratch:
                folder = (arguments.exports or Path(scratch)) / label
                ratios.append(measure(label, (name, shape), folder, arguments))
    if ratios:
        print(f"\nGeometric mean: {geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
