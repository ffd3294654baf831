"""The derivatives of the matrix products. See "Gradients" in docs/gemm.md.

Both gradients of a product are products again, which read their operands transposed where they lie. A sum over tokens
is a product with ones, so it has the same fixed order.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from samebits._frameworks import Array, ArraySpec, DType
from samebits.ops.activation import activation_backward
from samebits.ops.gemm import gemm, gemm_forward, grouped_gemm, merged_gemm, merged_gemm_forward
from samebits.ops.operands import Form, begin_forward, is_half, only_max_sms, rounded, values_of
from samebits.ops.options import Activation, Tuning
from samebits.ops.registry import Gradients, Results, gradient_of, results_of
from samebits.ops.routing import routed
from samebits.ops.rows import with_dense_rows

_PARTS = "first", "second", "third"
_NOT_IN_TRAINING = "out", "out_format", "quantize_scale"


def grouped_gemm_weight_backward(
    grad: Array,
    a: Array,
    offsets: Array,
    *,
    alpha: float = 1.0,
    residual: Array | None = None,
    out_dtype: DType | None = None,
    out: Array | None = None,
    tuning: Tuning | None = None,
    workspace: Array | None = None,
) -> Array:
    """The gradient of `b` under `grouped_gemm`: for each group, `gemm(grad[rows].mT, a[rows].mT)`, bit for bit.

    A group without rows gives zeros, and no row outside the groups is read. The arguments not listed here are those of
    `grouped_gemm`.

    Args:
        grad: `[rows, N]`, in BF16 or FP16.
        a: `[rows, K]`, in the same type.
        residual: `[E, N, K]`. With `out=residual` in FP32, gradients accumulate in place.
    """
    return routed("grouped_gemm_weight_backward")(grad, a, offsets, alpha, residual, out_dtype, out, tuning, workspace)


@results_of(grouped_gemm_weight_backward)
def _weight_results(grad: Array, a: Array, offsets: Array, out_dtype: DType | None, **_: Any) -> Results:
    return (ArraySpec((offsets.shape[0] - 1, grad.shape[1], a.shape[1]), out_dtype or a.dtype),)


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


def summed_to(form: Form, grad: Array, half: bool) -> Array:
    """The gradient of a term that was broadcast to the shape of `grad`."""
    extents = (1,) * (grad.ndim - len(form.shape)) + form.shape
    summed = [axis for axis, extent in enumerate(extents) if extent != grad.shape[axis]]
    if not summed:
        # Autograd would adopt a fresh view as a leaf's gradient, though its memory is the caller's.
        return (grad if grad.ndim == len(form.shape) else grad.reshape(form.shape).clone()).to(form.dtype)
    terms = rounded(grad, half).movedim(summed, list(range(len(summed)))).flatten(len(summed)).flatten(0, -2)
    return gemm(terms.new_ones(1, terms.shape[0]), terms.mT, out_dtype=form.dtype).view(form.shape)


def before_activation(grad: Array, preactivation: Array | None, activation: Any, half: bool, **_: Any) -> Array:
    """The gradient of the product plus its bias, in 16 bits."""
    if preactivation is None:
        return rounded(grad, half)
    grad = with_dense_rows(grad)
    if not (isinstance(activation, Activation) and activation.interleaved):
        return activation_backward(grad, preactivation, activation)
    halves = activation_backward(grad, preactivation, dataclasses.replace(activation, interleaved=False))
    return halves.unflatten(-1, (2, halves.shape[-1] // 2)).mT.flatten(-2)


def _forward(needs: frozenset[str], **arguments: Any) -> tuple[Any, dict[str, Any]]:
    """For `gemm` and `grouped_gemm`. Each operand is kept only for the other's gradient."""
    kept: dict[str, Any] = {"forms": begin_forward(needs, arguments), "preactivation": None}
    if arguments["activation"] is None or needs == {"residual"} or arguments["quantize_scale"] is not None:
        out = (grouped_gemm if "offsets" in arguments else gemm)(**arguments)
    else:
        out, kept["preactivation"] = gemm_forward(
            **{key: arguments[key] for key in arguments.keys() - _NOT_IN_TRAINING}
        )
    a, b = arguments["a"], arguments["b"]
    kept |= {name: arguments.get(name) for name in ("offsets", "alpha", "activation", "tuning")}
    return out, kept | {"a": a if "b" in needs else None, "b": b if "a" in needs else None, "half": is_half(a)}


