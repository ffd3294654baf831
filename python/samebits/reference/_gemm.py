"""GEMM with its epilogue, grouped GEMM, and a layer of experts."""

from dataclasses import replace
from itertools import pairwise

import samebits as sb
from samebits.reference import _rows
from samebits.reference._arrays import Array, namespace
from samebits.reference._quantize import values


def gemm(
    a: Array, b: Array, *, alpha: float = 1.0, bias: Array = None, activation: str | sb.Activation | None = None,
    residual: Array = None,
) -> Array:  # fmt: skip
    out = alpha * (values(a) @ values(b).mT) + (0 if bias is None else values(bias))
    out = _rows.activation(out, activation) if activation else out
    return out if residual is None else out + values(residual)


def merged_gemm(
    a: Array, first: Array, second: Array, third: Array = None, *, first_bias: Array = None, second_bias: Array = None,
    third_bias: Array = None, activation: str | sb.Activation | None = None,
) -> Array:  # fmt: skip
    parts = (first, first_bias), (second, second_bias), (third, third_bias)
    out = namespace(values(a)).concatenate([gemm(a, b, bias=bias) for b, bias in parts if b is not None], -1)
    return _rows.activation(out, activation) if activation else out


def grouped_gemm(
    a: Array, b: Array, offsets: Array, *, alpha: float = 1.0, bias: Array = None,
    activation: str | sb.Activation | None = None, residual: Array = None,
) -> Array:  # fmt: skip
    a, groups = values(a), [slice(*ends) for ends in pairwise(offsets.clip(min=0).tolist())]
    bias = bias[None] if bias is not None and bias.ndim == 1 else bias
    parts = [
        gemm(a[rows], _own(b, e), alpha=alpha, bias=_own(bias, e), activation=activation)[0]
        for e, rows in enumerate(groups)
    ]
    xp, rows = namespace(a), slice(groups[0].start, groups[-1].stop)
    out = xp.zeros((len(a), parts[0].shape[1]), dtype=a.dtype, device=a.device)
    out[rows] = xp.concatenate(parts) + (0 if residual is None else xp.broadcast_to(values(residual), out.shape)[rows])
    return out


def grouped_gemm_weight_backward(
    grad: Array, a: Array, offsets: Array, *, alpha: float = 1.0, residual: Array = None
) -> Array:
    groups = (slice(*ends) for ends in pairwise(offsets.clip(min=0).tolist()))
    out = namespace(a).stack([gemm(grad[rows].T, a[rows].T, alpha=alpha) for rows in groups])
    return out if residual is None else out + values(residual)


def moe(
    x: Array, w_gate_up: Array, w_down: Array, expert_ids: Array, expert_weights: Array, *,
    activation: str | sb.Activation | None = "swiglu", gate_up_bias: Array = None, down_bias: Array = None,
) -> Array:  # fmt: skip
    xp, x, expert_weights = namespace(expert_ids), values(x), values(expert_weights)
    out = xp.zeros_like(x)
    for e in range(w_down.shape[0]):
        tokens, weights = (expert_ids == e).any(1), xp.where(expert_ids == e, expert_weights, 0).sum(1)
        hidden = gemm(x[tokens], _own(w_gate_up, e), bias=_own(gate_up_bias, e), activation=activation)
        out[tokens] += weights[tokens, None] * gemm(hidden, _own(w_down, e), bias=_own(down_bias, e))[0]
    return out


def _own(x: Array, expert: int) -> Array:
    """One expert's part of a stack, unless all share it. A whole stack in FP64 would take many gigabytes."""
    if isinstance(x, sb.Quantized):
        return replace(x, **{name: _own(getattr(x, name), expert) for name in ("data", "scale", "global_scale")})
    return x if x is None or x.ndim == 0 or len(x) == 1 else x[expert : expert + 1]
