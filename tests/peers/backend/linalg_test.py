"""What OpInfo's samples leave out of linear algebra, and the products of mixtures of experts."""

import pytest
import torch
import transformers
from comparing import assert_same, compiled, twin, with_gradients
from torch import linalg

import keyrail as kr


def check(function, *inputs, device="cpu", gradients=True):
    found = []
    for f in (compiled(function, device, fullgraph=True), function):
        copies = [twin(x, gradients) for x in inputs]
        with kr.no_fallback():
            found.append(with_gradients(f(*copies), copies))
    assert_same(*found)


def test_gradients_from_lu_factors_suit_every_layout():
    def f(*matrices):
        return [(x.det(), x.slogdet(), linalg.solve(x, x.cos(), left=False)) for x in matrices]

    a = torch.randn(2, 3, 6, dtype=torch.float64)
    check(f, a[..., :3].contiguous(), a[..., :3].contiguous().mT, a[..., ::2])


def test_complex_matrices():
    def f(a, b):
        lu, reflections = linalg.lu_factor(a), torch.geqrf(a)
        both = [(False, False), (False, True), (True, False), (True, True)]
        return (
            [linalg.lu_solve(*lu, b, left=left, adjoint=flag) for left, flag in both],
            [torch.ormqr(*reflections, b, left, flag) for left, flag in both],
            [
                (torch.cholesky_solve(b, a, up), torch.cholesky_inverse(a, up))
                for up in (False, True)
            ],
            [linalg.lstsq(a[:2], b[:2], driver=d).solution for d in ("gels", "gelsy", "gelss")],
            linalg.pinv(a, hermitian=True),
            linalg.matrix_exp(a),
        )

    a, b = torch.randn(2, 3, 3, dtype=torch.complex128)
    check(f, a + torch.diag(a.diagonal().conj()), b)


def test_matrices_that_lack_full_rank():
    def f(a, b):
        return (
            [linalg.lstsq(a[0], b[0], driver=driver) for driver in ("gelsd", "gelss")],
            linalg.lstsq(a[0] * 0, b[0], driver="gels"),
            linalg.lstsq(a, b, driver="gelsd").residuals.numel(),
            linalg.pinv(a),
            linalg.pinv(a, atol=5.0),
            linalg.lu_factor_ex(a * 0).info,
        )

    check(f, torch.stack([torch.ones(4, 2), torch.randn(4, 2)]), torch.randn(2, 4), gradients=False)


def test_the_gradients_of_residuals():
    def f(a, b):
        return linalg.lstsq(a, b, driver="gelsd"), linalg.lstsq(a[0], b[0, :, 0], driver="gels")

    check(f, torch.randn(2, 5, 2), torch.randn(2, 5, 3))


@pytest.mark.parametrize(
    ("f", "error"),
    [
        (torch.cholesky_inverse, linalg.LinAlgError),
        (lambda x: linalg.lu_factor_ex(x, check_errors=True), RuntimeError),
        (lambda x: linalg.lu_solve(x, x[0].int() + 3, x), RuntimeError),
        (lambda x: linalg.solve_triangular(x.long(), x.long(), upper=True), RuntimeError),
    ],
)
def test_errors(f, error):
    for each in (f, compiled(f, fullgraph=True)):
        with pytest.raises(error):
            each(torch.zeros(2, 2))


def test_every_form_of_grouped_mm():
    def f(matrix, stack, ends):
        pairs = (matrix, stack), (stack, matrix.T), (matrix.T, matrix)
        return [torch._grouped_mm(*pair, ends) for pair in pairs], torch._grouped_mm(stack, stack)

    # Small whole numbers, so that only the gradients are rounded.
    matrix, stack = (torch.randint(-2, 3, shape).bfloat16() for shape in [(32, 8), (3, 8, 8)])
    check(f, matrix, stack, torch.tensor([8, 8, 32]).int(), device="mtia")


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("mixtral", {"num_local_experts": 4}),
        ("qwen3_moe", {"num_experts": 16, "moe_intermediate_size": 8}),
    ],
)
def test_a_mixture_of_experts(family, sizes):
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=50,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_experts_per_tok=2,
        use_cache=False,
        initializer_range=0.3,
        **sizes,
    )
    model, ids, graphs = transformers.AutoModel.from_config(config), torch.randint(50, (2, 5)), []
    with kr.no_fallback():
        found = [
            with_gradients(f(ids)[0], model.parameters())
            for f in (compiled(model, "cpu", graphs, fullgraph=True), model)
        ]
    assert_same(*found)
    assert [sum(node.op.name == "grouped_matmul" for node in g.nodes) for g in graphs] == [2, 4]
