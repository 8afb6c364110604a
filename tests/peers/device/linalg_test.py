"""Linear algebra and grouped products in eager mode."""

import pytest
import torch

import keyrail as kr


def test_the_gradient_of_a_determinant_in_every_layout(device):
    """PyTorch's backward pass takes the factors for the transpose's only if there are no gaps."""

    def gradient(x, view):
        matrix = view(x.requires_grad_())
        return torch.autograd.grad(matrix.det() + matrix.slogdet().logabsdet, x)[0].cpu()

    views = [lambda x, n=n: x[:n, :n].contiguous() for n in (2, 3)]
    for view in [*views, lambda x: x[:3, :3], lambda x: x[:, :4], *views, lambda x: x[:3, :3].T]:
        x = torch.randn(4, 5) + 3 * torch.eye(4, 5)
        torch.testing.assert_close(gradient(x.to(device), view), gradient(x, view))


@pytest.mark.parametrize("shapes", [((12, 4), (2, 4, 8)), ((2, 8, 4), (4, 12)), ((4, 12), (12, 8))])
def test_grouped_mm_in_float32(shapes, mtia):
    def run(x, y, ends):
        result = torch._grouped_mm(x.requires_grad_(), y.requires_grad_(), ends)
        gradients = torch.autograd.grad(result, (x, y), result.detach().sin())
        return [each.cpu() for each in (result, *gradients)]

    inputs = [*map(torch.randn, shapes), torch.tensor([4, 12]).int()]
    with kr.no_fallback():
        ours = run(*(x.to(mtia) for x in inputs))
    torch.testing.assert_close(ours, run(*inputs))


def test_histc_counts_integers_as_a_mixture_of_experts_needs(device):
    large = torch.tensor([2**40, 2**40 + 1], device=device).histc(2, 2**40, 2**40 + 1)
    assert large.tolist() == [1, 1]
    with kr.no_fallback():
        counts = torch.tensor([3, 0, 3, 4, 1], dtype=torch.int32, device=device).histc(4, 0, 3)
    assert (counts.dtype, counts.tolist()) == (torch.int32, [1, 1, 0, 2])
