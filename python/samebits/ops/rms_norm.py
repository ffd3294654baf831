"""RMS normalization of the last axis. docs/rows.md has the rules for types and strides."""

from typing import Any

from samebits._frameworks import Array, ArraySpec, DType
from samebits.ops.options import Tuning
from samebits.ops.registry import Gradients, Results, gradient_of, results_of
from samebits.ops.routing import routed
from samebits.ops.rows import with_dense_rows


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


def rms_norm_backward(
    grad: Array,
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    gate: Array | None = None,
    grad_residual: Array | None = None,
    frozen_weight: bool = False,
    out_dtype: DType | None = None,
    out: Array | None = None,
    workspace: Array | None = None,
    tuning: Tuning | None = None,
) -> Any:
    """Computes the gradients of `rms_norm`, whose other arguments it has.

    Args:
        grad: The gradient of its `out`.
        x: What it normalized. With a residual that is the sum, whose two terms have the same gradient.
        grad_residual: The gradient of that sum from its other uses. It is added before the result is rounded.
        frozen_weight: Skips the weight's gradient, a sum over the rows in an order that their number decides.
        out_dtype: Of the gradient of `x`. By default it is the type of `x`.
        out: Receives that gradient. It may be `grad`, `x` or `grad_residual` itself.
        workspace: Scratch memory for the weight's gradient.

    Returns:
        The gradients of `x`, `weight` and `gate`, with `None` for any that is absent.
    """
    return routed("rms_norm_backward")(
        grad, x, weight, eps, weight_offset, gate, grad_residual, frozen_weight, out_dtype, out, workspace, tuning
    )


@results_of(rms_norm_backward, names=("out", "grad_weight", "grad_gate"), assemble=lambda _, arrays: tuple(arrays))
def _backward_results(
    x: Array, weight: Array | None, gate: Array | None, frozen_weight: bool, out_dtype: DType | None, **_: Any
) -> Results:
    others = None if frozen_weight else weight, gate
    return ArraySpec(x.shape, out_dtype or x.dtype), *(
        None if each is None else ArraySpec(each.shape, each.dtype) for each in others
    )


def _keep_what_was_normalized(needs: frozenset[str], **arguments: Any) -> tuple[Any, dict[str, Any]]:
    result = rms_norm(**arguments)
    kept = {name: arguments[name] for name in ("weight", "eps", "weight_offset", "gate", "tuning")}
    types = {name: arguments[name].dtype for name in ("x", "residual") if name in needs}
    return result, kept | {"x": arguments["x"] if arguments["residual"] is None else result[1], "types": types}


@gradient_of(rms_norm, "x", "weight", "gate", "residual", forward=_keep_what_was_normalized)
def _gradients(
    needs: frozenset[str], grad: Array | None, grad_sum: Array | None = None, *, types: dict[str, Any], **kept: Any
) -> Gradients:
    through_sum, grad_weight, grad_gate = grad_sum, None, None
    if grad is not None:
        # Terms of two types each round the FP32 gradient once.
        distinct = set(types.values())
        through_sum, grad_weight, grad_gate = rms_norm_backward(
            with_dense_rows(grad),
            grad_residual=None if grad_sum is None else with_dense_rows(grad_sum),
            frozen_weight="weight" not in needs,
            out_dtype="float32" if len(distinct) > 1 else next(iter(distinct), None),
            **kept,
        )
    terms = {name: through_sum.to(dtype) for name, dtype in types.items() if through_sum is not None}
    return terms | {"weight": grad_weight, "gate": grad_gate}
