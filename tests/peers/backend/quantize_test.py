"""`keyrail.torch.quantize`. A model is compared with a float twin that has the rounded weights."""

import copy
import pickle
import weakref

import pytest
import torch
import transformers
from comparing import DEVICES, assert_same, compiled
from torch import nn

import keyrail as kr
from keyrail.torch import from_exported, quantize

TOKENS = torch.tensor([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])
TOLERANCE = 1e-3  # A device may round the inputs of a product to 16 bits.


class Doubled(nn.Embedding):
    def forward(self, tokens):
        return 2 * super().forward(tokens)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = Doubled(10, 32), nn.Linear(32, 10, bias=False)
        self.body = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32), nn.LayerNorm(32))
        self.table.weight = self.head.weight

    def forward(self, tokens):
        return self.head(self.body(self.table(tokens)))


def with_twin(model, bits=4):
    twin = copy.deepcopy(model.eval())
    assert quantize(model, bits) is model
    for name, layer in twin.named_modules():
        if hasattr(ours := model.get_submodule(name), "weight_codes"):
            layer.weight.data.copy_(ours.weight)
    return model, twin


def operators_of(graph):
    return [node.op.name for node in graph.nodes]


@pytest.mark.parametrize("bits", [4, 8])
def test_the_weights_are_those_of_kr_quantize(bits):
    layer = nn.Linear(64, 5)
    expected = kr.dequantize(kr.quantize(kr.from_dlpack(layer.weight.detach()), bits, 16))
    assert quantize(layer, bits, group_size=16) is layer
    assert layer.weight.equal(torch.from_dlpack(expected))
    x = torch.randn(2, 3, 64)
    assert_same(layer(x), x @ layer.weight.T + layer.bias, TOLERANCE)


def test_tied_weights_are_stored_once_and_the_floats_are_freed():
    model = Tied()
    storages = [weakref.ref(x.untyped_storage()) for x in model.parameters() if x.ndim == 2]
    quantize(model)
    assert [storage() for storage in storages] == [None] * 3
    assert sum(x.nbytes for x in model.buffers()) == (10 + 64 + 64) * 32 * 4.5 / 8
    assert isinstance(model.table, Doubled)
    with pytest.raises(IndexError):
        model(torch.tensor([10]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bits", [4, 8])
def test_eager_and_compiled_with_gradients(bits, device):
    model, twin = with_twin(Tied(), bits)
    graphs, outcomes = [], []
    for each in twin, model, compiled(model, device, graphs, fullgraph=True):
        y = each(TOKENS)
        outcomes.append([y, torch.autograd.grad(y.square().mean(), each.body[0].bias)])
    assert_same(outcomes[1:], outcomes[:1] * 2, TOLERANCE)
    assert operators_of(graphs[0]).count("quantized_linear") == 3
    assert {x.dtype for x in graphs[0].inputs if not x.is_weight} == {kr.int64}
    assert not any("keyrail" in name for name in kr.fallback_counts(device))


def test_an_exported_graph_keeps_the_codes(tmp_path):
    model, twin = with_twin(Tied())
    shapes = ({1: torch.export.Dim("length")},)
    from_exported(torch.export.export(model, (TOKENS,), dynamic_shapes=shapes)).save(tmp_path / "g")
    graph, tokens = kr.load_graph(tmp_path / "g"), TOKENS[:, :3].contiguous()
    assert_same(torch.from_dlpack(graph(kr.from_dlpack(tokens))), twin(tokens), TOLERANCE)
    stored = sum(graph.constant(value).nbytes for value in graph.constants)
    assert stored == sum(x.nbytes for x in (*model.buffers(), *model.parameters()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_cast_leaves_the_codes_and_scales_alone(dtype):
    model, twin = with_twin(Tied())
    before = [x.clone() for x in model.buffers()]
    for cast in model.to, model.type:
        y = cast(dtype)(TOKENS)
        assert y.dtype == model.head.weight.dtype == dtype
        assert_same(y.float(), twin(TOKENS), 5e-2)
        torch.testing.assert_close(list(model.float().buffers()), before, rtol=0, atol=0)


def test_autocast_applies_as_to_a_float_layer():
    layer, twin = with_twin(nn.Linear(32, 4))
    x = torch.randn(3, 32)
    with torch.autocast("cpu"):
        found, expected = [layer(x), compiled(layer, fullgraph=True)(x)], [twin(x)] * 2
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-2)


def test_copies_pickles_and_state_dicts():
    model, loaded = quantize(Tied()), Tied()
    with torch.inference_mode():
        quantize(loaded)
    loaded.load_state_dict(model.state_dict())
    for other in loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert other(TOKENS).equal(model(TOKENS))
        assert other.head.weight_codes is other.table.weight_codes is not model.head.weight_codes
    assert quantize(model, 8)(TOKENS).equal(loaded(TOKENS))  # There is nothing left to quantize.


@pytest.mark.parametrize(("saved", "loaded"), [(4, None), (8, None), (None, 8), (4, 8), (8, 4)])
def test_even_a_lenient_loader_refuses_weights_of_another_kind(saved, loaded):
    source, target = (quantize(Tied(), bits) if bits else Tied() for bits in (saved, loaded))
    before = target.head.weight.clone()
    with pytest.raises(RuntimeError, match=r"head\.weight"):
        target.load_state_dict(source.state_dict(), strict=False)
    assert target.head.weight.equal(before)


@torch.no_grad()
@pytest.mark.parametrize("part", ["", "transformer.h"])
def test_from_pretrained_loads_what_save_pretrained_wrote(part, tmp_path):
    config = transformers.GPT2Config(vocab_size=16, n_embd=32, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    quantize(model.get_submodule(part))
    for state in None, model.state_dict():
        model.save_pretrained(tmp_path, state_dict=state)
        loaded, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
        assert not any(report.values())
        assert loaded.lm_head.weight is loaded.transformer.wte.weight
        assert_same(loaded(TOKENS).logits, model(TOKENS).logits, TOLERANCE)


WRITES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "merging an adapter": lambda layer: layer.weight.data.add_(1),
    "new data": lambda layer: setattr(layer.weight, "data", torch.ones(2, 32)),
    "a row": lambda layer: layer.weight.detach().T.__setitem__(0, 1),
    "out": lambda layer: torch.neg(torch.ones(2, 32), out=layer.weight),
    "initializing": lambda layer: layer.reset_parameters(),
    "training": lambda layer: nn.Parameter(layer.weight),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_the_weight_is_not_silently_lost(write, mode):
    layer = quantize(nn.Linear(32, 2))
    with mode(), pytest.raises(RuntimeError, match="weight of a quantized layer"):
        WRITES[write](layer)


def test_what_is_made_from_the_weight_is_plain():
    weight = quantize(nn.Linear(32, 2)).weight
    copies = weight.clone(), weight + 0, copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))
    for x in (*copies, torch.empty(2, 32).copy_(weight)):
        assert type(x) is torch.Tensor and x.neg_().equal(-weight)
    assert compiled(lambda x: -x.T, fullgraph=True)(weight).equal(-weight.T)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: nn.Linear(48, 2), "groups of 32"),
        (lambda: nn.Embedding.from_pretrained(torch.full((2, 32), torch.nan)), "nan"),
        (lambda: nn.Embedding.from_pretrained(torch.full((2, 32), -torch.inf)), "inf"),
        (lambda: nn.Linear(32, 2, device="meta"), "meta"),
        (lambda: nn.Linear(32, 2, dtype=torch.complex64), "complex64"),
        (lambda: nn.LazyLinear(2), "Uninitialized"),
    ],
)
def test_a_bad_weight_is_named_and_nothing_is_changed(layer, message):
    model = nn.Sequential(nn.Linear(32, 32), nn.Sequential(layer()))
    before = [*map(type, model.modules()), *map(id, model.parameters())]
    with pytest.raises(ValueError, match=rf"1\.0\.weight: .*{message}"):
        quantize(model)
    assert [*map(type, model.modules()), *map(id, model.parameters())] == before


