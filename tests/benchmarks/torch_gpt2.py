"""The program of examples/language/gpt2.py in eager PyTorch, written for PyTorch's best speed."""

import json

import torch
import torch.nn.functional as F
from safetensors import safe_open


class GPT2:
    def __init__(self, folder, repack=False):
        """`repack` copies the weights to nn.Linear's layout. Which is faster depends on the CPU."""
        config = json.loads((folder / "config.json").read_text())
        self.heads, self.width = config["n_head"], config["n_embd"]
        self.epsilon = config["layer_norm_epsilon"]

        def read(name):
            # The copy is aligned, unlike the file's bytes. Closing the file unmaps its pages.
            with safe_open(folder / "model.safetensors", "pt") as file:
                prefix = "transformer." if "transformer.wte.weight" in set(file.keys()) else ""
                return file.get_tensor(prefix + name).to(torch.float32, copy=True)

        def layer(name):
            weight = read(f"{name}.weight").t()
            return weight.contiguous() if repack else weight, read(f"{name}.bias")

        parts = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"]
        self.token_embedding, self.position_embedding = read("wte.weight"), read("wpe.weight")
        self.blocks = [[layer(f"h.{i}.{p}") for p in parts] for i in range(config["n_layer"])]
        self.final_norm = layer("ln_f")

    def norm(self, x, layer):
        return F.layer_norm(x, (self.width,), *layer, self.epsilon)

    def __call__(self, tokens, cache, start):
        count = tokens.shape[0]
        end = start + count
        x = F.embedding(tokens, self.token_embedding) + self.position_embedding[start:end]
        for block, (keys, values) in zip(self.blocks, cache, strict=True):
            attention_norm, attention_in, attention_out, mlp_norm, mlp_in, mlp_out = block
            qkv = F.linear(self.norm(x, attention_norm), *attention_in)
            # The fused attention kernel needs a batch axis.
            query, key, value = qkv.view(1, count, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
            keys[:, :, start:end] = key
            values[:, :, start:end] = value
            mixed = F.scaled_dot_product_attention(
                query, keys[:, :, :end], values[:, :, :end], is_causal=start == 0
            )
            x = x + F.linear(mixed.transpose(1, 2).reshape(count, -1), *attention_out)
            hidden = F.gelu(F.linear(self.norm(x, mlp_norm), *mlp_in), approximate="tanh")
            x = x + F.linear(hidden, *mlp_out)
        return self.norm(x, self.final_norm)

    @torch.inference_mode()
    def generate(self, tokens, count):
        shape = (1, self.heads, len(tokens) + count - 1, self.width // self.heads)
        cache = [(torch.zeros(shape), torch.zeros(shape)) for _ in self.blocks]
        start = 0
        generated = []
        for _ in range(count):
            states = self(torch.tensor(tokens), cache, start)
            start += len(tokens)
            tokens = [int(F.linear(states[-1], self.token_embedding).argmax())]
            generated += tokens
        return generated
