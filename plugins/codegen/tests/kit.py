"""Runs the conformance kit on a device with generated kernels."""

import json
import os
import subprocess
import sys

# One operator of each family. Their decompositions would pass the kit too.
FAMILIES = """add argsort conv2d cumulative_sum gather layer_norm matmul quantized_linear
    random_normal scaled_dot_product_attention sum"""

# No kernel is generated for these.
FACTORIZATIONS = """cholesky det eig eigh eigvals eigvalsh expm householder_qr inv ldl_factor
    ldl_solve lu_factor pivoted_lstsq pivots_to_permutation qr slogdet solve solve_triangular svd
    svdvals try_cholesky try_solve"""
OTHERS = "fft ifft irfft rfft ctc_loss ctc_loss_gradient"
LEFT_TO_THE_CPU = {*FACTORIZATIONS.split(), *OTHERS.split()}


def check(*arguments, **environment):
    """Gives the report, once it has shown nothing wrong and no needless fallback."""
    command = [sys.executable, "-m", "keyrail", "check", "--json", "--timeout=300", *arguments]
    result = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | environment)
    report = json.loads(result.stdout)
    assert [(f["name"], f["call"], f["message"]) for f in report["failures"][:20]] == []
    assert report["ok"]
    calls = {name: finding["calls"] for name, finding in report["operators"].items()}
    assert not any("skipped" in verdicts for verdicts in calls.values())
    assert {name for name, verdicts in calls.items() if "fallback" in verdicts} <= LEFT_TO_THE_CPU
    return report


def check_quickly(*arguments):
    """Every operator and the contract, with few graphs, since each is several more kernels."""
    report = check(*arguments, "--quick", "--graphs=8")
    assert {report["operators"][name]["verdict"] for name in FAMILIES.split()} == {"native"}
    assert report["graphs"]["parts"] > 8
