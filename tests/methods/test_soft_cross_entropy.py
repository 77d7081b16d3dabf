import pytest
import torch
from torch.testing import assert_close

from tar_ext.methods.diffusion.soft_cross_entropy import Softmax


@pytest.mark.parametrize("min_huge_page_bytes", [0, 2**30])
@pytest.mark.parametrize("num_classes", [3, 5])
def test_sum_cross_entropy_matches_autograd(monkeypatch, num_classes, min_huge_page_bytes):
    monkeypatch.setattr("tar_ext.native.huge_pages.MIN_BYTES", min_huge_page_bytes)
    torch.manual_seed(0)
    logits = torch.randn(7, 5, dtype=torch.float64, requires_grad=True)
    targets = torch.rand(7, num_classes, dtype=torch.float64)

    def compute_loss(logits):
        return Softmax(logits).sum_cross_entropy(targets)

    assert_close(compute_loss(logits), -(targets * logits.log_softmax(1)[:, :num_classes]).sum())
    assert torch.autograd.gradcheck(compute_loss, logits)
    assert torch.autograd.gradgradcheck(compute_loss, logits)
