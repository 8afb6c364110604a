"""Unmodified training code on mtia, beside the same code on PyTorch's CPU."""

import contextlib
import copy
import io
from functools import partial

import pytest
import torch
import transformers
from fine_tuning import check_gradients, check_only_batch_and_loss_cross
from torch import nn, optim
from torch.testing import assert_close

import keyrail as kr
import keyrail.torch
from keyrail.library import impl
from keyrail.torch._device import recipes

OPTIMIZERS = {
    "sgd": partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "sgd_plain": partial(optim.SGD, maximize=True),
    "sgd_dampened": partial(optim.SGD, momentum=0.9, dampening=0.5),
    "adam": partial(optim.Adam, weight_decay=0.1, amsgrad=True),
    "adamw": optim.AdamW,
    "adagrad": partial(optim.Adagrad, lr_decay=0.1, weight_decay=0.1),
}
WAYS = {
    "default": {},
    "loop": {"foreach": False},
    "fused": {"fused": True},
    "capturable": {"capturable": True},
}


def parameters_on(device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(3, 4, generator=generator).to(device, dtype).requires_grad_() for _ in "ab"]


def loss_of(parameters):
    return (parameters[0] * parameters[1]).sin().sum()


def descend(parameters, optimizer, steps, schedule=None):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(parameters).backward()
        nn.utils.clip_grad_value_(parameters, 1.0)
        nn.utils.clip_grad_norm_(parameters, 2.0)
        optimizer.step()
        if schedule:
            schedule.step()


def assert_same(on_device, on_cpu, **tolerances):
    assert_close(on_device, on_cpu, check_device=False, **tolerances)


@pytest.mark.parametrize(
    ("name", "way"),
    [(name, way) for name in OPTIMIZERS for way in WAYS if way != "capturable" or "adam" in name],
)
def test_optimizers_match_and_stop_tracing(mtia, monkeypatch, name, way):
    def start(device, **options):
        parameters = parameters_on(device)
        optimizer = OPTIMIZERS[name](parameters, lr=0.02, **options)
        return parameters, optimizer, optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)

    expected, *on_cpu = start("cpu")
    descend(expected, on_cpu[0], 24, on_cpu[1])
    parameters, optimizer, schedule = start(mtia, **WAYS[way])
    traced, trace = [], recipes.trace
    with kr.no_fallback():
        descend(parameters, optimizer, 12, schedule)
        monkeypatch.setattr(recipes, "trace", lambda *args: traced.append(args[:2]) or trace(*args))
        kr.transfer_stats("mtia", reset=True)
        descend(parameters, optimizer, 12, schedule)
    assert (traced, sum(kr.transfer_stats("mtia").values())) == ([], 0)
    assert_same(parameters, expected)


def test_a_fused_step_computes_halves_in_float32(mtia):
    def step(device):
        parameters = parameters_on(device, torch.bfloat16)
        parameters[0].grad = parameters[1].detach()
        optimizer = optim.AdamW(parameters, torch.tensor(0.1).to(device), fused=True)
        optimizer.step()
        return parameters, optimizer.state_dict()["state"]

    assert_same(step(mtia), step("cpu"), rtol=0, atol=0)


@pytest.mark.parametrize("way", ["default", "fused"])
def test_an_optimizer_resumes_from_its_saved_state(mtia, way):
    expected, parameters = parameters_on("cpu"), parameters_on(mtia)
    descend(expected, optim.AdamW(expected, 0.02), 4)
    optimizer = optim.AdamW(parameters, 0.02, **WAYS[way])
    descend(parameters, optimizer, 2)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    for location in None, "cpu":
        resumed = copy.deepcopy(parameters)
        optimizer = optim.AdamW(resumed)
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location=location))
        descend(resumed, optimizer, 2)
        assert_same(resumed, expected)


