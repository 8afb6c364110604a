"""Subclasses that several tests use."""

import keyrail as kr
from keyrail._tensors import trees


def map_tensors(convert, value):
    leaves, spec = trees.flatten(value)
    return trees.unflatten(spec, [convert(x) if isinstance(x, kr.Tensor) else x for x in leaves])


class Tagged(kr.Tensor):
    pass


class Doubling(kr.Tensor):
    """Is the tensor, and doubles what `add` gives."""

    @classmethod
    def __keyrail_dispatch__(cls, op, args, kwargs):
        result = super().__keyrail_dispatch__(op, args, kwargs)
        if op != kr.ops.add or result is NotImplemented:
            return result
        return (result * 2).as_subclass(cls)


class Opaque(kr.Tensor):
    def __new__(cls, inner):
        self = kr.Tensor.make_wrapper(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        self.inner = inner
        return self

    @classmethod
    def __keyrail_dispatch__(cls, op, args, kwargs):
        args, kwargs = map_tensors(lambda x: x.inner if type(x) is cls else x, (args, kwargs))
        return map_tensors(cls, op(*args, **kwargs))


class Wrapper(Opaque):
    unit = "m"

    def __tensor_flatten__(self):
        return ["inner"], self.unit

    @classmethod
    def __tensor_unflatten__(cls, inner, unit, shape, strides):
        self = cls(inner["inner"])
        self.unit = unit
        return self


class Outer(Wrapper):
    pass
