"""`rope`, `route`, and the activations that only gates and logits use."""

from functools import partial

import torch

import samebits as sb
from golden_inputs import BF16, F16, F32, any_code, normal, special, subnormal, wide
from samebits.check.seeded import Draw

ROTARIES = (
    sb.Rotary(128, 500000.0, scaling="llama3", factor=8.0, original_length=8192),
    sb.Rotary(128, 150000.0, scaling="yarn", factor=32.0, original_length=4096),
    sb.Rotary(64, interleaved=True, scaling="linear", factor=3.0),
)


def rope(x, other):
    q, k = x.view(-1, 4, 128).split([3, 1], 1)
    positions, weights = torch.arange(len(q), device=x.device) ** 5, {"q_weight": other[0], "k_weight": other[1]}
    return [y for rotary in ROTARIES for options in ({}, weights) for y in sb.rope(q, k, positions, rotary, **options)]


def route(x, other):
    grouped = {"scoring": "sigmoid", "bias": other[0], "groups": 8, "top_groups": 3, "scale": 2.5}
    return [y for options in ({}, {"normalize": False}, grouped) for y in sb.route(x, 8, **options)]


def activation(x, _):
    return [sb.activation(x, kind, out_dtype="float32") for kind in ("sigmoid", sb.Activation("softcap", limit=30.0))]


def call(name, device, *, operator, kind, codes):
    draw = Draw(name, (128, 128))
    return operator(kind.tensor(codes(draw, kind), device), kind.tensor(normal(draw, kind), device))


def cases():
    inputs = {"normal": normal, "special": special(wide), "subnormal": subnormal, "any_code": any_code}
    for operator, kind in (rope, BF16), (rope, F16), (route, F32), (activation, F32):
        for label, codes in inputs.items():
            yield f"{operator.__name__}-{kind.name}-{label}", partial(call, operator=operator, kind=kind, codes=codes)
