"""Two wrappers, a logging tensor and a sparse matrix, which trace as the tensors inside them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import keyrail as kr


def map_tensors(convert: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(map_tensors(convert, item) for item in value)
    if isinstance(value, dict):
        return {key: map_tensors(convert, item) for key, item in value.items()}
    return convert(value) if isinstance(value, kr.Tensor) else value


class LoggingTensor(kr.Tensor):
    """Notes the name of each operator that is called on it, or on what is computed from it."""

    inner: kr.Tensor
    seen: ClassVar[list[str]] = []

    def __new__(cls, inner: kr.Tensor) -> LoggingTensor:
        self = kr.Tensor.make_wrapper(
            cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device
        )
        self.inner = inner
        return self

    @classmethod
    def __keyrail_dispatch__(cls, op: kr.Operator, args: Any, kwargs: Any) -> Any:
        cls.seen.append(op.name)
        args, kwargs = map_tensors(lambda x: x.inner if isinstance(x, cls) else x, (args, kwargs))
        return map_tensors(cls, op(*args, **kwargs))

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: None, shape: Any, strides: Any) -> LoggingTensor:
        return LoggingTensor(inner["inner"])


class SparseMatrix(kr.Tensor):
    """In coordinate form: `values[i]` is at `indices[:, i]`. Entries at one place add up."""

    indices: kr.Tensor
    values: kr.Tensor

    def __new__(cls, indices: kr.Tensor, values: kr.Tensor, shape: tuple[int, ...]) -> SparseMatrix:
        self = kr.Tensor.make_wrapper(cls, shape, dtype=values.dtype, device=values.device)
        self.indices, self.values = indices, values
        return self

    @classmethod
    def from_dense(cls, dense: kr.Tensor) -> SparseMatrix:
        rows, columns = dense.nonzero()
        return cls(kr.stack([rows, columns]), dense[rows, columns], dense.shape)

    def times(self, dense: kr.Tensor) -> kr.Tensor:
        rows, columns = self.indices[0], self.indices[1]
        in_row = kr.arange(self.shape[0], device=self.device)[:, None] == rows
        return in_row.astype(self.dtype) @ (self.values[:, None] * dense[columns])

    @classmethod
    def __keyrail_dispatch__(cls, op: kr.Operator, args: Any, kwargs: Any) -> Any:
        match op.name, args:
            case "multiply", (SparseMatrix() as a, int() | float() as scale):
                return cls(a.indices, a.values * scale, a.shape)
            case "multiply_", (SparseMatrix() as a, int() | float() as scale):
                a.values *= scale
                return a
            case "add", (SparseMatrix() as a, SparseMatrix() as b) if a.shape == b.shape:
                indices = kr.concat([a.indices, b.indices], axis=1)
                return cls(indices, kr.concat([a.values, b.values]), a.shape)
            case "transpose", (SparseMatrix() as a, None):
                return cls(kr.flip(a.indices, axis=0), a.values, a.shape[::-1])
            case "matmul", (SparseMatrix() as a, b) if not isinstance(b, cls) and b.ndim == 2:
                if a.shape[1] != b.shape[0]:
                    raise ValueError(f"matmul: cannot multiply shapes {a.shape} and {b.shape}")
                return a.times(b)
            case "read_data", (SparseMatrix() as a,):  # For tolist() and numpy().
                return op(a.times(kr.eye(a.shape[1], dtype=a.dtype, device=a.device)))
        return NotImplemented

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["indices", "values"], None

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: None, shape: Any, strides: Any) -> SparseMatrix:
        return SparseMatrix(inner["indices"], inner["values"], shape)


def layer(x: kr.Tensor, weight: kr.Tensor) -> kr.Tensor:
    return kr.tanh(x @ weight).sum(axis=1)


def spread(edges: kr.Tensor, features: kr.Tensor) -> kr.Tensor:
    """Gives each node of a graph half of the features of its neighbours, either way round."""
    return ((edges + edges.T) * 0.5) @ features


def main() -> None:
    x, weight = LoggingTensor(kr.ones((2, 3))), kr.ones((3, 4))
    graph = kr.make_graph(layer)(x, weight)
    print("The logging tensor saw", LoggingTensor.seen)
    print(graph)
    print("A replay gives", repr(graph(x, weight)))

    path = SparseMatrix.from_dense(kr.eye(4, k=1))
    graph = kr.make_graph(spread, mode="symbolic")(path, kr.ones((4, 2)))
    print(graph)
    longer = SparseMatrix.from_dense(kr.eye(6, k=1))
    print("On a longer path it gives", graph(longer, kr.ones((6, 2)))[:, 0].tolist())


if __name__ == "__main__":
    main()
