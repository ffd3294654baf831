"""The operators over the last axis, and the distribution that the sampler draws from."""

import math

import samebits as sb
from samebits.reference._arrays import Array, erfc, gather, namespace
from samebits.reference._quantize import values

LOWEST = -1e308  # stands in for -inf where that would be multiplied by 0, or taken from itself


def softplus(x: Array) -> Array:
    return namespace(x).logaddexp(x, namespace(x).zeros_like(x))


def sigmoid(x: Array) -> Array:
    return namespace(x).exp(-softplus(-x))


def logsumexp(x: Array) -> Array:
    xp = namespace(x)
    peak = xp.amax(x, -1).clip(min=LOWEST)
    return peak + xp.log(xp.exp(x - peak[..., None]).sum(-1))


def gate_and_up(x: Array, kind: sb.Activation) -> tuple[Array, Array]:
    """What the activation's function is applied to, and what its result is multiplied by."""
    x, half, limit = values(x), x.shape[-1] // 2, kind.limit or math.inf
    if "glu" not in kind.kind:
        return x, 1.0
    gate, up = (x[..., 0::2], x[..., 1::2]) if kind.interleaved else (x[..., :half], x[..., half:])
    return gate.clip(max=limit), up.clip(-limit, limit) + kind.up_offset


def activation(x: Array, kind: str | sb.Activation) -> Array:
    xp, kind = namespace(x), sb.Activation(kind) if isinstance(kind, str) else kind
    x, up = gate_and_up(x, kind)
    if kind.kind == "sigmoid":
        return sigmoid(kind.slope * x)
    if kind.kind == "softcap":
        return kind.limit * xp.tanh(x / kind.limit)
    if kind.kind == "relu":
        share = x > 0
    elif kind.kind in ("silu", "swiglu"):
        share = sigmoid(kind.slope * x)
    elif kind.kind in ("gelu", "geglu"):
        share = erfc(-x / math.sqrt(2)) / 2
    else:
        share = (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x.clip(min=LOWEST) * share * up


def rms_norm(
    x: Array, weight: Array = None, *, eps: float = 1e-6, weight_offset: float = 0.0, gate: Array = None,
    residual: Array = None,
) -> Array:  # fmt: skip
    x = values(x) if residual is None else values(x) + values(residual)
    out = x / ((x * x).mean(-1)[..., None] + eps) ** 0.5
    out = out if weight is None else out * (values(weight) + weight_offset)
    out = out if gate is None else out * activation(gate, "silu")
    return out if residual is None else (out, x)


def log_softmax(x: Array, *, temperature: float = 1.0, index: Array = None) -> Array:
    x = values(x) / temperature
    out = x - logsumexp(x)[..., None]
    return out if index is None else gather(out, index[..., None])[..., 0]


def softmax(x: Array, *, temperature: float = 1.0) -> Array:
    return namespace(x).exp(log_softmax(x, temperature=temperature))


def embedding(ids: Array, weight: Array, *, padding_idx: int | None = None) -> Array:
    rows = values(weight)[ids]
    if padding_idx is None or not hasattr(rows, "detach"):
        return rows
    return rows.where((ids != padding_idx % len(weight))[..., None], rows.detach())


def top_k(x: Array, k: int) -> tuple[Array, Array]:
    """A rising stable sort of the reversed row, read backwards, has NaN first and ties in the order of their index."""
    xp, x = namespace(x), values(x)
    order = x.shape[-1] - 1 - xp.flip(xp.argsort(xp.flip(x, (-1,)), stable=True), (-1,))[..., :k]
    return gather(x, order), order


def route(
    logits: Array, k: int, *, scoring: str = "softmax", normalize: bool = True, scale: float = 1.0, bias: Array = None,
    groups: int = 1, top_groups: int = 1,
) -> tuple[Array, Array]:  # fmt: skip
    xp, scores = namespace(logits), softmax(logits) if scoring == "softmax" else sigmoid(values(logits))
    choices = values(logits) if scoring == "softmax" else scores + (0 if bias is None else values(bias))
    if top_groups < groups:
        by_group = choices.reshape(len(choices), groups, -1)
        best = top_k(top_k(by_group, 2)[0].sum(-1), top_groups)[1]
        is_kept = (best[..., None] == xp.arange(groups, device=logits.device)).any(1)
        choices = xp.where(is_kept[..., None], by_group, -math.inf).reshape(choices.shape)
    ids = top_k(choices, k)[1]
    weights = gather(scores, ids)
    return scale * (weights / weights.sum(-1)[..., None] if normalize else weights), ids


def distribution(
    logits: Array, *, temperature: float = 1.0, top_k: int | None = None, top_p: float | None = None, min_p: float = 0.0
) -> Array:
    """Each token's probability of being drawn by `sample`."""
    xp = namespace(logits)
    order = xp.argsort(-values(logits), stable=True)
    ranked = gather(softmax(logits, temperature=temperature), order)
    ranks = xp.arange(logits.shape[-1], device=logits.device)
    ranked = ranked * (ranks < top_k) if top_k else ranked
    if top_p is not None:
        ranked = ranked * (ranks <= (ranked.cumsum(-1) < top_p * ranked.sum(-1)[..., None]).sum(-1)[..., None])
    ranked = ranked * (ranked >= min_p * ranked[..., :1])
    return gather(ranked / ranked.sum(-1)[..., None], xp.argsort(order))
