"""The row operators and `sample`, on each kind of team."""

from functools import partial

import torch

import samebits as sb
from golden_inputs import BF16, F16, F32, any_code, normal, special, subnormal, wide
from samebits.check.seeded import Draw

SHAPES = [(BF16, (64, 128)), (F16, (16, 1002)), (F32, (8, 4096)), (BF16, (3, 151936))]
GPT_OSS = sb.Activation("swiglu", slope=1.702, limit=7.0, up_offset=1.0, interleaved=True)


def rms_norm(x, other):
    full = sb.rms_norm(x, other[0], weight_offset=1.0, gate=other, residual=other.flip(0), out_dtype="float32")
    return [sb.rms_norm(x, eps=0.0), *full]


def activation(x, _):
    return [sb.activation(x, kind, out_dtype="float32") for kind in ("gelu", "geglu_tanh", GPT_OSS)]


def softmax(x, _):
    return [sb.softmax(x, temperature=0.1), sb.log_softmax(x, temperature=0.7, out_dtype="float32")]


def top_k(x, _):
    return [*sb.top_k(x, 8), *sb.top_k(x, 100)]


def sample(x, _):
    seeds = torch.arange(len(x), device=x.device) * -(2**31 + 1)
    filters = {}, {"top_p": 0.9}, {"temperature": 0.7, "top_k": 50, "top_p": 0.95, "min_p": 0.1}, {"temperature": 0.0}
    return [part for each in filters for part in sb.sample(x, seeds, 2**32 + 5, return_logprobs=True, **each)]


def call(name, device, *, operator, kind, shape, codes):
    draw = Draw(name, shape)
    return operator(kind.tensor(codes(draw, kind), device), kind.tensor(normal(draw, kind), device))


def cases():
    odd = {"special": special(wide), "subnormal": subnormal, "any_code": any_code}
    for operator in rms_norm, activation, softmax, top_k, sample:
        for kind, shape in SHAPES:
            for label, codes in ({"normal": normal} | (odd if shape[1] < 5000 else {})).items():
                own = partial(call, operator=operator, kind=kind, shape=shape, codes=codes)
                yield f"{operator.__name__}-{kind.name}-{shape[1]}-{label}", own
