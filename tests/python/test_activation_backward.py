"""`activation_backward`, and the derivative of `activation`."""

import math

import pytest
import torch

import samebits as sb
from calls import GPT_OSS
from row_support import assert_compiles, assert_same_on_few_sms, cases, exact_gradients, gradients, replayed
from samebits.ops.options import activated_width
from support import BF16, F16, F32, Guarded, assert_same_bits, assert_within, laid_out, normal

KINDS = {kind: kind for kind in ("relu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu", "geglu_tanh")} | {
    "sigmoid": sb.Activation("sigmoid", slope=1.5),
    "softcap": sb.Activation("softcap", limit=3.0),
    "gpt_oss": sb.Activation("swiglu", slope=1.702, limit=2.9, up_offset=1.0, interleaved=True),
}


def example_calls(new, rows):
    x = new(rows, 64)
    return {"activation_backward": {"grad": new(rows, 32, dtype=F32), "x": x, "kind": GPT_OSS, "out": x}}


def operands(kind, length, device, x_type=F32, grad_type=F32):
    x = (3 * normal((3, 5, length), device, 0)).to(x_type)
    return normal((3, 5, activated_width(length, kind)), device, 1).to(grad_type), x


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_has_fp64s_gradient(kind, device):
    grad, x = operands(KINDS[kind], 2048, device)
    (exact,) = exact_gradients("activation", [grad], ["x"], x=x, kind=KINDS[kind])
    scale = grad.abs().max() * (x.abs().max() if grad.shape != x.shape else 1)
    assert_within(replayed(sb.activation_backward, grad, x, KINDS[kind]), exact, 5e-7 * scale)


@cases(
    "kind,length,x_type,grad_type,layout",
    [
        ("swiglu", 1040, BF16, BF16, "padded", "sanitize"),
        ("swiglu", 34, F16, F32, "misaligned", "sanitize"),
        ("gpt_oss", 1040, BF16, BF16, "outer_swapped", "sanitize"),
        ("gpt_oss", 48, F32, BF16, "padded", "sanitize"),
        ("gpt_oss", 70, BF16, BF16, "odd_stride", "sanitize"),
        ("gelu", 33000, F16, F32, "dense"),
    ],
)
def test_types_strides_and_working_in_place_change_no_bits(kind, length, x_type, grad_type, layout, device):
    kind = KINDS[kind]
    grad, x = operands(kind, length, device, x_type, grad_type)
    expected = sb.activation_backward(grad.float().cpu(), x.float().cpu(), kind).to(x_type)
    memory = Guarded(x.shape, x_type, device, layout)
    memory.tensor.copy_(x)
    sb.activation_backward(laid_out(grad, layout), memory.tensor, kind, out=memory.tensor)
    assert_same_bits(memory.tensor, expected)
    memory.assert_guards_intact()
    assert_same_on_few_sms(sb.activation_backward, grad, x, kind)


@pytest.mark.parametrize("kind", ["gelu", "gelu_tanh", "silu", "sigmoid", "softcap"])
def test_infinities_give_the_limits(kind, device):
    x = torch.tensor([-math.inf, -1e30, 1e30, math.inf, math.nan, 0, 0, 0], device=device)
    got = replayed(sb.activation_backward, torch.ones_like(x), x, KINDS[kind])
    assert got[:4].tolist() == [0, 0] + [kind not in ("sigmoid", "softcap")] * 2
    assert got[4].isnan()


def test_a_value_at_the_limit_has_a_gradient_and_one_beyond_it_has_none():
    x = torch.tensor([2.0, 2.5, -2.5, 2.0, -2.5, -2.0])
    got = sb.activation_backward(torch.ones(3), x, sb.Activation("swiglu", limit=2.0))
    assert (got != 0).tolist() == [True, False, True, True, False, True]


def test_autograd_calls_it_with_a_gradient_of_any_strides():
    _, x = operands(GPT_OSS, 16, "cpu", BF16)
    grad = torch.full((), 0.5).expand(3, 5, 8)
    expected = sb.activation_backward(grad.contiguous(), x, GPT_OSS)
    assert_same_bits(gradients(sb.activation, [grad], ["x"], x=x, kind=GPT_OSS, out_dtype=F32), (expected,))
    assert_compiles(sb.activation, [grad], ["x"], x=x, kind=GPT_OSS)


def test_bad_input_is_refused():
    grad, x = operands("swiglu", 16, "cpu")
    with pytest.raises(ValueError, match=r"grad has shape \[3, 5, 16\]; it must be \[3, 5, 8\]"):
        sb.activation_backward(x, x, "swiglu")
    with pytest.raises(ValueError, match=r"out at .* overlaps grad"):
        sb.activation_backward(x[..., :8], x, "swiglu", out=x)
    with pytest.raises(ValueError, match="x requires grad, and activation_backward has no gradient"):
        sb.activation_backward(grad, x.requires_grad_(), "swiglu")
