"""The quantized formats. An FP32 product or quotient is taken in FP64 and rounded, which gives the same bits."""

import math

import samebits as sb
from samebits.reference._arrays import Array, cast, namespace, view

BLOCK_LENGTHS = {"fp8_row": None, "fp8_1x128": 128, "fp8_128x128": 128, "mxfp8": 32, "mxfp4": 32, "nvfp4": 16}
_LARGEST = {"e4m3": 448, "e5m2": 57344, "e2m1": 6}
_E2M1 = [sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_E8M0 = [2.0 ** (code - 127) for code in range(255)] + [math.nan]


def values(x: Array | sb.Quantized) -> Array:
    """An array, or a `Quantized`'s exact values, in FP64. "fp8_tensor" may have a scale for each attention head."""
    if not isinstance(x, sb.Quantized):
        return cast(x, "float64")
    if x.format == "fp8_tensor":
        return values(x.data) * values(x.scale).reshape((-1, 1) if math.prod(x.scale.shape) > 1 else ())
    elements = _from_fp4(x.data, x.axis) if x.format.endswith("fp4") else values(x.data)
    return elements * _spread(_scales(x.scale, x.format, x.global_scale), x.format, x.axis, x.shape)


def quantize(x: Array, format: str, *, axis: int = -1, scale: Array = None, element: str = "e4m3") -> sb.Quantized:
    """The bits that docs/quantize.md defines, for an `x` that is not empty."""
    xp, x, element = namespace(x), values(x), "e2m1" if format.endswith("fp4") else element
    sizes, largest = xp.where(xp.isfinite(x), abs(x), 0), _LARGEST[element]
    if format in ("fp8_tensor", "nvfp4"):
        limits = (6 * 448, 2**-117) if format == "nvfp4" else (largest, 2**-126)
        scale = _measured(sizes.max(), *limits) if scale is None else scale
        scale = xp.asarray(scale, dtype=xp.float32, device=x.device).reshape(())
    if format == "fp8_tensor":
        return sb.Quantized(_to_fp8(_fp32(x / scale), element), scale, format, axis=axis)
    amax, has_nan = (_block_max(each, format, axis) for each in (sizes, xp.isnan(x)))
    scales = _block_scales(amax, has_nan, format, largest, scale)
    factors = _fp32(1 / _fp32(_scales(scales, format, scale))).clip(max=xp.finfo(xp.float32).max)
    x = _fp32(x * _spread(factors, format, axis, x.shape))
    data = _to_fp4(x, axis) if element == "e2m1" else _to_fp8(x, element)
    return sb.Quantized(data, scales, format, axis=axis, global_scale=scale)


def _fp32(x: Array) -> Array:
    return values(cast(x, "float32"))


def _measured(amax: Array, largest: int, least: float) -> Array:
    return cast(namespace(amax).where(amax > 0, (amax / largest).clip(min=least), 1), "float32")


def _block_scales(amax: Array, has_nan: Array, format: str, largest: int, global_scale: Array) -> Array:
    xp = namespace(amax)
    if format.startswith("mx"):
        fraction, exponent = xp.frexp((amax / largest).clip(min=2**-127))  # 2^e has the fraction 0.5 and exponent e + 1
        return cast(xp.where(has_nan & (format == "mxfp4"), 255, exponent + 126 + (fraction > 0.5)), "uint8")
    if format == "nvfp4":
        ratio = _fp32(amax / _fp32(6 * values(global_scale)))
        return _to_fp8(xp.where(has_nan, math.nan, ratio.clip(min=2**-9)), "e4m3")
    return _measured(amax if format == "fp8_row" else _fp32(amax.clip(min=1e-4)), largest, 2**-126)


def _scales(scale: Array, format: str, global_scale: Array) -> Array:
    if format == "nvfp4":
        return values(view(scale, "float8_e4m3fn")) * values(global_scale).reshape(())
    return _look_up(_E8M0, view(scale, "uint8")) if format.startswith("mx") else values(scale)


def _block_sides(format: str, axis: int, shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """Each axis along which values share a scale, and how many do."""
    return [(-2, 128), (-1, 128)] if format == "fp8_128x128" else [(axis, BLOCK_LENGTHS[format] or max(shape[axis], 1))]


def _block_max(x: Array, format: str, axis: int) -> Array:
    xp = namespace(x)
    for along, side in _block_sides(format, axis, x.shape):
        x = xp.moveaxis(x, along, 0)
        x = xp.stack([xp.amax(x[first : first + side], 0) for first in range(0, len(x), side)], along)
    return x


def _spread(scale: Array, format: str, axis: int, shape: tuple[int, ...]) -> Array:
    """Each value's own scale."""
    for along, side in _block_sides(format, axis, shape):
        blocks = namespace(scale).arange(shape[along], device=scale.device) // side
        scale = scale.swapaxes(along, -1)[..., blocks].swapaxes(along, -1)
    return scale


def _look_up(table: list[float], codes: Array) -> Array:
    xp = namespace(codes)
    return xp.asarray(table, dtype=xp.float64, device=codes.device)[cast(codes, "int64")]


def _to_fp8(x: Array, element: str) -> Array:
    xp, dtype = namespace(x), "float8_e4m3fn" if element == "e4m3" else "float8_e5m2"
    codes = view(cast(x.clip(-_LARGEST[element], _LARGEST[element]), dtype), "uint8")
    return view(xp.where(xp.isnan(x), 0x7F, codes), dtype)


def _to_fp4(x: Array, axis: int) -> Array:
    """A size's code counts the midpoints below it, and a tie goes to the even code."""
    xp, middles = namespace(x), [(_E2M1[code] + _E2M1[code + 1]) / 2 for code in range(7)]
    codes = sum(abs(x) >= middle if code % 2 else abs(x) > middle for code, middle in enumerate(middles))
    codes = xp.where(xp.isnan(x), 7, codes + 8 * xp.signbit(x)).swapaxes(axis, -1)
    return cast(codes[..., 0::2] + 16 * codes[..., 1::2], "uint8").swapaxes(axis, -1)


def _from_fp4(data: Array, axis: int) -> Array:
    pairs = view(data, "uint8").swapaxes(axis, -1)
    codes = namespace(data).stack([pairs % 16, pairs // 16], -1).reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])
    return _look_up(_E2M1, codes).swapaxes(axis, -1)
