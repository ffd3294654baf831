"""The softmax of the last axis, and its logarithm. docs/rows.md has the rules for types and strides."""

from typing import Any

from samebits._frameworks import Array, ArraySpec, DType
from samebits.ops.options import Tuning
from samebits.ops.registry import Gradients, Results, gradient_of, results_of
from samebits.ops.routing import routed
from samebits.ops.rows import with_dense_rows


def softmax(
    x: Array,
    *,
    temperature: float | Array = 1.0,
    out_dtype: DType | None = None,
    out: Array | None = None,
    tuning: Tuning | None = None,
) -> Array:
    """Computes the softmax of `x / temperature`. A row with a NaN or +inf, or with nothing but -inf, gives NaN.

    Args:
        x: `[..., N]`.
        temperature: Finite and not negative. 0 gives the limit, in which the largest entries share all probability.
        out_dtype: By default the type of `x`.
        out: Receives the result. It may be `x` itself.
        tuning: Only `max_sms` applies.
    """
    return routed("softmax")(x, temperature, out_dtype, out, tuning)


def log_softmax(
    x: Array,
    *,
    temperature: float | Array = 1.0,
    index: Array | None = None,
    out_dtype: DType | None = None,
    out: Array | None = None,
    tuning: Tuning | None = None,
) -> Array:
    """Computes the logarithm of `softmax`, whose other arguments it has.

    Args:
        index: Picks one entry of each row, so that the result has no last axis. One outside the row gives NaN.
    """
    return routed("log_softmax")(x, temperature, index, out_dtype, out, tuning)


@results_of(softmax, log_softmax)
def _results(x: Array, out_dtype: DType | None, index: Array | None = None, **_: Any) -> Results:
    return (ArraySpec(x.shape if index is None else x.shape[:-1], out_dtype or x.dtype),)


def softmax_backward(
    grad: Array,
    x: Array,
    *,
    temperature: float | Array = 1.0,
    out_dtype: DType | None = None,
    out: Array | None = None,
    tuning: Tuning | None = None,
) -> Array:
    """Computes the gradient of `x` under `softmax`. A row whose gradient is 0 gives 0, whatever it holds.

    Args:
        grad: The gradient of its result.
        x: Its input, and not its result.
        out_dtype: By default the type of `x`.
        out: Receives the result. It may be `x` or `grad` itself.
        tuning: Only `max_sms` applies.
    """
    return routed("softmax_backward")(grad, x, temperature, out_dtype, out, tuning)


def log_softmax_backward(
    grad: Array,
    x: Array,
    *,
    temperature: float | Array = 1.0,
    index: Array | None = None,
    out_dtype: DType | None = None,
    out: Array | None = None,
    tuning: Tuning | None = None,
) -> Array:
    """Computes the gradient of `x` under `log_softmax`. Its other arguments are those of `softmax_backward`.

    Args:
        index: With it, `grad` has one element for each row. An index outside its row gives NaN, unless that is 0.
    """
    return routed("log_softmax_backward")(grad, x, temperature, index, out_dtype, out, tuning)


@results_of(softmax_backward, log_softmax_backward)
def _backward_results(x: Array, out_dtype: DType | None, **_: Any) -> Results:
    return (ArraySpec(x.shape, out_dtype or x.dtype),)


@gradient_of(softmax, "x")
def _gradients(
    needs: frozenset[str], grad: Array, x: Array, temperature: Any, tuning: Tuning | None, **_: Any
) -> Gradients:
    return {"x": softmax_backward(with_dense_rows(grad), x, temperature=temperature, tuning=tuning)}


@gradient_of(log_softmax, "x")
def _log_gradients(
    needs: frozenset[str], grad: Array, x: Array, temperature: Any, index: Array | None, tuning: Tuning | None, **_: Any
) -> Gradients:
    grad = with_dense_rows(grad) if index is None else grad
    return {"x": log_softmax_backward(grad, x, temperature=temperature, index=index, tuning=tuning)}
