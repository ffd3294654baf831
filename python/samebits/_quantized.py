"""Quantized operands."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from samebits import _core
from samebits._frameworks import Array, DType
from samebits._routing import routed

_FP4_FORMATS = ("mxfp4", "nvfp4")
_FORMATS = ("fp8_tensor", "fp8_row", "fp8_1x128", "fp8_128x128", "mxfp8", *_FP4_FORMATS)


@dataclass(frozen=True, eq=False, slots=True)
class Quantized:
    """Elements and their scales: value = element * scale. It wraps a checkpoint's tensors without copying them.

    For values of shape `[..., rows, K]` along the last axis, with every quotient rounded up:

        format         data             scale
        "fp8_tensor"   E4M3 or E5M2     one FP32, in any shape
        "fp8_row"      E4M3 or E5M2     FP32 `[..., rows, 1]`
        "fp8_1x128"    E4M3 or E5M2     FP32 `[..., rows, K/128]`
        "fp8_128x128"  E4M3 or E5M2     FP32 `[..., rows/128, K/128]`
        "mxfp8"        E4M3 or E5M2     E8M0 or uint8 `[..., rows, K/32]`
        "mxfp4"        FP4 pairs        E8M0 or uint8 `[..., rows, K/32]`
        "nvfp4"        FP4 pairs        E4M3 or uint8 `[..., rows, K/16]`

    Attributes:
        data: The elements. FP4 pairs are uint8 or `torch.float4_e2m1fn_x2`, `[..., rows, K/2]`, low nibble first.
        scale: The scales, on the device of `data`. Both may have any strides.
        format: One of the names above.
        axis: The axis that plays the part of K.
        global_scale: One FP32 that multiplies every value. "nvfp4" needs it, and no other format has one.
    """

    data: Array
    scale: Array
    format: str
    _: KW_ONLY
    axis: int = -1
    global_scale: Array | None = None

    def __post_init__(self) -> None:
        _check_format(self.format)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values."""
        shape = list(self.data.shape)
        if self.format in _FP4_FORMATS:
            if not -len(shape) <= self.axis < len(shape):
                raise ValueError(f"axis is {self.axis}; it must be an axis of data, whose shape is {shape}")
            shape[self.axis] *= 2
        return tuple(shape)

    def dequantize(self, *, out_dtype: DType | None = None, out: Array | None = None) -> Array:
        """The values in FP32, or rounded from it to BF16 or FP16. `out` may have any strides."""
        return routed("dequantize", _core.dequantize)(self, out_dtype, out)


def quantize(
    x: Array,
    format: str,
    *,
    axis: int = -1,
    scale: float | Array | None = None,
    element: Literal["e4m3", "e5m2"] = "e4m3",
) -> Quantized:
    """Divides `x` by its scales and rounds to FP8 or FP4: to nearest even, saturating, and keeping NaN.

    Args:
        x: BF16, FP16 or FP32, of any shape and strides. FP4 needs an even extent along `axis`.
        format: One of the formats of `Quantized`. E8M0 scales and FP4 pairs come as uint8.
        axis: The axis along which elements share a scale. It makes no difference to "fp8_tensor".
        scale: The scale of "fp8_tensor", or the global scale of "nvfp4": a positive number, or one FP32 on the device.
            By default it is measured from all of `x`, which makes a row's bits depend on the other rows.
        element: The type of an FP8 format's elements.
    """
    _check_format(format)
    data, scales, global_scale = routed("quantize", _core.quantize)(x, format, axis, scale, element)
    return Quantized(data, scales, format, axis=axis, global_scale=global_scale)


def _check_format(format: Any) -> None:
    if not isinstance(format, str):
        raise TypeError(f"format is of type {type(format).__name__}; it must be a string")
    if format not in _FORMATS:
        raise ValueError(f"format {format!r} is unknown; it must be one of {', '.join(map(repr, _FORMATS))}")
