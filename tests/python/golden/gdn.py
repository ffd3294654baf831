"""`gdn_decode` and `causal_conv1d`."""

from functools import partial

import torch

import samebits as sb
from golden_inputs import BF16, F16, F32, any_code, normal, special, subnormal, sweep, wide, zeros
from samebits.check.seeded import Draw


def tensor(name, shape, kind, codes, device):
    return kind.tensor(codes(Draw(name, shape), kind), device)


def rarely(odd):
    """In one row of 40, so that a NaN leaves most of the results alone."""
    return lambda draw, kind: (pick := draw.one_in(40, by_row=True)) * odd(draw, kind) + ~pick * normal(draw, kind)


def decode(name, device, *, kind, state_kind, dim=128, vectors=normal, values=normal, gates=normal, **options):
    """Without `a_log`, the gates are scaled by powers of two into their ranges."""
    q, k = (tensor(name + each, (2, 21, 2, dim), kind, vectors, device) for each in "qk")
    v = tensor(name + "v", (2, 21, 4, 64), kind, values, device)
    g, beta = (tensor(name + each, (2, 21, 4), F32, gates, device) for each in "gb")
    state = tensor(name + "state", (2, 4, 64, dim), state_kind, values, device)
    if options.pop("fused", True):
        options["a_log"], options["dt_bias"] = (tensor(name + each, (4,), BF16, normal, device) for each in "ad")
    else:
        g, beta = g.abs() * -0.125, beta.abs() * 0.25
    return [sb.gdn_decode(q, k, v, g, beta, state, **options), state]


def convolve(name, device, *, kind, codes, width, activation):
    x, state = (
        tensor(name + "x", (2, 37, 264), kind, codes, device),
        tensor(name, (2, 264, width - 1), kind, codes, device),
    )
    weight, bias = (
        tensor(name + "w", (264, width), BF16, normal, device),
        tensor(name + "b", (264,), F32, codes, device),
    )
    has_state = torch.tensor([True, False], device=device)
    return [sb.causal_conv1d(x, weight, state, bias=bias, activation=activation, has_state=has_state), state]


def cases():
    for state_kind in BF16, F32:
        prefix, call = f"gdn_decode-{state_kind.name}", partial(decode, kind=BF16, state_kind=state_kind)
        for dim in 64, 128, 256:
            yield f"{prefix}-k{dim}", partial(call, dim=dim)
        yield f"{prefix}-f16", partial(call, kind=F16, vectors=wide)
        yield f"{prefix}-given-gates", partial(call, fused=False)
        yield f"{prefix}-no-norm", partial(call, vectors=sweep(-8, -3), l2norm=False, scale=0.37)
        yield f"{prefix}-wide-gates", partial(call, gates=wide)
        yield f"{prefix}-tiny-vectors", partial(call, vectors=sweep(-80, 0))
        yield f"{prefix}-subnormal", partial(call, values=subnormal)
        yield f"{prefix}-zeros", partial(call, values=zeros, vectors=rarely(zeros))
        yield f"{prefix}-special", partial(call, values=rarely(special(normal)), gates=rarely(any_code))
    for kind, width in (BF16, 4), (F16, 3), (F32, 2):
        for label, codes in {
            "normal": normal,
            "subnormal": subnormal,
            "any": any_code,
            "special": special(wide),
        }.items():
            for activation in None, "silu":
                call = partial(convolve, kind=kind, codes=codes, width=width, activation=activation)
                yield f"causal_conv1d-{kind.name}-{label}-{activation}", call
