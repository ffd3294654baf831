"""Seeded calls whose results were recorded on an H100.

Inputs are bit patterns made by integer arithmetic, so they are the same on every machine and with every NumPy.
"""

import hashlib
import math
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

import samebits as sb

CHECKSUMS = Path(__file__).parents[1] / "data" / "h100_checksums.json"


@dataclass(frozen=True)
class Type:
    name: str
    dtype: torch.dtype
    exponent_bits: int
    fraction_bits: int
    largest: int  # the code of the largest finite value

    @property
    def bias(self):
        return (1 << self.exponent_bits - 1) - 1

    @property
    def sign(self):
        return 1 << self.exponent_bits + self.fraction_bits

    def tensor(self, codes, device):
        return torch.from_numpy(codes.astype(f"i{self.dtype.itemsize}")).view(self.dtype).to(device)


BF16 = Type("bf16", torch.bfloat16, 8, 7, 0x7F7F)
F16 = Type("f16", torch.float16, 5, 10, 0x7BFF)
F32 = Type("f32", torch.float32, 8, 23, 0x7F7FFFFF)
E4M3 = Type("e4m3", torch.float8_e4m3fn, 4, 3, 0x7E)
E5M2 = Type("e5m2", torch.float8_e5m2, 5, 2, 0x7B)
PAIRS = [(BF16, BF16), (F16, F16), (E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2)]


class Draw:
    """A stream of SplitMix64 integers, for arrays of one shape."""

    def __init__(self, seed, shape):
        self.shape = shape
        self.position = zlib.crc32(seed.encode()) << 32

    def integers(self, low, high, *, by_row=False):
        """From `low` to `high`, inclusive."""
        shape = (*self.shape[:-1], 1) if by_row else self.shape
        x = np.arange(math.prod(shape), dtype=np.uint64) + np.uint64(self.position)
        self.position += x.size
        for multiplier, shift in (0x9E3779B97F4A7C15, 30), (0xBF58476D1CE4E5B9, 27), (0x94D049BB133111EB, 31):
            x *= np.uint64(multiplier)
            x ^= x >> np.uint64(shift)
        return np.broadcast_to((x % np.uint64(high - low + 1)).astype(np.int64).reshape(shape) + low, self.shape)

    def one_in(self, count, **options):
        return self.integers(1, count, **options) == 1


# Each distribution maps a `Draw` and a `Type` to codes.


def with_exponents(draw, kind, exponents, significands=None):
    """Random signs, and fractions unless given. Values below the normal range are truncated to subnormals."""
    one = 1 << kind.fraction_bits
    significands = draw.integers(one, 2 * one - 1) if significands is None else significands
    fields = exponents + kind.bias
    magnitudes = np.maximum(fields - 1, 0) * one + (significands >> np.clip(1 - fields, 0, 31))
    return np.minimum(magnitudes, kind.largest) | draw.integers(0, 1) * kind.sign


def normal(draw, kind):
    """Close to a normal distribution of variance 1."""
    fixed_point = np.abs(sum(draw.integers(-(2**30), 2**30) for _ in range(3)))
    lengths = sum(fixed_point >> bit > 0 for bit in range(32))
    return with_exponents(draw, kind, lengths - 31, fixed_point << kind.fraction_bits + 1 >> lengths)


def wide(draw, kind):
    reach = min(kind.bias + 1, 30)
    return with_exponents(draw, kind, draw.integers(-reach, reach))


def any_code(draw, kind):
    return draw.integers(0, 2 * kind.sign - 1)


def sweep(low, high, spread=3):
    """Each row has a scale of its own, so that the outputs cover every sum of two exponents."""
    return lambda draw, kind: with_exponents(
        draw, kind, draw.integers(low, high, by_row=True) - draw.integers(0, spread)
    )


def subnormal(draw, kind):
    return with_exponents(draw, kind, draw.integers(1 - kind.bias - kind.fraction_bits, 2 - kind.bias))


def nearly_two(draw, kind):
    """Large significands under one exponent: the widest sum that a block can have."""
    return ((kind.bias + 1) << kind.fraction_bits) - 1 - draw.one_in(8) * draw.integers(0, 3)


def zeros(draw, kind):
    return draw.integers(0, 1) * kind.sign


def one_sign_a_row(base):
    return lambda draw, kind: base(draw, kind) & kind.sign - 1 | draw.integers(0, 1, by_row=True) * kind.sign


def sparse(base, one_in):
    """Zeros meet large partners, which shows whether they take part in the alignment."""
    return lambda draw, kind: np.where(draw.one_in(one_in), base(draw, kind), zeros(draw, kind))


def only(base, columns):
    """Zeros of the same signs elsewhere."""

    def codes(draw, kind):
        values = base(draw, kind)
        return np.where(np.isin(np.arange(draw.shape[-1]), columns), values, values & kind.sign)

    return codes


def special(base):
    """About one infinity a row and an occasional NaN of any payload, among many zeros. E4M3 has only the NaN."""

    def codes(draw, kind):
        depth = draw.shape[-1]
        values = np.where(draw.one_in(6), zeros(draw, kind), base(draw, kind))
        if kind is not E4M3:
            values = np.where(draw.one_in(depth), kind.largest + 1 | values & kind.sign, values)
        nans = draw.integers(min(kind.largest + 2, kind.sign - 1), kind.sign - 1) | values & kind.sign
        return np.where(draw.one_in(8 * depth), nans, values)

    return codes


def mirrored(base, distance, *, negate):
    """Elements repeat `distance` later, but for one or two a row. With one operand negated, the products cancel."""

    def codes(draw, kind):
        columns = np.arange(draw.shape[-1])
        copies = base(draw, kind)[..., columns & ~distance] ^ (negate & (columns & distance > 0)) * kind.sign
        return np.where(draw.one_in(draw.shape[-1]), normal(draw, kind), copies)

    return codes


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


def quantized(data, scale):
    return sb.Quantized(data, torch.tensor(scale, dtype=torch.float32, device=data.device), "fp8_tensor")


def quantize(name, device, *, kind, element, codes, scale=None):
    x = kind.tensor(codes(Draw(name, (257, 255)), kind), device)
    result = sb.quantize(x, "fp8_tensor", scale=scale, element=element.name)
    return [result.data, result.scale]


def dequantize(name, device, *, element, scale):
    return [quantized(element.tensor(np.arange(256), device), scale).dequantize()]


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


def all_cases():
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

    for element in E4M3, E5M2:
        for kind in BF16, F16, F32:
            prefix = f"quantize-{kind.name}-{element.name}"
            call = partial(quantize, kind=kind, element=element)
            for codes in normal, subnormal, any_code, zeros:
                yield f"{prefix}-measured-{codes.__name__}", partial(call, codes=codes)
            yield f"{prefix}-unscaled", partial(call, codes=any_code, scale=1.0)
            yield f"{prefix}-scaled", partial(call, codes=special(wide), scale=0.37)
        for scale in 1.0, -0.3, 1e-40, 3e37:
            yield f"dequantize-{element.name}-{scale}", partial(dequantize, element=element, scale=scale)


CASES = dict(all_cases())


def run(name, device):
    """The bytes of the case's outputs."""
    outputs = CASES[name](name, device)
    return np.concatenate([output.cpu().reshape(-1).view(torch.uint8).numpy() for output in outputs])


def checksum(raw):
    return hashlib.sha256(raw.tobytes()).hexdigest()[:16]
