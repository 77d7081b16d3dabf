import pytest
import torch
from torch.testing import assert_close

from tar_ext.nn import dropout
from tar_ext.nn.dropout import relu_dropout


@pytest.mark.parametrize("p", [0, 1e-6, 0.1, 0.5, 0.75, 1])
def test_dropout_drops_independently_and_preserves_mean(device, p):
    torch.manual_seed(0)
    x = torch.ones(1001, 403, device=device).t().requires_grad_()
    out = dropout(x, p)
    is_dropped = (out == 0).flatten().float()
    for lane in range(4):  # four consecutive elements share one random 64-bit word
        assert float(is_dropped[lane::4].mean()) == pytest.approx(p, abs=0.006)
    assert float((is_dropped[1:] * is_dropped[:-1]).mean()) == pytest.approx(p * p, abs=0.006)
    assert float(out.detach().mean()) == pytest.approx(float(p < 1), abs=0.01)
    assert_close(torch.autograd.grad(out.sum(), x)[0], out)
    assert dropout(x, p, training=False) is x


@pytest.mark.parametrize("num_rows", [3, 1501])
def test_dropout_draws_random_stream_of_stored_runs(backend, num_rows):
    """A run resumes exactly only if each element gets the next 16 bits of torch's generator."""
    x = torch.rand(num_rows, 403) + 1
    torch.manual_seed(0)
    words = torch.empty((x.numel() + 3) // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    is_kept = words.view(torch.int16)[: x.numel()].view_as(x) >= 0
    torch.manual_seed(0)
    assert torch.equal(dropout(x, 0.5), 2 * x * is_kept)
    assert torch.empty((), dtype=torch.int64).random_(-(2**63), None) == words[-1]


@pytest.mark.parametrize(("p", "training"), [(0, True), (0.3, True), (0.3, False), (1, True)])
def test_relu_dropout_equals_dropout_of_relu(backend, device, p, training):
    x = torch.randn(1001, 403, device=device, requires_grad=True)
    results = []
    for function in (relu_dropout, lambda x, *options: dropout(x.relu(), *options)):
        torch.manual_seed(0)
        out = function(x.clone(), p, training)
        (grad,) = torch.autograd.grad(out, x, x.detach(), retain_graph=True)
        (differentiable_grad,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        results.append([out, grad, *torch.autograd.grad(differentiable_grad.sum(), x)])
    assert_close(results[0], results[1], rtol=0, atol=0)
