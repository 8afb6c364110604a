"""`kr.verify` and `kr.profile` around PyTorch's programs."""

import pytest
import torch
from torch import nn

import keyrail as kr
from keyrail import cli


def wrong_on_mtia(name):
    op = kr.ops[name]

    def kernel(*args):
        on_cpu = [x.to("cpu") if isinstance(x, kr.Tensor) else x for x in args]
        return (op(*on_cpu) * 1.001).to("mtia")

    return kr.library.impl(op, "mtia", kernel)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_training_step_raises_no_alarm(mtia, dtype):
    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).to(mtia, dtype)
    with kr.verify("mtia") as verification:
        model(torch.randn(2, 9, 32, device=mtia, dtype=dtype)).square().mean().backward()
    assert verification.kernels > 50 and not verification.unchecked


@pytest.mark.parametrize("way", ["eager", "backward", "compiled"])
def test_a_wrong_kernel_is_blamed_on_the_programs_line(mtia, way, tmp_path):
    x = torch.rand(5, device=mtia, requires_grad=True)
    loss = x.sin().sum()
    step = {
        "eager": x.cos,
        "backward": loss.backward,  # On a thread of PyTorch's.
        "compiled": torch.compile(lambda: x.detach().cos() + 1, backend="keyrail"),
    }[way]
    verification = kr.verify("mtia", folder=tmp_path)
    with wrong_on_mtia("cos"), pytest.raises(kr.VerificationError) as caught, verification:
        step()
    assert caught.value.name == "cos" and "cos(float32[5])" in str(caught.value)
    file, line = caught.value.source
    assert file == __file__ and (way == "compiled" or line == caught.tb.tb_lineno)
    assert cli.run(["verify", caught.value.path, "mtia", "--no-compile"]) == 0


def test_a_profile_has_the_backward_pass(mtia):
    loss = torch.rand(5, device=mtia, requires_grad=True).sin().sum()
    with kr.profile() as p:
        loss.backward()
    assert ("kernel", "cos") in {(row.kind, row.name) for row in p.rows}
