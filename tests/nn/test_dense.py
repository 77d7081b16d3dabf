"""The dense operations in huge pages, against torch's."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tar_ext.nn.dense import add_bias, apply_module

NUM_CHANNELS = 6


@pytest.fixture(autouse=True)
def _treat_all_tensors_as_large(monkeypatch):
    monkeypatch.setattr("tar_ext.native.huge_pages.MIN_BYTES", 0)
    torch.manual_seed(0)


def compute_derivatives(out, inputs):
    """Returns the output, and the first and second derivatives of a function of it."""
    loss = out.sin().sum()
    gradients = torch.autograd.grad(loss, inputs, retain_graph=True)
    differentiable = torch.autograd.grad(loss, inputs, create_graph=True)
    penalty = sum(gradient.square().sum() for gradient in differentiable)
    return [out, *gradients, *torch.autograd.grad(penalty, inputs)]


@pytest.mark.parametrize(
    "create_module",
    [
        partial(nn.Linear, NUM_CHANNELS, 4),
        partial(nn.Linear, NUM_CHANNELS, 4, bias=False),
        partial(nn.BatchNorm1d, NUM_CHANNELS, momentum=0.3),
        partial(nn.BatchNorm1d, NUM_CHANNELS, track_running_stats=False),
    ],
)
def test_apply_module_matches_module(create_module):
    module = create_module()
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    expected_module = copy.deepcopy(module)
    x = (torch.randn(20, NUM_CHANNELS) + 3).requires_grad_()
    out = apply_module(module, x)
    assert isinstance(out.grad_fn, torch.autograd.function.BackwardCFunction)
    expected = compute_derivatives(expected_module(x), [x, *expected_module.parameters()])
    assert_close(
        compute_derivatives(out, [x, *module.parameters()]), expected, rtol=1e-4, atol=1e-4
    )
    assert_close(module.state_dict(), expected_module.state_dict())


def test_apply_module_calls_hooks():
    module = nn.BatchNorm1d(NUM_CHANNELS)
    module.register_forward_hook(lambda module, inputs, out: inputs[0])
    x = torch.randn(20, NUM_CHANNELS)
    assert apply_module(module, x) is x


def test_apply_module_calls_replaced_forward():
    module = nn.Linear(NUM_CHANNELS, 4)
    module.forward = lambda x: x
    x = torch.randn(20, NUM_CHANNELS)
    assert apply_module(module, x) is x


def test_add_bias_matches_addition():
    x = torch.randn(20, NUM_CHANNELS, requires_grad=True)
    bias = torch.randn(NUM_CHANNELS, requires_grad=True)
    expected = compute_derivatives(x + bias, [x, bias])
    assert_close(compute_derivatives(add_bias(x, bias), [x, bias]), expected)
