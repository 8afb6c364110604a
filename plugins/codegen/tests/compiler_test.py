"""What the generator does with a device's compiler, on variants of the template in C."""

import json

import pytest
from python_bridge.tests.support import output_of
from tests.devices import shell

# Three kernels, each of which moves bits or takes one formula.
PROGRAM = """
    import json, keyrail as kr
    x = kr.asarray([4.0, 9.0], kr.float32, device="acme")
    for _ in range(2):
        assert kr.sqrt(x[::-1].copy()).tolist() == [3, 2] and kr.log2(x).tolist()[0] == 2
    print(json.dumps(kr.device_stats("acme")))
"""
ERROR = """
    import keyrail as kr
    try:
        kr.sqrt(kr.asarray([4.0], kr.float32, device="acme"))
    except Exception as error:
        print(type(error).__name__, error)
"""


@pytest.fixture
def build(tmp_path):
    """Builds the template with some text replaced, and gives a function that runs a program."""

    def build(replacements=()):
        shell.output_of("keyrail new-device acme . --kind generated", tmp_path)
        source = (tmp_path / "acme.c").read_text()
        assert len(source.splitlines()) < 200
        for old, new in dict(replacements).items():
            assert source.count(old) == 1
            source = source.replace(old, new)
        (tmp_path / "acme.c").write_text(source.replace("-O2", "-O0"))
        shell.output_of(
            'cc -std=c11 -shared -fPIC -I"$(keyrail include-dir)" acme.c -o acme.so', tmp_path
        )
        usual = {"KEYRAIL_PLUGIN_PATH": str(tmp_path), "KEYRAIL_ACME_CACHE": str(tmp_path / "kept")}
        return lambda program, **settings: output_of(program, **usual | settings)

    return build


def counts(output):
    stats = json.loads(output)
    return stats["kernels_compiled"], stats["kernels_read_from_disk"]


def test_kernels_are_kept_on_disk_and_damaged_ones_compiled_again(build, tmp_path):
    run = build()
    assert counts(run(PROGRAM)) == (3, 0)
    assert counts(run(PROGRAM)) == (0, 3)
    short, altered, _ = sorted((tmp_path / "kept").iterdir())
    short.write_bytes(short.read_bytes()[:-1])
    content = bytearray(altered.read_bytes())
    content[-3000] ^= 1
    altered.write_bytes(content)
    assert counts(run(PROGRAM)) == (2, 1)
    assert counts(run(PROGRAM)) == (0, 3)
    # With room for one kernel in memory, each call has to load its own again.
    assert counts(run(PROGRAM, KEYRAIL_KERNEL_COUNT="1")) == (0, 6)
    assert counts(run(PROGRAM, KEYRAIL_ACME_CACHE="")) == (3, 0)


def test_an_image_that_the_device_refuses_is_compiled_again(build):
    refusal = 'static int calls; if (getenv("REFUSE") && !calls++) return fail("too old");'
    run = build({"const int is_written": f"{refusal} const int is_written"})
    assert counts(run(PROGRAM)) == (3, 0)
    assert counts(run(PROGRAM, REFUSE="1")) == (1, 2)


def test_the_folder_stays_within_its_bound_and_keeps_other_files(build, tmp_path):
    run = build()
    folder = tmp_path / "kept"
    folder.mkdir()
    (folder / "notes.kernel").write_bytes(bytes(500_000))
    (folder / f"{'0' * 16}.kernel").write_bytes(bytes(500_000))
    run(PROGRAM, KEYRAIL_KERNEL_CACHE_BYTES="150000")
    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
    assert sizes.pop("notes.kernel") == 500_000
    assert 0 < sum(sizes.values()) <= 150_000
    assert "has to be a whole number" in run(ERROR, KEYRAIL_KERNEL_CACHE_BYTES="1G")


def test_a_failure_to_compile_shows_the_log_and_the_source(build):
    message = build({'"#define KR_UNROLL': '"#error no_such_chip\\n#define KR_UNROLL'})(ERROR)
    log, source = message.split("Its source is:")
    assert log.startswith("DeviceError sqrt: a kernel for acme:0 did not compile")
    assert "error: #error no_such_chip" in log
    assert "void keyrail_kernel(" in source


def test_a_dialect_has_to_say_how_its_threads_meet(build):
    run = build({"dialect->vector_bytes = 16;": "dialect->threads = 32;"})
    assert "the preamble of acme:0's dialect has to define KR_KERNEL" in run(ERROR)


