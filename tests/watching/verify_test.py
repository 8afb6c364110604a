"""kr.verify names a wrong kernel or part, and leaves a right device alone."""

import os
import pickle
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from compare_programs import Case
from ways import TRACED

import keyrail as kr
from keyrail import cli, nn
from keyrail.library import define, impl


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    yield
    kr.ops.greedy.configure()


def normal(*shape, device, dtype=kr.float32, scale=1.0):
    values = np.random.default_rng([len(shape), *shape]).standard_normal(shape) * scale
    return kr.asarray(values).astype(dtype).to(device)


def fault(device, f, *args, **options):
    with pytest.raises(kr.VerificationError) as caught, kr.verify(device, **options):
        f(*args)
    return caught.value


def by_way_of_cpu(op, change=lambda y: y):
    """A kernel for mtia, which passes the CPU's results through `change`."""

    def kernel(*args, **kwargs):
        on_cpu = [x.to("cpu") if isinstance(x, kr.Tensor) else x for x in args]
        results = change(op(*on_cpu, **kwargs))
        if isinstance(results, kr.Tensor):
            return results.to("mtia")
        return tuple(y.to("mtia") for y in results)

    return impl(op, "mtia", kernel)


def test_a_product_that_is_wrong_at_one_depth_is_named_and_repeated():
    with pytest.raises(kr.VerificationError) as caught, kr.verify("sloppy") as verification:
        for depth in (1, 64, 1535, 1537, 1536):
            a, b = normal(4, depth, device="sloppy"), normal(depth, 8, device="sloppy")
            a @ b
    error, line = caught.value, caught.tb.tb_lineno
    assert (verification.kernels, verification.parts, verification.unchecked) == (5, 0, {})
    assert (error.name, error.source) == ("matmul", (__file__, line))
    for words in (
        "the kernel for matmul of the plugin 'sloppy' disagrees with the CPU on sloppy:0",
        "matmul(float32[4, 1536], float32[1536, 8])",
        f"{__file__}:{line}: ",
        error.command,
    ):
        assert words in str(error)
    assert pickle.loads(pickle.dumps(error)).command == error.command
    assert stat.S_IMODE(os.stat(os.path.dirname(error.path)).st_mode) == 0o700
    assert kr.array_equal(kr.load_graph(error.path)(), a.to("cpu") @ b.to("cpu"))

    environment = os.environ | {"KEYRAIL_PLUGIN_PATH": ""}
    again = subprocess.run(error.command, shell=True, capture_output=True, env=environment)
    assert again.returncode == 1, again.stderr
    assert again.stdout.decode().splitlines() == str(error).splitlines()[:2]
    assert cli.run(["verify", error.path, "mtia"]) == 0
    a @ b  # The block has ended.


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_the_size_of_the_numbers_hides_nothing(scale):
    a, b = (normal(*shape, device="sloppy", scale=scale) for shape in [(4, 1536), (1536, 8)])
    assert fault("sloppy", kr.matmul, a, b).name == "matmul"


@pytest.mark.parametrize("optimized", [False, True])
def test_a_fuser_that_swaps_operands_is_named_and_repeated(optimized, capsys, tmp_path):
    x, y = normal(5, 3, device="sloppy"), normal(5, 3, device="sloppy", scale=3)
    graph = kr.make_graph(lambda x, y: kr.exp(kr.exp(x) - y))(x, y)  # It works in place.
    folder = tmp_path / "it's new"
    error = fault("sloppy", graph.optimize() if optimized else graph, x, y, folder=folder)
    assert error.name == r'swap "\\x0a\x1b[2J\xffé'
    assert f"the compiled part '{error.name}'" in str(error)
    assert "v3 = subtract(v2: float32[5, 3], v1: float32[5, 3])" in str(error)
    assert error.path.startswith(str(folder)) and "--no-compile" not in error.command
    assert cli.run(["verify", error.path, "sloppy"]) == 1
    assert "15 of 15 elements differ" in capsys.readouterr().out
    assert cli.run(["verify", error.path, "sloppy", "--no-compile"]) == 2
    assert "ran nothing to check" in capsys.readouterr().err


