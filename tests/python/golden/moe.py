"""Whole layers, and weighted sums that meet infinities, NaN, subnormals and signed zeros."""

from functools import partial

import torch

import samebits as sb
from golden_inputs import BF16, F16, F32, any_code, normal, special, subnormal, wide, zeros
from samebits.check.seeded import Draw

TOKENS, TOP_K, EXPERTS, HIDDEN, INNER = 40, 3, 4, 192, 128
GPT_OSS = sb.Activation("swiglu", slope=1.702, limit=7.0, up_offset=1.0, interleaved=True)


def layer(name, device, *, kind=BF16, formats=(None, None), weights=(F32, normal), biased=False, **options):
    def draw(part, shape, kind=kind, codes=normal):
        return kind.tensor(codes(Draw(f"{name}/{part}", shape), kind), device)

    def operand(x, format):
        return sb.quantize(x, format) if format else x

    if biased:
        options |= {"gate_up_bias": draw("first", (EXPERTS, 2 * INNER)), "down_bias": draw("second", (EXPERTS, HIDDEN))}
    ids = Draw(f"{name}/ids", (TOKENS, TOP_K)).integers(-1, EXPERTS)
    out = sb.moe(
        operand(draw("x", (TOKENS, HIDDEN)), formats[0]),
        operand(draw("gate_up", (EXPERTS, 2 * INNER, HIDDEN)) / 16, formats[1]),
        operand(draw("down", (EXPERTS, HIDDEN, INNER)) / 16, formats[1]),
        torch.tensor(ids, device=device),
        draw("weights", (TOKENS, TOP_K), *weights),
        **options,
    )
    return [out]


def cases():
    for codes in normal, special(wide), subnormal, any_code, zeros:
        label = codes.__name__.replace("codes", "special")
        yield f"moe-bf16-f32-{label}", partial(layer, weights=(F32, codes), out_dtype="float32")
        yield f"moe-f16-f16-{label}", partial(layer, kind=F16, weights=(F16, codes))
    yield "moe-bf16-bf16-any_code", partial(layer, weights=(BF16, any_code))
    for formats in ("fp8_1x128", "fp8_128x128"), ("fp8_row", "fp8_row"), ("mxfp8", "mxfp8"), ("nvfp4", "nvfp4"):
        yield f"moe-{formats[0]}", partial(layer, formats=formats)
    yield "moe-fp8_tensor", partial(layer, formats=("fp8_tensor", "fp8_tensor"), hidden_scale=0.01)
    yield "moe-gpt-oss", partial(layer, formats=(None, "mxfp4"), biased=True, activation=GPT_OSS)
