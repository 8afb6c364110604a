"""One of everything that a program can pickle. Run on a release, it stores that release's pickles.

The first release wrote v1_picklable.pickle: `python picklable.py v1_picklable.pickle`.
"""

import inspect
import pickle
import sys
from pathlib import Path

import keyrail as kr


def functions_and_classes():
    modules = (kr, kr.autograd, kr.fft, kr.library, kr.linalg, kr.nn, kr.random)
    found = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    for label, value in list(found.items()):
        if inspect.isclass(value):
            for name in vars(value):
                if not name.startswith("_") or (value is kr.Tensor and name.endswith("__")):
                    found[f"{label}.{name}"] = getattr(value, name)
    return {
        label: value
        for label, value in found.items()
        if callable(value) and not label.startswith("keyrail.Sym")
    }


def results():
    x = kr.asarray([1.0, 2, 2])
    graph = kr.make_graph(lambda x: (x[1:] * 2).sum())(x)
    estimate = kr.estimate(lambda x: x * 2, peak_flops=1e9, peak_bytes_per_second=1e9)(x)
    assert estimate.by_operator  # It now holds its rates and its rows too.
    return {
        "unique": [f(x) for f in (kr.unique_all, kr.unique_counts, kr.unique_inverse)],
        "linalg": [getattr(kr.linalg, f)(kr.eye(2)) for f in ("eigh", "qr", "slogdet", "svd")],
        "limits": [kr.finfo(kr.float16), kr.iinfo(kr.int8)],
        "namespace info": kr.__array_namespace_info__(),
        "graph": graph,
        "graph inputs": list(graph.inputs),
        "estimate": estimate,
        "plugin": kr.Plugin("acme", "libacme.so", None),
        "event": kr.Event(),
        "mode": kr.DispatchMode(),
        "no_grad": kr.no_grad(),
        "errors": [kr.AxisError("axis"), kr.linalg.LinAlgError("singular")],
    }


def _can_pickle(value):
    try:
        pickle.dumps(value)
    except (TypeError, pickle.PicklingError):
        return False
    return True


if __name__ == "__main__":
    named = {name: value for name, value in functions_and_classes().items() if _can_pickle(value)}
    groups = {"functions and classes": named, "results": results()}
    stored = {
        name: [pickle.dumps(x, protocol) for protocol in (2, 5)] for name, x in groups.items()
    }
    Path(sys.argv[1]).write_bytes(pickle.dumps(stored, 4))