def test_a_kernel_that_is_wrong_only_in_place_is_repeated_in_place():
    x = normal(6, device="sloppy")
    with kr.verify("sloppy") as verification:
        kr.negative(x), kr.negative(x[:3], out=x[3:])
    assert verification.kernels == 2
    error = fault("sloppy", lambda: kr.negative(x, out=x))
    assert error.name == "negative" and "negative.out(float32[6], float32[6])" in str(error)
    assert cli.run(["verify", error.path, "sloppy", "--no-compile"]) == 1
    assert cli.run(["verify", error.path, "mtia", "--no-compile"]) == 0


def test_the_command_refuses_other_files(tmp_path, capsys):
    kr.make_graph(lambda x: x + 1)(kr.ones(2)).save(tmp_path / "graph")
    (tmp_path / "junk").write_bytes(b"junk")
    for name in ("graph", "junk", "missing"):
        assert cli.run(["verify", str(tmp_path / name), "mtia"]) == 2
        assert name in capsys.readouterr().err


def test_a_fault_is_raised_even_if_it_cannot_be_saved(tmp_path):
    (tmp_path / "file").touch()
    with by_way_of_cpu(kr.ops.exp, lambda y: y + 1):
        error = fault("mtia", kr.exp, normal(3, device="mtia"), folder=tmp_path / "file")
    assert error.path is None and error.command is None
    assert "could not be saved" in str(error)


def test_a_missing_device_is_refused():
    with pytest.raises((kr.DeviceError, ValueError), match="mtia"), kr.verify("mtia:99"):
        pass


def one_off(y):
    y.reshape(-1)[-1] += 1
    return y


@pytest.mark.parametrize("dtype", [kr.float32, kr.bfloat16, kr.float16], ids=str)
@pytest.mark.parametrize(
    ("op", "call", "change"),
    [
        ("add", lambda x: x.add_(x), one_off),
        ("exp", kr.exp, lambda y: y * 1.03),
        ("argmax", lambda x: kr.argmax(x, axis=1), one_off),
        ("softmax", nn.softmax, lambda y: y * 1.2),
        ("matmul", lambda x: x @ x.T, lambda y: y * 1.05),
        ("sum", lambda x: x.sum(axis=1), lambda y: y * float("nan")),
        ("nonzero", kr.nonzero, lambda y: [each[1:] for each in y]),
    ],
)
def test_a_wrong_kernel_is_found_in_each_dtype(op, call, change, dtype):
    x = normal(16, 300, device="mtia", dtype=dtype)
    with by_way_of_cpu(kr.ops[op]), kr.verify("mtia") as verification:
        call(x)
    assert verification.kernels > 0
    with by_way_of_cpu(kr.ops[op], change):
        error = fault("mtia", call, x)
    assert error.name == op and "the program's own kernel" in str(error)
    assert cli.run(["verify", error.path, "mtia"]) == 0


@pytest.mark.parametrize(
    ("dtype", "error"), [(kr.float32, 1e-4), (kr.float16, 3e-3), (kr.bfloat16, 3e-2)], ids=str
)
def test_the_errors_that_the_reference_page_names_are_found(dtype, error):
    a, b = (normal(*shape, device="mtia", dtype=dtype) for shape in [(32, 1536), (1536, 64)])
    with by_way_of_cpu(kr.ops.matmul, lambda y: (y.astype(kr.float64) * (1 + error)).astype(dtype)):
        assert fault("mtia", kr.matmul, a, b).name == "matmul"


def test_a_kernel_that_changes_its_input_is_found():
    def kernel(x):
        y = kr.exp(x.to("cpu")).to("mtia")
        x[1] = 0
        return y

    with impl("exp", "mtia", kernel):
        error = fault("mtia", kr.exp, normal(3, device="mtia"))
    assert "afterwards, input 0 has 0.0 at (1,)" in str(error)


def test_a_wrong_write_is_saved_as_it_began():
    def add_instead(x, indices, values, axis):
        return x.add_(values)

    x = kr.full(4, 5.0, dtype=kr.float32, device="mtia")
    with impl("index_put_", "mtia", add_instead):
        error = fault("mtia", kr.ops.index_put_, x, [kr.arange(4, device="mtia")], 2.0)
    assert "afterwards, input 0 has 7.0 at (0,), where the CPU has 2.0" in str(error)
    graph = kr.load_graph(error.path)
    assert graph.constant(graph.constants[0]).tolist() == [5.0] * 4