def test_bad_arguments():
    with pytest.raises(ValueError, match="bits"):
        quantize(nn.ReLU(), bits=3)
    with pytest.raises(ValueError, match="group_size"):
        quantize(nn.ReLU(), group_size=0)
    with pytest.raises(TypeError, match="Module"):
        quantize(torch.ones(2, 32))
    with pytest.raises(RuntimeError, match="32 inputs"):
        quantize(nn.Linear(32, 2))(torch.ones(31))


def test_an_attribute_of_the_layer_is_not_overwritten():
    layer = nn.Linear(32, 2)
    layer.weight_scales = 3
    with pytest.raises(ValueError, match="already has weight_scales"):
        quantize(layer)


def test_a_weight_that_is_needed_in_floats_stays_so():
    shared = nn.Linear(32, 32)
    model = nn.Sequential(
        nn.Embedding(4, 32, max_norm=1.0),
        nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)),
        shared,
    )
    model.also = shared.weight
    before = list(map(type, model.modules()))
    assert list(map(type, quantize(model).modules())) == before


@torch.no_grad()
def test_modules_that_read_the_weights_of_their_layers():
    model, twin = with_twin(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True))
    x, graphs = torch.randn(2, 3, 32), []
    found = [model(x), compiled(model, graphs=graphs, fullgraph=True)(x)]
    assert_same(found, [twin(x)] * 2, TOLERANCE)
    assert "dequantize" not in operators_of(graphs[0])


@torch.no_grad()
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_models_of_transformers(family):
    inputs = {"input_ids": TOKENS}
    if family == "gpt2":
        config = transformers.GPT2Config(vocab_size=16, n_embd=32, n_layer=1, n_head=2)
        model = transformers.GPT2LMHeadModel(config)
    else:
        sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 32}
        model = transformers.T5ForConditionalGeneration(
            transformers.T5Config(vocab_size=16, **sizes)
        )
        inputs["decoder_input_ids"] = TOKENS
    model, twin = with_twin(model)
    assert all(x.ndim == 1 for x in model.parameters())
    assert_same(model(**inputs).logits, twin(**inputs).logits, TOLERANCE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_of_generate_copies_neither_weights_nor_heads(dtype):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 16}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    model, graphs = quantize(transformers.LlamaForCausalLM(config).to(dtype).eval()), []
    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "pad_token_id": 0, "output_logits": True}
    settings |= {"attention_mask": torch.ones_like(TOKENS), "return_dict_in_generate": True}
    expected = model.generate(TOKENS, **settings).logits
    model.forward = compiled(model.forward, graphs=graphs, fullgraph=True)
    with kr.no_fallback():
        found = model.generate(TOKENS, **settings).logits
    assert_same(found, expected, TOLERANCE if dtype == torch.float32 else 1e-2)
    names = operators_of(graphs[-1])
    assert [names.count(name) for name in ("quantized_linear", "rms_norm", "copy")] == [8, 3, 0]
