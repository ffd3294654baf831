"""The derivatives of the matrix products. See "Gradients" in docs/gemm.md.

Both gradients of a product are products again, which read their operands transposed where they lie. A sum over tokens
is a product with ones, so it has the same fixed order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from samebits._frameworks import Array, DType, dtype_name
from samebits.ops import registry
from samebits.ops.gemm import gemm, merged_gemm
from samebits.ops.quantize import Quantized, result_dtype
from samebits.ops.registry import Gradients, NoGradientError, gradient_of

_PARTS = "first", "second", "third"


class Form(NamedTuple):
    """What an input's gradient must look like. It is laid out as the input is, so that autograd needn't copy it."""

    shape: tuple[int, ...]
    dtype: DType
    transposed: bool

    @classmethod
    def of(cls, x: Array | Quantized) -> "Form":
        if isinstance(x, Quantized):
            return cls(x.shape, "bfloat16", transposed=False)
        return cls(tuple(x.shape), x.dtype, x.ndim > 1 and x.stride(-2) == 1 and x.stride(-1) != 1)


def begin_forward(needs: frozenset[str], arguments: dict[str, Any], first: str = "a") -> dict[str, Form]:
    """Refuses what has no gradient, and gives the others' forms.

    Under `straight_through`, it puts the quantized input in place of the one that takes its gradient.
    """
    if arguments.get("out_format") is not None:
        raise NoGradientError(f"{min(needs)} requires grad, and a result with an out_format has no gradient")
    for name in sorted(needs):
        if getattr(arguments[name], "itemsize", 2) == 1:
            raise NoGradientError(
                f"{name} requires grad, and an operand of type {arguments[name].dtype} has no gradient"
            )
    forms = {name: Form.of(arguments[name]) for name in needs}
    arguments[first] = arguments.pop("quantized", arguments[first])
    return forms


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


def _product(left: Array, right: Array, form: Form, **options: Any) -> Array:
    """`left @ right.mT`, summed over those of the batch axes of `left` along which `form` broadcasts."""
    batch = left.shape[:-2]
    if batch:
        extents = (1,) * (left.ndim - len(form.shape)) + form.shape[:-2]
        summed = [axis for axis, extent in enumerate(extents) if extent == 1]
        left, right = (_folded(x.expand(*batch, -1, -1), summed) for x in (left, right))
    if form.transposed:
        return gemm(right, left, **options).mT.reshape(form.shape)
    return gemm(left, right, **options).view(form.shape)


def _folded(x: Array, axes: Sequence[int]) -> Array:
    """These batch axes become part of K, and the others become one."""
    x = x.movedim(tuple(axes), tuple(range(-1 - len(axes), -1))).flatten(-1 - len(axes))
    return x.flatten(0, -3) if x.ndim > 3 else x


def _summed_to(form: Form, grad: Array, half: bool) -> Array:
    """The gradient of a term that was broadcast to the shape of `grad`."""
    extents = (1,) * (grad.ndim - len(form.shape)) + form.shape
    summed = [axis for axis, extent in enumerate(extents) if extent != grad.shape[axis]]
    if not summed:
        return grad.to(form.dtype).view(form.shape)
    terms = rounded(grad, half).movedim(summed, list(range(len(summed)))).flatten(len(summed)).flatten(0, -2)
    return gemm(terms.new_ones(1, terms.shape[0]), terms.mT, out_dtype=form.dtype).view(form.shape)


def _before_activation(grad: Array, preactivation: Array | None, activation: Any, half: bool) -> Array:
    if preactivation is None:
        return rounded(grad, half)
    return registry.OPERATORS["activation_backward"].function(
        grad, preactivation, activation, out_dtype=preactivation.dtype
    )


def _gemm_forward(needs: frozenset[str], **arguments: Any) -> tuple[Any, dict[str, Any]]:
    kept = {name: arguments[name] for name in ("alpha", "activation", "tuning")}
    forms, out = begin_forward(needs, arguments), gemm(**arguments)
    a, b = arguments["a"], arguments["b"]
    preactivation = None
    if arguments["activation"] is not None and needs != {"residual"}:
        preactivation = gemm(a, b, alpha=arguments["alpha"], bias=arguments["bias"])
    kept |= {"a": a if "b" in needs else None, "b": b if "a" in needs else None}
    return out, kept | {"forms": forms, "half": is_half(a), "preactivation": preactivation}


@gradient_of(gemm, "a", "b", "bias", "residual", forward=_gemm_forward)
def _gemm_backward(
    needs: frozenset[str], grad: Array, *, a: Any, b: Any, forms: dict[str, Form], half: bool, **kept: Any
) -> Gradients:
    found = {"residual": _summed_to(forms["residual"], grad, half)} if "residual" in needs else {}
    if needs == {"residual"}:
        return found
    grad = _before_activation(grad, kept["preactivation"], kept["activation"], half)
    options = {"alpha": kept["alpha"], "tuning": None}
    if "a" in needs:
        found["a"] = _product(grad, values_of(b, grad.dtype).mT, forms["a"], **options)
    if "b" in needs:
        found["b"] = _product(grad.mT, a.mT, forms["b"], **options)
    if "bias" in needs:
        found["bias"] = _summed_to(forms["bias"], grad, half)
    return found


def _merged_forward(needs: frozenset[str], **arguments: Any) -> tuple[Any, dict[str, Any]]:
    forms, out = begin_forward(needs, arguments), merged_gemm(**arguments)
    a, activation = arguments["a"], arguments["activation"]
    preactivation = None if activation is None else merged_gemm(**arguments | {"activation": None, "out_dtype": None})
    parts = {name: arguments[name] for name in _PARTS if arguments[name] is not None}
    kept = {"a": a if needs & parts.keys() else None, "widths": [part.shape[0] for part in parts.values()]}
    kept |= {"forms": forms, "half": is_half(a), "preactivation": preactivation, "activation": activation}
    return out, kept | (parts if "a" in needs else {})


@gradient_of(merged_gemm, "a", *_PARTS, *(f"{name}_bias" for name in _PARTS), forward=_merged_forward)
def _merged_backward(
    needs: frozenset[str], grad: Array, *, a: Any, forms: dict[str, Form], half: bool, **kept: Any
) -> Gradients:
    grad = _before_activation(grad, kept["preactivation"], kept["activation"], half)
    found: Gradients = {}
    for name, own in zip(_PARTS, grad.split(kept["widths"], -1), strict=False):
        if "a" in needs:
            found["a"] = gemm(own, values_of(kept[name], grad.dtype).mT, residual=found.get("a"))
        if name in needs:
            found[name] = _product(own.mT, a.mT, forms[name])
        if (bias := f"{name}_bias") in needs:
            found[bias] = _summed_to(forms[bias], own, half)
    return found
