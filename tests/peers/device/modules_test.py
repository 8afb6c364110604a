"""Moving modules, and the layers that take another path in PyTorch when they are on a device."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import keyrail as kr
import keyrail.torch


def test_moving_keeps_tied_weights_and_an_optimizers_parameters(device):
    def train(where):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
        weight = model[1].weight = model[0].weight
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for place in where, "cpu", where:  # The later moves take a gradient along.
            model.to(place)(torch.tensor([1, 2], device=place)).sum().backward()
            optimizer.step()
            assert model[0].weight is model[1].weight is weight
            assert weight.device == weight.grad.device == torch.device(place)
        return weight.detach().cpu()

    assert_close(train(device), train("cpu"))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_assigning_data_moves_a_tensor(mtia, mode):
    with mode():
        x = torch.zeros(2)
        for place in mtia, keyrail.torch.device("cpu"), torch.device("cpu"):
            x.data = x.to(place) + 1
            assert x.device == place
        assert x.numpy().tolist() == [3, 3]
        with pytest.raises(RuntimeError, match="incompatible tensor type"):
            x.to(mtia).data = x.to_sparse()


PADDING = torch.tensor([[False, False, True], [False] * 3])


@torch.no_grad()
def test_an_encoder_with_padding_needs_no_nested_tensor(mtia):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 3, 8)
    with kr.no_fallback():
        ours = copy.deepcopy(encoder).to(mtia)(x.to(mtia), src_key_padding_mask=PADDING.to(mtia))
    encoder.use_nested_tensor = False
    assert_close(ours.cpu(), encoder(x, src_key_padding_mask=PADDING))


@pytest.mark.parametrize("need_weights, averages", [(False, True), (True, True), (True, False)])
@pytest.mark.parametrize(
    "masks", [{}, {"key_padding_mask": PADDING}, {"attn_mask": torch.ones(3, 3).triu(1).bool()}]
)
@torch.no_grad()
def test_multi_head_attention_outside_training(mtia, masks, need_weights, averages):
    layer, inputs = nn.MultiheadAttention(8, 2, batch_first=True).eval(), torch.randn(2, 3, 8)
    nn.init.normal_(layer.in_proj_bias)

    def attend(where):
        x, moved = inputs.to(where), {name: mask.to(where) for name, mask in masks.items()}
        options = {"need_weights": need_weights, "average_attn_weights": averages}
        return layer.to(where)(x, x, x, **moved, **options)

    with kr.no_fallback():
        assert_close(attend(mtia), attend("cpu"), check_device=False)
