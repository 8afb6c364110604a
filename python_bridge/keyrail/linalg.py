"""Linear algebra. Matrices are the last two axes, and the others are batches."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from math import inf, prod
from operator import index
from typing import Literal, NamedTuple, cast

from keyrail._core import LinAlgError, Tensor, asarray, assume, float64, sym_max
from keyrail._functions.dtypes import finfo, isdtype, widened
from keyrail._functions.products import axes_from_start, conjugate, move_last, tensordot, vecdot
from keyrail._functions.selection import where
from keyrail._gradients.grad_mode import autocast, is_autocasting
from keyrail._operators import arange, broadcast_to, inv, stack, svdvals
from keyrail._runtime.ops import ops
from keyrail.typing import ArrayLike, Axes, DTypeLike

# Importing keyrail adds the functions below, and the operators whose definitions say "linalg".
__all__ = ["LinAlgError", "tensordot", "vecdot"]


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class LUResult(NamedTuple):
    lu: Tensor
    pivots: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def eig(x: ArrayLike, /) -> EigResult:
    """The eigenvalues of any square matrix, and its eigenvectors as columns. Both are complex."""
    return EigResult(*ops.eig(x))


def eigh(x: ArrayLike, /) -> EigResult:
    """`eigvalsh`, and the orthonormal eigenvectors as columns."""
    return EigResult(*ops.eigh(x))


def qr(x: ArrayLike, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """Orthonormal columns `Q` and an upper triangle `R`, with `Q @ R == x`."""
    return QRResult(*ops.qr(x, mode))


def slogdet(x: ArrayLike, /) -> SlogdetResult:
    """The sign of the determinant and the logarithm of its magnitude, with no overflow."""
    return SlogdetResult(*ops.slogdet(x))


def svd(x: ArrayLike, /, *, full_matrices: bool = True) -> SVDResult:
    """The singular value decomposition, in descending order."""
    return SVDResult(*ops.svd(x, full_matrices))


def _matrices(name: str, x: ArrayLike) -> Tensor:
    tensor = asarray(x)
    if tensor.ndim < 2:
        raise LinAlgError(f"{name}: needs matrices, not shape {tensor.shape}")
    return tensor


def lu_factor(x: ArrayLike, /) -> LUResult:
    """SciPy's: both triangles in one matrix, and the row that each step swapped, from 0."""
    return LUResult(*ops.lu_factor(x)[:2])


def lu_solve(
    factors: tuple[ArrayLike, ArrayLike],
    b: ArrayLike,
    /,
    trans: Literal[0, 1, 2] = 0,
    *,
    check_singular: bool = True,
) -> Tensor:
    """`solve` for the matrix that `lu_factor` has factorised.

    A `trans` of 1 solves for its transpose, and 2 for its conjugate transpose. Without
    `check_singular`, a singular matrix gives infinities and NaN in place of a `LinAlgError`.
    """
    lu, sides = _matrices("lu_solve", factors[0]), asarray(b)
    pivots = asarray(factors[1], device=lu.device)
    if trans not in (0, 1, 2):
        raise ValueError(f"lu_solve: trans must be 0, 1 or 2, not {trans!r}")
    if sides.shape[-2:][:1] != lu.shape[-1:] or pivots.shape != lu.shape[:-1]:
        raise ValueError(
            f"lu_solve: factors of shape {lu.shape}, pivots of shape {pivots.shape} and "
            f"right-hand sides of shape {sides.shape} do not match"
        )
    if sides.ndim == 1:
        return lu_solve(factors, sides[:, None], trans, check_singular=check_singular)[..., 0]
    order = ops.pivots_to_permutation(pivots, lu.shape[-1])
    solve = partial(ops.solve_triangular, check_singular=check_singular)
    if trans == 0:
        halfway = solve(lu, _reordered(sides, order), lower=True, unit_diagonal=True)
        return cast(Tensor, solve(lu, halfway))
    lu = conjugate(lu).mT if trans == 2 else lu.mT
    return _reordered(
        solve(lu, solve(lu, sides, lower=True), unit_diagonal=True), ops.argsort(order)
    )


