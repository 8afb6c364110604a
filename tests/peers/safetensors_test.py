"""Safetensors files, against the package's own reader and writer for PyTorch."""

import errno
import functools
import json
import os
import resource
import signal
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import keyrail as kr

DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64", "complex64"),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def described(tensors):
    return {name: (x.dtype, x.shape, x.tolist()) for name, x in tensors.items()}


def entry(dtype, shape, start, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def write_by_hand(path, header, data):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def bytes_of(x):
    return x.reshape(-1).view(kr.uint8 if isinstance(x, kr.Tensor) else torch.uint8).tolist()


@pytest.mark.parametrize("device", ["cpu", "mtia"])
@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_keeps_its_bits_both_ways(path, name, device):
    dtype, seeded = getattr(torch, name), torch.Generator().manual_seed(0)
    bits = torch.randint(2 if name == "bool" else 256, (3, 16), generator=seeded, dtype=torch.uint8)
    theirs = bits.view(dtype)
    safetensors.torch.save_file({"x": theirs}, path)
    ours = kr.load_safetensors(path, device)["x"]
    assert (ours.dtype.name, ours.shape, ours.device.type) == (name, theirs.shape, device)
    assert bytes_of(ours) == bytes_of(theirs)
    kr.save_safetensors(path, {"x": ours})
    back = safetensors.torch.load_file(path)["x"]
    assert (back.dtype, back.shape, bytes_of(back)) == (dtype, theirs.shape, bytes_of(theirs))


@pytest.mark.parametrize("device", ["cpu", "mtia"])
def test_any_layout_comes_back_as_a_tensor_of_its_own(path, device):
    base = kr.arange(24.0, device=device).reshape(4, 6)
    tensors = {
        "whole": base,
        "again": base,
        "transposed": base.T,
        "rows": base[1:3],
        "backwards": base[::-1, ::2],
        "broadcast": kr.broadcast_to(base[0], (2, 6)),
        "scalar": base[2, 3],
        "empty": base[:0],
        "read-only": kr.asarray(memoryview(b"abc")),
        "trained \N{SNOWMAN}": kr.ones(2).requires_grad_(),
    }
    kr.save_safetensors(path, tensors)
    loaded = kr.load_safetensors(path)
    assert described(loaded) == described(tensors)
    loaded["whole"] += 1
    assert loaded["again"].tolist() == base.tolist()
    assert described(kr.load_safetensors(path)) == described(tensors)


@pytest.mark.parametrize("metadata", [None, {}, {"format": "pt", "note": 'a "b"\n'}])
@pytest.mark.parametrize("count", [0, 1])
def test_metadata(path, metadata, count):
    kr.save_safetensors(path, {"x": kr.ones(1)} if count else {}, metadata)
    with kr.SafetensorsFile(path) as ours, safetensors.safe_open(path, "pt") as theirs:
        assert ours.metadata == (theirs.metadata() or {}) == (metadata or {})
        assert (len(ours), "x" in ours) == (count, bool(count))


def test_misaligned_data_and_any_true_byte(path):
    header = {"flags": entry("BOOL", [3], 0, 3), "x": entry("F64", [2], 3, 19)}
    write_by_hand(path, header, b"\0\2\xff" + kr.asarray([1.5, -2.0]).tobytes())
    loaded = kr.load_safetensors(path)
    assert (loaded["x"] * 2).tolist() == [3, -4]
    assert bytes_of(loaded["flags"]) == [0, 1, 1]


@pytest.mark.parametrize("device", ["cpu", "mtia"])
def test_rows(path, device):
    x = kr.arange(5 * 300_000, dtype=kr.int32).reshape(5, -1)  # More than one chunk.
    kr.save_safetensors(path, {"before": kr.ones(3), "x": x, "scalar": kr.asarray(1)})
    with kr.SafetensorsFile(path) as file:
        assert (file.shape("x"), file.dtype("x")) == (x.shape, kr.int32)
        for rows in slice(None), slice(1, 3), slice(-2, 99), slice(4, 2), slice(9, None):
            assert kr.array_equal(file.read("x", rows, device=device).to("cpu"), x[rows])
        with pytest.raises(ValueError, match="'x': the step of rows must be 1"):
            file.read("x", slice(None, None, 2))
        with pytest.raises(ValueError, match="'scalar': a scalar has no rows"):
            file.read("scalar", slice(1))
        with pytest.raises(KeyError, match=r"weights\.safetensors has no tensor 'y'"):
            file.read("y")


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_weights(path, bits):
    plain = kr.quantize(kr.sin(kr.arange(256.0)).reshape(4, 64).astype(kr.bfloat16), bits)
    shifted = kr.Quantized(plain.codes, plain.scales, bits, offsets=plain.scales * 3)
    weights = {"plain": plain, "shifted": shifted}
    kr.save_safetensors(path, {**weights, "plain.offsets": kr.ones(1)}, {"a": "b"})
    loaded = kr.load_safetensors(path, "mtia")
    assert set(loaded) == {"plain", "shifted", "plain.offsets"}
    with kr.SafetensorsFile(path) as file:
        assert file.metadata == {"a": "b"}
        for name, weight in weights.items():
            assert repr(loaded[name]) == repr(weight.to("mtia"))
            assert (file.shape(name), file.dtype(name)) == (weight.shape, weight.dtype)
            values = kr.dequantize(weight).tolist()
            assert kr.dequantize(loaded[name]).tolist() == values
            assert kr.dequantize(file.read(name, slice(1, 3))).tolist() == values[1:3]
    assert safetensors.torch.load_file(path)["plain.codes"].tolist() == plain.codes.tolist()
    with pytest.raises(ValueError, match=r"'w' needs the name 'w\.codes'"):
        kr.save_safetensors(path, {"w": plain, "w.codes": kr.ones(1)})


@pytest.fixture
def index(tmp_path):
    """Laid out as in Hugging Face's cache, where each file is a link to a blob."""
    safetensors.torch.save_file({"a": torch.ones(2), "b": torch.eye(3)}, tmp_path / "0", {"k": "v"})
    kr.save_safetensors(tmp_path / "1", {"q": kr.quantize(kr.ones((2, 32)))})
    kr.save_safetensors(tmp_path / "2", {"b": kr.ones(1)})
    (tmp_path / "snapshot").mkdir()
    for blob, name in enumerate(["one.safetensors", "two.safetensors", "b.safetensors", "i.json"]):
        (tmp_path / "snapshot" / name).symlink_to(f"../{blob}")
    return tmp_path / "snapshot/i.json"


PLACES = {"a": "one.safetensors", "b": "one.safetensors", "q.codes": "two.safetensors"}


def test_a_model_in_several_files(index):
    index.write_text(json.dumps({"metadata": {"total_size": 80}, "weight_map": PLACES}))
    loaded = kr.load_safetensors(index)
    assert list(loaded) == ["a", "b", "q"]
    assert (loaded["a"].tolist(), loaded["q"].shape) == ([1, 1], (2, 32))
    with kr.SafetensorsFile(index) as file:
        assert (file.metadata, file.shape("q"), file.dtype("b")) == (
            {"k": "v"},
            (2, 32),
            kr.float32,
        )
        assert file.read("b", slice(1, 2)).tolist() == [[0, 1, 0]]


@pytest.mark.parametrize(
    ("places", "error", "message"),
    [
        ({**PLACES, "a": "two.safetensors"}, ValueError, r"'a' is missing from .*two\.safetensors"),
        ({**PLACES, "b": "b.safetensors"}, ValueError, "'b' is in both"),
        ({**PLACES, "z": "z.safetensors"}, FileNotFoundError, r"z\.safetensors"),
        ({"a": "../0"}, ValueError, "'a' is in '../0', not in a file beside"),
        ({"a": 1}, ValueError, "'a' is in 1"),
        ([], ValueError, r"i\.json: it is not a JSON index"),
    ],
)
def test_a_bad_index(index, places, error, message):
    index.write_text(json.dumps({"weight_map": places}))
    descriptors = os.listdir("/proc/self/fd")
    with pytest.raises(error, match=message):
        kr.SafetensorsFile(index)
    assert os.listdir("/proc/self/fd") == descriptors


def test_a_trace_captures_what_it_loads(path):
    kr.save_safetensors(path, {"w": kr.arange(3.0)})
    load_once = functools.cache(kr.load_safetensors)
    graph = kr.make_graph(lambda x: x * load_once(path)["w"])(kr.ones(3))
    assert graph(kr.full(3, 2.0)).tolist() == [0, 2, 4]


def test_the_file_may_change_afterwards(path):
    kr.save_safetensors(path, {"x": kr.arange(5000)})
    loaded = kr.load_safetensors(path)
    with kr.SafetensorsFile(path) as file:
        kr.save_safetensors(path, {"x": loaded["x"][::-1]})
        assert file.read("x").tolist() == list(range(5000))
    with kr.SafetensorsFile(path) as file:
        os.truncate(path, 100)
        with pytest.raises(ValueError, match="'x': the file was truncated after it was opened"):
            file.read("x")
    assert loaded["x"].tolist() == list(range(5000))


def test_an_open_file_that_is_overwritten_is_an_error(path):
    kr.save_safetensors(path, {"x": kr.ones(4)})
    os.utime(path, (0, 0))
    with kr.SafetensorsFile(path) as file:
        path.write_bytes(path.read_bytes()[:-8] + bytes(8))
        with pytest.raises(ValueError, match="'x': the file was changed after it was opened"):
            file.read("x")


A = entry("F32", [1], 0, 4)


def noting(**fields):
    note = {"w": {"bits": 8, "dtype": "float32", "offsets": False, **fields}}
    return {"keyrail.quantized": json.dumps(note)}


PARTS = {"w.codes": entry("I8", [1, 4], 0, 4), "w.scales": entry("F32", [1, 1], 4, 8)}


@pytest.mark.parametrize(
    ("header", "size", "message"),
    [
        ({"a": A, "b": entry("F32", [2], 4, 12)}, 11, "truncated.*tensor 'b' ends at"),
        ({"a": A}, 6, "2 bytes follow its last tensor, 'a'"),
        ({"a": A, "b": entry("F32", [3], 4, 12)}, 12, "'b' is F32 of shape .3,., but has 8 bytes"),
        ({"a": A, "b": entry("F32", [1], 2, 6)}, 6, "'b' starts at offset 2, where 4"),
        ({"a": A, "b": entry("F32", [1], 8, 12)}, 12, "'b' starts at offset 8, where 4"),
        ({"a": A, "b": entry("F32", [-1], 4, 8)}, 8, "'b' has no valid"),
        ({"a": A, "b": entry("F32", [2**62, 4], 4, 4)}, 4, "'b' is F32"),
        ({"a": A, "b": entry("U8", [2**63, 0], 4, 4)}, 4, "tensor 'b'"),
        ({"a": A, "b": entry("U8", [1] * 65, 4, 5)}, 5, "tensor 'b'"),
        ({"a": A, "b": entry("U8", [2**50], 4, 4 + 2**50)}, 4, "truncated.*'b'"),
        ({"a": A, "b": entry("Q4", [1], 4, 8)}, 8, "'b' has the unknown dtype 'Q4'"),
        ({"a": A, "b": 3}, 4, "'b' has no valid"),
        (f'{{"a": {json.dumps(A)}, "a": {json.dumps(A)}}}', 4, "'a' twice"),
        ({"__metadata__": {"step": 1}}, 0, "inconsistent"),
        ("[[1, 2]]", 0, "inconsistent"),
        ("[" * 100_000, 0, "inconsistent"),
        ({"__metadata__": noting(offsets=True), **PARTS}, 8, "'w' has no tensor 'w.offsets'"),
        (
            {"__metadata__": noting(), **PARTS, "w.scales": entry("F16", [2, 1], 4, 8)},
            8,
            "'w' has parts",
        ),
        ({"__metadata__": noting(bits=3), **PARTS}, 8, "'w' is not valid"),
        ({"__metadata__": noting(bits=4), **PARTS}, 8, "tensor 'w': "),
    ],
    ids=lambda x: x if isinstance(x, str) and len(x) < 50 else "",
)
def test_a_bad_file_is_named_with_its_tensor(path, header, size, message):
    write_by_hand(path, header, bytes(size))
    with pytest.raises(ValueError, match=rf"weights\.safetensors: .*{message}"):
        kr.load_safetensors(path)


def test_every_truncation_is_an_error(path):
    kr.save_safetensors(path, {"a": kr.ones(2), "b": kr.ones(1)})
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(ValueError, match=r"weights\.safetensors: the file is truncated"):
            kr.load_safetensors(path)


def test_a_dtype_that_keyrail_lacks_spoils_only_its_own_tensor(path):
    write_by_hand(path, {"a": A, "b": entry("F8_E8M0", [1], 4, 5)}, bytes(5))
    with kr.SafetensorsFile(path) as file:
        assert file.read("a").tolist() == [0]
        with pytest.raises(TypeError, match="'b': Keyrail has no dtype for F8_E8M0"):
            file.read("b")


def test_what_is_not_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for use in kr.load_safetensors, lambda path: kr.save_safetensors(path, {}):
        with pytest.raises(FileNotFoundError, match="missing/x"):
            use(tmp_path / "missing/x")
        with pytest.raises(IsADirectoryError):
            use(tmp_path)
        with pytest.raises(ValueError, match="pipe is not a regular file"):
            use(tmp_path / "pipe")


def test_a_save_that_fails_leaves_the_old_file(path):
    kr.save_safetensors(path, {"x": kr.ones(2)})
    saved = path.read_bytes()
    with kr.fake_mode():
        fake = kr.ones(2)
    for tensors, metadata, error, message in [
        ({"z": kr.ones(1, dtype=kr.complex128)}, None, TypeError, "'z' is complex128"),
        ({"z": [1]}, None, TypeError, "'z' is a list"),
        ({1: kr.ones(1)}, None, TypeError, "name is a string"),
        ({"__metadata__": kr.ones(1)}, None, ValueError, "reserves"),
        ({"z": fake}, None, kr.DataDependentError, "tensor 'z'"),
        ({}, {"step": 1}, TypeError, "metadata holds strings"),
    ]:
        with pytest.raises(error, match=message):
            kr.save_safetensors(path, tensors, metadata)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match=r"weights\.safetensors") as caught:
            kr.save_safetensors(path, {"x": kr.ones(1 << 20)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert caught.value.errno == errno.EFBIG
    assert (path.read_bytes(), os.listdir(path.parent)) == (saved, [path.name])


def test_a_save_follows_links_and_keeps_permissions(path):
    link, plain = path.with_name("link"), path.with_name("plain")
    link.symlink_to(path.name)
    plain.touch()
    kr.save_safetensors(link, {})
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    kr.save_safetensors(link, {"x": kr.ones(1)})
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert list(kr.load_safetensors(path)) == ["x"]


def run(program, path):
    prelude = "import re, sys, keyrail as kr; path = sys.argv[1]\n"
    return subprocess.check_output([sys.executable, "-c", prelude + program, path], text=True)


@pytest.mark.parametrize(
    ("reading", "most"),
    [
        ("kr.load_safetensors(path)", 1.15),
        ("[file.read('x', slice(i, i + 1)).size for i in range(64)]", 0.15),
    ],
)
def test_peak_memory(path, reading, most):
    x = kr.ones((64, 1 << 19), dtype=kr.bfloat16)
    kr.save_safetensors(path, {"x": x})
    program = f"""
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
file = kr.SafetensorsFile(path)
before = peak()
{reading}
assert not {{"numpy", "torch"}} & set(sys.modules)
print(peak() - before)
"""
    assert int(run(program, path)) < most * x.nbytes


def test_without_the_package_the_error_names_the_extra(path, monkeypatch):
    kr.save_safetensors(path, {})
    monkeypatch.setitem(sys.modules, "safetensors", None)
    for use in kr.load_safetensors, lambda path: kr.save_safetensors(path, {}):
        with pytest.raises(ImportError, match=r"keyrail\[safetensors\]"):
            use(path)
