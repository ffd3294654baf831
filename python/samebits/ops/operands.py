"""What the derivatives of the products share: the types and layouts of operands, and of their gradients."""

from typing import Any, NamedTuple

from samebits._frameworks import Array, DType, dtype_name
from samebits.ops.options import Tuning
from samebits.ops.quantize import Quantized, result_dtype
from samebits.ops.registry import NoGradientError


class Form(NamedTuple):
    """What an input's gradient must look like. It is laid out as the input is, so that autograd needn't copy it."""

    shape: tuple[int, ...]
    dtype: DType
    transposed: bool

    @classmethod
    def of(cls, x: Array) -> "Form":
        return cls(tuple(x.shape), x.dtype, x.ndim > 1 and x.stride(-2) == 1 and x.stride(-1) != 1)


def begin_forward(needs: frozenset[str], arguments: dict[str, Any], first: str = "a") -> dict[str, Form]:
    """Refuses what has no gradient, and gives the others' forms.

    Under `straight_through`, it puts the quantized input in place of the one that takes its gradient.
    """
    if arguments.get("out_format") is not None:
        raise NoGradientError(f"{min(needs)} requires grad, and a result with an out_format has no gradient")
    for name in sorted(needs):
        if arguments[name].itemsize == 1:
            raise NoGradientError(
                f"{name} requires grad, and an operand of type {arguments[name].dtype} has no gradient"
            )
    forms = {name: Form.of(arguments[name]) for name in needs}
    arguments[first] = arguments.pop("quantized", arguments[first])
    return forms


def only_max_sms(tuning: Tuning | None) -> Tuning | None:
    """A forward product's tiles need not exist for the backward ones."""
    return tuning and Tuning(max_sms=tuning.max_sms)


def is_half(a: Array | Quantized) -> bool:
    """Whether the backward products of a call with this `a` are in FP16, and not in BF16."""
    return dtype_name(result_dtype(a, None)) == "float16"


def rounded(grad: Array, half: bool) -> Array:
    return grad.half() if half else grad.bfloat16()


def values_of(x: Array | Quantized, dtype: DType) -> Array:
    """An operand's values in a 16-bit type. Each of a stack of experts may have a scale of its own."""
    if not isinstance(x, Quantized):
        return x.to(dtype)
    scale = x.scale if x.format == "fp8_tensor" else x.global_scale
    if scale is None or scale.numel() == 1:
        return x.dequantize(out_dtype=dtype)
    if x.format == "fp8_tensor":
        return Quantized(x.data, scale.view(-1, 1, 1).expand(*x.shape[:-1], 1), "fp8_row").dequantize(out_dtype=dtype)
    exact = Quantized(x.data, x.scale, x.format, global_scale=scale.new_ones(())).dequantize(out_dtype=dtype)
    return exact.mul_(scale.view(-1, 1, 1))
