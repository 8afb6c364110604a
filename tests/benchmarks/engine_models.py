"""The models of the benchmark `engines`, with their published shapes and random weights."""

import torch
import transformers


class FirstResult(torch.nn.Module):
    """Takes tensors by position and gives one, which every exporter can describe."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def text_model(name, shape):
    inputs = {"input_ids": torch.randint(1000, 30000, shape)}
    if name == "gpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)), inputs
    # As a tokenizer pads a batch: each text is shorter than the one before.
    lengths = shape[1] - 4 * torch.arange(shape[0])
    inputs["attention_mask"] = (torch.arange(shape[1]) < lengths[:, None]).long()
    config = transformers.BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6)
    return transformers.BertModel(config, add_pooling_layer=False), inputs


def image_model(name, shape):
    config = {
        "vit-b": transformers.ViTConfig,
        "resnet50": transformers.ResNetConfig,
        "convnext-t": transformers.ConvNextConfig,
        "mobilenetv2": transformers.MobileNetV2Config,
    }[name](num_labels=1000)
    model = transformers.AutoModelForImageClassification.from_config(config)
    # With a batch's true statistics, activations keep the sizes that they have in a trained model.
    norms = [x for x in model.modules() if isinstance(x, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    if norms:
        model.train()(torch.randn(2, *shape[1:]))
    return model, {"pixel_values": torch.randn(shape)}


@torch.no_grad()
def build(name, shape):
    """Returns a model and its inputs, which are the same at every call."""
    torch.manual_seed(0)
    model, inputs = (text_model if len(shape) == 2 else image_model)(name, shape)
    return FirstResult(model, list(inputs)).eval(), tuple(inputs.values())
