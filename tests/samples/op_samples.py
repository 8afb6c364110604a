"""Random calls of any operator, good and bad, drawn from its schema alone."""

import random
import re

import numpy as np

import keyrail as kr

DTYPES = ["float32"] * 3 + ["float64", "int64", "int64", "int8", "uint8", "bool", "complex64"]
PARAMETER = re.compile(r"(\w+)(\([^)]*\))?(\[\])?(\?)? (\w+)(=.*)?")


# Arguments that suit each other, for operators that chance alone would hardly ever call well.
# Each is used most of the time. A tuple is a tensor's dtype and shape.
_STATE = ("int64", 2)
_POOL = {"input": ("float32", 2, 4, 5), "kernel_size": [2], "stride": [1, 2], "padding": [1, 0]}
_STEPS = {"bias": None, "stride": [2], "padding": [1], "dilation": [1], "groups": 1}
_SEQUENCES = {"log_probs": ("float32", 3, 2, 3), "targets": ("int64", 2, 2), "blank": 2}
_SEQUENCES |= dict.fromkeys(["input_lengths", "target_lengths"], ("int64", 2))
_RESIZE = {"mode": "linear", "scale_factor": None}
_HEADS = dict.fromkeys(["gradient", "query", "key", "value"], ("float32", 2, 3, 3))
_HEADS |= dict.fromkeys(["result", "log_totals", "attn_mask", "bias"])
_NORMED = dict.fromkeys(["gradient", "x"], ("float32", 2, 2, 2))
_NORMED |= {"num_groups": 2, "weight": ("float32", 2), "mean": None, "scale": None}
_WEIGHT = {"codes": ("uint8", 3, 2), "bits": 4}
_WEIGHT |= dict.fromkeys(["scales", "offsets"], ("float32", 3, 2))
SUITABLE = {f"{name}_norm_gradient": _NORMED for name in ("batch", "group", "layer", "rms")} | {
    "attention_gradient": _HEADS,
    "avg_pool2d": _POOL,
    "avg_pool2d_gradient": _POOL | {"gradient": ("float32", 2, 5, 2), "input_size": [4, 4]},
    "batch_norm": {"x": ("float32", 2, 3)}
    | dict.fromkeys(["mean", "variance", "weight", "bias"], ("float32", 3)),
    "batch_norm_training": {"x": ("float32", 2, 3)}
    | dict.fromkeys(["running_mean", "running_var", "weight", "bias"], ("float32", 3)),
    "conv1d": {"input": ("float32", 2, 2, 5), "weight": ("float32", 4, 2, 3)} | _STEPS,
    "conv2d": {"input": ("float32", 2, 2, 4, 5), "weight": ("float32", 4, 1, 2, 3), "groups": 2}
    | {"bias": ("float32", 4), "stride": [1, 2], "padding": [1], "dilation": [2, 1]},
    "conv3d": {"input": ("float32", 2, 3, 3, 4), "weight": ("float32", 2, 2, 2, 1, 2)} | _STEPS,
    "conv_transpose": {"input": ("float32", 2, 2, 3), "weight": ("float32", 2, 4, 3)}
    | {"output_padding": [1]}
    | _STEPS,
    "conv_weight_gradient": {"input": ("float32", 2, 2, 5), "gradient": ("float32", 2, 4, 3)}
    | {"weight_shape": [4, 2, 3]}
    | _STEPS,
    "cross_entropy": {"input": ("float32", 2, 3), "target": ("int64", 2), "weight": None},
    "ctc_loss": _SEQUENCES,
    "ctc_loss_gradient": _SEQUENCES,
    "dequantize": _WEIGHT | {"dtype": None},
    "dropout": {"out": ("float32", 2, 3), "x": ("float32", 2, 3), "state": _STATE},
    "dropout_attention": dict.fromkeys(["query", "key", "value"], ("float32", 2, 3, 3))
    | {"state": _STATE, "attn_mask": None},
    "einsum": {"subscripts": "...i,...i", "operands": [("float32", 2, 3), ("float32", 3)]},
    "embedding_bag": {"input": ("int64", 2, 3), "weight": ("float32", 3, 2), "offsets": None},
    "group_norm": {
        "input": ("float32", 2, 4, 3),
        "num_groups": 2,
        "weight": ("float32", 4),
        "bias": None,
    },
    "grouped_matmul": {"x1": ("float32", 3, 2), "x2": ("float32", 2, 2, 3), "ends": ("int64", 2)},
    "interpolate": _RESIZE | {"input": ("float32", 2, 5), "size": [3]},
    "interpolate_gradient": _RESIZE | {"gradient": ("float32", 2, 5), "input_size": [3]},
    "ldl_solve": {"ld": ("float32", 1, 1), "x2": ("float32", 1, 3), "pivots": ("int32", 1)},
    "max_pool2d": _POOL | {"dilation": [1]},
    "max_pool2d_indices": _POOL | {"dilation": [1]},
    "max_pool_gradient": {"gradient": ("float32", 2, 3), "indices": ("int64", 2, 3)}
    | {"input_size": [4]},
    "pad": {"x": ("float32", 2, 3), "widths": [1, 0, 2, 1], "values": [0.5]},
    "pivots_to_permutation": {"pivots": ("int32", 2, 2), "size": 3},
    "quantize": {"x": ("float32", 3, 4), "bits": 4, "group_size": 2},
    "quantized_linear": _WEIGHT | {"input": ("float32", 2, 4), "bias": ("float32", 3)},
    "random_binomial": {"state": _STATE, "count": ("int64", 3), "probability": ("float32", 3)},
    "random_gamma": {"state": _STATE},
    "random_integers": {"out": ("int64", 3), "state": _STATE, "shape": [3], "low": 0, "high": 9},
    "random_normal": {"out": ("float32", 3), "state": _STATE, "shape": [3]},
    "random_poisson": {"state": _STATE},
    "random_uniform": {"out": ("float32", 3), "state": _STATE, "shape": [3]},
    "scaled_matmul": {"x1": ("float32", 2, 3), "x2": ("float32", 3, 2), "scale1": ("float32", 2, 1)}
    | {"scale2": ("float32", 2), "bias": ("float32", 2), "dtype": None},
    "take_draws_": {"state": _STATE, "count": 2, "undo": None},
}


