"""All that a caller can see of a call, apart from elements."""

from tests.ops.drawn import ERRORS

import keyrail as kr

# The pure form of a composite has no shape rule. No mode needs it: the composite expands first.
OPERATORS = [
    op
    for op in kr.ops
    if not op.tags & {"service", "shares_data"}
    and op.name not in {"fill_.pure", "masked_fill_.pure"}
]
SAMPLED = [op for op in OPERATORS if op.attribute("samples")]
# Their kernels can refuse values that no rule can see.
_REFUSE_VALUES = {"gather", "take", "embedding", "index", "index_put", "take_along_axis", "pow"}
_REFUSE_VALUES |= {"cholesky", "inv", "solve", "searchsorted", "cross_entropy", "embedding_bag"}
_REFUSE_VALUES |= {"scatter_add", "check_all", "ctc_loss", "ctc_loss_gradient"}
_REFUSE_VALUES |= {"random_binomial", "random_gamma", "random_poisson"}
_REFUSE_VALUES |= {"solve_triangular", "ldl_solve", "pivoted_lstsq", "pivots_to_permutation"}
_REFUSE_VALUES |= {
    "grouped_matmul",
    "quantize",
    "repeat",
    "repeat_indices",
    "eig",
    "eigvals",
    "eigh",
    "eigvalsh",
    "svd",
    "svdvals",
}


def tensors_in(value):
    if isinstance(value, (list, tuple)):
        return [x for item in value for x in tensors_in(item)]
    return [value] if isinstance(value, kr.Tensor) else []


def map_tensors(function, value):
    if isinstance(value, list):
        return [map_tensors(function, item) for item in value]
    return function(value) if isinstance(value, kr.Tensor) else value


def outcome(op, args):
    """The error, or else the results followed by the arguments' tensors."""
    try:
        result = op(*args)
    except (*ERRORS.values(), kr.DataDependentError) as error:
        return error
    return [*(result if isinstance(result, (list, tuple)) else [result]), *tensors_in(args)]


def aliasing(x, args):
    return [(x is other, kr.shares_storage(x, other)) for other in tensors_in(args)]


def reads_data(op):
    return "reads_data" in op.tags or op.schema.endswith("bool")


def only_a_kernel_refuses(op, eager, fake):
    """Whether eager's error is one that fake mode cannot be expected to see."""
    if not isinstance(eager, Exception) or isinstance(fake, Exception):
        return False
    # A fake has no memory to run out of, and none that another library shares.
    return isinstance(eager, (MemoryError, BufferError)) or (
        op.name.split(".")[0].rstrip("_") in _REFUSE_VALUES
    )
