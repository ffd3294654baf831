"""The softmax of the last axis, and its logarithm. docs/rows.md has the rules for types and strides."""

from typing import Any

from samebits._frameworks import Array, ArraySpec, DType
from samebits.ops.options import Tuning
from samebits.ops.registry import Results, results_of
from samebits.ops.routing import routed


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
