"""The backward passes and derivatives of `softmax` and `log_softmax`."""

import math

import pytest
import torch

import samebits as sb
from row_support import assert_compiles, assert_same_on_few_sms, cases, exact_gradients, gradients
from support import BF16, F16, F32, Guarded, assert_same_bits, assert_within, indices, laid_out, normal, relative_error

FORMS = "softmax", "log_softmax", "picked"
each_form = pytest.mark.parametrize("form", FORMS)
# For some lanes, a block, a cluster, one whose rows aren't aligned, and one that can't cache its row.
each_length = cases(
    "length,x_type,grad_type",
    [
        (24, F16, F16, "sanitize"),
        (3000, F32, BF16),
        (40008, BF16, BF16, "sanitize"),
        (20001, BF16, F32, "sanitize"),
        (250000, F32, F32),
    ],
)


def example_calls(new, rows):
    return {"softmax_backward": {"grad": new(rows, 50, dtype=F32), "x": new(rows, 50), "temperature": 0.7}}


def operands(form, length, x_type, grad_type, device):
    """The operator's name, a gradient, logits, and the options."""
    x = (3 * normal((4, length), device, 0)).to(x_type)
    grad = normal((4,) if form == "picked" else x.shape, device, 1).to(grad_type)
    if form != "picked":
        return form, grad, x, {}
    return "log_softmax", grad, x, {"index": indices([0, length - 1, length // 3, length // 2 + 5], device).long()}


@each_form
@each_length
def test_gradients_are_rounded_from_fp64s(form, length, x_type, grad_type, device):
    operator, grad, x, options = operands(form, length, x_type, grad_type, device)
    (exact,) = exact_gradients(operator, [grad], ["x"], x=x, temperature=0.7, **options)
    got = getattr(sb, f"{operator}_backward")(grad, x, temperature=0.7, **options)
    assert_within(got, exact, 2e-6 * exact.abs().max())


@each_form
@each_length
def test_an_ignored_row_gives_0_and_the_others_keep_their_bits_in_place(form, length, x_type, grad_type, device):
    operator, grad, x, options = operands(form, length, x_type, grad_type, device)
    backward = getattr(sb, f"{operator}_backward")
    expected = backward(grad, x, **options)
    x[0], x[2, 7], grad[::2], expected[::2] = -math.inf, math.nan, 0, 0
    if options:
        options["index"][0] = -100
    memory = Guarded(x.shape, x_type, device, "padded")
    memory.tensor.copy_(x)
    backward(laid_out(grad, "padded"), memory.tensor, out=memory.tensor, **options)
    assert_same_bits(memory.tensor, expected)
    memory.assert_guards_intact()
    if device != "cpu":
        assert_same_on_few_sms(backward, grad, x, **options)


@each_form
def test_autograd_is_as_accurate_as_pytorch(form):
    operator, grad, x, options = operands(form, 500, BF16, BF16, "cpu")

    def peer(x, index=None):
        out = getattr(torch, operator)(x, -1)
        return out if index is None else out.gather(1, index[:, None])[:, 0]

    (exact,) = exact_gradients(operator, [grad], ["x"], x=x, **options)
    ours, theirs = (gradients(each, [grad], ["x"], x=x, **options)[0] for each in (getattr(sb, operator), peer))
    assert relative_error(ours, exact) <= 1.25 * relative_error(theirs, exact)
    assert_compiles(getattr(sb, operator), [grad], ["x"], x=x, temperature=torch.arange(4) + 0.5, **options)


def test_a_temperature_has_no_gradient():
    with pytest.raises(ValueError, match="temperature requires grad, and softmax has no gradient for it"):
        sb.softmax(torch.ones(2, 8), temperature=torch.ones(2, requires_grad=True))
