"""`rope_backward`, and the derivative of `rope`."""

import pytest
import torch

import samebits as sb
from row_support import assert_compiles, assert_same_on_few_sms, cases, exact_gradients, gradients, present
from support import BF16, F16, F32, assert_same_bits, assert_within, laid_out, normal

INPUTS = "q", "k", "q_weight", "k_weight"
ROTARIES = {
    "whole": sb.Rotary(128, 500000.0),
    "partial": sb.Rotary(64, scaling="yarn", factor=4.0, original_length=2048),
    "interleaved": sb.Rotary(40, interleaved=True),
    "odd": sb.Rotary(6),
}
# The first has more bundles of heads than there are chains.
each_case = cases(
    "rotary,dim,dtype,tokens",
    [
        ("partial", 256, BF16, 530),
        ("whole", 128, BF16, 21, "sanitize"),
        ("interleaved", 80, F16, 21, "sanitize"),
        ("odd", 11, F16, 70, "sanitize"),
    ],
)


def example_calls(new, rows):
    grad_q, grad_k = new(rows, 2, 64), new(rows, 1, 64)
    plain = {"grad_q": grad_q, "grad_k": grad_k, "positions": torch.arange(rows, device=grad_q.device)}
    norms = {"q": new(rows, 2, 64), "k": new(rows, 1, 64), "q_weight": new(64), "k_weight": new(64, dtype=F32)}
    return {"rope_backward": plain | norms | {"rotary": ROTARIES["partial"]}}


def operands(rotary, dim, dtype, tokens, device):
    """The gradients, the positions with the rotary, and what the norms need. Heads are slices of wider tensors."""
    (q, k, _), (*grads, _) = (normal((2, tokens, 8, dim), device, i).to(dtype).split((5, 2, 1), -2) for i in range(2))
    positions = (normal((2, tokens), device, 2).abs() * 5).exp().clamp(max=2**24).long()
    weights = {"q_weight": normal((dim,), device, 3).to(BF16), "k_weight": normal((dim, 2), device, 4)[:, 0]}
    norms = {"q": q, "k": k, "weight_offset": 1.0, "eps": 0.01} | weights
    return grads, {"positions": positions, "rotary": ROTARIES[rotary]}, norms


@each_case
def test_gradients_are_rounded_from_fp64s(rotary, dim, dtype, tokens, device):
    grads, turn, norms = operands(rotary, dim, dtype, tokens, device)
    plain = exact_gradients("rope", grads, INPUTS[:2], q=norms["q"], k=norms["k"], **turn)
    for options, exact in ({}, plain), (norms, exact_gradients("rope", grads, INPUTS, **turn, **norms)):
        for ours, expected in zip(present(sb.rope_backward(*grads, **turn, **options)), exact, strict=True):
            assert_within(ours, expected, 2e-6 * expected.abs().max())


@each_case
def test_the_batch_the_strides_and_the_sms_change_no_bits(rotary, dim, dtype, tokens, device):
    grads, turn, norms = operands(rotary, dim, dtype, tokens, device)
    expected = sb.rope_backward(*grads, **turn, **norms)
    assert_same_bits(sb.rope_backward(*grads, **turn, **norms | {"q": laid_out(norms["q"], "odd_stride")}), expected)

    last = {key: (turn | norms)[key][-1, -1:] for key in ("q", "k", "positions")}
    alone = sb.rope_backward(*(grad[-1, -1:] for grad in grads), **turn | norms | last, frozen_weights=True)
    assert_same_bits(present(alone), tuple(each[-1, -1:] for each in expected[:2]))
    if device != "cpu":
        assert_same_on_few_sms(sb.rope_backward, *grads, **turn, **norms)


def test_no_tokens_give_the_weights_zeros(device):
    grads, turn, norms = operands("whole", 128, BF16, 0, device)
    assert not any(each.any() for each in sb.rope_backward(*grads, **turn, **norms))


def test_autograd_takes_an_unused_result_for_zeros():
    (grad_q, grad_k), turn, norms = operands("odd", 8, BF16, 3, "cpu")
    expected = sb.rope_backward(grad_q, torch.zeros_like(grad_k), **turn, **norms)
    assert_same_bits(gradients(sb.rope, [grad_q, None], INPUTS, **turn, **norms), expected)
    assert_compiles(sb.rope, [grad_q, grad_k], INPUTS, **turn, **norms)
    plain = gradients(sb.rope, [grad_q, grad_k], INPUTS[:2], q=norms["q"], k=norms["k"], **turn)
    assert_same_bits(plain, sb.rope_backward(grad_q, grad_k, **turn)[:2])


def test_bad_input_and_a_cache_are_refused():
    (grad_q, grad_k), turn, norms = operands("odd", 8, BF16, 3, "cpu")
    with pytest.raises(ValueError, match="only some of q, k, q_weight and k_weight are given"):
        sb.rope_backward(grad_q, grad_k, **turn, q_weight=norms["q_weight"])
    with pytest.raises(TypeError, match="grad_k has type f16; it must be bf16"):
        sb.rope_backward(grad_q, grad_k.half(), **turn)
    with pytest.raises(ValueError, match=r"k has shape \[2, 3, 5, 8\]; it must be \[2, 3, 2, 8\]"):
        sb.rope_backward(grad_q, grad_k, **turn, **norms | {"k": grad_q})
    cache = {"v": grad_k, "k_cache": grad_k.clone(), "v_cache": grad_k.clone(), "slots": turn["positions"]}
    with pytest.raises(ValueError, match="q requires grad, so rope takes no k_cache"):
        sb.rope(grad_q.clone().requires_grad_(), grad_k, **turn, **cache)
