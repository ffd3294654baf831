"""GEMM with scaled formats, activations, residuals, quantized output and groups."""

import math
from functools import partial

import torch

import samebits as sb
from golden_inputs import BF16, E4M3, E5M2, F16, F32, any_code, normal, special, sweep
from samebits.check.seeded import Draw

GPT_OSS = sb.Activation("swiglu", slope=1.702, limit=7.0, up_offset=1.0, interleaved=True)
BLOCKS = {"fp8_1x128": 128, "fp8_128x128": 128, "mxfp8": 32, "mxfp4": 32, "nvfp4": 16}
OFFSETS = [2, 2, 5, 5, 5, 135, 136]


def operand(seed, shape, source, codes, any_scale, device):
    """`source` is a plain type, or a format. Under `any_scale`, one-byte scales take every code."""

    def draw(part, *shape):
        return Draw(f"{seed}/{part}", shape)

    def factors(part, *shape):
        return F32.tensor(sweep(-2, 0)(draw(part, *shape, 1), F32) & F32.sign - 1, device)[..., 0]

    def as_bytes(values):
        return torch.from_numpy(values.astype("u1")).to(device)

    *batch, rows, k = shape
    if not isinstance(source, str):
        return source.tensor(codes(draw("data", *shape), source), device)
    if source in ("mxfp4", "nvfp4"):
        data = as_bytes(draw("data", *batch, rows, k // 2).integers(0, 255))
    else:
        data = E4M3.tensor(codes(draw("data", *shape), E4M3), device)
    if source == "fp8_tensor":
        return sb.Quantized(data, factors("scale", *batch), source)
    blocks = *batch, math.ceil(rows / 128) if source == "fp8_128x128" else rows, math.ceil(k / BLOCKS.get(source, k))
    if source.startswith("fp8"):
        return sb.Quantized(data, factors("scale", *blocks), source)
    usual = (0x20, 0x3F) if source == "nvfp4" else (122, 127)
    scale = as_bytes(draw("scale", *blocks).integers(*(0, 255) if any_scale else usual))
    return sb.Quantized(data, scale, source, global_scale=factors("global", *batch) if source == "nvfp4" else None)


def gemm(name, device, a, b, *, shape=(67, 256, 400), codes=normal, any_scale=False, grouped=False, **options):
    m, n, k = (140, *shape[1:]) if grouped else shape
    batch = (len(OFFSETS) - 1,) * grouped
    operands = [
        operand(f"{name}/a", (m, k), a, codes, any_scale, device),
        operand(f"{name}/b", (*batch, n, k), b, codes, any_scale, device),
    ]
    for key, extents in ("bias", (*batch, n)), ("residual", (m, n // 2 if "glu" in str(options) else n)):
        if kind := options.get(key):
            options[key] = kind.tensor(normal(Draw(f"{name}/{key}", extents), kind), device)
    if "out_format" not in options:
        options.setdefault("out_dtype", "float32")
    call = partial(sb.grouped_gemm, offsets=torch.tensor(OFFSETS, device=device)) if grouped else sb.gemm
    out = call(*operands, alpha=0.11, **options)
    return [out.data, out.scale] if isinstance(out, sb.Quantized) else [out]


def cases_for_formats():
    pairs = [("fp8_row", "fp8_row"), ("fp8_1x128", "fp8_128x128"), ("fp8_1x128", "fp8_1x128")]
    pairs += [(BF16, E5M2), (F16, "fp8_row"), (BF16, "fp8_128x128"), (BF16, "mxfp4"), (F16, "mxfp8"), (F16, "nvfp4")]
    pairs += [("mxfp8", "mxfp8"), ("mxfp8", "mxfp4"), ("nvfp4", "nvfp4"), ("fp8_row", "mxfp4"), ("mxfp4", "fp8_1x128")]
    for pair in pairs:
        yield "normal", pair, {}
        yield "special", pair, {"codes": special(normal)}
        if {*pair} & {"mxfp8", "mxfp4", "nvfp4"}:
            yield "any-code", pair, {"shape": (67, 256, 16), "codes": any_code, "any_scale": True}


def cases_for_epilogues():
    for kind in "relu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu", "geglu_tanh":
        yield kind, (BF16, BF16), {"activation": kind, "bias": F32, "residual": BF16}
    yield "gpt-oss", (BF16, "mxfp4"), {"activation": GPT_OSS, "bias": BF16, "out_dtype": "bfloat16"}
    for format in "fp8_tensor", "fp8_row", "fp8_1x128", "mxfp8", "mxfp4", "nvfp4":
        scale = 0.013 if format in ("fp8_tensor", "nvfp4") else None
        yield f"to-{format}", (BF16, BF16), {"out_format": format, "quantize_scale": scale}
    yield "swiglu-to-mxfp8", ("mxfp8", "mxfp4"), {"activation": "swiglu", "out_format": "mxfp8"}


def cases_for_groups():
    yield "grouped", (BF16, BF16), {"bias": BF16}
    yield "grouped", ("fp8_tensor", "fp8_tensor"), {}
    yield "grouped", ("nvfp4", "nvfp4"), {}
    yield "grouped-gpt-oss", (BF16, "mxfp4"), {"activation": GPT_OSS, "bias": BF16}
    yield "grouped-swiglu", ("fp8_1x128", "fp8_128x128"), {"activation": "swiglu", "out_format": "fp8_1x128"}


def cases():
    for group in cases_for_formats, cases_for_epilogues, cases_for_groups:
        for name, (a, b), options in group():
            sources = "-".join(x if isinstance(x, str) else x.name for x in (a, b))
            yield f"gemm_fusion-{sources}-{name}", partial(gemm, a=a, b=b, grouped="grouped" in name, **options)
