"""Quantized operands."""

from dataclasses import dataclass
from typing import Any, Literal

from samebits import _core
from samebits._frameworks import Array

_FORMATS = ("fp8_tensor",)
_LATER_FORMATS = ("fp8_row", "fp8_1x128", "fp8_128x128", "mxfp8", "mxfp4", "nvfp4")


@dataclass(frozen=True, eq=False, slots=True)
class Quantized:
    """Elements and their scale: value = element * scale. It wraps a checkpoint's tensors without copying them.

    Attributes:
        data: E4M3 or E5M2 elements.
        scale: One FP32 on the device of `data`, in any shape, such as `[]`, `[1]` or `[1, 1]`.
        format: "fp8_tensor".
    """

    data: Array
    scale: Array
    format: str

    def __post_init__(self) -> None:
        _check_format(self.format)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values."""
        return tuple(self.data.shape)

    def dequantize(self) -> Array:
        """The values, in FP32."""
        return _core.dequantize(self)


def quantize(
    x: Array,
    format: str,
    *,
    axis: int = -1,
    scale: float | Array | None = None,
    element: Literal["e4m3", "e5m2"] = "e4m3",
) -> Quantized:
    """Divides `x` by a scale and rounds to FP8: to nearest even, saturating, and keeping NaN.

    Args:
        x: BF16, FP16 or FP32, of any shape and strides.
        format: "fp8_tensor", which has one scale for all of `x`.
        axis: The axis along which elements share a scale. It makes no difference to "fp8_tensor".
        scale: A positive number, or one FP32 on the device. By default the largest finite |x| maps to the element
            type's largest value, which makes a row's bits depend on the other rows.
        element: The FP8 type.
    """
    _check_format(format)
    return Quantized(*_core.quantize(x, format, axis, scale, element), format)


def _check_format(format: Any) -> None:
    if not isinstance(format, str):
        raise TypeError(f"format is of type {type(format).__name__}; it must be a string")
    if format in _FORMATS:
        return
    rule = "it must be " + " or ".join(map(repr, _FORMATS))
    if format in _LATER_FORMATS:
        raise _core.UnsupportedError(f"format {format!r} is not available in this version; {rule}")
    raise ValueError(f"format {format!r} is unknown; {rule}")
