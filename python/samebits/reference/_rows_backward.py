"""The backward passes of the row operators, `rope` and `embedding`, in closed form so that they need no autograd."""

import math
from typing import Any

import samebits as sb
from samebits.reference._arrays import Array, erfc, namespace
from samebits.reference._quantize import values
from samebits.reference._rope import rope
from samebits.reference._rows import activation, gate_and_up, rms_norm, sigmoid, softmax


def _derivative(x: Array, kind: sb.Activation) -> Array:
    xp = namespace(x)
    if kind.kind == "relu":
        return x > 0
    if kind.kind == "softcap":
        return 1 - xp.tanh(x / kind.limit) ** 2
    if kind.kind in ("gelu", "geglu"):
        return erfc(-x / math.sqrt(2)) / 2 + x * xp.exp(-x * x / 2) / math.sqrt(math.tau)
    linear, cubic = (math.sqrt(8 / math.pi), 0.044715) if kind.kind.endswith("tanh") else (kind.slope, 0)
    share = sigmoid(linear * (x + cubic * x**3))
    of_share = share * (1 - share) * linear * (1 + 3 * cubic * x * x)
    return of_share if kind.kind == "sigmoid" else share + x * of_share


def activation_backward(grad: Array, x: Array, kind: str | sb.Activation) -> Array:
    xp, kind = namespace(x), sb.Activation(kind) if isinstance(kind, str) else kind
    gate, up = gate_and_up(x, kind)
    of_gate = values(grad) * up * _derivative(gate, kind)
    if "glu" not in kind.kind:
        return of_gate
    ungated = sb.Activation(kind.kind.replace("swiglu", "silu").replace("geglu", "gelu"), slope=kind.slope)
    raw_gate, raw_up = gate_and_up(x, sb.Activation(kind.kind, interleaved=kind.interleaved))
    limit = kind.limit or math.inf
    both = of_gate * (raw_gate <= limit), values(grad) * activation(gate, ungated) * (abs(raw_up) <= limit)
    return xp.stack(both, -1 if kind.interleaved else -2).reshape(x.shape)


def rms_norm_backward(
    grad: Array, x: Array, weight: Array = None, *, eps: float = 1e-6, weight_offset: float = 0.0, gate: Array = None,
    grad_residual: Array = None,
) -> tuple[Array, Array, Array]:  # fmt: skip
    grad, x, factor = values(grad), values(x), 1 if weight is None else values(weight) + weight_offset
    normalized, rms = rms_norm(x, eps=eps), ((x * x).mean(-1)[..., None] + eps) ** 0.5
    of_gate = None if gate is None else activation_backward(grad * normalized * factor, gate, "silu")
    grad = grad if gate is None else grad * activation(gate, "silu")
    of_weight = None if weight is None else (grad * normalized).reshape(-1, x.shape[-1]).sum(0)
    of_x = (grad * factor - normalized * (grad * factor * normalized).mean(-1)[..., None]) / rms
    return of_x if grad_residual is None else of_x + values(grad_residual), of_weight, of_gate


def softmax_backward(grad: Array, x: Array, *, temperature: float = 1.0) -> Array:
    grad, p = values(grad), softmax(x, temperature=temperature)
    return p * (grad - (grad * p).sum(-1)[..., None]) / temperature


def log_softmax_backward(grad: Array, x: Array, *, temperature: float = 1.0, index: Array = None) -> Array:
    grad = values(grad)
    if index is not None:
        grad = grad[..., None] * (index[..., None] == namespace(x).arange(x.shape[-1], device=x.device))
    return (grad - softmax(x, temperature=temperature) * grad.sum(-1)[..., None]) / temperature


def rope_backward(
    grad_q: Array, grad_k: Array, positions: Array, rotary: sb.Rotary, *, q: Array = None, k: Array = None,
    q_weight: Array = None, k_weight: Array = None, **norm: Any,
) -> tuple[Array, ...]:  # fmt: skip
    of_q, of_k = rope(grad_q, grad_k, -positions, rotary)
    if q is None:
        return of_q, of_k, None, None
    of_q, of_q_weight, _ = rms_norm_backward(of_q, q, q_weight, **norm)
    of_k, of_k_weight, _ = rms_norm_backward(of_k, k, k_weight, **norm)
    return of_q, of_k, of_q_weight, of_k_weight


def embedding_backward(grad: Array, ids: Array, num_embeddings: int, *, padding_idx: int | None = None) -> Array:
    xp, ids, rows = namespace(grad), ids.reshape(-1), values(grad).reshape(-1, grad.shape[-1])
    table = xp.zeros((num_embeddings, grad.shape[-1]), dtype=xp.float64, device=grad.device)
    table.index_add_(0, ids, rows) if hasattr(table, "index_add_") else xp.add.at(table, ids, rows)
    if padding_idx is not None:
        table[padding_idx] = 0
    return table
