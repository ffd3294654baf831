"""The golden cases' inputs: bit patterns made by integer arithmetic, the same on every machine and with every NumPy."""

from dataclasses import dataclass

import numpy as np
import torch

import samebits as sb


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


def quantized(data, scale):
    return sb.Quantized(data, torch.tensor(scale, dtype=torch.float32, device=data.device), "fp8_tensor")
