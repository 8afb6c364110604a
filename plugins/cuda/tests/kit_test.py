"""The conformance kit, for what generated kernels on other devices cannot show."""

import json
import subprocess
import sys

import pytest


def check(*flags):
    command = [sys.executable, "-m", "keyrail", "check", "cuda", "--json", *flags]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    assert [(f["name"], f["call"], f["message"]) for f in report["failures"][:20]] == []
    return report


def test_the_contract_holds():
    report = check("--contract", "*")
    assert {clause["verdict"] for clause in report["contract"].values()} == {"passed"}


@pytest.mark.parametrize(
    "names", ["matmul,linear", "conv1d,conv2d,conv3d,conv_transpose,conv_weight_gradient"]
)
def test_the_libraries_give_the_cpus_results(names):
    operators = check("--quick", f"--op={names}")["operators"]
    assert {name: finding["verdict"] for name, finding in operators.items()} == dict.fromkeys(
        names.split(","), "native"
    )