def test_errors_are_compared_too():
    x, indices = normal(3, 2, device="mtia"), kr.asarray([7], device="mtia")
    with pytest.raises(IndexError), kr.verify("mtia"):
        kr.ops.gather(x, indices, 0)  # The late error comes at once.
    with impl("gather", "mtia", lambda x, *rest: x[:1] * 0):
        error = fault("mtia", kr.ops.gather, x, indices, 0)
    assert "it succeeds, where the CPU fails" in str(error) and error.path
    assert cli.run(["verify", error.path, "mtia"]) == 0  # Its own kernel fails as the CPU's does.


def test_the_command_does_not_pass_a_device_that_fails_alone(capsys):
    def refuse(x):
        raise OverflowError("too large")

    with by_way_of_cpu(kr.ops.exp, one_off):
        error = fault("mtia", kr.exp, normal(3, device="mtia"))
    with impl("exp", "mtia", refuse):
        assert cli.run(["verify", error.path, "mtia"]) == 2
    assert "too large" in capsys.readouterr().err


def test_a_fault_that_the_program_swallows_is_raised_at_the_end():
    x, verification = normal(3, device="mtia"), kr.verify("mtia")

    def carry_on():
        for op in (kr.exp, kr.tanh):
            with suppress(RuntimeError):
                op(x)

    with by_way_of_cpu(kr.ops.exp, one_off), by_way_of_cpu(kr.ops.tanh, one_off):
        with pytest.raises(kr.VerificationError, match="for exp"), verification:
            carry_on()
        with ThreadPoolExecutor(1) as pool:
            assert fault("mtia", lambda: pool.submit(kr.tanh, x).exception()).name == "tanh"
    with verification:
        carry_on()
    assert verification.kernels == 2


def test_other_threads_are_checked_and_other_devices_are_not():
    with by_way_of_cpu(kr.ops.exp, one_off), ThreadPoolExecutor(1) as pool:
        x = normal(3, device="mtia")
        assert fault("mtia", lambda: pool.submit(kr.exp, x).result()).source[0] == __file__
        nothing_checked = pytest.warns(RuntimeWarning, match="mtia:1 ran nothing to check")
        with nothing_checked, kr.verify("mtia:1") as verification:
            kr.exp(x)
    assert verification.kernels == 0


def test_a_fault_is_saved_while_the_program_is_tracing():
    with by_way_of_cpu(kr.ops.exp, one_off):
        error = fault(
            "mtia", kr.make_graph(lambda x: kr.exp(x + 1), "real"), normal(3, device="mtia")
        )
    assert [node.op.name for node in kr.load_graph(error.path).nodes] == ["exp"]


def test_what_the_cpu_cannot_compute_is_listed():
    op = define("watching::only_there(Tensor x) -> Tensor")
    verification = kr.verify("mtia")
    with impl(op, "shape", kr.empty_like), impl(op, "mtia", lambda x: x + 1), verification:
        op(normal(3, device="mtia"))
    assert verification.unchecked == {"watching::only_there": 1}


def test_another_right_factorization_passes_and_a_wrong_one_does_not():
    x = normal(20, 12, device="mtia")
    with by_way_of_cpu(kr.ops.qr, lambda y: (-y[0], -y[1])), kr.verify("mtia") as verification:
        kr.linalg.qr(x)
    assert verification.kernels == 1
    with by_way_of_cpu(kr.ops.qr, lambda y: (-y[0], y[1])):
        assert "invariant 0" in str(fault("mtia", kr.linalg.qr, x))


def test_long_sums_that_cancel_raise_no_alarm():
    a, b = normal(8, 50_000, device="cpu"), normal(50_000, 8, device="cpu")
    a[0] = abs(a[0]) * 1e4
    b[:, 0] -= (a[0] @ b[:, 0]) / a[0].sum()
    with kr.verify("sloppy") as verification:
        y = a.to("sloppy") @ b.to("sloppy")
    assert verification.kernels == 1 and not kr.array_equal(y.to("cpu"), a @ b)


