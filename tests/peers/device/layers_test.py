"""Operators that PyTorch's tracer has no shapes for, or would break up, in eager mode."""

import torch
from torch.nn import functional
from torch.testing import assert_close

import keyrail as kr
import keyrail.torch


def statistics_and_layers(x, pixels, labels):
    x = x.requires_grad_()
    image = x.reshape(1, 1, 3, 4)
    losses = [
        functional.multi_margin_loss(x, labels[:, 0]),
        functional.multilabel_margin_loss(x, labels),
        functional.ctc_loss(x.unsqueeze(1), labels[:1, :1], [3], [1]),
        functional.interpolate(image, (5, 3), mode="bicubic").square().sum(),
        functional.interpolate(image, scale_factor=1.7).square().sum(),
    ]
    return [
        losses,
        [torch.autograd.grad(loss, x) for loss in losses],
        torch.histogram(x.detach(), 3),
        torch.histogramdd(x.detach()[:, :2], [2, 3]),
        torch.binomial(x.detach().abs().ceil(), torch.ones_like(x)),
        functional.interpolate(pixels, (5, 20), mode="bilinear"),
    ]


def test_they_give_eagers_results_without_pytorch():
    pixels = torch.randint(256, (1, 2, 9, 7), dtype=torch.uint8)
    args = torch.randn(3, 4), pixels, torch.tensor([[3, 0, -1, 1], [1, -1, 0, 0], [2] * 4])
    with kr.no_fallback():
        ours = statistics_and_layers(*(x.to(keyrail.torch.device("cpu")) for x in args))
    assert_close(ours, statistics_and_layers(*args), check_device=False)
