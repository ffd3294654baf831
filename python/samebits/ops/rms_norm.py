"""RMS normalization of the last axis. docs/rows.md has the rules for types and strides."""

from typing import Any

from samebits._frameworks import Array, ArraySpec, DType
from samebits.ops.options import Tuning
from samebits.ops.registry import Results, results_of
from samebits.ops.routing import routed


def rms_norm(
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    gate: Array | None = None,
    residual: Array | None = None,
    residual_out: Array | None = None,
    out_dtype: DType | None = None,
    out: Array | None = None,
    tuning: Tuning | None = None,
) -> Any:
    """Computes `x / sqrt(mean(x**2) + eps) * (weight + weight_offset) * silu(gate)`, and rounds it once.

    Args:
        x: `[..., N]`.
        weight: `[N]`.
        eps: Not negative.
        weight_offset: 1 for zero-centred weights.
        gate: In the shape of `x`.
        residual: In the shape of `x`. What is normalized is then `x + residual`, rounded to the residual's type.
        residual_out: Receives that sum. It may be `residual` or `x` itself.
        out_dtype: By default the type of `x`.
        out: Receives the result. It may be `x` itself.
        tuning: Only `max_sms` applies.

    Returns:
        `out`, or with a residual a tuple of `out` and the sum.
    """
    return routed("rms_norm")(x, weight, eps, weight_offset, gate, residual, residual_out, out_dtype, out, tuning)


@results_of(rms_norm, names=("out", "residual_out"))
def _results(x: Array, residual: Array | None, out_dtype: DType | None, **_: Any) -> Results:
    return ArraySpec(x.shape, out_dtype or x.dtype), None if residual is None else ArraySpec(x.shape, residual.dtype)
