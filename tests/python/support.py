"""Inputs, layouts and comparisons that the operators' tests share."""

import contextlib
import math
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import emulation
import samebits as sb
from samebits import reference

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP8 = (E4M3, E5M2)
POISON = -1  # all bits set: NaN in every floating-point type

# Whether the first GPU, which may be the emulated one, runs the portable back end.
PORTABLE = any(
    arch.portable for gpu in sb.runtime.info().driver.gpus[:1] if (arch := sb.runtime.architecture_of(gpu)) is not None
)
hopper_only = pytest.mark.skipif(PORTABLE, reason="tests what only Hopper's own kernels do")


def name(value):
    """A test id that spells types out."""
    if isinstance(value, tuple | list):
        return "_".join(map(name, value))
    return str(value).removeprefix("torch.").removeprefix("float8_")


def seeds(*, cpu, gpu, sanitize=0):
    """Parametrizes `device` and `seed`. A seed gives the same case on both devices."""
    cases = [("cpu", seed) for seed in range(cpu)]
    for seed in range(gpu):
        marks = [pytest.mark.gpu, pytest.mark.sanitize] if seed < sanitize else [pytest.mark.gpu]
        cases.append(pytest.param("cuda", seed, marks=marks))
    return pytest.mark.parametrize(("device", "seed"), cases)


def normal(shape, device, seed, mean=0.0):
    """FP32 of unit variance. All but huge tensors are the same on every device."""
    source = device if math.prod(shape) > 2**22 else "cpu"
    generator = torch.Generator(source).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=source).add_(mean).to(device)


def operand(x, dtype):
    """`x` in a 16-bit type, or quantized to FP8 by PyTorch."""
    if dtype not in FP8:
        return x.to(dtype)
    scale = (x.abs().max() if x.numel() else x.new_ones(())).clamp(min=1.0) / torch.finfo(dtype).max
    return sb.Quantized((x / scale).to(dtype), scale, "fp8_tensor")


def random_operand(shape, dtype, device, seed, mean=0.0):
    return operand(normal(shape, device, seed, mean), dtype)


def elements(x):
    return x.data if isinstance(x, sb.Quantized) else x


def apply(function, x):
    """Slices, moves or rearranges an operand, and keeps its scale."""
    if not isinstance(x, sb.Quantized):
        return function(x)
    data = function(x.data)
    return sb.Quantized(data, x.scale.to(data.device), x.format)


def part(x, *index):
    return apply(lambda data: data[index], x)


def moved(x, device):
    if isinstance(x, sb.Quantized):
        return replace(x, **{field: moved(getattr(x, field), device) for field in ("data", "scale", "global_scale")})
    return x.to(device) if isinstance(x, torch.Tensor) else x


def bits(x):
    return x.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()])


def dequantized(x):
    """The bits that `x.dequantize()` must have: the exact values, rounded to FP32, with one pattern for NaN."""
    values = reference.values(x).float()
    return bits(values).masked_fill(values.isnan(), 0x7FFFFFFF).view(F32)


def indices(entries, device, dtype=torch.int32):
    return torch.tensor(entries, dtype=dtype, device=device)


DENSE_ROW_LAYOUTS = ("dense", "padded", "odd_stride", "misaligned", "outer_swapped")
LAYOUTS = (*DENSE_ROW_LAYOUTS, "transposed", "stepped")


class Layout(NamedTuple):
    """In elements. The offset is from an aligned address."""

    strides: tuple
    offset: int


