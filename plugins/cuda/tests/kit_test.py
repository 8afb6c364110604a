"""The conformance kit, through the stand-in for the driver. This proves logic, and not speed."""

import json
import os
import subprocess
import sys

import keyrail as kr

# The primitives that go through the CPU.
SORTING = "argsort isin searchsorted sort unique_all"
FACTORIZATIONS = "cholesky det eig eigh eigvals eigvalsh inv qr slogdet solve svd svdvals"
FACTORIZATIONS += " try_cholesky try_solve solve_triangular lu_factor pivots_to_permutation"
FACTORIZATIONS += " ldl_factor ldl_solve householder_qr pivoted_lstsq expm"
DRAWS_AND_LOSSES = "ctc_loss ctc_loss_gradient random_binomial random_gamma random_poisson"
FOURIER = "fft ifft irfft rfft"
SPECIAL = "airy_ai bessel gammainc gcd orthogonal_polynomial zeta"


def check(*flags, **environment):
    command = [sys.executable, "-m", "keyrail", "check", "cuda", "--json", *flags]
    result = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | environment)
    report = json.loads(result.stdout)
    assert [(f["name"], f["call"], f["message"]) for f in report["failures"][:20]] == []
    return report


def test_nothing_is_wrong():
    report = check()
    assert {clause["verdict"] for clause in report["contract"].values()} == {"passed"}
    operators = report["operators"]
    assert not any("skipped" in finding["calls"] for finding in operators.values())
    # Products of integers, and counts that may be invalid, fall back too.
    expected = (
        f"{SORTING} {FACTORIZATIONS} {FOURIER} embedding_bag matmul repeat_indices scatter_add"
    )
    expected += " grouped_matmul"  # One of its forms needs `scatter_add`.
    falling = {name for name, finding in operators.items() if "fallback" in finding["calls"]}
    # These may fall back for float8 alone, and suggestions leave out the calls in that dtype.
    falling -= {"gather", "strided_copy"} - {entry["op"] for entry in report["suggestions"]}
    assert falling <= {*expected.split(), *SPECIAL.split(), *DRAWS_AND_LOSSES.split()}
    assert kr.device_stats("cuda")["name"] == "Stand-in for a GPU"


def test_64_bit_positions():
    report = check("--quick", "--op=strided_copy,sum,argmax,gather,index_put_", STAND_IN_WIDE="1")
    assert {finding["verdict"] for finding in report["operators"].values()} == {"native"}
