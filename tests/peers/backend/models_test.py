"""Transformers' own GPT-2, BERT and ResNet, small and with random weights."""

import pytest
import torch
import transformers
from comparing import assert_same, compiled, with_gradients
from torch.export import Dim, export

import keyrail as kr
from keyrail.torch import from_exported


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=50,
        n_embd=16,
        n_head=2,
        n_layer=1,
        bos_token_id=0,
        eos_token_id=None,
        initializer_range=0.5,
    )
    return transformers.GPT2LMHeadModel(config).eval(), {"input_ids": torch.randint(50, (2, 5))}


def bert():
    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=24,
    )
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    inputs = {"input_ids": torch.randint(50, (2, 5)), "attention_mask": mask}
    return transformers.BertModel(config).eval(), inputs


def resnet():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1])
    model = transformers.ResNetForImageClassification(config).eval()
    return model, {"pixel_values": torch.randn(2, 3, 20, 20)}


@pytest.mark.parametrize("device", ["cpu", "mtia", "acme"])
@pytest.mark.parametrize("make", [gpt2, bert, resnet])
@torch.no_grad()
def test_inference(make, device):
    (model, inputs), graphs = make(), []
    assert_same(compiled(model, device, graphs)(**inputs)[0], model(**inputs)[0])
    [graph] = graphs
    assert {value.device for value in graph.outputs} == {kr.Device(device)}
    layers = {"conv2d"} if make is resnet else {"linear", "scaled_dot_product_attention"}
    assert layers <= {node.op.name for node in graph.nodes}


def test_the_gradients_of_gpt2():
    model, inputs = gpt2()
    sources = list(model.parameters())
    losses = [
        f(**inputs, labels=inputs["input_ids"]).loss for f in (compiled(model, "mtia"), model)
    ]
    assert_same(*(with_gradients(loss, sources) for loss in losses))


def test_generation_with_a_cache():
    (model, inputs), graphs = gpt2(), []
    options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(**inputs, **options)
    model.forward = compiled(model.forward, "mtia", graphs)
    assert torch.equal(model.generate(**inputs, **options), expected)
    assert 0 < len(graphs) <= 3


@pytest.mark.parametrize("make", [gpt2, bert])
@torch.no_grad()
def test_an_exported_model_takes_any_batch_and_length(make):
    model, inputs = make()
    model.config.use_cache = False
    sizes = {name: {0: Dim("batch"), 1: Dim("length", max=512)} for name in inputs}
    graph = from_exported(export(model, (), inputs, dynamic_shapes=sizes))
    for shape in (3, 7), (1, 4), (2, 1), (1, 1):
        inputs = {name: torch.ones(shape, dtype=torch.int64) for name in inputs}
        result = graph(**{name: kr.from_dlpack(x) for name, x in inputs.items()})
        assert_same({k: torch.from_dlpack(v) for k, v in result.items()}, dict(model(**inputs)))


@pytest.mark.parametrize("junk", [float("nan"), float("inf")])
def test_a_causal_mask_that_is_spelled_out_is_still_added(junk):
    def f(q, k, v):
        seen = torch.ones(70, 70, dtype=torch.bool).tril()
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)

    q, (k, v), graphs = torch.randn(1, 4, 70, 8), torch.randn(2, 1, 2, 70, 8), []
    k[0, 0, -1, 0] = junk
    torch.testing.assert_close(compiled(f, "cpu", graphs)(q, k, v), f(q, k, v), equal_nan=True)
    [call] = [node for node in graphs[0].nodes if node.op == kr.ops.scaled_dot_product_attention]
    assert call.args[3:5] == (None, True)


@pytest.mark.parametrize("loss", [torch.nn.MultiMarginLoss(), torch.nn.MultiLabelMarginLoss()])
def test_a_margin_loss_needs_int64_targets_as_in_eager(loss):
    x, target = torch.ones(3), torch.zeros(3 if type(loss) is torch.nn.MultiLabelMarginLoss else 1)
    assert_same(compiled(loss)(x, target.long()), loss(x, target.long()))
    with pytest.raises(RuntimeError, match="must be int64"):
        compiled(loss)(x, target.int())