@pytest.mark.parametrize(
    ("name", "way"), [("adamw", "default"), ("adamw", "fused"), ("sgd", "fused")]
)
def test_the_scaler_skips_a_step_that_overflows(mtia, name, way):
    def run(device, **options):
        parameters, scales = parameters_on(device), []
        optimizer = OPTIMIZERS[name](parameters, lr=0.02, **options)
        scaler = torch.amp.GradScaler(device.type, init_scale=8.0, growth_interval=2)
        for factor in 1e38, 1.0, 1.0, 1.0, 1e38, 1.0:
            optimizer.zero_grad()
            scaler.scale(loss_of(parameters) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return parameters, scales

    kr.fallback_counts("mtia", reset=True)
    parameters, scales = run(mtia, **WAYS[way])
    assert scales == [4, 4, 8, 8, 4, 4]
    assert_same(parameters, run(torch.device("cpu"))[0])
    # GradScaler itself inverts the scale in float64, unless the optimizer unscales.
    in_float64 = {"strided_copy": 12, "divide": 6}
    assert kr.fallback_counts("mtia") == ({} if way == "fused" else in_float64)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_pins_its_batches(mtia, workers):
    data = torch.randn(6, 4)
    data.to(mtia)  # So the workers are forked from a process that has started the device.
    batches = list(torch.utils.data.DataLoader(data, 2, num_workers=workers, pin_memory=True))
    assert [x.is_pinned() for x in (*batches, data)] == [True, True, True, False]
    assert_same(torch.cat([x.to(mtia, non_blocking=True) for x in batches]), data)


def test_a_shuffle_is_drawn_on_the_device(mtia):
    with kr.no_fallback():
        first, second = (torch.randperm(20, device=mtia).tolist() for _ in range(2))
    assert first != second
    assert sorted(first) == list(range(20))


def check_training(device, model, x, loss_of, steps=2):
    def train(model, x):
        optimizer = optim.SGD(model.parameters(), 0.1)
        for _ in range(steps):
            optimizer.zero_grad()
            loss_of(model(x)).backward()
            optimizer.step()
        return model.state_dict()

    moved = copy.deepcopy(model).to(device), x.to(device)
    kr.transfer_stats("mtia", reset=True)
    with kr.no_fallback():
        state = train(*moved)
    assert sum(kr.transfer_stats("mtia").values()) == 0
    assert_same(state, train(model, x))


def test_a_convolutional_network_trains(device):
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Conv2d(4, 4, 3, stride=2, groups=2),
        nn.Upsample(scale_factor=2),
        nn.AvgPool2d(2),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
    )
    check_training(device, model, torch.randn(3, 2, 8, 8), lambda y: -y.log_softmax(1)[:, 0].mean())


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_network_trains(mtia, kind, bias):
    model = kind(4, 4, num_layers=2, bias=bias)
    check_training(mtia, model, torch.randn(3, 2, 4), lambda y: y[0].square().sum() + y[1][1].sum())


def small_bert():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 50}
    config = transformers.BertConfig(**sizes, num_attention_heads=2)
    return transformers.BertForSequenceClassification(config)


def test_fine_tuning_has_the_cpus_gradients(mtia):
    check_gradients(small_bert(), mtia, (3, 10))


def test_fine_tuning_moves_only_the_batch_and_the_loss(mtia):
    check_only_batch_and_loss_cross(small_bert(), mtia, (3, 10))


def layers_with_backward_operators(x, weight, labels):
    f, vector = nn.functional, weight[:, 0, 0, 0]
    x = f.batch_norm(f.conv2d(x, weight, padding=1), None, None, vector, vector, training=True)
    x = f.layer_norm(f.group_norm(f.max_pool2d(x, 2), 2, vector), [4])
    x = f.scaled_dot_product_attention(x, x[:, :2], x[:, 2:4], is_causal=True, enable_gqa=True)
    return f.cross_entropy(f.avg_pool2d(x, 2), labels, ignore_index=1)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_backward_pass_reaches_whole_operators(compiles):
    names = """
        attention_gradient avg_pool2d_gradient batch_norm_gradient conv_transpose
        conv_weight_gradient group_norm_gradient layer_norm_gradient max_pool_gradient
    """
    given = torch.randn(2, 3, 8, 8), torch.randn(8, 3, 3, 3), torch.randint(8, (2, 2, 2))
    reached = set()

    def gradients(f, device):
        *floats, labels = (x.to(device, copy=True) for x in given)
        loss = f(*(x.requires_grad_() for x in floats), labels)
        return [x.cpu() for x in torch.autograd.grad(loss, floats)]

    def watch(op, *args, **kwargs):
        reached.add(op.name)
        results = kr.ops.ops.decompose(op, [*args, *kwargs.values()])
        return results[0] if len(results) == 1 else tuple(results)

    f = layers_with_backward_operators
    with contextlib.ExitStack() as stack:
        for name in names.split():
            stack.enter_context(impl(kr.ops[name], "cpu", partial(watch, kr.ops[name])))
        ours = torch.compile(f, backend="keyrail") if compiles else f
        found = gradients(ours, keyrail.torch.device("cpu"))
    assert_close(found, gradients(f, "cpu"), rtol=1e-3, atol=1e-4)
    assert sorted(reached) == names.split()