@gradient_of(gemm, "a", "b", "bias", "residual", forward=_forward)
def _dense_gradients(needs: frozenset[str], grad: Array, *, forms: dict[str, Form], **kept: Any) -> Gradients:
    found = {"residual": summed_to(forms["residual"], grad, kept["half"])} if "residual" in needs else {}
    if needs == {"residual"}:
        return found
    grad = before_activation(grad, **kept)
    options = {"alpha": kept["alpha"], "tuning": only_max_sms(kept["tuning"])}
    if "a" in needs:
        found["a"] = _product(grad, values_of(kept["b"], grad.dtype).mT, forms["a"], **options)
    if "b" in needs:
        found["b"] = _product(grad.mT, kept["a"].mT, forms["b"], **options)
    if "bias" in needs:
        found["bias"] = summed_to(forms["bias"], grad, kept["half"])
    return found


@gradient_of(grouped_gemm, "a", "b", "bias", "residual", forward=_forward)
def _grouped_gradients(
    needs: frozenset[str], grad: Array, *, offsets: Array, forms: dict[str, Form], **kept: Any
) -> Gradients:
    found, span = {}, offsets[:: offsets.shape[0] - 1]
    if "residual" in needs:
        # The rows outside the groups took no residual. A product over no K zeroes them, and passes the others on.
        nothing = grad.new_empty(grad.shape[0], 0).bfloat16(), grad.new_empty(1, grad.shape[1], 0).bfloat16()
        inside = grouped_gemm(*nothing, span, residual=with_dense_rows(grad), out_dtype=grad.dtype)
        found["residual"] = summed_to(forms["residual"], inside, kept["half"])
    if needs == {"residual"}:
        return found
    grad = before_activation(grad, **kept)
    options = {"alpha": kept["alpha"], "tuning": only_max_sms(kept["tuning"])}
    if "a" in needs:
        found["a"] = grouped_gemm(grad, values_of(kept["b"], grad.dtype).mT, offsets, **options)
    if "b" in needs and forms["b"].transposed:
        found["b"] = grouped_gemm_weight_backward(kept["a"], grad, offsets, **options).mT
    elif "b" in needs:
        found["b"] = grouped_gemm_weight_backward(grad, kept["a"], offsets, **options)
    if "bias" in needs:
        shape, dtype, _ = forms["bias"]
        ones = grad.new_ones(grad.shape[0], 8)[:, :1]  # with rows that the TMA unit can address
        groups = offsets if len(shape) == 2 else span
        found["bias"] = grouped_gemm_weight_backward(ones, grad, groups, out_dtype=dtype).view(shape)
    return found


class Part(NamedTuple):
    """One of several matrices on one input. Its value is kept only for that input's gradient."""

    name: str
    bias_name: str
    value: Any
    width: int


def gradients_of_parts(
    needs: frozenset[str], grad: Array, forms: dict[str, Form], name: str, x: Any, parts: Sequence[Part], tuning: Any
) -> Gradients:
    """Those of the input `x`, under `name`, and of the parts, given the 16-bit gradient of their products."""
    found: Gradients = {}
    tuning = only_max_sms(tuning)
    for part, own in zip(parts, grad.split([part.width for part in parts], -1), strict=True):
        if name in needs:
            found[name] = gemm(own, values_of(part.value, grad.dtype).mT, residual=found.get(name), tuning=tuning)
        if part.name in needs:
            found[part.name] = _product(own.mT, x.mT, forms[part.name], tuning=tuning)
        if part.bias_name in needs:
            found[part.bias_name] = summed_to(forms[part.bias_name], own, is_half(grad))
    return found


def _merged_forward(needs: frozenset[str], **arguments: Any) -> tuple[Any, dict[str, Any]]:
    kept: dict[str, Any] = {"forms": begin_forward(needs, arguments), "preactivation": None}
    del arguments["out"]
    if arguments["activation"] is None:
        out = merged_gemm(**arguments)
    else:
        out, kept["preactivation"] = merged_gemm_forward(**arguments)
    a, parts = arguments["a"], {name: arguments[name] for name in _PARTS if arguments[name] is not None}
    kept |= {"a": a if needs & parts.keys() else None, "widths": [part.shape[0] for part in parts.values()]}
    kept |= {"activation": arguments["activation"], "tuning": arguments["tuning"], "half": is_half(a)}
    return out, kept | (parts if "a" in needs else {})


@gradient_of(merged_gemm, "a", *_PARTS, *(f"{name}_bias" for name in _PARTS), forward=_merged_forward)
def _merged_gradients(needs: frozenset[str], grad: Array, *, forms: dict[str, Form], **kept: Any) -> Gradients:
    parts = [
        Part(name, f"{name}_bias", kept.get(name), width) for name, width in zip(_PARTS, kept["widths"], strict=False)
    ]
    return gradients_of_parts(needs, before_activation(grad, **kept), forms, "a", kept["a"], parts, kept["tuning"])
