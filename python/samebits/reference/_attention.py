"""Attention, for one sequence, KV head and block of queries at a time."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

from samebits.reference._arrays import Array, namespace
from samebits.reference._quantize import values
from samebits.reference._rows import LOWEST, logsumexp

Window = tuple[int | None, int | None] | None
_QUERY_BLOCK = 512  # bounds the logits that exist at once, to 0.5 GB for 8 query heads over 16384 keys


def attention(
    q: Array, k: Array, v: Array, *, causal: bool = False, window: Window = None, align: str = "bottom_right",
    scale: float | None = None, sinks: Array = None, softcap: float | None = None, q_offsets: Array = None,
    kv_offsets: Array = None, q_lens: Array = None, kv_lens: Array = None, page_table: Array = None,
    q_starts: Array = None, kv_starts: Array = None, kv_positions: Array = None, max_q_len: int | None = None,
    return_lse: bool = False,
) -> Array:  # fmt: skip
    """`kv_positions` and `max_q_len` only move a kernel's tiles. Every entry of `page_table` must be in the pool."""
    q, k, v = values(q), values(k), values(v)
    if page_table is not None:
        k, v = (x[page_table].reshape(len(page_table), -1, *x.shape[2:]) for x in (k, v))
    xp, (heads, dim), group = namespace(q), q.shape[-2:], q.shape[-2] // k.shape[-2]
    q = q * (dim**-0.5 if scale is None else scale)
    sinks = xp.full((heads,), -math.inf, dtype=q.dtype, device=q.device) if sinks is None else values(sinks)
    out, lse = xp.zeros((*q.shape[:-1], v.shape[-1]), dtype=q.dtype, device=q.device), xp.zeros_like(q[..., 0]) + sinks
    q_rows = sequences(q.shape[:-2], q_offsets, q_starts, q_lens)
    for queries, keys in zip(q_rows, sequences(k.shape[:-2], kv_offsets, kv_starts, kv_lens), strict=True):
        seen = visible(q[queries], k[keys], causal=causal, window=window, align=align)[:, None]
        for head, first in product(range(k.shape[-2]), range(0, len(seen), _QUERY_BLOCK)):
            rows, own = slice(first, first + _QUERY_BLOCK), slice(head * group, (head + 1) * group)
            logits = q[queries][rows, own] @ k[keys][:, head].T
            logits = xp.where(seen[rows], softcap * xp.tanh(logits / softcap) if softcap else logits, -math.inf)
            total = logsumexp(xp.concatenate([logits, xp.broadcast_to(sinks[own, None], (len(logits), group, 1))], -1))
            out[queries][rows, own] = xp.exp(logits - total.clip(min=LOWEST)[..., None]) @ v[keys][:, head]
            lse[queries][rows, own] = total
    return (out, lse) if return_lse else out


def attention_backward(
    grad: Array, q: Array, k: Array, v: Array, result: Array = None, lse: Array = None, *, grad_lse: Array = None,
    causal: bool = False, window: Window = None, align: str = "bottom_right", scale: float | None = None,
    sinks: Array = None, softcap: float | None = None, q_offsets: Array = None, kv_offsets: Array = None,
    q_lens: Array = None, kv_lens: Array = None, q_starts: Array = None, kv_starts: Array = None,
) -> tuple[Array, Array, Array, Array]:  # fmt: skip
    """It computes the exact `result` and `lse` for itself. Unlike autograd, it holds one block of logits at a time."""
    mask: dict[str, Any] = {"causal": causal, "window": window, "align": align}
    result, lse = attention(
        q, k, v, **mask, scale=scale, sinks=sinks, softcap=softcap, q_offsets=q_offsets, kv_offsets=kv_offsets,
        q_lens=q_lens, kv_lens=kv_lens, q_starts=q_starts, kv_starts=kv_starts, return_lse=True,
    )  # fmt: skip
    grad, q, k, v = map(values, (grad, q, k, v))
    xp, group, scale = namespace(q), q.shape[-2] // k.shape[-2], q.shape[-1] ** -0.5 if scale is None else scale
    lse, delta = lse.clip(min=LOWEST), (grad * result).sum(-1) - (0 if grad_lse is None else values(grad_lse))
    grad_q, grad_k, grad_v = map(xp.zeros_like, (q, k, v))
    q_rows = sequences(q.shape[:-2], q_offsets, q_starts, q_lens)
    for queries, keys in zip(q_rows, sequences(k.shape[:-2], kv_offsets, kv_starts, kv_lens), strict=True):
        seen = visible(q[queries], k[keys], **mask)
        for head, first in product(range(q.shape[-2]), range(0, len(seen), _QUERY_BLOCK)):
            rows = slice(first, first + _QUERY_BLOCK)
            own_q, own_grad, own_lse, own_delta = (x[queries][rows, head] for x in (q, grad, lse, delta))
            own_k, own_v = k[keys][:, head // group], v[keys][:, head // group]
            logits, slope = scale * own_q @ own_k.T, scale
            if softcap:
                logits = softcap * xp.tanh(logits / softcap)
                slope = scale * (1 - (logits / softcap) ** 2)
            weights = xp.exp(xp.where(seen[rows], logits, -math.inf) - own_lse[:, None])
            grad_scores = weights * (own_grad @ own_v.T - own_delta[:, None]) * slope
            grad_q[queries][rows, head] = grad_scores @ own_k
            grad_k[keys][:, head // group] += grad_scores.T @ own_q
            grad_v[keys][:, head // group] += weights.T @ own_grad
    if sinks is None:
        return grad_q, grad_k, grad_v, None
    return grad_q, grad_k, grad_v, -(xp.exp(values(sinks) - lse) * delta).reshape(-1, q.shape[-2]).sum(0)


def visible(q: Array, k: Array, *, causal: bool = False, window: Window = None, align: str = "bottom_right") -> Array:
    """Whether query i of one sequence sees its key j."""
    queries, keys = (namespace(x).arange(len(x), device=x.device) for x in (q, k))
    diagonal = queries[:, None] + (len(k) - len(q) if align == "bottom_right" else 0)
    left, right = (len(q) + len(k) if side is None else side for side in window or (None, None))
    return (keys >= diagonal - left) & (keys - (0 if causal else right) <= diagonal)


def sequences(shape: tuple[int, ...], offsets: Array, starts: Array = None, lens: Array = None) -> Iterator[Array]:
    """The index of each sequence's real rows among tokens of shape `[B, T]`, or `[T]` with offsets. All are clamped."""
    ends = None if offsets is None else [min(max(int(offset), 0), shape[-1]) for offset in offsets]
    for b in range(shape[0] if ends is None else len(ends) - 1):
        first, end = (0, shape[-1]) if ends is None else ends[b : b + 2]
        first = first if starts is None else min(first + max(int(starts[b]), 0), end)
        rows = slice(first, end if lens is None else min(first + max(int(lens[b]), 0), end))
        yield (b, rows) if ends is None else rows