class Sample:
    """The arguments of one call, in schema order. `data_seed` changes only the elements."""

    def __init__(self, op, seed, data_seed=0):
        self._random = random.Random(f"{op.name} {seed}")
        self._data = np.random.default_rng([seed, data_seed])
        self._shape = self._new_shape()
        self._dtype = self._random.choice(DTYPES)
        self._suitable = SUITABLE.get(op.name.partition(".")[0], {})
        self.tensors = []
        self.args = [self._parameter(text) for text in _parameters(op.schema)]

    def _new_shape(self):
        rank = self._random.choice([0, 1, 1, 2, 2, 2, 3])
        if self._chance(0.4):
            return [self._random.choice([1, 2, 3])] * rank
        return self._random.choices([0, 1, 2, 3], [1, 4, 6, 6], k=rank)

    def _chance(self, probability):
        return self._random.random() < probability

    def _parameter(self, text):
        kind, _, is_list, optional, name, default = PARAMETER.fullmatch(text).groups()
        if name in self._suitable and self._chance(0.85):
            return self._described(self._suitable[name])
        if optional and self._chance(0.5):
            return None
        make = getattr(self, f"_make_{kind.lower()}")
        if kind == "str" and default and self._chance(0.8):
            return default.strip('="')
        if not is_list:
            return make()
        if kind == "SymInt" and self._chance(0.5):
            return self._random.sample(self._shape, len(self._shape))
        count = len(self._shape) if self._chance(0.5) else self._random.randint(0, 2)
        return [make() for _ in range(count)]

    def _described(self, value):
        if isinstance(value, list):
            return [self._described(item) for item in value]
        return self._tensor_of(value[0], value[1:]) if isinstance(value, tuple) else value

    def _make_tensor(self):
        if self.tensors and self._chance(0.1):
            return self._random.choice(self.tensors)
        shape = self._random.choices([self._shape, self._shape[-1:], self._new_shape()], [6, 2, 1])[
            0
        ]
        dtype = self._dtype if self._chance(0.7) else self._random.choice(DTYPES)
        return self._tensor_of(dtype, shape)

    def _tensor_of(self, dtype, shape):
        steps = self._random.choices([1, 2, -1], [4, 1, 1], k=len(shape))
        order = list(range(len(shape)))
        if self._chance(0.3):
            self._random.shuffle(order)
        sizes = [shape[axis] * abs(steps[axis]) for axis in order]
        base = kr.asarray(np.array(self._data.integers(0, 2, sizes) * self._scale(dtype), dtype))
        tensor = base.transpose([order.index(axis) for axis in range(len(shape))])
        tensor = tensor[(*(slice(None, None, step) for step in steps), ...)]
        self.tensors.append(kr.broadcast_to(tensor, shape) if self._chance(0.05) else tensor)
        return self.tensors[-1]

    def _scale(self, dtype):
        return self._data.uniform(0.5, 2) if dtype.startswith(("float", "complex")) else 1

    def _make_operand(self):
        return self._make_tensor() if self._chance(0.75) else self._make_scalar()

    def _make_scalar(self):
        return self._random.choice([0, 1, 2, 3, -1, 300, 0.5, 2.0, True, 1j])

    def _make_int(self):
        return self._random.choice([-1, -1, 0, 0, 0, 1, 1, 2, -2, 3])

    def _make_symint(self):
        return self._random.choice([-1, 0, 0, 1, 1, 1, 2, 3])

    _make_any = _make_symint

    def _make_float(self):
        return self._random.choice([0.0, 0.0, 0.5])

    def _make_bool(self):
        return self._chance(0.5)

    def _make_str(self):
        return self._random.choice(["tanh", "nonsense"])

    def _make_dtype(self):
        return getattr(kr, self._random.choice(DTYPES))

    def _make_device(self):
        return kr.Device("cpu")

    def _make_index(self):
        bounds = [self._random.choice([None, self._make_int()]) for _ in range(3)]
        return self._random.choice([self._make_int(), slice(*bounds), slice(None), None, ...])


def _parameters(schema):
    inside = schema[schema.index("(") + 1 : schema.index(") ->")]
    return [text for text in re.split(r", (?![^[]*\])", inside) if text not in ("", "*")]
