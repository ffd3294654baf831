"""`causal_conv1d_backward`, and the derivative of `causal_conv1d`."""

import math
from random import Random

import pytest
import torch

import samebits as sb
from gdn_support import (
    assert_accurate,
    assert_reference_is_autograds,
    conv_inputs,
    cut,
    exact_gradients,
    gradients,
    offsets_of,
    random_sequences,
    wild_offsets,
)
from samebits.ops.registry import NoGradientError
from support import BF16, F16, F32, LAYOUTS, assert_same_bits, assert_within, indices, laid_out, normal, seeds


def example_calls(new, rows):
    call = {"grad": new(2, rows, 16), "x": new(2, rows, 16), "weight": new(16, 4), "state": new(2, 16, 3)}
    return {"causal_conv1d_backward": call | {"activation": "silu"}}


def grad_for(arguments):
    x = arguments["x"]
    return normal(x.shape, x.device, 99).to(x.dtype)


def test_the_reference_is_the_convolutions_derivative():
    arguments = conv_inputs((12,), "cpu", slots=3, channels=2, history=4) | {"bias": normal((2,), "cpu", 3)}
    arguments["offsets"] = offsets_of([6, 2, 2], "cpu", 1)
    assert_reference_is_autograds(sb.causal_conv1d, sb.causal_conv1d_backward, grad_for(arguments), arguments)


@seeds(cpu=18, gpu=30, sanitize=9)
def test_random_calls(device, seed):
    random = Random(seed)
    tokens, count, options = random_sequences(random, device, random.choice([4, 18, 140 if device == "cpu" else 300]))
    width = random.choice([2, 3, 4, 4])
    dtype, weight, bias = (random.choice([BF16, F16, F32]) for _ in range(3))
    layouts, channels = (LAYOUTS, [1, 131]) if seed % 3 == 2 else (["dense", "padded"], [8, 520])
    shape = {"width": width, "history": width - random.randint(0, 1), "channels": random.choice(channels)}
    arguments = conv_inputs(tokens, device, slots=count + 1, dtype=dtype, weight=weight, seed=seed, **shape) | options
    arguments["x"] = laid_out(arguments["x"], random.choice(layouts))
    arguments |= {name: laid_out(arguments[name], random.choice(LAYOUTS)) for name in ("weight", "state")}
    arguments["bias"] = random.choice([None, normal((shape["channels"], 2), device, 5).to(bias)[:, 0]])
    arguments["activation"] = random.choice([None, "silu"])
    grad = laid_out(grad_for(arguments), random.choice(layouts))

    found = gradients(sb.causal_conv1d, grad, arguments)
    for name, exact in exact_gradients(sb.causal_conv1d_backward, grad, arguments).items():
        assert_within(found[name], exact, 1e-5 if name == "x" else 2e-4, name)
    del arguments["update_state"]
    again = sb.causal_conv1d_backward(grad, **arguments, tuning=sb.Tuning(max_sms=2))
    assert_same_bits(again, tuple(found.values()))


@pytest.mark.emulate
def test_a_sequence_has_the_same_bits_alone_and_packed_among_nan(device):
    lengths = [1, 0, 2] * 350 + [67, 331, 5]
    place, offsets = 1051, offsets_of(lengths, device)
    packed = conv_inputs((sum(lengths),), device, slots=len(lengths), channels=8, weight=F32)
    grad, own = grad_for(packed), slice(int(offsets[place]), int(offsets[place + 1]))
    alone = sb.causal_conv1d_backward(
        grad[None, own], **cut(packed, None, own) | {"state": packed["state"][place, None]}
    )
    for tokens in grad, packed["x"]:
        tokens[: own.start] = tokens[own.stop :] = math.nan
    assert_same_bits(sb.causal_conv1d_backward(grad, **packed, offsets=offsets)[0][None, own], alone[0])

    slots = indices([place if i == place else -1 for i in range(len(lengths))], device)
    dx, d_weight = sb.causal_conv1d_backward(grad, **packed, offsets=offsets, slots=slots)
    assert not dx[: own.start].any()
    assert not dx[own.stop :].any()
    assert_accurate({"weight": d_weight}, {"weight": alone[1]}, 1e-6)


def test_dense_and_packed_calls_have_the_same_bits(device):
    dense = conv_inputs((5, 150), device, channels=8, weight=F32)
    packed = dense | {"x": dense["x"].flatten(0, 1), "offsets": offsets_of([150] * 5, device)}
    dx, d_weight = sb.causal_conv1d_backward(grad_for(packed), **packed)
    assert_same_bits((dx.view(5, 150, 8), d_weight), sb.causal_conv1d_backward(grad_for(dense), **dense))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.sanitize])])
def test_wild_indices_stay_inside_the_tensors(device):
    arguments = conv_inputs((150,), device, slots=3)
    grad, slots = grad_for(arguments), indices([0, 3, 1, 2**32, -(2**32) + 1], device, torch.int64)
    dx, _ = sb.causal_conv1d_backward(grad, **arguments, offsets=wild_offsets(device), slots=slots)
    assert_same_bits(dx[None, :70], sb.causal_conv1d_backward(grad[None, :70], **cut(arguments, None, slice(70)))[0])


@pytest.mark.parametrize("tokens", [(0, 5), (2, 0)])
def test_no_tokens_give_the_weight_zeros(device, tokens):
    arguments = conv_inputs(tokens, device, channels=2)
    assert sb.causal_conv1d_backward(grad_for(arguments), **arguments)[1].tolist() == [[0] * 4] * 2


def test_autograd_compiles(device):
    arguments = conv_inputs((2, 5), device, channels=8) | {"bias": normal((8,), device, 1)}
    compiled = torch.compile(sb.causal_conv1d, backend="aot_eager", fullgraph=True)
    found, expected = (gradients(each, grad_for(arguments), arguments) for each in (compiled, sb.causal_conv1d))
    assert_same_bits(tuple(found.values()), tuple(expected.values()))


def test_bad_input_is_refused():
    arguments = conv_inputs((1, 2), "cpu")
    with pytest.raises(ValueError, match="grad has shape"):
        sb.causal_conv1d_backward(grad_for(arguments)[:, :1], **arguments)
    arguments["weight"].requires_grad_()
    with pytest.raises(NoGradientError, match=r"weight requires grad.* causal_conv1d needs update_state=False"):
        sb.causal_conv1d(**arguments)