def _reordered(x: Tensor, rows: Tensor) -> Tensor:
    """Batches broadcast."""
    extra = x.ndim - 1 - rows.ndim
    x, rows = x[(*[None] * -extra, ...)], rows[(*[None] * extra, ..., None)]
    return cast(Tensor, ops.take_along_axis(x, rows, -2))


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Tensor:
    """A view of each matrix's diagonal, or of the one `offset` above it."""
    return asarray(x).diagonal(offset, -2, -1)


def trace(x: ArrayLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """The sum of each matrix's diagonal."""
    return diagonal(x, offset=offset).sum(-1, dtype=dtype)


def outer(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The matrix of every product of an element of one vector with an element of another."""
    a, b = asarray(x1), asarray(x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(f"outer: needs two vectors, not shapes {a.shape} and {b.shape}")
    return a[:, None] * b


def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Tensor:
    """The cross product of vectors of three elements along an axis. The other axes broadcast."""
    a, b = (move_last(x, axes_from_start("cross", axis, x.ndim)) for x in map(asarray, (x1, x2)))
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise ValueError(
            f"cross: axis {axis} must have size 3, not {a.shape[-1]} and {b.shape[-1]}"
        )
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in [(1, 2), (2, 0), (0, 1)]]
    return stack(parts, axis=axis)


def matrix_power(x: ArrayLike, n: int, /) -> Tensor:
    """`x @ x @ ...`, `n` times. A negative `n` gives that power of the inverse."""
    base, n = _matrices("matrix_power", x), index(n)
    if base.shape[-1] != base.shape[-2]:
        raise LinAlgError(f"matrix_power: needs square matrices, not shape {base.shape}")
    if n == 0:
        count = arange(base.shape[-1], device=base.device)
        return broadcast_to((count[:, None] == count).astype(base.dtype), base.shape).copy()
    base = inv(base) if n < 0 else base
    result = base.copy()
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


def _significant(values: Tensor, x: Tensor, rtol: ArrayLike | None) -> Tensor:
    """Which of the singular values of `x` exceed `rtol` times the largest."""
    if rtol is None:
        rtol = sym_max(*x.shape[-2:]) * finfo(values.dtype).eps
        if widened(x.dtype) != x.dtype:  # A half type's own eps times the size soon reaches 1.
            rtol = max(rtol, finfo(x.dtype).eps)
    return values > values[..., :1] * asarray(rtol, device=values.device)[..., None]


def matrix_rank(x: ArrayLike, /, *, rtol: ArrayLike | None = None) -> Tensor:
    """How many singular values exceed `rtol` times the largest; by default `eps * max(M, N)`.

    For a half type the default is that of float32, or the type's own `eps` if that is larger.
    """
    tensor = _matrices("matrix_rank", x)
    return _significant(svdvals(tensor.to(widened(tensor.dtype))), tensor, rtol).sum(-1)


def pinv(x: ArrayLike, /, *, rtol: ArrayLike | None = None) -> Tensor:
    """The Moore-Penrose inverse, from the singular values that `matrix_rank` counts."""
    tensor = _matrices("pinv", x)
    u, s, vh = svd(tensor.to(widened(tensor.dtype)), full_matrices=False)
    inverses = where(_significant(s, tensor, rtol), 1 / s, 0)
    with autocast(enabled=False) if is_autocasting() else nullcontext():
        result = conjugate((u * inverses[..., None, :]) @ vh).mT
    return result if widened(tensor.dtype) == tensor.dtype else result.to(tensor.dtype)


def _magnitudes(x: Tensor) -> Tensor:
    return abs(x if isdtype(x.dtype, ("real floating", "complex floating")) else x.astype(float64))


def _largest(sizes: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    """The largest of no magnitudes is 0."""
    empty = not assume(prod(sizes.shape[axis] for axis in axes) != 0)
    return sizes.sum(axes, keepdims=keepdims) if empty else sizes.max(axes, keepdims=keepdims)


def _flat_at_zero(x: Tensor) -> Tensor:
    """The same values, through whose zeros no gradient passes: a root's would be infinite."""
    return where(x == 0, 0.0, x)


def vector_norm(
    x: ArrayLike, /, *, axis: Axes | None = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)`. `inf`, `-inf` and 0 give the max, the min and a count."""
    tensor = asarray(x)
    # A square needs no `abs`, whose corner at 0 would spoil the second derivative.
    sizes = tensor if ord == 2 and tensor.dtype.kind == "f" else _magnitudes(tensor)
    dtype = widened(sizes.dtype) if is_autocasting() else sizes.dtype
    axes = axes_from_start("vector_norm", range(sizes.ndim) if axis is None else axis, sizes.ndim)
    if isinstance(ord, str):
        raise ValueError(f"vector_norm: ord must be a number, not {ord!r}")
    if ord == inf:
        return _largest(sizes, axes, keepdims)
    if ord == -inf:
        return sizes.min(axes, keepdims=keepdims)
    if ord == 0:
        return (sizes != 0).sum(axes, keepdims=keepdims).to(dtype)
    sizes = sizes.to(widened(dtype))  # Squares overflow a half type early.
    if ord == 1:
        return sizes.sum(axes, keepdims=keepdims).to(dtype)
    if ord == 2:
        root: Tensor = ops.sqrt(_flat_at_zero((sizes * sizes).sum(axes, keepdims=keepdims)))
    else:
        root = (_flat_at_zero(sizes) ** ord).sum(axes, keepdims=keepdims) ** (1 / ord)
    return root.to(dtype)


def matrix_norm(
    x: ArrayLike, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] = "fro"
) -> Tensor:
    """The Frobenius norm, the nuclear norm, or the one that the vector norm `ord` induces.

    `ord` may be 1, 2 or `inf`; their negatives take the smallest where those take the largest.
    """
    tensor = _matrices("matrix_norm", x)
    if ord == "fro":
        norm = vector_norm(tensor, axis=(-2, -1))
    elif ord == "nuc":
        norm = svdvals(tensor).sum(-1)
    elif ord in (1, -1, 2, -2, inf, -inf):
        along = -1 if abs(ord) == inf else -2
        sizes = svdvals(tensor) if abs(ord) == 2 else _magnitudes(tensor).sum(along)
        norm = _largest(sizes, [-1], keepdims=False) if ord > 0 else sizes.min(-1)
    else:
        raise ValueError(f"matrix_norm: {ord!r} is not the order of a matrix norm")
    return norm[..., None, None] if keepdims else norm


def norm(
    x: ArrayLike,
    ord: float | Literal["fro", "nuc"] | None = None,
    axis: Axes | None = None,
    keepdims: bool = False,
) -> Tensor:
    """NumPy's: `vector_norm` along one axis, or `matrix_norm` over two.

    With neither `ord` nor `axis`, it is the 2-norm of all the elements.
    """
    tensor = asarray(x)
    axes = axes_from_start("norm", range(tensor.ndim) if axis is None else axis, tensor.ndim)
    if ord is None and (axis is None or len(axes) in (1, 2)):
        return vector_norm(tensor, axis=axes, keepdims=keepdims)
    if len(axes) == 1 and not isinstance(ord, str | None):
        return vector_norm(tensor, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2 or ord is None:
        raise ValueError(f"norm: there is no norm of order {ord!r} over {len(axes)} axes")
    result = matrix_norm(move_last(tensor, axes), ord=ord)
    kept = [1 if i in axes else size for i, size in enumerate(tensor.shape)]
    return result.reshape(kept) if keepdims else result
