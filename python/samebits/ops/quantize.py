"""Quantized operands. See docs/quantize.md."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from samebits._frameworks import Array, ArraySpec, DType
from samebits.ops.registry import Results, results_of
from samebits.ops.routing import routed

_FP4_FORMATS = ("mxfp4", "nvfp4")
_FORMATS = ("fp8_tensor", "fp8_row", "fp8_1x128", "fp8_128x128", "mxfp8", *_FP4_FORMATS)
_BLOCKS = {"fp8_1x128": 128, "fp8_128x128": 128, "mxfp8": 32, "mxfp4": 32, "nvfp4": 16}
_SCALE_TYPES = {"mxfp8": "uint8", "mxfp4": "uint8", "nvfp4": "float8_e4m3fn"}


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
        return dequantize(self, out_dtype=out_dtype, out=out)


def quantize(
    x: Array,
    format: str,
    *,
    axis: int = -1,
    scale: float | Array | None = None,
    element: Literal["e4m3", "e5m2"] = "e4m3",
    workspace: Array | None = None,
) -> Quantized:
    """Divides `x` by its scales and rounds to FP8 or FP4: to nearest even, saturating, and keeping NaN.

    Args:
        x: BF16, FP16 or FP32, of any shape and strides. FP4 needs an even extent along `axis`.
        format: One of the formats of `Quantized`. E8M0 scales and FP4 pairs come as uint8.
        axis: The axis along which elements share a scale. It makes no difference to "fp8_tensor".
        scale: The scale of "fp8_tensor", or the global scale of "nvfp4": a positive number, or one FP32 on the device.
            By default it is measured from all of `x`, which makes a row's bits depend on the other rows.
        element: The type of an FP8 format's elements.
        workspace: A dense array of any type to use as scratch memory on a GPU. By default the framework allocates it.
    """
    _check_format(format)
    data, scales, global_scale = routed("quantize")(x, format, axis, scale, element, workspace)
    return Quantized(data, scales, format, axis=axis, global_scale=global_scale)


def dequantize(x: Quantized, *, out_dtype: DType | None = None, out: Array | None = None) -> Array:
    """See `Quantized.dequantize`."""
    return routed("dequantize")(x, out_dtype, out)


def quantized_results(shape: Sequence[int], format: str, axis: int, element: DType) -> Results:
    """The data, scales and global scale for values of this shape."""
    _check_format(format)
    data, scale = list(shape), [] if format == "fp8_tensor" else list(shape)
    if format == "fp8_row":
        scale[axis] = 1
    elif block := _BLOCKS.get(format):
        for along in (-2, -1) if format == "fp8_128x128" else (axis,):
            scale[along] = (scale[along] + block - 1) // block
    if format in _FP4_FORMATS:
        data[axis], element = data[axis] // 2, "uint8"
    global_scale = ArraySpec((), "float32") if format == "nvfp4" else None
    return ArraySpec(data, element), ArraySpec(scale, _SCALE_TYPES.get(format, "float32")), global_scale


def result_dtype(operand: Array | Quantized, out_dtype: DType | None) -> DType:
    """By default a result has the type of a 16-bit operand, else BF16."""
    return out_dtype or (operand.dtype if not isinstance(operand, Quantized) and operand.itemsize == 2 else "bfloat16")


@results_of(quantize, names=("data", "scales", "global_scale"), assemble=lambda _, arrays: arrays)
def _quantize_results(x: Array, format: str, axis: int, element: str, **_: Any) -> Results:
    return quantized_results(x.shape, format, axis, "float8_e5m2" if element == "e5m2" else "float8_e4m3fn")


@results_of(dequantize)
def _dequantize_results(x: Quantized, out_dtype: DType | None, **_: Any) -> Results:
    return (ArraySpec(x.shape, out_dtype or "float32"),)


def _check_format(format: Any) -> None:
    if not isinstance(format, str):
        raise TypeError(f"format is of type {type(format).__name__}; it must be a string")
    if format not in _FORMATS:
        raise ValueError(f"format {format!r} is unknown; it must be one of {', '.join(map(repr, _FORMATS))}")
