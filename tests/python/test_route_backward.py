"""The gradient of a router's logits."""

import pytest
import torch

import samebits as sb
from gemm_gradient_support import gradients
from samebits import reference
from support import BF16, F32, assert_same_bits, assert_within, laid_out, normal

ROUTERS = {
    "softmax": {},
    "softmax_over_all": {"normalize": False, "scale": 2.5},
    "sigmoid": {"scoring": "sigmoid", "normalize": False},
    "groups": {"scoring": "sigmoid", "scale": 2.5, "groups": 5, "top_groups": 2},
}


def example_calls(new, rows):
    logits = new(rows, 50)
    return {"route_backward": {"grad": new(rows, 3, dtype=F32), "logits": logits, "ids": logits.topk(3).indices}}


def gradient(library, logits, grad, **options):
    return gradients(lambda logits: library.route(logits, grad.shape[1], **options)[0], {"logits": logits}, grad)[
        "logits"
    ]


@pytest.mark.sanitize
@pytest.mark.parametrize(("dtype", "experts", "k"), [(F32, 70, 8), (BF16, 1020, 32), (F32, 10, 1)], ids=str)
@pytest.mark.parametrize("router", ROUTERS)
def test_accurate_and_with_the_bits_of_each_token_alone_on_the_cpu(router, dtype, experts, k, device):
    logits, grad = 2 * normal((9, experts), device, 0).to(dtype), normal((9, k), device, 1)
    options = ROUTERS[router] | ({"bias": normal((experts,), device, 2) / 4} if router == "groups" else {})
    got = gradient(sb, laid_out(logits, "transposed"), laid_out(grad, "stepped"), **options)
    assert_within(got, gradient(reference, logits.double(), grad, **options), 2e-6)
    on_cpu = {name: value.cpu() if name == "bias" else value for name, value in options.items()}
    assert_same_bits(got[4:5], gradient(sb, logits[4:5].cpu(), grad[4:5].cpu(), **on_cpu))


@pytest.mark.parametrize("router", ROUTERS)
def test_masked_and_huge_logits_have_finite_gradients(router, device):
    logits = normal((4, 10), device, 0) * 200
    logits[:, ::2] = -torch.inf
    got = gradient(sb, logits, normal((4, 2), device, 1), **ROUTERS[router])
    assert got.isfinite().all()
    assert not got[:, ::2].any()


def test_the_bias_only_sways_the_choice():
    logits, bias = normal((4, 10), "cpu", 0).requires_grad_(), normal((10,), "cpu", 1).requires_grad_()
    weights, ids = sb.route(logits, 2, scoring="sigmoid", bias=bias)
    weights[:, 0].sum().backward()
    assert bias.grad is None
    assert not ids.requires_grad
    assert torch.equal(logits.grad != 0, torch.zeros(4, 10, dtype=torch.bool).scatter(1, ids, True))


@pytest.mark.parametrize(
    ("grad", "message"), [(torch.zeros(4, 2, dtype=BF16), "grad has type"), (torch.zeros(4, 3), "ids has shape")]
)
def test_bad_input_is_named(grad, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sb.route_backward(grad, torch.zeros(4, 10), torch.zeros(4, 2, dtype=torch.int64))
