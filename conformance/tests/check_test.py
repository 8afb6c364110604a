"""The kit passes sound devices, and catches, names and can repeat each flaw of a broken one."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

import keyrail as kr

KIT = str(Path(kr.__file__).parent / "bin/keyrail-check")
FLAWED, MODE, REFUSED = (os.path.abspath(os.environ[x]) for x in ["FLAWED", "MODE", "REFUSED"])
TAPE = os.path.abspath(os.environ["TAPE"])
KERNELS = ["add", "exp", "inv", "masked_select", "negative", "qr", "sum"]


def run(command, flaw="", **options):
    env = {**os.environ, "FLAW": flaw, **options.pop("env", {})}
    return subprocess.run(command, env=env, capture_output=True, text=True, **options)


def check(*flags, flaw=""):
    return run([KIT, "flawed", "--plugin", FLAWED, *flags], flaw)


def report_of(result):
    assert result.returncode in (0, 1), result.stderr
    report = json.loads(result.stdout)
    assert report["ok"] == (result.returncode == 0) == (not report["failures"])
    return report


def having(verdict, findings):
    return [name for name, finding in findings.items() if finding["verdict"] == verdict]


def assert_repeats(failure, flaw):
    """The printed command fails in the same place, and only there, unless the flaw is mended."""
    [again] = report_of(run(failure["repeat"] + " --json", flaw, shell=True))["failures"]
    assert again == failure
    assert run(failure["repeat"], shell=True).returncode == 0


@pytest.fixture(scope="module")
def sound():
    return report_of(check("--json", "--quick"))


def test_a_sound_device_passes(sound):
    assert sound["failures"] == []
    assert having("native", sound["operators"]) == KERNELS
    assert having("skipped", sound["contract"]) == ["event-timing"]


def test_sound_kernels_pass_the_large_samples_too():
    assert report_of(check("--json", "--op", ",".join(KERNELS)))["failures"] == []


def test_every_operator_is_in_the_total(sound):
    operators = sound["operators"]
    assert sum(total["operators"] for total in sound["totals"].values()) == len(operators)
    assert {op.name for op in kr.ops if op.kernels and "service" not in op.tags} <= set(operators)
    assert having("no samples", operators) == ["flawed::untested"]
    verdicts = [operators[name]["verdict"] for name in ["softmax", "matmul", "transpose"]]
    assert verdicts == ["decomposed", "fallback", "no kernel"]
    assert {"native", "fallback", "rejected"} <= operators["add"]["calls"].keys()


def test_suggests_the_kernels_behind_decompositions(sound):
    suggestions = {entry["op"]: entry for entry in sound["suggestions"]}
    counts = [entry["fallbacks"] for entry in sound["suggestions"]]
    assert counts == sorted(counts, reverse=True)
    assert sound["suggestions"][0]["op"] == "strided_copy"
    assert {"matmul", "linear", "conv2d"} <= set(suggestions["matmul"]["reached_by"])
    assert "softmax" not in suggestions
    assert (suggestions["add"]["has_kernel"], suggestions["max"]["has_kernel"]) == (True, False)


@pytest.mark.parametrize(
    ("flaw", "op", "words"),
    [
        ("wrong_value", "add", "where the CPU has"),
        ("gap", "add", "where the CPU has"),
        ("imprecise", "exp", "where the CPU has"),
        ("drops_a_term", "sum", "where the CPU has"),
        ("sums_naively", "sum", "where the CPU has"),
        ("wrong_factors", "qr", "invariant"),
        ("ignores_strides", "negative", "where the CPU has"),
        ("ignores_result_strides", "negative", "wrote outside its destination"),
        ("bad_when_aligned", "add", "has 42.0"),
        ("overrun", "add", "wrote up to 4 bytes past the end"),
        ("underrun", "add", "wrote up to 4 bytes before the start"),
        ("late_result_overrun", "masked_select", "past the end"),
        ("changes_input", "add", "changed an input"),
        ("kernel_skips_queue", "add", "where the CPU has"),
        ("accepts_bad_input", "inv", "it succeeds, where the CPU fails with KR_ERROR_LINALG"),
        ("wrong_error", "inv", 'KR_ERROR_RUNTIME ("singular"\n\ufffd)'),
        ("crash", "add", "in the kernel for add it crashed: Segmentation fault"),
        ("crash_on_thread", "add", "crashed: Segmentation fault"),
        ("quits", "add", "in the kernel for add it exited"),
        ("hang", "add", "in the kernel for add it hung"),
    ],
)
def test_catches_a_flawed_kernel(flaw, op, words):
    # The mean is made of a sum and the softmax of an exp, and they must not share the blame.
    others = ["mean" if op == "sum" else "softmax" if op == "exp" else "logaddexp", "flip"]
    timeout = ["--timeout=2"] if flaw == "hang" else []
    quick = [] if op == "sum" else ["--quick"]
    report = report_of(
        check("--json", "--op", ",".join([op, *others]), *timeout, *quick, flaw=flaw)
    )
    assert having("wrong", report["operators"]) == [op]
    assert all(report["operators"][other]["calls"] for other in others)
    failure = next(failure for failure in report["failures"] if words in failure["message"])
    assert failure["call"].startswith(op)
    if flaw == "kernel_skips_queue":  # It reads stale memory, so its wrong values vary.
        assert run(failure["repeat"], flaw, shell=True).returncode == 1
    else:
        assert_repeats(failure, flaw)


@pytest.mark.parametrize(
    ("flaw", "clause"),
    [
        ("copy_ignores_offset", "copy-to-device"),
        ("copy_drops_odd_byte", "copy-within"),
        ("no_copy_wait", "allocation"),
        ("keeps_host_source", "copy-consumes-source"),
        ("no_event_wait", "event-synchronize"),
        ("no_stream_wait", "stream-wait"),
        ("always_done", "event-done"),
        ("drops_work", "stream-destroy"),
        ("between_swaps_offsets", "copy-between"),
        ("between_starts_early", "copy-between-order"),
        ("between_on_one_stream", "copy-between-order"),
        ("between_frees_source", "copy-between-order"),
        ("wrong_memory_error", "out-of-memory"),
        ("leak", "out-of-memory"),
        ("crash_at_exit", "exit"),
    ],
)
def test_catches_a_broken_contract(flaw, clause):
    report = report_of(
        check("--json", "--contract", "*" if clause == "exit" else clause, flaw=flaw)
    )
    [failure] = report["failures"]
    assert (failure["kind"], failure["name"]) == ("contract", clause)
    again = report_of(run(failure["repeat"] + " --json", flaw, shell=True))
    assert having("wrong", again["contract"]) == [clause]


@pytest.mark.parametrize("quick", [[], ["--quick"]])
def test_catches_a_product_that_is_wrong_at_one_models_depth(quick):
    flaw = "wrong_at_one_depth"
    failures = report_of(check("--json", "--op=matmul", *quick, flaw=flaw))["failures"]
    assert all("1536]" in failure["call"] for failure in failures)
    assert_repeats(failures[0], flaw)


def test_a_sound_compiler_passes(sound):
    assert sound["graphs"]["ran"] == 20
    assert sound["graphs"]["parts"] > sound["graphs"]["with_parts"] >= 10


@pytest.mark.parametrize(
    ("flaw", "message", "call"),
    [
        ("swaps_operands", "in the first run, output", "= subtract("),
        ("stale_weight", "after the weights were changed", ": float32["),
        ("part_ignores_strides", "where the nodes run one by one give", " strides ("),
        ("part_overrun", "the part 'arithmetic' wrote up to 4 bytes past the end", " = "),
        ("stores_early", "where the nodes run one by one give", "; v"),
        ("ignores_overlap", "where the nodes run one by one give", "= subtract_("),
        ("rounds_unasked", "elements differ", "of the plain graph"),
        ("rounds_coarsely", "elements differ", "of the optimized graph"),
        ("part_crash", "in the part 'arithmetic' it crashed: Segmentation fault", " = "),
    ],
)
def test_names_the_wrong_part(flaw, message, call):
    failures = report_of(check("--json", "--graph=*", flaw=flaw))["failures"]
    assert failures
    for failure in failures:
        assert failure["kind"] == "graph"
        assert message in failure["message"]
        assert failure["call"].startswith("the part 'arithmetic' of the ")
        assert call in failure["call"]
    assert_repeats(failures[-1], flaw)


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("compiler_crash", "in the compiler it crashed: Segmentation fault"),
        ("compiler_error", "flawed:0 cannot compile the graph: out of registers"),
    ],
)
def test_survives_a_broken_compiler(flaw, message):
    report = report_of(check("--json", "--op=add", "--quick", "--graphs=5", "--seed=7", flaw=flaw))
    assert [failure["message"] for failure in report["failures"]] == [message] * 3
    assert (report["graphs"]["ran"], report["graphs"]["skipped"]) == (3, 2)
    assert report["contract"]["exit"]["verdict"] == "passed"
    assert_repeats(report["failures"][1], flaw)


def test_a_compiler_gets_longer_than_a_kernel():
    result = check("--json", "--graph=0", "--timeout=0.5", flaw="compiler_hang")
    [failure] = report_of(result)["failures"]
    assert failure["message"] == "in the compiler it hung: no answer in 2.5 s"


def test_a_seed_gives_other_graphs():
    results = [check("--json", "--graph=0", f"--seed={n}", flaw="compiler_error") for n in (0, 1)]
    assert len({report_of(result)["failures"][0]["call"] for result in results}) == 2


@pytest.mark.parametrize(
    ("flags", "flaw", "line"),
    [
        ([], "compiler_declines", "2 ran, plain and optimized. The compiler took 0 parts"),
        ([], "overrun", "none was checked, since parts are compared with kernels"),
        (["--in-process"], "", "none was checked, since --in-process"),
    ],
)
def test_says_what_became_of_the_graphs(flags, flaw, line):
    assert f"Graphs: {line}" in check("--op=add", "--quick", "--graphs=2", *flags, flaw=flaw).stdout


def test_checks_a_compiler_that_takes_only_whole_graphs():
    report = report_of(run([KIT, "tape", "--plugin", TAPE, "--json", "--graph=*", "--quick"]))
    assert report["ok"]
    assert report["graphs"]["with_parts"] >= 2


def test_the_cpus_compiler_passes():
    report = report_of(run([KIT, "cpu", "--json", "--graph=*", "--quick"]))
    assert report["ok"]
    assert report["graphs"]["with_parts"] >= 8


def test_blames_no_operator_for_a_bad_copy():
    report = report_of(check("--json", flaw="copy_drops_odd_byte"))
    assert [failure["name"] for failure in report["failures"]] == ["copy-within"]
    assert having("skipped", report["operators"]) == list(report["operators"])
    assert (report["graphs"]["ran"], report["graphs"]["skipped"]) == (0, 100)


def test_skips_only_what_does_not_fit():
    calls = report_of(check("--json", "--op=add", flaw="little_memory"))["operators"]["add"][
        "calls"
    ]
    assert 0 < calls["skipped"] < calls["native"]


def test_text_names_the_failure_and_its_command():
    result = check("--op=add,subtract", "--quick", flaw="overrun")
    lines = result.stdout.splitlines()
    assert result.returncode == 1
    assert lines[-1].endswith("1 wrong: add")
    assert any(line.startswith("WRONG add, sample ") for line in lines)
    command = next(line for line in lines if "repeat:" in line).partition(":")[2]
    assert run(command, "overrun", shell=True).stdout.count("WRONG add") == 1


def test_a_kernels_output_stays_out_of_the_report():
    result = check("--json", "--op=add", "--quick", flaw="chatter")
    assert report_of(result)["ok"]
    assert "a kernel's own output" in result.stderr


def test_a_debugger_would_see_the_crash():
    assert check("--op=add", "--in-process", flaw="crash").returncode == -11


def test_progress_rewrites_one_line_only_on_a_terminal():
    assert "\r" not in (sparse := check("--quick").stderr)
    assert 0 < sparse.count("checked") <= 10
    reader, terminal = pty.openpty()
    command = [KIT, "flawed", "--plugin", FLAWED, "--op=add,sum", "--quick"]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    shown = os.read(reader, 4096).decode()
    assert "\r\x1b[Kflawed:0: 0 of 2 checked" in shown
    assert "\n" not in shown


@pytest.mark.parametrize(
    ("words", "flaw", "message"),
    [
        (["nonesuch"], "", "no loaded plugin provides the device 'nonesuch'"),
        (["No!"], "", "'No!' is not a device"),
        (["flawed:2"], "", "there is no flawed:2"),
        (["flawed"], "no_driver", "its driver is absent"),
        (["flawed"], "crash_at_start", "starting the device crashed"),
        (["flawed", "--op", "add,nonesuch"], "", "no operator matches 'nonesuch'"),
        (["flawed", "--contract", "nonesuch"], "", "'nonesuch'"),
        (["flawed", "--op=add", "--sample=99999"], "", "there is no call"),
        (["flawed", "--op=add", "--sample=-1"], "", "'-1'"),
        (["flawed", "--op=add", "--form=sideways"], "", "'sideways'"),
        (["flawed", "--graph=*"], "no_compiler", "since the device has no compiler"),
        (["flawed", "--graph=first"], "", "'first'"),
        (["flawed", "--graphs=10001"], "", "at most 10000"),
        (["flawed", "--seed=-1"], "", "'-1'"),
        (["flawed", "--timeout"], "", "--timeout needs a value"),
        (["flawed", "--fast"], "", "there is no option --fast"),
        (["flawed", "--plugin", REFUSED], "", "half_way"),
        (["--devices-of", REFUSED], "", "half_way"),
        ([], "", "name the device"),
    ],
)
def test_says_why_it_cannot_check(words, flaw, message):
    result = run([KIT, "--plugin", FLAWED, *words], flaw)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("plugin", "flaw", "status", "words"),
    [
        (FLAWED, "", 0, "nothing is wrong"),
        (FLAWED, "overrun", 1, "1 wrong: add"),
        (FLAWED, "no_driver", 0, "flawed is skipped"),
        (MODE, "", 0, "defines no device"),
    ],
    ids=["sound", "wrong", "absent", "mode"],
)
def test_checks_the_devices_of_a_plugin(plugin, flaw, status, words):
    result = run([KIT, "--devices-of", plugin, "--op=add", "--quick"], flaw)
    assert result.returncode == status
    assert words in result.stdout


def test_checks_the_devices_of_a_plugin_that_is_named_twice():
    result = run([KIT, "--devices-of", FLAWED, "--plugin", FLAWED, "--contract=allocation"])
    assert "flawed:0, in " in result.stdout


def test_the_command_finds_entry_points(tmp_path):
    info = tmp_path / "a folder/flawed-1.dist-info"
    info.mkdir(parents=True)
    (info / "entry_points.txt").write_text("[keyrail.plugins]\nflawed = where:PATH\n")
    (info.parent / "where.py").write_text(f"PATH = {FLAWED!r}")
    env = {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{info.parent}"}
    command = [sys.executable, "-m", "keyrail", "check", "--json", "flawed", "--op=exp", "--quick"]
    failure = report_of(run(command, "imprecise", env=env))["failures"][0]
    assert "-m keyrail check flawed:0 --op exp" in failure["repeat"]
    assert run(failure["repeat"], "imprecise", env=env, shell=True).returncode == 1