def named_layout(shape, layout):
    order = list(range(len(shape)))  # from the slowest axis to the fastest
    if layout == "transposed" and len(shape) >= 2:
        order[-2:] = order[-1], order[-2]
    if layout == "outer_swapped" and len(shape) >= 3:
        order[-3:-1] = order[-2], order[-3]
    strides, span = [0] * len(shape), 2 if layout == "stepped" else 1
    for axis in reversed(order):
        strides[axis] = span
        span *= max(shape[axis], 1)
        if axis == order[-1] and layout in ("padded", "transposed", "odd_stride"):
            span = (span // 16 + 1) * 16 + (layout == "odd_stride")
    return Layout(tuple(strides), int(layout == "misaligned"))


class Guarded:
    """A poisoned tensor in a `Layout` or one of `LAYOUTS`, with more poison before it, after it and in its gaps."""

    MARGIN = 512

    def __init__(self, shape, dtype, device, layout="dense"):
        strides, offset = named_layout(shape, layout) if isinstance(layout, str) else layout
        span = max((max(extent, 1) * stride for extent, stride in zip(shape, strides, strict=True)), default=1)
        self._memory = torch.empty(span + 2 * self.MARGIN, dtype=dtype, device=device)
        bits(self._memory).fill_(POISON)
        self.tensor = self._memory.as_strided(shape, strides, self.MARGIN + offset)

    def assert_guards_intact(self):
        memory = bits(self._memory).clone()
        memory.as_strided(self.tensor.shape, self.tensor.stride(), self.tensor.storage_offset()).fill_(POISON)
        hit = (memory != POISON).nonzero().flatten() - self.tensor.storage_offset()
        assert not len(hit), (
            f"{len(hit)} elements outside shape {list(self.tensor.shape)}, strides {list(self.tensor.stride())} "
            f"were written, at offsets {hit[:8].tolist()} to {int(hit[-1])}"
        )


def laid_out(x, layout):
    """A copy of an operand in one of `LAYOUTS`, surrounded by NaN."""

    def copy(data):
        result = Guarded(data.shape, data.dtype, data.device, layout).tensor
        bits(result).copy_(bits(data))
        return result

    return apply(copy, x)


def _report(what, wrong, actual, expected):
    """Enough to find a fault from the log alone: how many, the first few, and which indices along each axis."""
    __tracebackhide__ = True
    if not wrong.any():
        return
    wrong, actual, expected = wrong.cpu(), actual.cpu().double(), expected.cpu().double()
    places = wrong.nonzero()
    lines = [f"{what}: {len(places)} of {wrong.numel()} wrong in {list(wrong.shape)}, {int(actual.isnan().sum())} NaN"]
    for place in map(tuple, places[:4].tolist()):
        lines.append(f"  at {list(place)}: {float(actual[place])!r}, expected {float(expected[place])!r}")
    for axis in range(wrong.ndim):
        hit = places[:, axis].unique().tolist()
        lines.append(f"  axis {axis}: {len(hit)} indices, {hit[:12]} to {hit[-1]}")
    raise AssertionError("\n".join(lines))


def assert_same_bits(actual, expected, what="out"):
    __tracebackhide__ = True
    if isinstance(expected, tuple):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same_bits(*pair, f"{what}, result {index}")
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    _report(f"{what} (bits)", bits(actual) != bits(expected.to(actual.device)), actual, expected)


def assert_within(actual, expected, tolerance, what="out"):
    """Every element is within `tolerance`, beside the rounding to its own type. Infinities must match."""
    __tracebackhide__ = True
    assert actual.shape == expected.shape, what
    info = torch.finfo(actual.dtype)
    bound = tolerance + (expected.abs() + tolerance).clamp(min=info.smallest_normal) * info.eps / 2
    close = ((actual.double() - expected).abs() <= bound) & expected.isfinite()
    _report(what, ~(close | (actual.double() == expected)), actual, expected)


def on_gpu(device):
    """Whether calls on that device run a GPU's kernels, which may be the emulated one's."""
    return device != "cpu" or emulation.active()


def skip_races_if_emulated():
    """Offsets that decrease give a row several writers, and the emulated GPU takes any race for a fault."""
    if emulation.active():
        pytest.skip("its blocks race by design")


def refused_on_the_cpu(device, message):
    """For what an index array holds, which the host can't read on a GPU."""
    return contextlib.nullcontext() if on_gpu(device) else pytest.raises(ValueError, match=message)


def relative_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


def run_python(script, *, timeout=300, **environment):
    """What a script prints in a new process. It has `sys`, and can import these helpers."""
    command = [sys.executable, "-c", f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n{script}"]
    env = os.environ | {key: str(value) for key, value in environment.items()}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()