def test_a_device_with_no_float64_is_never_sent_any(build):
    run = build(
        {
            "dialect->vector_bytes = 16;": "dialect->flags = KR_DIALECT_NO_FLOAT64;",
            '"#define KR_UNROLL': '"#pragma GCC poison double\\n#define KR_UNROLL',
        }
    )
    program = """
        import keyrail as kr
        x = kr.asarray([1.5, 2**30 + 2**22 + 1], kr.float64, device="acme")
        assert x[::-1].copy().tolist() == x.tolist()[::-1]
        small = kr.asarray([3.0], kr.float32, device="acme")
        assert (small * 2).tolist() == [6]
        # Rounding to float32 first would make this a tie, and take it down.
        whole = kr.asarray([2**30 + 2**22 + 1], device="acme")
        assert whole.astype(kr.bfloat16).tolist() == [2**30 + 2**23]
        for start, stop, step in [(2**24, 2**24 + 9, 1.0), (-100, 100, 0.1)]:
            got, expected = (
                kr.arange(start, stop, step, dtype=kr.float32, device=d) for d in ("acme", "cpu")
            )
            assert kr.max(kr.abs(got.to("cpu") - expected) - 2**-23 * kr.abs(expected)) < 1e-11
        assert not kr.fallback_counts("acme")
        assert (x * 2).tolist()[0] == 3 and abs(kr.nn.lgamma(small).item() - 0.693147) < 1e-6
        print(sorted(kr.fallback_counts("acme")))
    """
    assert run(program) == "['lgamma', 'multiply']"


def test_long_sums_keep_their_digits_with_no_float64(build):
    # With several units, groups share a long line.
    no_float64 = "dialect->flags = KR_DIALECT_NO_FLOAT64, dialect->units = 8;"
    program = """
        import keyrail as kr
        x = kr.full((1_000_000,), 0.1, kr.float32).to("acme")
        with kr.no_fallback():
            print(x.sum().item(), kr.cumulative_sum(x)[-1].item(), kr.var(x).item())
    """
    totals = build({"dialect->vector_bytes = 16;": no_float64})(program).split()
    assert [float(x) for x in totals] == pytest.approx([100_000, 100_000, 0], rel=1e-6, abs=0)


def test_a_kernel_of_the_devices_own_wins_although_it_is_older(build):
    kernel = """
        static KrError* seven(KrCall* call, const KrValue* args, KrValue* results) {
          *(float*)kr_tensor_data(results[0].as.tensor) = 7;
          return NULL;
        }
        // The one function that"""
    registration = """
        const KrKernelDef own = {.size = sizeof own, .op = "negative", .target = "acme",
            .num_args = 1, .dtypes = KR_DTYPE_BIT(KR_DTYPE_FLOAT32), .kernel = seven};
        api->kernel_register(plugin, &own, NULL);
        if (!error) error = kr_codegen"""
    run = build(
        {"// The one function that": kernel, "if (!error) error = kr_codegen": registration}
    )
    program = """
        import keyrail as kr
        with kr.no_fallback():
            for dtype in (kr.float32, kr.int32):
                x = kr.asarray([1], dtype, device="acme")
                graph = kr.make_graph(lambda x: -(x + x) + x)(x)
                print((-x).item(), graph(x).item())
    """
    assert run(program).split() == ["7.0", "8.0", "-1", "-1"]


def test_a_synchronous_device_raises_a_kernels_error_at_once(build):
    program = """
        import keyrail as kr
        x = kr.asarray([2, -3, -4], device="acme")
        try:
            x**x
        except ValueError as error:
            print(error, (x[:1] ** x[:1]).item())
    """
    assert build()(program) == "pow: integers cannot be raised to a negative power such as -3 4"


def test_a_devices_own_compiler_can_hand_a_graph_to_the_generator(build):
    entry = """
        static KrError* compile_graph(const KrDevice* device, KrCompilation* graph) {
          const KrCodegenApi* codegen = NULL;
          KrError* error = kr_codegen_api(api, &codegen);
          return error || getenv("REFUSE") ? error : codegen->compile(device, graph);
        }
        // The one function that"""
    run = build(
        {
            "// The one function that": entry,
            ".copy = copy,": ".copy = copy, .compile = compile_graph,",
        }
    )
    program = """
        import keyrail as kr
        x = kr.asarray([3, 4], device="acme")
        graph = kr.make_graph(lambda x: x * x - x)(x)
        print(graph(x).tolist(), kr.device_stats("acme")["generated_launches"])
    """
    assert run(program) == "[6, 12] 1"
    assert run(program, REFUSE="1") == "[6, 12] 2"
