"""The whole conformance kit on PoCL."""

from kit import check

import keyrail as kr

# The kit's large pointwise calls would take over a thousand specialized kernels, which differ only
# in their formulas. Most are given the general ones here, and map_test.py has the layouts.
SPECIALIZED = {"subtract", "tanh"}
PLAIN = [op for op in kr.ops if op.kernels and "service" not in op.tags]
MAPS = {op.name for op in PLAIN if "pointwise" in op.tags} - SPECIALIZED


def test_maps():
    report = check("opencl", "--op", ",".join(MAPS), KEYRAIL_KERNEL_SPECIALIZE=str(2**40))
    assert report["totals"]["native"]["operators"] == len(MAPS)


def test_other_operators():
    report = check("opencl", "--op", ",".join({op.name for op in PLAIN} - MAPS))
    assert report["totals"]["native"]["operators"] > 50


def test_the_contract():
    report = check("opencl", "--contract", "*", POCL_DEVICES="pthread pthread")
    assert {clause["verdict"] for clause in report["contract"].values()} == {"passed"}


def test_graphs():
    assert check("opencl", "--graph", "*", "--graphs=30")["graphs"]["parts"] > 30
