"""A shard of PyTorch's OpInfo database. `opinfo_sweep.py` runs all of it."""

import random
from functools import partial

import pytest
import torch
from opinfo_judge import in_pytorch, judge, through_compile
from opinfo_samples import OPERATORS

from keyrail import _core
from keyrail.torch._tensors import CPU

# Each has to fail with an error. One that starts to pass is to be taken off the list.
KNOWN_FAILURES = {
    "allclose": "Dynamo cannot trace a bool that depends on data",
    "equal": "Dynamo cannot trace a bool that depends on data",
    "nn.functional.gaussian_nll_loss": "its Python branches on data",
    "resize_": "Dynamo does not trace it",
    "resize_as_": "Dynamo does not trace it",
    "sparse.mm.reduce": "Dynamo takes no sparse tensors",
    "sparse.sampled_addmm": "Dynamo takes no sparse tensors",
    "to_sparse": "Dynamo takes no sparse tensors",
    "chalf": "Keyrail has no complex32",
}
# These need more than a lowering of an ATen operator.
ALWAYS = [
    "masked_select",
    "nn.functional.linear_cross_entropy.chunked",
    "nn.functional.linear_cross_entropy.chunked_none",
    "tensor_split",
]
OTHERS = sorted(
    name
    for name in OPERATORS.keys() - {*KNOWN_FAILURES, *ALWAYS}
    if not name.startswith("jiterator")  # They run only on CUDA.
)
SHARD = random.Random(0).sample(OTHERS, 60)

compiled = partial(through_compile, device="cpu")


@pytest.mark.parametrize("name", ALWAYS + SHARD)
def test_operator(name):
    if name not in OPERATORS and torch.__version__ < (2, 14):
        pytest.skip("an older PyTorch")
    samples = 3 if name in ALWAYS else 1
    assert judge(name, compiled, samples=samples) == ("passed", "")
    assert judge(name, compiled, samples=samples, backward=True) in [("passed", ""), None]


def test_a_convolution_whose_settings_are_symbolic():
    symbolic = partial(compiled, dynamic=True)
    assert judge("nn.functional.conv_transpose1d", symbolic, samples=1, backward=True) == (
        "passed",
        "",
    )


@pytest.mark.parametrize("name", KNOWN_FAILURES)
def test_known_failure(name):
    assert judge(name, compiled, samples=2).status in ("refused", "error")


@pytest.mark.parametrize(
    ("name", "spoil", "backward"),
    [
        ("exp", lambda y: y * 1.001, False),
        ("exp", lambda y: y.double(), False),
        ("exp", lambda y: y.detach() + 1.001 * (y - y.detach()), True),
        ("argmax", lambda y: y + 1, False),
        ("bernoulli", lambda y: y + 0.5, False),
        ("empty_like", lambda y: y.unsqueeze(0), False),
    ],
)
def test_the_judge_sees_a_wrong_result(name, spoil, backward):
    def spoiled(sample):
        result, tensors = in_pytorch(sample)
        return spoil(result), tensors

    assert judge(name, in_pytorch, backward=backward).status == "passed"
    assert judge(name, spoiled, backward=backward).status == "WRONG"


def test_a_fallback_is_no_pass():
    def falling_back(sample):
        _core.announce_fallback(CPU, str(torch.ops.aten.exp.default))
        return in_pytorch(sample)

    assert judge("exp", falling_back).status == "refused"
