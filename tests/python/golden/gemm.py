"""Dense GEMM, for every pair of types."""

from functools import partial

import samebits as sb
from golden_inputs import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    any_code,
    mirrored,
    nearly_two,
    normal,
    one_sign_a_row,
    only,
    quantized,
    sparse,
    special,
    subnormal,
    sweep,
    wide,
    zeros,
)
from samebits.check.seeded import Draw

PAIRS = [(BF16, BF16), (F16, F16), (E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2)]


def gemm(name, device, *, types, shape, a=normal, b=None, out=F32, alpha=1.0, bias=None, scales=None, batch=()):
    m, n, k = shape
    operands = [
        kind.tensor(codes(Draw(f"{name}/{side}", (*batch, rows, k)), kind), device)
        for side, kind, codes, rows in (("a", types[0], a, m), ("b", types[1], b or a, n))
    ]
    if scales:
        operands = [quantized(data, scale) for data, scale in zip(operands, scales, strict=True)]
    if bias:
        codes, kind = bias
        bias = kind.tensor(codes(Draw(f"{name}/bias", (n,)), kind), device)
    return [sb.gemm(*operands, alpha=alpha, bias=bias, out_dtype=out.dtype)]


def cases_for_every_pair(types):
    fp8 = types[0].dtype.itemsize == 1
    block = 32 if fp8 else 16
    scales = (0.0123, 1.7) if fp8 else None
    for out, bias in (F32, BF16), (BF16, F16), (F16, F32):
        yield f"normal-to-{out.name}", {"shape": (67, 72, 400), "out": out}
        epilogue = {"alpha": -0.37, "bias": (normal, bias), "scales": scales}
        yield f"scaled-to-{out.name}", {"shape": (67, 45, 208), "out": out, **epilogue}
        yield f"special-to-{out.name}", {"shape": (64, 64, 3 * block), "a": special(normal), "out": out}

    yield "wide", {"shape": (64, 64, 512), "a": wide}
    yield "any-code", {"shape": (64, 64, block), "a": any_code}
    yield "special-long", {"shape": (64, 64, 384), "a": special(wide)}
    yield "sparse", {"shape": (64, 64, 128), "a": sparse(wide, 4)}
    yield "subnormal-a", {"shape": (64, 64, 128), "a": subnormal, "b": sweep(0, 7)}
    yield "subnormal-b", {"shape": (64, 64, 128), "a": sweep(0, min(types[0].bias, 60)), "b": subnormal}
    yield "subnormal-both", {"shape": (64, 64, 128), "a": subnormal}
    yield "carries", {"shape": (64, 64, 2 * block), "a": one_sign_a_row(nearly_two)}
    for distance in 1, block, 128:
        a, b = (mirrored(wide, distance, negate=negate) for negate in (False, True))
        yield f"cancel-{distance}", {"shape": (64, 64, max(2 * distance, block)), "a": a, "b": b}
    for k in block, 128:
        signed_zeros = {"shape": (64, 64, k), "a": one_sign_a_row(zeros), "b": one_sign_a_row(normal)}
        yield f"zeros-{k}", signed_zeros
    yield "zeros-negated", {**signed_zeros, "alpha": -1.0, "bias": (zeros, F32)}


def cases_for_shapes():
    for shape in (1, 1, 1), (3, 5, 7), (1, 96, 1024), (129, 257, 33), (130, 136, 2880), (8, 264, 16384):
        yield "x".join(map(str, shape)), {"shape": shape, "a": one_sign_a_row(normal)}
    yield "no-depth", {"shape": (5, 24, 0), "alpha": -2.0}
    yield "no-depth-bias", {"shape": (5, 24, 0), "alpha": -2.0, "bias": (special(normal), F32)}
    yield "batched", {"shape": (33, 40, 144), "batch": (2, 3)}


def cases_at_fp32_limits():
    """Only BF16 products reach them. Trailing blocks of zeros show whether a step that adds nothing changes a sum."""
    tiny, huge = sweep(-82, -58), sweep(58, 66)
    for k in 1, 16, 64, 256:
        yield f"underflow-{k}", {"shape": (128, 128, k), "a": tiny}
        yield f"overflow-{k}", {"shape": (64, 64, k), "a": huge}
    for name, codes in ("underflow", one_sign_a_row(tiny)), ("overflow", one_sign_a_row(huge)):
        yield f"{name}-one-sign", {"shape": (128, 128, 128), "a": codes}
        yield f"{name}-first-block", {"shape": (128, 128, 128), "a": only(codes, range(16)), "b": codes}
        yield f"{name}-last-block", {"shape": (128, 128, 128), "a": only(codes, range(112, 128)), "b": codes}
    yield "underflow-alignment", {"shape": (256, 256, 16), "a": one_sign_a_row(sweep(-72, -64, spread=10))}
    yield "underflow-sparse", {"shape": (128, 128, 128), "a": sparse(sweep(-76, -60, spread=8), 3)}
    yield "overflow-special", {"shape": (64, 64, 48), "a": special(sweep(58, 80))}
    for distance in 1, 16:
        a, b = (mirrored(sweep(56, 84), distance, negate=negate) for negate in (False, True))
        yield f"overflow-cancel-{distance}", {"shape": (64, 64, 32), "a": a, "b": b}

    for out, low, high in (F32, -20, 0), (BF16, -10, 0):
        yield f"tiny-alpha-to-{out.name}", {"shape": (64, 64, 16), "a": sweep(low, high), "alpha": 1e-37, "out": out}
        yield f"huge-alpha-to-{out.name}", {"shape": (64, 64, 16), "alpha": 1e38, "out": out}
    yield "range-of-f16", {"shape": (128, 128, 16), "a": sweep(-14, 10), "out": F16}
    yield "zero-alpha", {"shape": (64, 64, 32), "a": special(normal), "alpha": 0.0}
    for out in F32, BF16, F16:
        yield f"any-bias-to-{out.name}", {"shape": (8, 2048, 16), "a": wide, "bias": (any_code, out), "out": out}


def cases():
    for types in PAIRS:
        groups = [cases_for_every_pair(types)]
        if types in ((BF16, BF16), (E4M3, E4M3)):
            groups.append(cases_for_shapes())
        if types == (BF16, BF16):
            groups.append(cases_at_fp32_limits())
        for group in groups:
            for name, arguments in group:
                yield f"gemm-{types[0].name}-{types[1].name}-{name}", partial(gemm, types=types, **arguments)
    for name, scales in ("subnormal", (1e-30, 1e-11)), ("huge", (1e30, 1e8)):
        yield f"gemm-e4m3-e4m3-{name}-scales", partial(gemm, types=(E4M3, E4M3), shape=(64, 64, 32), scales=scales)
