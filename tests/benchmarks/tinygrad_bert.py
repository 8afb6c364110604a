"""BERT's encoder on tinygrad's tensors, for the benchmark `opencl`."""

from tinygrad import Tensor, TinyJit


class Bert:
    def __init__(self, model):
        """Takes the weights of Transformers' `BertModel`."""
        self.config = model.config
        self.weights = {}
        for name, weight in model.state_dict().items():
            # With its outputs side by side, tinygrad's kernels read a weight as vectors.
            is_linear = weight.ndim == 2 and name.startswith("encoder")
            self.weights[name] = Tensor((weight.T if is_linear else weight).contiguous().numpy())
        Tensor.realize(*self.weights.values())

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def norm(self, name, x):
        weight, bias = (self.weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        # Without these, tinygrad computes the same things again in several kernels.
        return (
            x.contiguous().layernorm(eps=self.config.layer_norm_eps) * weight + bias
        ).contiguous()

    def layer(self, name, x, mask):
        split = (*x.shape[:2], self.config.num_attention_heads, -1)
        query, key, value = (
            self.linear(f"{name}.attention.self.{part}", x)
            .contiguous()
            .reshape(split)
            .transpose(1, 2)
            for part in ("query", "key", "value")
        )
        seen = query.scaled_dot_product_attention(key, value, mask)
        seen = seen.transpose(1, 2).reshape(x.shape).contiguous()
        x = self.norm(
            f"{name}.attention.output", self.linear(f"{name}.attention.output.dense", seen) + x
        )
        wide = self.linear(f"{name}.intermediate.dense", x)
        wide = (wide * 0.5 * (1 + (wide * 0.5**0.5).erf())).contiguous()
        return self.norm(f"{name}.output", self.linear(f"{name}.output.dense", wide) + x)

    def encode(self, tokens, mask):
        words, places, types = (
            self.weights[f"embeddings.{part}_embeddings.weight"]
            for part in ("word", "position", "token_type")
        )
        x = self.norm("embeddings", words[tokens] + places[: tokens.shape[1]] + types[0])
        for index in range(self.config.num_hidden_layers):
            x = self.layer(f"encoder.layer.{index}", x, mask[:, None, None] != 0)
        return x.realize()

    def engine(self):
        """A function of NumPy arrays that replays its kernels from the third call on."""
        replay = TinyJit(self.encode)
        return lambda *arrays: replay(
            *(Tensor(x.astype("int32")).realize() for x in arrays)
        ).numpy()