def block(x, w, mask):
    h = nn.layer_norm(x, w[0], w[1])
    scores = nn.softmax(h @ h.T * 0.1 + mask)
    h = x + nn.gelu(nn.linear(scores @ h, w))
    h = h * kr.sqrt(1 / (h * h).mean(axis=-1, keepdims=True))
    return -nn.log_softmax(h)[:, 0].mean()


@pytest.mark.parametrize("device", ["mtia", "cpu"])
@pytest.mark.parametrize("dtype", [kr.float32, kr.bfloat16, kr.float16], ids=str)
def test_a_training_step_raises_no_alarm(device, dtype):
    x = normal(24, 96, device=device, dtype=dtype)
    w = normal(96, 96, device=device, dtype=dtype, scale=0.1)
    mask = kr.triu(kr.full((24, 24), kr.finfo(dtype).min, dtype=dtype, device=device), k=1)
    step = kr.value_and_grad(block, 1)
    graph = kr.make_graph(step)(x, w, mask).optimize()
    with kr.verify(device) as verification:
        step(x, w, mask), graph(x, w, mask)
    assert verification.kernels + verification.parts > 0 and not verification.unchecked


def test_the_cpus_own_layers_pass():
    weights = [normal(32, 32, 3, 3, device="cpu", scale=0.06 + i / 100) for i in range(3)]

    def network(x):
        for w in weights:
            x = nn.relu(nn.conv2d(x, w, padding=1))
        return x

    x = nn.relu(normal(1, 32, 24, 24, device="cpu") - 2)
    graph = kr.make_graph(network)(x).optimize(freeze=True)
    with kr.verify("cpu") as verification:
        graph(x)
    assert verification.parts == len(graph.parts(x)) > 1


@pytest.mark.parametrize(("longest_part", "kept"), [(0, None), (1, True), (3, True)])
def test_random_views_and_writes_raise_no_alarm(longest_part, kept):
    kr.ops.greedy.configure(longest_part=longest_part, declining_period=11, kept=kept)
    with kr.verify("greedy") as verification:
        for seed in range(100 * longest_part, 100 * longest_part + 25):
            case = Case(seed, "greedy")
            for way in filter(case.allows, TRACED[seed % 2 :: 2]):
                case.check(way)
    assert verification.parts > 50 and not verification.unchecked


def wrong_once(op, change):
    """Greedy's parts run on the CPU's kernels, and do so before the reference does."""
    calls = []

    def kernel(*args, **kwargs):
        calls.append(op)
        return change(op(*args, **kwargs)) if len(calls) == 1 else NotImplemented

    return impl(op, "cpu", kernel)


def drawing(x, rng):
    padded = kr.empty(6, dtype=x.dtype, device=x.device)
    padded[:4] = kr.tanh(x) * 2 + rng.standard_normal(4, dtype=x.dtype, device=x.device)
    x.add_(kr.exp(x))
    return padded


@pytest.mark.parametrize(("longest_part", "kept"), [(0, None), (1, True), (2, True)])
@pytest.mark.parametrize("op", ["tanh", "random_normal", "exp"])
def test_a_fault_in_a_kept_value_a_draw_or_a_write_is_found(op, longest_part, kept):
    kr.ops.greedy.configure(longest_part=longest_part, kept=kept)
    x, rng = normal(4, device="greedy"), kr.random.default_rng(0)
    graph = kr.make_graph(lambda x: drawing(x, rng))(x)
    with kr.verify("greedy") as verification:
        graph(x / 8)
    assert verification.parts > 0 and not verification.unchecked
    with wrong_once(kr.ops[op], lambda y: y + 0.001):
        error = fault("greedy", graph, x)
    assert f"= {op}(" in str(error)
    assert cli.run(["verify", error.path, "greedy"]) == 0


def test_rounding_may_flip_a_comparison_inside_a_part():
    x = kr.zeros(500, dtype=kr.float32, device="greedy")
    graph = kr.make_graph(lambda x: kr.floor(kr.exp(x)).astype(kr.int32))(x)
    with wrong_once(kr.ops.exp, lambda y: y - 2**-23), kr.verify("greedy"):
        assert graph(x).tolist() == [0] * 500
    with wrong_once(kr.ops.exp, lambda y: y + 1):
        assert "has 2 at (0,), where the CPU has 1" in str(fault("greedy", graph, x))
