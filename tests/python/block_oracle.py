"""The block-scaled formats as docs/quantize.md defines them, on the CPU.

Each FP32 operation is done in FP64 and rounded, which gives the same result for a product or a quotient.
"""

import math

import torch

import samebits as sb
from support import E4M3, F32

BLOCK_LENGTHS = {"fp8_row": None, "fp8_1x128": 128, "fp8_128x128": 128, "mxfp8": 32, "mxfp4": 32, "nvfp4": 16}
FP4_FORMATS = ("mxfp4", "nvfp4")
MX_FORMATS = ("mxfp8", "mxfp4")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
E8M0 = torch.tensor([math.ldexp(1, code - 127) for code in range(255)] + [math.nan], dtype=torch.float64)


def _fp32(x):
    return x.float().double()


def _block_sides(format, shape, axis):
    """How many values share a scale, along each axis where they do."""
    if format == "fp8_128x128":
        return {-2: 128, -1: 128}
    return {axis: BLOCK_LENGTHS[format] or max(shape[axis], 1)}


def _block_max(x, sides):
    for axis, side in sides.items():
        x = torch.stack([part.amax(axis) for part in x.split(side, axis)], axis)
    return x


def _spread(scale, sides, shape):
    for axis, side in sides.items():
        scale = scale.index_select(axis, torch.arange(shape[axis]) // side)
    return scale


def _to_fp8(x, dtype):
    limit = torch.finfo(dtype).max
    codes = x.clamp(-limit, limit).float().to(dtype).view(torch.uint8)
    return codes.masked_fill(x.isnan(), 0x7F).view(dtype)


def _to_fp4(x, axis):
    middles, size = (E2M1[1:] + E2M1[:-1]) / 2, x.abs().contiguous()
    down, up = torch.bucketize(size, middles), torch.bucketize(size, middles, right=True)
    codes = (torch.where(down % 2 == 0, down, up) + 8 * x.signbit()).masked_fill(x.isnan(), 7).movedim(axis, -1)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8).movedim(-1, axis)


def _from_fp4(data, axis):
    pairs = data.view(torch.uint8).long().movedim(axis, -1)
    codes = torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)
    return torch.cat([E2M1, -E2M1])[codes].movedim(-1, axis)


def _scale_values(scale, format):
    return E8M0[scale.view(torch.uint8).long()] if format in MX_FORMATS else scale.double()


def quantize(x, format, axis=-1, element=E4M3, global_scale=None):
    """`x` is not empty."""
    x = x.cpu().double()
    sides = _block_sides(format, x.shape, axis)
    amax = _block_max(x.abs().nan_to_num(nan=0, posinf=0), sides)
    has_nan = _block_max(x.isnan(), sides)
    largest = 6 if format in FP4_FORMATS else torch.finfo(element).max

    if format in MX_FORMATS:
        scale = torch.bucketize(amax.contiguous(), E8M0[:-1] * largest).to(torch.uint8)
        scale = scale.masked_fill(has_nan & (format == "mxfp4"), 255)
    elif format == "nvfp4":
        if global_scale is None:
            global_scale = max(float(amax.max()) / (6 * 448), 2**-117) if amax.max() > 0 else 1.0
        global_scale = torch.tensor(float(global_scale), dtype=F32)
        ratio = _fp32(amax / _fp32(6 * global_scale.double()))
        scale = _to_fp8(ratio.clamp(min=2**-9).masked_fill(has_nan, math.nan), E4M3)
    elif format == "fp8_row":
        scale = torch.where(amax > 0, (amax / largest).clamp(min=2**-126), 1).float()
    else:
        scale = (_fp32(amax.clamp(min=1e-4)) / largest).float()

    divisor = _fp32(_scale_values(scale, format) * (1 if global_scale is None else global_scale.double()))
    scaled = _fp32(x * _spread(_fp32(1 / divisor).clamp(max=torch.finfo(F32).max), sides, x.shape))
    data = _to_fp4(scaled, axis) if format in FP4_FORMATS else _to_fp8(scaled, element)
    return sb.Quantized(data, scale, format, axis=axis, global_scale=global_scale)


def dequantize(x):
    elements = _from_fp4(x.data.cpu(), x.axis) if x.format in FP4_FORMATS else x.data.cpu().double()
    sides = _block_sides(x.format, elements.shape, x.axis)
    values = elements * _spread(_scale_values(x.scale.cpu(), x.format), sides, elements.shape)
    values = (values if x.global_scale is None else values * float(x.global_scale)).float()
    return values.view(torch.int32).masked_fill(values.isnan(), 0x7FFFFFFF).view(F32)
