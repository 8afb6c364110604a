"""Tiny models of three kinds on the device `opencl`, with no fallback."""

import pytest
import torch
import transformers
from opencl_checks import check_inference, check_training_step

SIZES = {"vocab_size": 50, "hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 3}


def tokens():
    return {"input_ids": torch.randint(50, (1, 7))}


def bert(layers=1):
    config = transformers.BertConfig(**SIZES, num_hidden_layers=layers)
    return transformers.BertModel(config), tokens() | {"attention_mask": torch.arange(7)[None] < 5}


def llama(layers=1):
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=layers, num_key_value_heads=1)
    return transformers.LlamaForCausalLM(config), tokens()


def resnet(layers=1):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[layers])
    images = {"pixel_values": torch.randn(2, 3, 12, 12)}
    return transformers.ResNetForImageClassification(config), images


@pytest.mark.parametrize(("build", "most_launches"), [(bert, 10), (llama, 15), (resnet, 3)])
def test_the_launches_of_a_compiled_layer(build, most_launches):
    one, two = (check_inference(*build(layers), is_compiled=True) for layers in (1, 2))
    assert 0 < two - one <= most_launches


def test_eager_inference():
    check_inference(*bert(), is_compiled=False)


@pytest.mark.parametrize(("build", "labels"), [(llama, [3, 1, 4, 1, 5, 9, 2]), (resnet, [0, 1])])
def test_a_training_step(build, labels):
    check_training_step(*build(), torch.tensor(labels))
