"""Activation functions on their own. docs/rows.md has the rules for types and strides."""

from typing import Any

from samebits._frameworks import Array, ArraySpec, DType
from samebits.ops.options import Activation, Tuning, activated_width
from samebits.ops.registry import Gradients, Results, gradient_of, results_of
from samebits.ops.routing import routed
from samebits.ops.rows import with_dense_rows


def activation(
    x: Array,
    kind: str | Activation,
    *,
    out_dtype: DType | None = None,
    out: Array | None = None,
    tuning: Tuning | None = None,
) -> Array:
    """Applies an activation, with the arithmetic of `gemm`'s.

    Args:
        x: `[..., N]`, where N may be up to 2**30.
        kind: An `Activation`, or the name of its kind. A gated kind gives N / 2 columns.
        out_dtype: By default the type of `x`.
        out: Receives the result. Unless the kind is gated, it may be `x` itself.
        tuning: Only `max_sms` applies.
    """
    return routed("activation")(x, kind, out_dtype, out, tuning)


@results_of(activation)
def _results(x: Array, kind: Activation, out_dtype: DType | None, **_: Any) -> Results:
    return (ArraySpec((*x.shape[:-1], activated_width(x.shape[-1], kind)), out_dtype or x.dtype),)


def activation_backward(
    grad: Array,
    x: Array,
    kind: str | Activation,
    *,
    out_dtype: DType | None = None,
    out: Array | None = None,
    tuning: Tuning | None = None,
) -> Array:
    """Computes the gradient of `x` under `activation`.

    Args:
        grad: The gradient of its result.
        out_dtype: By default the type of `x`.
        out: Receives the result. It may be `x` itself.
        tuning: Only `max_sms` applies.
    """
    return routed("activation_backward")(grad, x, kind, out_dtype, out, tuning)


@results_of(activation_backward)
def _backward_results(x: Array, out_dtype: DType | None, **_: Any) -> Results:
    return (ArraySpec(x.shape, out_dtype or x.dtype),)


@gradient_of(activation, "x")
def _gradients(
    needs: frozenset[str], grad: Array, x: Array, kind: str | Activation, tuning: Tuning | None, **_: Any
) -> Gradients:
    return {"x": activation_backward(with_dense_rows(grad), x, kind, tuning=tuning)}
